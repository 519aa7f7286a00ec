"""Transports over a Flower grid: to simulated nodes, and to real sites."""

import heapq
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fl_debias.base.errors import RunError, UserError
from fl_debias.base.storage import file_name, write_json
from fl_debias.base.tensors import Tensors
from fl_debias.config.model import Config
from fl_debias.folders.run import RunFolder
from fl_debias.protocol.envelopes import Order
from fl_debias.protocol.requests import Category
from fl_debias.protocol.wire import HELD, to_records, to_tensors
from strategies.federation.courier import Courier, Pace, exchange
from strategies.federation.strategy import Assignment, FedSum
from strategies.federation.tally import Tally
from strategies.federation.transport import Transport

START_UP_SECONDS = 300
REJOIN_SECONDS = 90  # Flower keeps a killed node out for up to a minute
HELD_SECONDS = 2  # between questions whether a site's operator has approved the run
_NOBODY = 0


class _OverFlower(Transport):
    def __init__(self, grid: Grid, pace: Pace, timeout: float | None) -> None:
        self.grid, self._courier, self._exchanges = grid, Courier(grid, pace, timeout), 0

    def assign(self, rows: Mapping[str, int], apart: bool) -> Assignment:
        raise NotImplementedError

    def deliver(self, messages: list[Message]) -> Iterator[Message]:
        return self._courier.deliver(messages)

    def exchange(
        self, order: Order, category: Category, rows: Mapping[str, int], apart: bool, tally: Tally
    ) -> Tensors:
        strategy = FedSum(self.assign(rows, apart), category, tally)
        self._exchanges += 1
        started, records = time.perf_counter(), to_records(order)
        arrays, config = records.array_records["arrays"], records.config_records["config"]
        messages = strategy.configure_train(self._exchanges, arrays, config, self.grid)
        self.serialisation_seconds += time.perf_counter() - started
        total, _ = strategy.aggregate_train(self._exchanges, self.deliver(messages))
        self.serialisation_seconds += strategy.reading_seconds
        return to_tensors(total)


class SimulatedNodes(_OverFlower):
    """Clients keep their state on a shared disk, so any node can answer for any of them."""

    def __init__(self, grid: Grid, nodes: Sequence[int], config: Config, workers: int) -> None:
        super().__init__(grid, Pace.of_simulation(len(nodes), workers), config.timeout)
        self.nodes, self.has_node_for_each = nodes, len(nodes) >= (config.clients or 0)
        self._homes: dict[str, int] = {}

    def assign(self, rows: Mapping[str, int], apart: bool) -> Assignment:
        if apart or self.has_node_for_each:
            for name in rows:
                self._homes.setdefault(name, self.nodes[len(self._homes) % len(self.nodes)])
            return [(self._homes[name], [name]) for name in rows]
        # The largest client goes to the node with the least work, so that all end together.
        loads: list[tuple[int, int, list[str]]] = [(0, node, []) for node in sorted(self.nodes)]
        for name in sorted(rows, key=lambda name: -rows[name]):
            load, node, clients = loads[0]
            clients.append(name)
            heapq.heapreplace(loads, (load + rows[name], node, clients))
        return [(node, clients) for _, node, clients in loads if clients]


class Sites(_OverFlower):
    def __init__(self, grid: Grid, folder: RunFolder) -> None:
        config = folder.config()
        super().__init__(grid, Pace.of_sites(len(config.sites)), config.timeout)
        self.sites, self.folder, self._patience = config.sites, folder, config.timeout or math.inf

    def deliver(self, messages: list[Message]) -> Iterator[Message]:
        """A site that holds the run for its operator is asked again, until the time-out."""
        deadline = time.monotonic() + self._patience
        for message, reply in zip(messages, super().deliver(messages), strict=True):
            node, kind = message.metadata.dst_node_id, message.metadata.message_type
            while reply.has_error() and reply.error.code == HELD and time.monotonic() < deadline:
                self._show_held(node)
                time.sleep(HELD_SECONDS)
                (reply,) = super().deliver([Message(message.content, node, kind)])
            yield reply

    def _show_held(self, node: int) -> None:
        site = next((site for site, own in self._nodes().items() if own == node), "a site")
        note = f"The operator of '{site}' has yet to approve the run, with `fl-debias approve`."
        progress = {"phase": "approval", "done": 0, "total": 1, "note": note}
        write_json(self.folder.progress_file, progress, durable=False)

    def wait(self, may_lack_some: bool, show: Callable[[int], None]) -> None:
        deadline = time.monotonic() + (REJOIN_SECONDS if may_lack_some else START_UP_SECONDS)
        while absent := self.absent():
            show(len(self.sites) - len(absent))
            if time.monotonic() > deadline:
                if may_lack_some:
                    return
                missing = ", ".join(absent)
                raise RunError(
                    f"All sites must be there at the start, and these are not: {missing}."
                )
            time.sleep(0.5)

    def absent(self) -> Collection[str]:
        return [site for site, node in self._nodes().items() if node == _NOBODY]

    def assign(self, rows: Mapping[str, int], apart: bool) -> Assignment:
        nodes = self._nodes()
        return [(nodes[name], [name]) for name in rows]

    def _nodes(self) -> dict[str, int]:
        """By the name under which each key is registered, so that no site can pass for another."""
        nodes = {node.name: node.node_id for node in self.grid.get_nodes()}
        return {site: nodes.get(file_name(site), _NOBODY) for site in self.sites}


def simulated_nodes(grid: Grid) -> list[int]:
    """All of them, once they have joined. Any one knows how many there will be."""
    deadline, expected = time.monotonic() + START_UP_SECONDS, None
    while time.monotonic() < deadline:
        nodes = sorted(grid.get_node_ids())
        if nodes and len(nodes) >= (expected := expected or _expected_nodes(grid, nodes[0])):
            return nodes
        time.sleep(0.05)
    raise RunError(f"Only {len(nodes)} of {expected or 'the'} nodes connected in time.")


def _expected_nodes(grid: Grid, node: int) -> int:
    question = Message(RecordDict(), node, "query.identify")
    ((_, reply),) = exchange(grid, [question], Pace.of_simulation(1, 1), START_UP_SECONDS)
    if reply is None or reply.has_error():
        raise RunError(f"A node did not start: {reply.error.reason if reply else 'no reply'}")
    if not (count := int(str(reply.content.config_records["node"]["num-partitions"]))):
        raise UserError(
            "Simulated nodes need partition-id and num-partitions. Real sites need the setting "
            "sites=A,B,C."
        )
    return count
