"""A weighted mean of trained models, as a sum."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fl_debias.base.tensors import Tensors
from fl_debias.protocol.sums import Changes, Number, Sum


@dataclass(frozen=True)
class ModelSums(Sum):
    """Changes are added, not weights: they are small, and what no client changed stays exact."""

    change: Changes  # times the share
    loss: Number = 0.0  # likewise
    share: Number = 0.0  # of the weight of all the clients asked

    @classmethod
    def of(cls, before: Tensors, after: Tensors, loss: float, share: float) -> Self:
        change = {name: _change(before[name], after[name]).mul_(share) for name in before}
        return cls(change, loss * share, share)

    def mean(self, before: Tensors) -> Tensors:
        """The entries of `before` that were trained, each in its own dtype."""
        return {k: _changed(before[k], total / self.share) for k, total in self.change.items()}

    @property
    def mean_loss(self) -> float:
        return self.loss / self.share


def _change(before: Tensor, after: Tensor) -> Tensor:
    if torch.equal(before, after):  # such as an attention mask, whose infinities would give NaN
        return torch.zeros_like(before, dtype=torch.float64)
    return after.to(torch.float64, copy=True).sub_(before.double())


def _changed(before: Tensor, change: Tensor) -> Tensor:
    return (before + (change if before.is_floating_point() else change.round().long())).to(before)
