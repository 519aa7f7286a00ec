"""What `extract` returns."""

from dataclasses import dataclass
from os import PathLike

from torch import Tensor, nn

from bise_pruning import storage
from bise_pruning.graph.structure import Plan
from bise_pruning.samples.accuracy import Accuracy


@dataclass(frozen=True)
class Extraction:
    model: nn.Module  # the result: fine-tuned if that was asked for, else `pruned`
    pruned: nn.Module  # every weight in it is one of the original's
    masks: dict[str, Tensor]  # group -> which units stay
    left_whole: dict[str, str]  # layer -> why it could not be pruned
    plan: Plan
    parameters: tuple[int, int]  # before, after
    macs: tuple[int, int]
    samples_processed: int  # by the search
    accuracy: tuple[Accuracy, Accuracy]  # of the original, and of `model`; for a number, errors
    scored_on: str  # "held-out", "validation" or "training"
    gained: bool  # towards the goal, by more than the standard error

    @property
    def sparsity(self) -> float:
        return 1 - self.parameters[1] / self.parameters[0]

    def save(self, path: str | PathLike[str]) -> None:
        """Write `model` for `bise_pruning.load`."""
        storage.save(self.model, self.plan, path)

    def table(self) -> str:
        """Accuracy or error in each group, before and after."""
        rows: list[tuple[str, ...]] = [
            ("label, bias", f"{self.scored_on} samples", "before", "after")
        ]
        for group, size in self.accuracy[0].sizes.items():
            scores = (own.form.format(own.groups[group]) for own in self.accuracy)
            rows.append((", ".join(map(str, group)), f"{size:,}", *scores))
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{a:<{width}}{b:>20}{c:>10}{d:>10}" for a, b, c, d in rows)

    def __repr__(self) -> str:
        before, after = self.accuracy
        change = f"{before.form} -> {after.form}".format
        return (
            f"Extraction({self.sparsity:.0%} fewer parameters, "
            f"{1 - self.macs[1] / max(1, self.macs[0]):.0%} fewer MACs, "
            f"{len(self.left_whole)} layers left whole; on {self.scored_on} data, "
            f"balanced {before.name} {change(before.balanced, after.balanced)}, "
            f"worst group {change(before.worst, after.worst)}"
            f"{'' if self.gained else '; nothing was gained'})"
        )
