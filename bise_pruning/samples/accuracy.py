"""How a model does in each group: the answers that share a label and their bias values."""

import statistics
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from bise_pruning.graph.copies import eval_copy
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.rows import Value
from bise_pruning.samples.targets import Number
from bise_pruning.samples.tasks import code_name
from bise_pruning.samples.weights import count_groups

Group = tuple[Value, ...]  # (label, bias value, ...)
MOST_SCORED = 500  # samples of a group that are held out; more would tell little


@dataclass(frozen=True, repr=False)
class Accuracy:
    name: ClassVar = "accuracy"
    form: ClassVar = "{:.1%}"
    sign: ClassVar = 1  # of a change for the better

    groups: dict[Group, float]
    sizes: dict[Group, int]  # of what was scored
    overall: float  # with each group as common as in all the data

    @property
    def balanced(self) -> float:
        """The mean over the groups."""
        return statistics.fmean(self.groups.values())

    @property
    def worst(self) -> float:
        return min(self.groups.values(), key=lambda score: self.sign * score)

    def __repr__(self) -> str:
        overall, balanced, worst = map(self.form.format, (self.overall, self.balanced, self.worst))
        return (
            f"{type(self).__name__}(overall {overall}, balanced {balanced}, "
            f"worst of {len(self.groups)} groups {worst})"
        )


class Error(Accuracy):
    """For a number: the mean absolute error, in its own unit."""

    name, form, sign = "error", "{:.4g}", -1


class Scoring:
    """Scores models on the same samples, a part of `whole`. `values` names the biases' codes."""

    def __init__(self, samples: Samples, whole: Samples, values: list[list[Value]]) -> None:
        self.samples, self.kind = samples, Error if isinstance(samples.target, Number) else Accuracy
        cells, groups, self.sizes = _groups(samples)
        shape = int(whole.codes.max()) + 1, *map(len, values)
        self.rows = count_groups(whole.codes, whole.biases, shape)[tuple(cells.T)].double()
        self.is_known = samples.codes >= 0
        self.group = groups[self.is_known]
        self.names: list[Group] = [
            (code_name(samples.target, label), *(v[c] for v, c in zip(values, codes, strict=True)))
            for label, *codes in cells.tolist()
        ]

    def scores(self, model: nn.Module) -> Tensor:
        """Of each known answer."""
        outputs, labels = self.samples.outputs_of(eval_copy(model)), self.samples.labels
        if self.kind is Error:
            return (outputs[:, 0] - labels).abs().double()
        return self.samples.target.hits(outputs, labels)[self.is_known].double()

    def by_group(self, scores: Tensor) -> Accuracy:
        means = self._means(scores)
        groups, sizes = (
            dict(zip(self.names, x.tolist(), strict=True)) for x in (means, self.sizes)
        )
        return self.kind(groups, sizes, float(means @ self.rows / self.rows.sum()))

    def gains(self, before: Tensor, after: Tensor, of_worst: bool) -> bool:
        """Whether the mean over groups, or the worst, improved by more than its standard error."""
        change = after - before
        variances = self._means((change - self._means(change)[self.group]) ** 2) / self.sizes
        before, after = (self.kind.sign * self._means(own) for own in (before, after))
        if of_worst:
            return bool(after.min() - before.min() > variances[before.argmin()].sqrt())
        return bool((after - before).sum() > variances.sum().sqrt())

    def _means(self, scores: Tensor) -> Tensor:
        return self.group.bincount(scores) / self.sizes


def drawn_from_each_group(samples: Samples, share: float) -> Tensor:
    """Marks that share of every group, but not its last sample unless the share is 1.

    A sample with several answers counts for the smallest of its groups.
    """
    _, groups, sizes = _groups(samples)
    rarest = sizes[groups].where(groups >= 0, len(samples) + 1).argmin(1, keepdim=True)
    own, order = groups.gather(1, rarest)[:, 0], torch.randperm(len(samples))
    is_drawn = torch.zeros(len(samples), dtype=torch.bool)
    _, members = own.unique(return_counts=True)
    for rows in order[own[order].argsort(stable=True)].split(members.tolist()):
        is_drawn[rows[: min(round(share * len(rows)), len(rows) - (share < 1), MOST_SCORED)]] = True
    return is_drawn & (own >= 0)


def _groups(samples: Samples) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's code and bias values; each answer's group, or -1; and the groups' sizes."""
    codes = samples.codes
    biases = samples.biases[:, None].expand(*codes.shape, -1)
    table = torch.cat([codes[..., None], biases], 2)[codes >= 0]
    cells, group, sizes = table.unique(dim=0, return_inverse=True, return_counts=True)
    return cells, torch.full_like(codes, -1).masked_scatter(codes >= 0, group), sizes
