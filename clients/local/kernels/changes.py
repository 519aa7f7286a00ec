"""A client's change of the weights, from float32 to the words of a sum without copies.

PyTorch needs eight passes for the same bits, which cost a small client more than its training.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from fl_debias.base.tensors import Tensors
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.sums import Deferred, Words

Floats = NDArray[np.float32]


def model_sums(before: Tensors, after: Tensors, loss: float, share: float) -> ModelSums:
    """As `ModelSums.of`, for a `Total` alone."""
    quick = {
        name: _Change(old, new, share)
        for name, old in before.items()
        if old.dtype == (new := after[name]).dtype == torch.float32 and old.shape == new.shape
    }
    sums = ModelSums.of({k: v for k, v in before.items() if k not in quick}, after, loss, share)
    sums.change.update(quick)  # type: ignore[arg-type]
    return sums


@dataclass(frozen=True)
class _Change(Deferred):
    before: Tensor
    after: Tensor
    share: float

    def fits(self, like: Tensor, bits: int, limit: int) -> bool:
        bound = np.float32(limit / 2.0**bits / 2)  # a share is at most 1; half, for rounding
        return self.before.shape == like.shape and _are_close(*self._flat, bound)

    def add_to(self, words: Words, bits: int) -> None:
        _add(words, *self._flat, self.share, 2.0**bits)

    @cached_property
    def _flat(self) -> tuple[Floats, Floats]:
        return self.before.numpy().ravel(), self.after.numpy().ravel()

    def values(self) -> Tensor:
        return ModelSums.of({"": self.before}, {"": self.after}, 0, self.share).change[""]


@njit(cache=True)
def _are_close(before: Floats, after: Floats, bound: np.float32) -> bool:
    are_close = True
    for at in range(len(before)):
        are_close &= abs(after[at] - before[at]) < bound
    return are_close


@njit(cache=True)
def _add(words: Words, before: Floats, after: Floats, share: float, steps: float) -> None:
    for at in range(len(words)):
        change = np.float64(after[at]) - np.float64(before[at])
        words[at] += np.int64(np.rint(change * share * steps))
