"""The mask search, and the baselines that prune as much by other rules.

With the sampled schedule a round is one step of the central search: clients send the gradient
of their part of the batch, and the server takes the step. No client's masks can drift towards
its own labels, which is what keeps the search stable. With the epochs schedule each client
makes a pass of its own, and the server averages the masks.
"""

import hashlib
from collections.abc import Callable
from typing import TypeVar

import safetensors.torch
import torch
from torch import Tensor

from bise_pruning.graph.analysis import find_structure
from bise_pruning.graph.structure import Structure
from bise_pruning.graph.surgery import remove
from bise_pruning.search.baselines import magnitude_mask, random_mask
from bise_pruning.search.budget import Budget
from bise_pruning.search.masks import Masks
from bise_pruning.search.schedule import search_round
from fl_debias.base import seeds
from fl_debias.base.tensors import snapshot
from fl_debias.debiasing.stages import PRUNED, Stage
from fl_debias.folders.checkpoints import Checkpoint
from fl_debias.models.build import example_inputs
from fl_debias.models.split import SplitModel
from fl_debias.protocol.requests import Request
from fl_debias.protocol.search import (
    MaskEpoch,
    MaskGradient,
    MaskSaliency,
    TrainProbes,
    ValidateMasks,
)
from fl_debias.protocol.sums import S
from strategies.session import Made, Session

_BEST = "best-logits"
R = TypeVar("R")


def prune(
    session: Session, stage: Stage, start: Made, source: "type[FederatedSource] | None" = None
) -> Made:
    structure = find_structure(start.model, example_inputs(session.federation.schema), "head")
    sizes, features = session.counts.shape[1:], start.model.head.in_features
    masks = Masks(structure.units, features, sizes, session.config.bise)
    mask = (source or FederatedSource)(session, start.model, structure, masks).search()
    pruning = {"kept": structure.kept(mask), "left_whole": structure.left_whole}
    session.folder.write_result("pruning", pruning)
    return _removed(session, start, structure, mask)


def prune_at_random(session: Session, stage: Stage, start: Made) -> Made:
    structure, like = _found(session)
    with seeds.seeded(session.config.seed, "server", stage.name):
        return _removed(session, start, structure, random_mask(structure, like))


def prune_by_magnitude(session: Session, stage: Stage, start: Made) -> Made:
    structure, like = _found(session)
    return _removed(session, start, structure, magnitude_mask(structure, like, start.model))


class FederatedSource:
    """The clients, as the search's source of gradients."""

    def __init__(
        self, session: Session, model: SplitModel, structure: Structure, masks: Masks
    ) -> None:
        self.session, self.structure, self.masks = session, structure, masks
        self._frozen = snapshot(model)
        content = safetensors.torch.save(self._frozen) + repr(structure).encode()
        self._digest = hashlib.sha256(content).hexdigest()[:16]
        self._holders: list[str] = []  # who has the frozen model on disk

    def search(self) -> Tensor:
        masks = self.masks

        def advance(now: Checkpoint, what: str) -> dict[str, float]:
            masks.load_state_dict(now.state, strict=False)
            masks.best = (now.notes["best"], now.state[_BEST]) if _BEST in now.state else None
            metrics, now.state = search_round(self, now.round), snapshot(masks)
            if masks.best:
                now.notes["best"], now.state[_BEST] = masks.best
            return metrics

        start = Checkpoint(0, snapshot(masks))
        state = self.session.run_rounds("search", masks.settings.rounds, start, advance).state
        return self.structure.mask(state.get(_BEST, state["logits"]))

    def train_probes(self, round_: int) -> None:
        probes = [name for name in self.masks.state_dict() if name.startswith("probe")]
        sums = self._total(TrainProbes, round_, wanted=probes)
        self.masks.load_state_dict(sums.mean(self.masks.state_dict()), strict=False)

    def gradient(self, round_: int) -> float:
        learnt = dict(self.masks.named_parameters())
        sums = self._total(MaskGradient, round_, wanted=list(learnt))
        for name, gradient in sums.mean(self.masks.state_dict()).items():
            learnt[name].grad = gradient
        return sums.loss / sums.share

    def epoch(self, round_: int) -> float:
        sums = self._total(MaskEpoch, round_, wanted=list(self.masks.state_dict()))
        self.masks.load_state_dict(sums.mean(self.masks.state_dict()))
        return sums.loss / sums.share

    def validate(self, round_: int) -> float:
        sums = self._total(ValidateMasks, round_)
        return sums.hits / sums.total if sums.total else 0.0

    def _total(self, kind: Callable[..., Request[S]], round_: int, **own: list[str]) -> S:
        return self.total(self.request(kind, round_, **own), round_)

    def request(self, kind: Callable[..., R], round_: int, **own: list[str]) -> R:
        session, federation = self.session, self.session.federation
        # A client that failed to answer may have lost the model, so it goes out again.
        lacking = set(session.debiasers).difference(self._holders)
        is_needed = lacking and lacking.difference(federation.transport.absent())
        frozen = (self._frozen, self.structure) if is_needed else ({}, None)
        return kind(round_, snapshot(self.masks), session.counts, self._digest, *frozen, **own)

    def total(self, request: Request[S], round_: int) -> S:
        session, what = self.session, f"Round {round_} of 'search'"
        sums, self._holders = session.federation.total(request, session.debiasers, what)
        return sums


class BySaliency(FederatedSource):
    """For a backbone. Gates would be learnt on a network that is not yet mended."""

    def search(self) -> Tensor:
        def advance(now: Checkpoint, what: str) -> dict[str, float]:
            sums = self._total(MaskSaliency, now.round, wanted=["logits"])
            now.state["logits"] += sums.mean(now.state)["logits"]
            return {}

        settings, start = self.masks.settings, {"logits": torch.zeros(self.structure.units)}
        found = self.session.run_rounds("search", settings.steps, Checkpoint(0, start), advance)
        return Budget(self.structure, settings).best_for_the_cost(found.state["logits"])


def _found(session: Session) -> tuple[Structure, Tensor]:
    found = session.made[PRUNED.name].found
    assert found is not None
    return found


def _removed(session: Session, start: Made, structure: Structure, mask: Tensor) -> Made:
    pruned = remove(start.model, structure, mask, example_inputs(session.federation.schema))
    return Made(pruned, structure.plan(mask), (structure, mask))
