"""A client's change of the weights, from float32 to the words of a sum in one pass.

PyTorch needs eight passes for the same bits, which cost a small client more than its training.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from fl_debias.base.tensors import Tensors
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.sums import Deferred


def model_sums(before: Tensors, after: Tensors, loss: float, share: float) -> ModelSums:
    """As `ModelSums.of`, for `encode` alone."""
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

    def write(self, words: Tensor, bits: int, limit: int) -> bool:
        before, after = self.before.numpy().ravel(), self.after.numpy().ravel()
        if len(before) != len(words):
            return False
        return not _write(words.numpy(), before, after, self.share, 2.0**bits, float(limit))

    def values(self) -> Tensor:
        return ModelSums.of({"": self.before}, {"": self.after}, 0, self.share).change[""]


@njit(cache=True)
def _write(
    words: NDArray[np.int64],
    before: NDArray[np.float32],
    after: NDArray[np.float32],
    share: float,
    steps: float,
    limit: float,
) -> int:
    """Returns how many do not fit."""
    misfits = 0
    for at in range(len(words)):
        word = np.rint((np.float64(after[at]) - np.float64(before[at])) * share * steps)
        fits = abs(word) < limit
        words[at] = np.int64(word if fits else 0.0)
        misfits += not fits
    return misfits
