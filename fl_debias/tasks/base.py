"""A kind of target, as the clients have agreed on it, and its metrics.

A metric adds: `statistics` gives its terms for each row, they are summed by group over all the
clients, and `figures` makes the result from those sums.
"""

import statistics
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from bise_pruning.samples.targets import Target
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors


class Measure(NamedTuple):
    title: str
    form: str = "{:.1%}"

    def show(self, value: float | None) -> str:
        return "-" if value is None else self.form.format(value)


class Task(Target):
    """Its loss, codes and hits are those of a `Target`, on labels that `encode` gave."""

    reads: ClassVar[str]  # what its columns hold: "names", "flags" or "numbers"
    # Its `statistics`, each with the size to which a term is cut under an epsilon.
    bounds: ClassVar[dict[str, float]] = {}
    # How its `figures` are shown, and which of them each goal aims at.
    measures: ClassVar[dict[str, Measure]] = {
        "accuracy": Measure("overall accuracy"),
        "balanced_accuracy": Measure("balanced accuracy"),
        "worst_group_accuracy": Measure("worst-group accuracy"),
    }
    goals: ClassVar[dict[str, str]] = {
        "balanced": "balanced_accuracy",
        "worst-group": "worst_group_accuracy",
        "accuracy": "accuracy",
    }

    def __init__(self, names: list[str], agreed: Json) -> None:
        """`names` are the classes, the labels, or the number's column."""
        self.names, self.agreed = names, agreed

    @property
    def outputs(self) -> int:
        return len(self.names)

    @property
    def code_names(self) -> list[str]:
        """Along the first axis of a table of groups."""
        return self.names

    @property
    def purpose(self) -> str:
        """It ends the sentence "The model predicts"."""
        return ", ".join(self.names)

    def encode(self, values: Tensor) -> Tensor:
        """From [rows, columns] in the user's unit to the labels that a model is fitted to."""
        return values.float()

    def values(self, outputs: Tensor) -> Tensor:
        """[rows, outputs] as a user gets them: probabilities, or numbers in the user's unit."""
        return outputs

    def answers(self, outputs: Tensor) -> Tensor:
        return self.values(outputs)

    def statistics(self, outputs: Tensor, labels: Tensor) -> Tensors:
        """[rows, answers] under each name in `bounds`. Hits and rows are always counted."""
        return {}

    def figures(self, sums: Tensors) -> Json:
        """`sums` has "hits", "rows", the statistics, and perhaps "predicted": each [codes, ...]."""
        hits, rows = (self.tables(sums[name]) for name in ("hits", "rows"))
        each = [over_groups(*own) for own in zip(hits, rows, strict=True)]
        return {key: mean(own[at] for own in each) for at, key in enumerate(Task.measures)}

    def merits(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """[rows, answers]: what the choice of a stage wants high."""
        return self.hits(outputs, labels).float()

    def summed_merits(self, sums: Tensors) -> tuple[Tensor, Tensor]:
        """Their sum by group, and that of their squares."""
        return sums["hits"], sums["hits"]

    def from_merit(self, merit: float) -> float:
        """A mean merit, as the figure that `goals` names."""
        return merit

    def lead(self, sums: Tensors, noise: float) -> tuple[float, float]:
        """By how much the model beats any constant answer, and the variance of that by chance.

        `noise` is the standard deviation of that in each count.
        """
        lead = variance = 0.0
        for hits, rows in zip(*(self.tables(sums[k]) for k in ("hits", "rows")), strict=True):
            noises = noise**2 * (rows > 0).reshape(len(rows), -1).sum(1)
            hits, rows = (own.reshape(len(own), -1).sum(1).double() for own in (hits, rows))
            if (present := rows > 0).sum() > 1:
                lead += float((hits / rows)[present].sum()) - 1
                by_chance = (1 - 1 / present.sum()) / present.sum() / rows
                variance += float((by_chance + noises / rows**2)[present].sum())
        return lead, variance * len(self.tables(sums["rows"]))  # the answers may go together

    def explained(self, sums: Tensors) -> Json:
        """Without questions: the figures of an attribute alone, from sums as [codes, values]."""
        return {}

    # Probabilities are those of yes-or-no questions. They are calibrated, ranked and cut.

    @property
    def questions(self) -> list[str]:
        return []

    @property
    def is_yes_or_no(self) -> bool:
        """Whether each question is answered on its own, by a threshold."""
        return False

    def scores(self, outputs: Tensor) -> Tensor:
        """[rows, questions]: the log-odds of yes."""
        return outputs[:, :0]

    def from_scores(self, scores: Tensor) -> Tensor:
        """The outputs that have these scores."""
        return scores

    def truths(self, labels: Tensor) -> Tensor:
        """[rows, questions]: 1, 0, or -1 where not known."""
        return torch.zeros(len(labels), 0, dtype=torch.long)

    def by_question(self, counts: Tensor) -> Tensor:
        """From rows by code, [codes, ...], to those by truth, [questions, 2, ...]."""
        return counts.new_zeros(0, 2, *counts.shape[1:])


OF_RISKS = {
    "auc": Measure("AUC", "{:.3f}"),
    "flagged": Measure("flagged"),
    "sensitivity": Measure("sensitivity"),
    "specificity": Measure("specificity"),
    "positive_predictive_value": Measure("PPV"),
    "negative_predictive_value": Measure("NPV"),
    "f1": Measure("F1"),
    "predicted_rate": Measure("predicted risk"),
    "observed_rate": Measure("observed"),
    "calibration_error": Measure("calibration error"),
}


def share(part: Tensor, whole: Tensor) -> float | None:
    return float(part.double().sum() / whole.sum()) if whole.sum() > 0 else None


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def over_groups(merits: Tensor, rows: Tensor) -> tuple[float | None, ...]:
    """The mean of all rows, the mean of the groups that have rows, and the lowest of those."""
    if not len(each := (merits.double() / rows)[rows > 0]):
        return None, None, None
    return share(merits, rows), float(each.mean()), float(each.min())


def yes_or_no(hits: Tensor, rows: Tensor) -> Json:
    """From [2, ...]: of the negative rows, and of the positive ones."""
    hits, rows = (own.reshape(2, -1).sum(1) for own in (hits, rows))
    given = hits + (rows - hits).flip(0)
    return {
        "rows_by_class": rows.tolist(),
        "flagged": share(given[1], rows),
        "sensitivity": share(hits[1], rows[1]),
        "specificity": share(hits[0], rows[0]),
        "positive_predictive_value": share(hits[1], given[1]),
        "negative_predictive_value": share(hits[0], given[0]),
        "f1": share(2 * hits[1], given[1] + rows[1]),
    }
