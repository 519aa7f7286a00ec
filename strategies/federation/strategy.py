"""The Flower strategy that carries every exchange: one order out, and one sum back."""

import logging
import time
from collections.abc import Iterable, Sequence

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fl_debias.protocol.envelopes import Failure, Reply
from fl_debias.protocol.requests import Category
from fl_debias.protocol.wire import from_records, to_arrays
from strategies.federation.tally import Tally

Assignment = Sequence[tuple[int, list[str]]]  # each message's node, and the clients it is about


class FedSum(Strategy):
    """It adds and never averages: each client has already weighted its own part."""

    def __init__(self, assignment: Assignment, category: Category, tally: Tally) -> None:
        self.assignment, self.category, self.tally = assignment, category, tally
        self.reading_seconds = 0.0

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        def content(clients: list[str]) -> RecordDict:
            names = ConfigRecord({"names": clients})
            return RecordDict({"arrays": arrays, "config": config, "clients": names})

        return [Message(content(clients), node, self.category) for node, clients in self.assignment]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """`replies` come one for each message, in the order of the messages."""
        for (_, clients), message in zip(self.assignment, replies, strict=True):
            started, reply = time.perf_counter(), _open(message)
            self.reading_seconds += time.perf_counter() - started
            self.tally.take(clients, reply)
        return to_arrays(self.tally.total), MetricRecord({"clients": len(self.tally.heard)})

    # Scores are sums like any other.
    configure_evaluate = configure_train

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        return self.aggregate_train(server_round, replies)[1]

    def summary(self) -> None:
        logging.getLogger("flwr").info("%s: %d messages", self.tally.what, len(self.assignment))


def _open(message: Message) -> Reply | Failure:
    if message.has_error():
        reason = str(message.error.reason)
        if "OutOfMemoryError" in reason or "ActorDiedError" in reason:
            return Failure("its worker died, as from lack of memory. Lower workers, and resume.")
        return Failure(reason)
    try:
        return from_records(Reply, message.content)
    except (KeyError, ValueError, TypeError, EOFError):
        return Failure("its reply cannot be read.")
