"""Wait for the nodes that a run needs."""

import time
from collections.abc import Callable, Sequence

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fl_debias.base.errors import RunError, UserError
from fl_debias.base.storage import file_name
from fl_debias.protocol.wire import unpack
from strategies.transport import Pace, exchange

START_UP_SECONDS = 300
REJOIN_SECONDS = 90  # Flower keeps a killed node out for up to a minute


def wait_for_nodes(grid: Grid, wanted: int | None) -> dict[str, int]:
    """Simulated nodes in order of partition id: `wanted` of them, or all there are."""
    deadline = time.monotonic() + START_UP_SECONDS
    partitions: dict[int, int] = {}
    while wanted is None or not partitions.keys() >= set(range(wanted)):
        if time.monotonic() > deadline:
            raise RunError(
                f"Only {len(partitions)} of {wanted or 'the'} clients connected in time."
            )
        strangers = set(grid.get_node_ids()) - set(partitions.values())
        messages = [Message(RecordDict(), node, "query.identify") for node in strangers]
        pace = Pace.of_simulation(len(messages) or 1, 2)
        for message, reply in exchange(grid, messages, pace, START_UP_SECONDS):
            if reply is None or reply.has_error():
                raise RunError(
                    f"A node did not start: {reply.error.reason if reply else 'no reply'}"
                )
            identity = unpack(reply.content).fields
            if None in identity.values():
                raise UserError(
                    "Simulated nodes need partition-id and num-partitions. Real sites need the "
                    "setting sites=A,B,C."
                )
            wanted = wanted or identity["num-partitions"]
            if wanted > identity["num-partitions"]:
                raise UserError(
                    f"The run needs {wanted} clients, but the federation has "
                    f"{identity['num-partitions']} nodes. Pass --federation-config "
                    f"'num-supernodes={wanted}' to flwr run."
                )
            partitions[identity["partition-id"]] = message.metadata.dst_node_id
        if not strangers:
            time.sleep(0.05)
    return {f"node {partition}": partitions[partition] for partition in range(wanted)}


def connected_sites(grid: Grid, sites: Sequence[str]) -> dict[str, int]:
    """By the name under which each key is registered, so that no site can pass for another."""
    nodes = {node.name: node.node_id for node in grid.get_nodes()}
    return {site: nodes[file_name(site)] for site in sites if file_name(site) in nodes}


def wait_for_sites(
    grid: Grid, sites: Sequence[str], may_lack_some: bool, show: Callable[[int], None]
) -> None:
    deadline = time.monotonic() + (REJOIN_SECONDS if may_lack_some else START_UP_SECONDS)
    while len(connected := connected_sites(grid, sites)) < len(sites):
        show(len(connected))
        if time.monotonic() > deadline:
            if may_lack_some:
                return
            missing = ", ".join(site for site in sites if site not in connected)
            raise RunError(f"All sites must be there at the start, and these are not: {missing}.")
        time.sleep(0.5)
