"""From (label, bias) counts to sample weights, and to who conflicts with a shortcut."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bise_pruning.errors import BiseError
from bise_pruning.samples.targets import CLASSES, Target
from bise_pruning.settings import Weighting

MAX_GROUPS = 1_000_000
# Within a label, groups below this size share one weight, so that chance does not set it.
TINY_GROUP = 20
# And they count as at least this many samples, so that one sample cannot steer the search.
SMALLEST_POOL = 5


def count_groups(codes: Tensor, biases: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A table of `shape`, (codes, values of bias 1, ...). An unknown answer is not counted.

    `codes` is [samples] or [samples, answers], and `biases` is [samples, biases].
    """
    cells = torch.Size(shape).numel()
    if cells > MAX_GROUPS:
        raise BiseError(f"Labels and biases form {cells:,} groups; the limit is {MAX_GROUPS:,}.")
    flat = codes = _by_answer(codes)
    for values, size in zip(biases.T, shape[1:], strict=True):
        flat = flat * size + values[:, None]
    return torch.bincount(flat[codes >= 0], minlength=cells).view(shape)


def _by_answer(codes: Tensor) -> Tensor:
    return codes[:, None] if codes.dim() == 1 else codes


def against_labels(counts: Tensor, bias: int) -> Tensor:
    """The table of labels by one bias, summed over the others."""
    return counts.movedim(bias + 1, 1).reshape(len(counts), counts.shape[bias + 1], -1).sum(2)


def conflicting_cells(counts: Tensor, bias: int) -> Tensor:
    """Which (label, bias value) pairs go against the shortcut.

    Where most of each label has a value of its own, all its other values. Otherwise, the pairs
    that are rarer than independence predicts.
    """
    table = against_labels(counts, bias)
    usual = 2 * table > table.sum(1, keepdim=True)
    if (usual.sum(0) == 1).all() and (usual.sum(1) == 1).all():
        return ~usual
    return table * table.sum() < table.sum(1, keepdim=True) * table.sum(0, keepdim=True)


@dataclass(frozen=True)
class GroupWeights:
    """Look-up tables built from the counts of all the training data."""

    table: Tensor  # each group's sample weight
    conflicts: list[Tensor]  # for each bias, [labels, values]

    @classmethod
    def from_counts(
        cls, counts: Tensor, weighting: Weighting = "group", target: Target = CLASSES
    ) -> "GroupWeights":
        """For BISE, which needs samples that go against the shortcut."""
        weights = cls.of_any(counts, weighting, target)
        for bias, cells in enumerate(weights.conflicts):
            _require_usable(against_labels(counts, bias), cells, bias, len(weights.conflicts))
        return weights

    @classmethod
    def of_any(
        cls, counts: Tensor, weighting: Weighting = "group", target: Target = CLASSES
    ) -> "GroupWeights":
        tables, conflicts = [], []
        for own in target.tables(counts):
            conflicts.append([conflicting_cells(own, bias) for bias in range(own.dim() - 1)])
            if weighting == "none" or not own.any():
                tables.append(torch.ones(own.shape))
            elif weighting == "group":
                tables.append(_group_weights(own.double()).float())
            else:
                tables.append(_aligned_weights(own.double(), conflicts[-1]).float())
        return cls(torch.cat(tables), [torch.cat(cells) for cells in zip(*conflicts, strict=True)])

    def of_answers(self, codes: Tensor, biases: Tensor) -> Tensor:
        """[samples, answers]; zero for an unknown one."""
        codes = _by_answer(codes)
        return self.table[(codes, *biases.T[..., None])] * (codes >= 0)

    def of(self, codes: Tensor, biases: Tensor) -> Tensor:
        """Each sample's weight: the mean over its answers."""
        return self.of_answers(codes, biases).mean(1)

    def shares(self, codes: Tensor, biases: Tensor) -> Tensor:
        """Each answer's factor in the loss, with a mean of 1, for samples drawn by their weight."""
        weights = self.of_answers(codes, biases)
        return (weights / weights.mean(1, keepdim=True)).nan_to_num()

    def conflicting(self, codes: Tensor, biases: Tensor) -> Tensor:
        """[samples, biases], true where any answer of a sample goes against that bias."""
        codes, columns = _by_answer(codes), zip(self.conflicts, biases.T[..., None], strict=True)
        return torch.stack([(cells[codes, own] & (codes >= 0)).any(1) for cells, own in columns], 1)


def _require_usable(table: Tensor, conflicts: Tensor, bias: int, biases: int) -> None:
    which = f"Bias {bias + 1}" if biases > 1 else "The bias"
    if (table.sum(0) > 0).sum() < 2:
        raise BiseError(f"{which} takes a single value, so there is no shortcut to remove.")
    if table[conflicts].sum() == 0:
        raise BiseError(
            f"{which} has no conflicting samples: no (label, bias) pair in the data is rarer "
            "than chance. BISE needs some samples that go against the shortcut."
        )


def _group_weights(counts: Tensor) -> Tensor:
    """1 / (groups * P(y, b)), with each label's tiny groups pooled."""
    by_label = counts.flatten(1)
    tiny = by_label < TINY_GROUP
    pool_groups = (tiny & (by_label > 0)).sum(1, keepdim=True).clamp(min=1)
    pool_size = (by_label * tiny).sum(1, keepdim=True).clamp(min=SMALLEST_POOL)
    weights = torch.where(tiny, pool_groups / pool_size, 1 / by_label).view_as(counts)
    return weights * counts.sum() / (weights * counts).sum()


def _aligned_weights(counts: Tensor, conflicts: list[Tensor]) -> Tensor:
    """The paper's weights, which ask only whether a sample is aligned with each bias."""
    classes, weights = len(counts), torch.ones_like(counts)
    for bias, cells in enumerate(conflicts):
        rho = against_labels(counts, bias)[~cells].sum() / counts.sum()
        aligned, conflicting = 1 / rho, 1 / (1 - rho)
        if len(conflicts) == 1:
            aligned, conflicting = aligned / classes, conflicting * (classes - 1) / classes
        shape = [classes] + [-1 if other == bias else 1 for other in range(len(conflicts))]
        weights = weights * torch.where(cells, conflicting, aligned).view(shape)
    return weights
