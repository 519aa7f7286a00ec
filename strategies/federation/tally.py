"""The replies to one request: who gave a usable one, and whether those are enough."""

import logging
import math
from collections.abc import Callable, Sequence

import torch

from fl_debias.base.errors import RunError, UserError
from fl_debias.base.tensors import Tensors
from fl_debias.protocol.envelopes import Failure, Reply
from fl_debias.protocol.requests import BadReply

log = logging.getLogger("flwr.fl_debias")


def needed(quorum: float, asked: int) -> int:
    return math.ceil(round(quorum * asked, 6))


class Tally:
    def __init__(
        self, what: str, asked: int, quorum: float, accept: Callable[[list[str], Reply], Tensors]
    ) -> None:
        """`accept` checks a reply for those clients, and returns what of it is to be added."""
        self.what, self.asked, self.accept = what, asked, accept
        self.needed = needed(quorum, asked)
        self.heard: list[str] = []
        self.causes: dict[str, str] = {}
        self.total: Tensors = {}

    def take(self, clients: Sequence[str], reply: Reply | Failure) -> None:
        """Raises as soon as too few usable replies can still come."""
        if isinstance(reply, Failure):
            reply = Reply(dict.fromkeys(clients, reply))
        failures = {name: reply.failures[name] for name in clients if name in reply.failures}
        if senders := [name for name in clients if name not in failures]:
            try:
                for key, words in self.accept(senders, reply).items():
                    self.total.setdefault(key, torch.zeros_like(words)).add_(words)
                self.heard += senders
            except BadReply as cause:
                failures |= dict.fromkeys(senders, Failure(str(cause)))
        for name, failure in failures.items():
            self._leave_out(name, failure)

    def _leave_out(self, name: str, failure: Failure) -> None:
        self.causes[name] = failure.cause[:2000]
        log.warning("%s: client '%s' is left out: %s", self.what, name, self.causes[name])
        if self.asked - len(self.causes) < self.needed:
            last = " ".join(f"Client '{n}': {c}" for n, c in list(self.causes.items())[-3:])
            if failure.is_bad_data:
                raise UserError(last)
            needed = f"{self.needed} of {self.asked} are needed"
            raise RunError(f"{self.what} has too few replies ({needed}). {last}")
