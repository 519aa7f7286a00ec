"""Randomness from the operating system. The run's seed will not do, since the server knows it."""

import math
import os
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from fl_debias.base import seeds


def uniform(*shape: int) -> Tensor:
    """Strictly between 0 and 1."""
    words = np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64)
    return torch.from_numpy(((words >> 12) + 0.5) * 2.0**-52).view(shape)


def gaussian(*shape: int) -> Tensor:
    return torch.special.ndtri(uniform(*shape))


def poisson_sample(chances: Tensor) -> Tensor:
    """The rows that were drawn, each on its own."""
    return (uniform(len(chances)) < chances).nonzero()[:, 0]


def unseeded() -> AbstractContextManager[None]:
    """For augmentation and gates. With known draws, a row's place in the batch would matter."""
    return seeds.seeded(0, os.urandom(16).hex())
