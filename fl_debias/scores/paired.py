"""Whether two models differ by more than chance, from the test rows on which they disagree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bise_pruning.samples.indexed import Samples
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Array
from fl_debias.scores.choice import gain, of_tables
from fl_debias.scores.counts import add_by_group
from fl_debias.scores.fairness import CONFIDENCE, Repeats, gap_rates
from fl_debias.tasks.base import Task

LEVEL = 1 - CONFIDENCE
_NORMAL = NormalDist()


def count_disagreements(
    task: Task, one: Tensor, other: Tensor, samples: Samples, shape: tuple[int, ...]
) -> Tensor:
    """[3, *shape]: squared differences of merit, all rows, and answers that just one model gives.

    For hits, the first are the rows that just one gets right. The third is by answer and bias.
    """
    codes, biases = samples.codes, samples.biases
    split = (task.merits(one, samples.labels) - task.merits(other, samples.labels)).square()
    terms = torch.stack([split.nan_to_num().clamp(max=1e12), torch.ones_like(split)]).double()
    guesses = task.guesses(one), task.guesses(other)
    differ = (guesses[0] != guesses[1]) & (codes >= 0)
    answers = sum(add_by_group(terms[1:], own.where(differ, -1), biases, shape) for own in guesses)
    return torch.cat([add_by_group(terms, codes, biases, shape), torch.as_tensor(answers)])


@dataclass(frozen=True)
class _Rates:
    """Two models' hits on the same rows, and the rows that are a hit for just one of them."""

    old: Array
    new: Array
    split: Array
    rows: Array
    repeats: float

    def swapped(self) -> "_Rates":
        return replace(self, old=self.new, new=self.old)

    def rate(self, hits: Array) -> Array:
        return hits / np.where(self.rows > 0, self.rows, np.nan)

    def variance(self, hits: Array) -> Array:
        smoothed = (hits + 2) / (self.rows + 4)
        return self.repeats * self.rate(smoothed * (1 - smoothed))

    @property
    def paired_variance(self) -> Array:
        """Of new - old, as in McNemar's test. One more row keeps it cautious on a handful."""
        return self.repeats * self.rate(self.rate(self.split + 1))


class _Test(NamedTuple):
    before: float
    after: float
    gain: float
    p: float  # one-sided, for the direction of the gain
    error: float | None = None  # of the gain


def changes(
    task: Task,
    old: Tensors,
    new: Tensors,
    disagreements: Tensor | None,
    repeats: Repeats,
    level: float = LEVEL,
) -> list[Json]:
    """Each measure's change, as better, worse or unclear. `level` holds for all of them together.

    `old` and `new` are what `Task.figures` takes. Without `disagreements` for all the rows, the
    models are taken to disagree as often as their counts allow. Models that were scored on
    different rows are not compared.
    """
    rows = new["rows"]
    if not rows.any() or not torch.equal(old["rows"], rows):
        return []
    if disagreements is not None and not torch.equal(disagreements[1].long(), rows):
        disagreements = None
    has_one_class = task.questions and len(task.tables(rows)) == 1
    if has_one_class:
        tests = list(_tests(old, new, disagreements, repeats))
    else:
        tests = list(_of_merits(task, old, new, disagreements, repeats))
    found = []
    for measure, bias, test in tests:
        p = min(1.0, 2 * len(tests) * test.p)
        finding = "unclear" if p > level else "better" if test.gain > 0 else "worse"
        change = {"measure": measure, "bias": bias, "before": test.before, "after": test.after}
        margin = test.error and -_NORMAL.inv_cdf(level / 2 / len(tests)) * test.error
        found.append(change | {"p": p, "margin": margin, "finding": finding})
    return found


def _of_merits(
    task: Task, old: Tensors, new: Tensors, disagreements: Tensor | None, repeats: Repeats
) -> Iterator[tuple[str, int | None, _Test]]:
    """A row's several answers are taken to agree fully, like rows that belong together."""
    rows, split = new["rows"], None if disagreements is None else disagreements[0]
    before, after = task.figures(old), task.figures(new)
    widen = (repeats.overall * len(task.tables(rows))) ** 0.5
    for goal, key in task.goals.items():
        weights = torch.ones(()) if goal == "accuracy" else rows.sum() / rows.clamp(min=1)
        own = gain(of_tables(task, old, new, weights, split), task, goal == "worst-group")
        sign = 1 if task.from_merit(1) > 0 else -1
        size = sign * (after[key] - before[key])
        error = abs(task.from_merit(own.error)) * widen
        p = _NORMAL.cdf(-abs(own.size) / widen) if size * own.size > 0 else 1
        yield key, None, _Test(before[key], after[key], size, p, error)


def _tests(
    old: Tensors, new: Tensors, disagreements: Tensor | None, repeats: Repeats
) -> Iterator[tuple[str, int | None, _Test]]:
    def paired(one: Array, other: Array, split: Array | None, rows: Array) -> _Rates:
        most = np.minimum(one + other, 2 * rows - one - other)
        return _Rates(one, other, most if split is None else split, rows, repeats.in_group)

    present = new["rows"] > 0
    split = None if disagreements is None else disagreements[0][present].numpy()
    after, rows = new["hits"][present].numpy(), new["rows"][present].numpy()
    groups = paired(old["hits"][present].numpy(), after, split, rows)
    yield "balanced_accuracy", None, _mean(groups, 1 / rows / len(rows), repeats.overall)
    yield "worst_group_accuracy", None, _worst(groups)
    yield "accuracy", None, _mean(groups, np.full(len(rows), 1 / rows.sum()), repeats.overall)
    for bias in range(present.dim() - 1) if "predicted" in new else ():
        one, other = (
            gap_rates(torch.stack([own["hits"], own["rows"]]), own["predicted"], bias)
            for own in (old, new)
        )
        splits = {}
        if disagreements is not None:
            counted = gap_rates(disagreements[:2], disagreements[2], bias)
            splits = {name: hits for name, (hits, _) in counted.items()}
        for name, (hits, sizes) in one.items():
            yield name, bias, _gap(paired(hits, other[name][0], splits.get(name), sizes))


def _mean(rates: _Rates, weights: Array, repeats: float) -> _Test:
    """McNemar's test, with a weight for each group's rows."""
    before, after = float(weights @ rates.old), float(weights @ rates.new)
    error = float(np.sqrt(repeats * (weights**2 @ rates.split + weights.max() ** 2)))
    return _Test(before, after, after - before, _NORMAL.cdf(-abs(after - before) / error), error)


def _worst(rates: _Rates) -> _Test:
    """One model's worst group must lie below every group of the other."""
    before, after = (float(rates.rate(hits).min()) for hits in (rates.old, rates.new))
    rates = rates if after > before else rates.swapped()
    low, high = rates.rate(rates.old), rates.rate(rates.new)
    at = low.argmin()
    variance = rates.variance(rates.old)[at] + rates.variance(rates.new)
    variance[at] = rates.paired_variance[at]
    least = ((high - low[at]) / np.sqrt(variance)).min()
    # Any of the groups might have come out worst.
    return _Test(before, after, after - before, len(low) * _NORMAL.cdf(-least))


def _gap(rates: _Rates) -> _Test:
    """One model's widest gap must exceed every gap of the other."""

    def spans(hits: Array) -> Array:
        return np.nanmax(rates.rate(hits), axis=1) - np.nanmin(rates.rate(hits), axis=1)

    before, after = float(spans(rates.old).max()), float(spans(rates.new).max())
    if before == after:
        return _Test(before, after, 0, 1)
    rates = rates if after < before else rates.swapped()
    row = spans(rates.old).argmax()
    wide, own = rates.rate(rates.old)[row], rates.variance(rates.old)[row]
    top, bottom = np.nanargmax(wide), np.nanargmin(wide)
    # What each of the other model's rates adds to the variance, as a gap's upper or lower end.
    upper, lower = rates.variance(rates.new), rates.variance(rates.new)
    for same, opposite, at in ((upper, lower, top), (lower, upper, bottom)):
        same[row, at] = rates.paired_variance[row, at] - own[at]
        opposite[row, at] = 2 * opposite[row, at] + own[at]
    least, pairs = np.inf, 0
    for narrow, up, down in zip(rates.rate(rates.new), upper, lower, strict=True):
        gap = narrow[:, None] - narrow
        real = ~np.isnan(gap) & ~np.eye(len(gap), dtype=bool)
        variance = (own[top] + own[bottom] + up[:, None] + down)[real]
        least = ((max(before, after) - gap[real]) / np.sqrt(variance)).min(initial=least)
        pairs += real.sum()
    return _Test(before, after, before - after, int(pairs) * _NORMAL.cdf(-least))
