"""Which stage to use. Test data has no say, and docs/report.md states the rules.

Evidence sets a later stage against the global model on the same rows. It is [8, ...groups], of the
sums of `terms`.
"""

from collections.abc import Callable, Collection
from typing import Literal, NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor

from fl_debias.base.tensors import Tensors
from fl_debias.tasks.base import Task

Goal = Literal["balanced", "worst-group", "accuracy"]
TERMS = 8
_CLEAR, _LIKELY = 2.0, 1.0  # standard errors
_MEMORISED = 0.97
_OWN_GROUP, _SMALLEST_POOL = 10, 5


class Choice(TypedDict):
    goal: Goal
    stage: str
    rule: str  # why; the verdict has each in words
    scores: NotRequired[dict[str, float]]  # for the goal, on validation data
    rows: NotRequired[int]  # that the evidence is worth
    more: NotRequired[list[float]]  # cross-fitted: the global model's figure, and the stage's


class Gain(NamedTuple):
    before: float
    after: float
    error: float

    @property
    def size(self) -> float:
        """In standard errors."""
        return (self.after - self.before) / self.error


def terms(weights: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """From each answer's weight, and its merits under the two models."""
    weighted = [weights * own for own in (1, weights, old, new, old**2, new**2)]
    return torch.stack([(weights > 0).float(), *weighted, (weights * (new - old)) ** 2]).double()


def of_tables(
    task: Task, old: Tensors, new: Tensors, weights: Tensor, split: Tensor | None, noise: float = 0
) -> Tensor:
    """From two models' sums by group. Without the squared differences, the largest are assumed."""
    (one, ones), (other, others), rows = (
        task.summed_merits(old),
        task.summed_merits(new),
        new["rows"],
    )
    if split is None:
        split = (ones + others).minimum(2 * rows - 2 * (one + other) + ones + others)
    split = split + 2 * noise**2 * (rows > 0)
    weighted = [weights * own for own in (rows, weights * rows, one, other, ones, others)]
    return torch.stack([rows, *weighted, weights**2 * split]).double()


def gain(evidence: Tensor, task: Task, is_of_worst: bool = False) -> Gain:
    if is_of_worst and evidence.dim() > 1:
        tables = [own.movedim(0, 1).flatten(1) for own in task.tables(evidence.movedim(0, 1))]
        before, after, errors = torch.tensor([_worst(own) for own in tables if own[0].any()]).T
        return Gain(float(before.mean()), float(after.mean()), float(errors.norm()) / len(errors))
    _, weight, squared, old, new, _, _, split = evidence.reshape(TERMS, -1).sum(1).tolist()
    # As in McNemar's test. One more row keeps it cautious on a handful.
    return Gain(old / weight, new / weight, (split + (squared / weight) ** 2) ** 0.5 / weight)


def _worst(groups: Tensor) -> tuple[float, float, float]:
    small = groups[0] < _OWN_GROUP
    groups, pool = groups[:, ~small], groups[:, small].sum(1, keepdim=True)
    if pool[0] >= _SMALLEST_POOL or small.all():
        groups = torch.cat([groups, pool], 1)
    _, weight, squared, old, new, olds, news, split = groups
    old, new, rows = old / weight, new / weight, weight**2 / squared
    one, other = old.argmin(), new.argmin()
    variance = sum(
        ((squares / weight - means**2).clamp(min=0) / rows + 1 / rows**2)[at]
        for means, squares, at in ((old, olds, one), (new, news, other))
    )
    if one == other:
        variance = (split / weight**2 + 1 / rows**2)[one]
    return float(old[one]), float(new[other]), float(variance**0.5)


def choose(
    first: str,
    evidence: Tensors,
    task: Task,
    goal: Goal,
    more: Callable[[str], Tensor | None] | None,
    broken: Collection[str] = (),
    blunt: Collection[str] = (),
) -> Choice:
    """`evidence` has each later stage's, from validation rows, in order.

    `more` gives a stage's from cross-fitted heads, and is None where there is no shortcut to
    remove. A `broken` stage lost much accuracy, and a `blunt` one ranks the rows much worse.
    """
    choice: Choice = {"goal": goal, "stage": first, "rule": "none-earned"}
    if not all(own[1].any() for own in evidence.values()):
        return choice | {"stage": list(evidence)[-1], "rule": "no-validation"}
    is_of_worst = goal == "worst-group"
    gains = {name: gain(own, task, is_of_worst) for name, own in evidence.items()}
    rows, weight, squared = next(iter(evidence.values())).reshape(TERMS, -1).sum(1)[:3].tolist()
    worth = weight**2 / squared
    # The weights average 1 on the training rows, and the few rows against a shortcut carry most.
    lacks_those = weight < 0.6 * rows
    is_blind = lacks_those or worth < min(100, rows / 3)
    scores = {first: next(iter(gains.values())).before} | {k: g.after for k, g in gains.items()}
    choice["rows"] = round(worth)
    choice["scores"] = {name: task.from_merit(score) for name, score in scores.items()}

    def best(names: list[str]) -> str:
        """Where validation data can hardly tell them apart, the last."""
        top = max(names, key=scores.__getitem__)
        close = [name for name in names if scores[name] > scores[top] - gains[name].error]
        return close[-1] if is_blind else top

    # Giving up its ranking for no more than guessing gets is no gain.
    guessing = 1 / len(task.tables(torch.empty(len(task.code_names)))[0])
    gains = {k: own for k, own in gains.items() if k not in blunt or own.after > guessing}
    if any(own.size >= _CLEAR for own in gains.values()):
        earned = [k for k, own in gains.items() if own.size >= (_LIKELY if is_blind else _CLEAR)]
        return choice | {"stage": best(earned), "rule": "earned"}
    sound = [
        name
        for name, own in gains.items()
        if (lacks_those or own.size > -_LIKELY) and (own.size > 0 or name not in {*broken, *blunt})
    ]
    for name in reversed(sound) if more else ():
        assert more is not None
        if (further := more(name)) is None or gain(further, task).before > _MEMORISED:
            needed = 0 if further is None else _LIKELY  # with noise, errors are overstated
            if name not in blunt and (is_blind or gains[name].size > needed):
                return choice | {"stage": name, "rule": "last-sound"}
            continue
        figures = list(map(task.from_merit, gain(further, task, is_of_worst)[:2]))
        needed = _CLEAR if name in blunt else _LIKELY * (not is_blind)
        # A blunt stage must do more than trade one group for another.
        is_gain = name not in blunt or gain(evidence[name], task).size > 0
        if is_gain and gain(further + evidence[name], task, is_of_worst).size > needed:
            return choice | {"stage": name, "rule": "cross-fitted", "more": figures}
        choice.setdefault("more", figures)
    return choice
