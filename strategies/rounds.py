"""A Flower strategy whose rounds are checkpointed, so that any phase can resume."""

import logging
import time
from abc import abstractmethod
from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fl_debias.base import seeds
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.folders.checkpoints import Checkpoint, Checkpoints
from fl_debias.protocol.wire import Packet, to_record, to_tensors
from strategies.federation import Replies
from strategies.session import Session


class RoundStrategy(Strategy):
    """Subclasses say what to ask of whom, and how the replies change `state` and `notes`."""

    route: str

    def __init__(self, session: Session, name: str, rounds: int, state: Tensors) -> None:
        self.session, self.config, self.name, self.rounds = session, session.config, name, rounds
        self.state = state
        self.notes: Json = {}
        self._asked: list[str] = []

    @abstractmethod
    def requests(self, round_: int) -> dict[str, Packet]: ...

    @abstractmethod
    def check(self, client: str, reply: Packet) -> None:
        """Raise BadReply to leave a reply out."""

    @abstractmethod
    def aggregate(self, round_: int, replies: Replies) -> dict[str, float]:
        """Update the state as the replies arrive, and return the round's metrics."""

    def run(self) -> Tensors:
        """Do the rounds that are still to do. Flower's own loop can only start at round 1."""
        session, federation, done = self.session, self.session.federation, 0
        checkpoints = Checkpoints(session.folder.checkpoints / self.name)
        if saved := checkpoints.latest():
            done, self.state, self.notes = saved.round, saved.state, saved.notes
        arrays, before = to_record(self.state), self._costs()
        for round_ in range(done + 1, self.rounds + 1):
            session.show_progress(self.name, round_ - 1, self.rounds)
            messages = self.configure_train(round_, arrays, ConfigRecord(), federation.grid)
            arrays, metrics = self.aggregate_train(round_, federation.send(messages))
            # From here to here, so that the rounds add up to the phase, checkpoints included.
            now = self._costs()
            costs, before = {key: now[key] - before[key] for key in now}, now
            session.metrics.record(self.name, round_, dict(metrics) | costs)
            session.metrics.write()
            checkpoints.save(Checkpoint(round_, self.state, self.notes))
        session.show_progress(self.name, self.rounds, self.rounds)
        return self.state

    def _costs(self) -> dict[str, float]:
        federation = self.session.federation
        return {
            "seconds": time.perf_counter(),
            "server_serialisation_seconds": federation.serialisation_seconds,
            "bytes": federation.bytes_sent,
        }

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.state = to_tensors(arrays)
        requests = self.requests(server_round)
        self._asked = list(requests)
        return self.session.federation.messages(self.route, requests)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """`replies` come one for each message, in the order of the messages."""
        what = f"Round {server_round} of '{self.name}'"
        usable = self.session.federation.accept(self._asked, replies, what, self.check)
        with seeds.seeded(self.config.seed, "server", server_round, self.name):
            metrics = self.aggregate(server_round, usable)
        return to_record(self.state), MetricRecord(dict(metrics))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Nothing: evaluation rides on the next training message, which saves an exchange."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        logging.getLogger("flwr").info("%s: %d rounds", self.name, self.rounds)
