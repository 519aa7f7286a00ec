"""Accuracy in each group: the samples that share a label and their bias values."""

import statistics
from dataclasses import dataclass

import torch
from torch import nn

from bise_pruning.graph.copies import eval_copy
from bise_pruning.samples.identify import predicted_biases
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.rows import Value

Group = tuple[Value, ...]  # (label, bias value, ...)


@dataclass(frozen=True)
class Accuracy:
    groups: dict[Group, float]
    sizes: dict[Group, int]

    @property
    def overall(self) -> float:
        return statistics.fmean(self.groups.values(), list(self.sizes.values()))

    @property
    def balanced(self) -> float:
        """The mean over the groups."""
        return statistics.fmean(self.groups.values())

    @property
    def worst(self) -> float:
        return min(self.groups.values())

    def __repr__(self) -> str:
        return (
            f"Accuracy(overall {self.overall:.1%}, balanced {self.balanced:.1%}, "
            f"worst of {len(self.groups)} groups {self.worst:.1%})"
        )


def measure_accuracy(
    model: nn.Module, samples: Samples, values: list[list[Value]], limit: int | None = None
) -> Accuracy:
    """`values` names the biases' codes. A `limit` on the samples is shared among the groups."""
    table = torch.cat([samples.labels[:, None], samples.biases], dim=1)
    cells, group, sizes = table.unique(dim=0, return_inverse=True, return_counts=True)
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
    each = max(1, limit // len(cells)) if limit and limit < len(samples) else None
    members = order[group[order].argsort(stable=True)].split(sizes.tolist())
    rows = torch.cat([part[:each] for part in members])

    predictions = predicted_biases(eval_copy(model), samples.subset(rows))[:, 0]
    hits = group[rows].bincount((predictions == samples.labels[rows]).double())
    names: list[Group] = [
        (label, *(named[code] for named, code in zip(values, codes, strict=True)))
        for label, *codes in cells.tolist()
    ]
    return Accuracy(
        dict(zip(names, (hits / group[rows].bincount()).tolist(), strict=True)),
        dict(zip(names, sizes.tolist(), strict=True)),
    )
