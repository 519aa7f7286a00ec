"""The clients of a run by stable name, and the rule for when enough of them have replied."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict

from flwr.app import Message
from flwr.serverapp import Grid

from fl_debias.base.errors import RunError, UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Schema
from fl_debias.folders.run import RunFolder
from fl_debias.protocol.wire import BAD_DATA, Packer, Packet, unpack
from strategies.checks import BadReply, require_description
from strategies.nodes import connected_sites
from strategies.transport import Courier, Pace

Check = Callable[[str, Packet], None]
Replies = Iterator[tuple[str, Packet]]
log = logging.getLogger("flwr")
_NOBODY = 0


class Federation:
    def __init__(self, grid: Grid, nodes: dict[str, int], folder: RunFolder, workers: int) -> None:
        self.grid, self.nodes, self.folder, self.config = grid, nodes, folder, folder.config()
        sites = len(self.config.sites)
        pace = Pace.of_sites(sites) if sites else Pace.of_simulation(len(nodes), workers)
        self._courier = Courier(grid, pace, self.config.timeout)
        self.bytes_sent = 0  # of tensors, both ways
        self.serialisation_seconds = 0.0  # the server's own
        self.brief(None)

    def brief(self, schema: Schema | None) -> None:
        """Every message carries the settings, so that a restarted client needs no catching up."""
        briefing: Json = {
            "config": self.config.model_dump(mode="json", exclude={"coordinator"}),
            "schema": schema and asdict(schema),
        }
        if self.config.is_deployed:
            briefing |= {"identity": self.folder.identity(), "edition": self.folder.editions()}
        else:
            briefing["state_root"] = str(self.folder.clients)
        self._briefing = json.dumps(briefing)

    def introduce(self, quorum: float | None) -> dict[str, Json]:
        """Learn each simulated node's name. Returns the clients' descriptions of their data."""

        def check(asked: str, reply: Packet) -> None:
            require_description(reply)
            if self.config.sites and reply.fields["name"] != asked:
                raise BadReply(f"its node config calls it '{reply.fields['name']}'.")

        requests = dict.fromkeys(self.config.sites or self.nodes, Packet())
        replies = list(self.ask("query.describe", requests, "Start-up", check, quorum))
        self.nodes = {reply.fields["name"]: self.nodes[node] for node, reply in replies}
        return {reply.fields["name"]: reply.fields["description"] for _, reply in replies}

    def messages(self, route: str, requests: Mapping[str, Packet]) -> list[Message]:
        if self.config.sites:
            self.nodes = connected_sites(self.grid, self.config.sites)
        packer, messages, started = Packer(), [], time.perf_counter()
        for name, request in requests.items():
            briefed = Packet(request.fields | {"briefing": self._briefing}, request.sections)
            messages.append(Message(packer.pack(briefed), self.nodes.get(name, _NOBODY), route))
            self.bytes_sent += request.size if name in self.nodes else 0
        self.serialisation_seconds += time.perf_counter() - started
        return messages

    def send(self, messages: Iterable[Message]) -> Iterator[Message]:
        return self._courier.deliver(list(messages))

    def accept(
        self,
        asked: list[str],
        replies: Iterable[Message],
        what: str,
        check: Check | None = None,
        quorum: float | None = None,
    ) -> Replies:
        """The usable replies. Raises as soon as too few of them can still come."""
        share = self.config.quorum if quorum is None else quorum
        needed = math.ceil(round(share * len(asked), 6))
        causes: dict[str, str] = {}
        for name, reply in zip(asked, replies, strict=True):
            try:
                started, packet = time.perf_counter(), _open(reply)
                self.serialisation_seconds += time.perf_counter() - started
                self.bytes_sent += packet.size
                if check:
                    check(name, packet)
            except BadReply as cause:
                log.warning("%s: client '%s' is left out: %s", what, name, cause)
                causes[name] = str(cause)
                if len(asked) - len(causes) < needed:
                    last = " ".join(f"Client '{n}': {c}" for n, c in list(causes.items())[-3:])
                    if reply.has_error() and reply.error.code == BAD_DATA:
                        raise UserError(last) from None
                    raise RunError(
                        f"{what} has too few replies ({needed} of {len(asked)} are needed). {last}"
                    ) from None
            else:
                yield name, packet
        if causes:
            self.folder.record_absences(what, causes)

    def ask(
        self,
        route: str,
        requests: Mapping[str, Packet],
        what: str,
        check: Check | None = None,
        quorum: float | None = None,
    ) -> Replies:
        replies = self.send(self.messages(route, requests))
        return self.accept(list(requests), replies, what, check, quorum)


def _open(reply: Message) -> Packet:
    if reply.has_error():
        reason = str(reply.error.reason)
        if "OutOfMemoryError" in reason or "ActorDiedError" in reason:
            raise BadReply("its worker died, as from lack of memory. Lower workers, and resume.")
        raise BadReply(reason[:2000])
    try:
        return unpack(reply.content)
    except (KeyError, ValueError, TypeError, EOFError) as error:
        raise BadReply("its reply cannot be read.") from error
