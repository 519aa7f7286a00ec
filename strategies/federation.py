"""The clients of a run by stable name, and the rule for when enough of them have replied."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from flwr.app import Error, Message
from flwr.serverapp import Grid

from fl_debias.config.model import Config
from fl_debias.data.dataset import Schema
from fl_debias.errors import RunError
from fl_debias.storage import Json
from fl_debias.wire import Packer, Packet, unpack
from strategies.checks import BadReply
from strategies.transport import exchange

Check = Callable[[str, Packet], None]
Replies = Iterator[tuple[str, Packet]]
log = logging.getLogger("flwr")


class Federation:
    def __init__(self, grid: Grid, nodes: list[int], config: Config, state_root: Path) -> None:
        self.grid, self.config, self.state_root = grid, config, state_root
        self.nodes = {f"node {position}": node for position, node in enumerate(nodes)}
        self.bytes_sent = 0  # of tensors, both ways
        self.brief(None)

    def brief(self, schema: Schema | None) -> None:
        """Every message carries the settings, so that a restarted client needs no catching up."""
        self._briefing = json.dumps(
            {
                "config": self.config.model_dump(mode="json"),
                "schema": schema and asdict(schema),
                "state_root": str(self.state_root),
            }
        )

    def introduce(self) -> dict[str, Json]:
        """Learn each node's name. Returns the clients' descriptions of their data."""
        requests = dict.fromkeys(self.nodes, Packet())
        replies = list(self.ask("query.describe", requests, "Start-up", quorum=1))
        self.nodes = {reply.fields["name"]: self.nodes[node] for node, reply in replies}
        return {reply.fields["name"]: reply.fields["description"] for _, reply in replies}

    def messages(self, route: str, requests: Mapping[str, Packet]) -> list[Message]:
        packer, messages = Packer(), []
        for name, request in requests.items():
            briefed = Packet(request.fields | {"briefing": self._briefing}, request.sections)
            messages.append(Message(packer.pack(briefed), self.nodes[name], route))
            self.bytes_sent += request.size
        return messages

    def send(self, messages: Iterable[Message]) -> Iterator[Message]:
        """A reply to each message, in order; an error stands in for one that did not come."""
        window = max(32, 4 * (self.config.workers or 0))
        for message, reply in exchange(self.grid, messages, window, self.config.timeout):
            late = Error(0, f"no reply within {self.config.timeout} s.")
            yield reply or Message(late, reply_to=message)

    def accept(
        self,
        asked: list[str],
        replies: Iterable[Message],
        what: str,
        check: Check | None = None,
        quorum: float | None = None,
    ) -> Replies:
        """The usable replies. Raises as soon as too few of them can still come."""
        needed = math.ceil(round((quorum or self.config.quorum) * len(asked), 6))
        failures = []
        for name, reply in zip(asked, replies, strict=True):
            try:
                packet = _open(reply)
                self.bytes_sent += packet.size
                if check:
                    check(name, packet)
            except BadReply as cause:
                log.warning("%s: client '%s' is left out: %s", what, name, cause)
                failures.append(f"Client '{name}': {cause}")
                if len(asked) - len(failures) < needed:
                    raise RunError(
                        f"{what} has too few replies ({needed} of {len(asked)} are needed). "
                        + " ".join(failures[-3:])
                    ) from None
            else:
                yield name, packet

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
        raise BadReply(reply.error.reason)
    try:
        return unpack(reply.content)
    except (KeyError, ValueError, TypeError, EOFError) as error:
        raise BadReply("its reply cannot be read.") from error
