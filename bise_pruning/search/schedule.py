"""The schedule of the mask search. Its gradients come from a data set, or from a federation."""

from collections.abc import Iterator
from typing import Protocol

from bise_pruning.graph.structure import Structure
from bise_pruning.search.budget import Budget
from bise_pruning.search.masks import Masks


class Source(Protocol):
    """Whoever holds the data. A round is a step or an epoch, as the schedule has it."""

    masks: Masks
    structure: Structure

    def train_probes(self, round_: int) -> None:
        """Train the probes while the masks stand still."""

    def gradient(self, round_: int) -> float:
        """Leave one batch's gradients on the masks and probes, and return its loss."""

    def epoch(self, round_: int) -> float:
        """Step the masks and probes through all the data, and return the mean loss."""

    def validate(self, round_: int) -> float:
        """The current masks' group-weighted accuracy on validation data."""


def search_round(source: Source, round_: int) -> dict[str, float]:
    """Advance the source's masks by one round, and return its metrics."""
    masks, settings = source.masks, source.masks.settings
    budget = Budget(source.structure, settings)
    if round_ == 1:
        budget.require_reachable()
    if settings.trains_probes(round_):
        source.train_probes(round_)
    if settings.schedule == "epochs":
        loss = source.epoch(round_)
    else:
        loss = source.gradient(round_)
        masks.step(settings.steps)
    budget.steer(masks, round_)
    kept = float(source.structure.mask(masks.logits.detach()).float().mean())
    metrics = {"loss": loss, "tau": settings.tau(round_), "kept": kept}
    if settings.validates(round_):
        # Only masks that are within the budget compete.
        searched = masks.logits.data
        masks.logits.data = budget.settled(searched)
        metrics["validation_accuracy"] = score = source.validate(round_)
        masks.keep_if_best(score)
        masks.logits.data = searched
    return metrics


def search(source: Source) -> Iterator[tuple[int, dict[str, float]]]:
    """Each round's number and metrics. Afterwards `source.masks.chosen` holds the result."""
    for round_ in range(1, source.masks.settings.rounds + 1):
        yield round_, search_round(source, round_)
