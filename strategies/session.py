"""What every phase of a run on the server shares, and the models that pass between them."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from bise_pruning.graph.structure import Plan, Structure
from fl_debias.base import storage
from fl_debias.folders.checkpoints import Checkpoint, Checkpoints
from fl_debias.folders.metrics_log import MetricsLog
from fl_debias.models.build import build_model
from fl_debias.models.split import SplitModel
from fl_debias.protocol.releases import Estimate, Release
from strategies.federation.federation import Federation
from strategies.phases.private.budget import noise_for

log = logging.getLogger("flwr.fl_debias")


@dataclass(frozen=True)
class Made:
    """A stage's model."""

    model: SplitModel
    plan: Plan = field(default_factory=dict)  # what pruning cut from the architecture
    found: tuple[Structure, Tensor] | None = None  # the search's mask, and what it is a mask of
    freedom: Tensor | None = None  # of a linear head: its effective weights for each question


class Session:
    # From start-up on:
    members: list[str]  # the clients that train, largest first
    late: list[str]
    held_out: list[str]  # they have only test rows, which are scored apart
    counts: Tensor  # the members' training rows, by label and the bias that BISE works with
    debiasers: list[str]  # the members behind those counts
    operator: "Session | None" = None  # where BISE is central: the same run, with one client

    def __init__(self, federation: Federation, on_progress: Callable[[], None]) -> None:
        self.federation, self.config, self.folder = federation, federation.config, federation.folder
        board = self.folder.path / "tensorboard" if self.config.tensorboard else None
        self.metrics = MetricsLog(self.folder.metrics_file, board)
        self.versions: dict[str, int] = {}  # of each client's private state, after training
        self.debiases = self.config.debiases  # or later, once the site is found to be a shortcut
        self.made: dict[str, Made] = {}
        self._on_progress, self._last_logged = on_progress, 0.0

    def initial_model(self) -> SplitModel:
        return build_model(self.config.model, self.federation.schema, self.config.seed)

    def release(
        self,
        request: Release,
        purpose: str,
        what: str,
        clients: Sequence[str] | None = None,
        quorum: float | None = None,
        share: float = 1.0,
    ) -> Estimate:
        """The sum over the clients that train, or over `clients`.

        Under an epsilon it has the noise that a `share` of one of the purpose's releases pays for.
        """
        if self.config.privacy.is_private:
            noise = noise_for(self.config, purpose, request.sampling, share)
            request = replace(request, noise=noise)
        asked = self.members if clients is None else clients
        return self.federation.estimate(request, asked, what, quorum)

    def run_rounds(
        self,
        name: str,
        rounds: int,
        start: Checkpoint,
        advance: Callable[[Checkpoint, str], dict[str, float]],
    ) -> Checkpoint:
        """Do the rounds that are still to do, and checkpoint each.

        `advance` changes the checkpoint by its round, and returns the round's metrics. It is
        also given the round's name, for messages. It may end the phase with the note `is_last`.
        """
        checkpoints = Checkpoints(self.folder.checkpoints / name)
        now, before = checkpoints.latest() or start, self._costs()
        while now.round < rounds and not now.notes.get("is_last"):
            self.show_progress(name, now.round, rounds)
            now.round += 1
            metrics = advance(now, f"Round {now.round} of '{name}'")
            # From here to here, so that the rounds add up to the phase, checkpoints included.
            costs = self._costs()
            self.metrics.record(name, now.round, metrics | {k: costs[k] - before[k] for k in costs})
            self.metrics.write()
            checkpoints.save(now)
            before = costs
        self.show_progress(name, rounds, rounds)
        return now

    def show_progress(self, phase: str, done: int, total: int) -> None:
        progress = {"phase": phase, "done": done, "total": total}
        storage.write_json(self.folder.progress_file, progress, durable=False)
        self._on_progress()
        if done == total or time.monotonic() - self._last_logged > 2:
            self._last_logged = time.monotonic()
            log.info("%s: %d of %d", phase, done, total)

    def _costs(self) -> dict[str, float]:
        return {
            "seconds": time.perf_counter(),
            "server_serialisation_seconds": self.federation.transport.serialisation_seconds,
            "bytes": self.federation.bytes_sent,
        }
