"""Which stage to use, judged on validation data alone. docs/report.md states the rules."""

from typing import Literal

import torch
from torch import Tensor

from bise_pruning.samples.weights import GroupWeights, against_labels
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.scores.counts import accuracy, weighted_accuracy

Goal = Literal["balanced", "worst-group", "accuracy"]
MEASURES = {
    "balanced": "balanced_accuracy",
    "worst-group": "worst_group_accuracy",
    "accuracy": "accuracy",
}
TRUSTED_ROWS = 30
_STRONG_SHORTCUT = 0.2  # at most this share of the training rows goes against it
_BROKEN = 0.1  # a loss of plain accuracy
_OWN_GROUP, _SMALLEST_POOL = 10, 5


def choose(validation: Tensors, training: Tensor | None, goal: Goal) -> Json:
    """`validation` has each stage's hits and rows by group, in order.

    `training` has the rows by group. It is None where no bias labels may be used.
    """
    names, rows = list(validation), next(iter(validation.values()))[1]
    choice: Json = {"goal": goal, "stage": names[-1]}
    if len(names) == 1:
        return choice | {"rule": "only"}
    if not all(own[1].any() for own in validation.values()):
        return choice | {"rule": "no-validation"}
    if training is None:
        if goal != "accuracy":
            return choice | {"rule": "no-bias-labels"}
        training = torch.ones_like(rows)

    weights = GroupWeights.of_any(training)
    scores = {name: _score(own, weights, goal) for name, own in validation.items()}
    choice["scores"] = {name: score[0] for name, score in scores.items()}
    few = None if goal == "accuracy" else _too_few_against(rows, training, weights)
    if few is not None:
        plain = {name: accuracy(own) or 0 for name, own in validation.items()}
        sound = [
            name
            for name in names
            if scores[name] >= scores[names[0]] or plain[name] >= plain[names[0]] - _BROKEN
        ]
        return choice | {"stage": sound[-1], "rule": "last-sound", "rows": few}
    fewest = rows.sum() if goal == "accuracy" else rows[training > 0].min()
    best = max(names, key=scores.__getitem__)
    return choice | {"stage": best, "rule": "highest", "rows": int(fewest)}


def conflicting_rows(rows: Tensor, weights: GroupWeights) -> list[int]:
    """For each bias, how many of these go against it."""
    return [int(against_labels(rows, at)[own].sum()) for at, own in enumerate(weights.conflicts)]


def _too_few_against(rows: Tensor, training: Tensor, weights: GroupWeights) -> int | None:
    """The validation rows against a strong shortcut, if they are too few to show its harm."""
    both = zip(conflicting_rows(rows, weights), conflicting_rows(training, weights), strict=True)
    rare = _STRONG_SHORTCUT * int(training.sum())
    return min((n for n, trained in both if n < TRUSTED_ROWS and trained <= rare), default=None)


def _score(hits: Tensor, weights: GroupWeights, goal: Goal) -> tuple[float, float]:
    """For the goal, and then to break a tie."""
    balanced = weighted_accuracy(hits, weights) or 0
    if goal == "worst-group":
        small = hits[1] < _OWN_GROUP
        groups, pool = hits[:, ~small], hits[:, small].sum(1, keepdim=True)
        if pool[1] >= _SMALLEST_POOL or small.all():
            groups = torch.cat([groups, pool], 1)
        return float((groups[0].double() / groups[1]).min()), balanced
    return (accuracy(hits) or 0 if goal == "accuracy" else balanced), balanced
