"""Statistics that clients compute apart and the server combines."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fl_debias.data.dataset import Array


def moments(values: Array) -> list[float]:
    """The count, mean and variance of the values that are not NaN."""
    known = values[~np.isnan(values)].astype(np.float64)
    return [len(known), float(known.mean()), float(known.var())] if len(known) else [0, 0.0, 0.0]


def standardisation(clients: Sequence[Sequence[float]]) -> tuple[int, float, float]:
    """The pooled count, mean and standard deviation. A constant column's deviation is 1."""
    count = int(sum(n for n, _, _ in clients))
    mean = sum(n * own for n, own, _ in clients) / max(count, 1)
    deviation = math.sqrt(
        sum(n * (var + (own - mean) ** 2) for n, own, var in clients) / max(count, 1)
    )
    return count, mean, deviation if deviation > 1e-12 * abs(mean) else 1.0


def commonest(counts: Counter[str], limit: int) -> list[str]:
    return sorted(counts, key=lambda name: (-counts[name], name))[:limit]
