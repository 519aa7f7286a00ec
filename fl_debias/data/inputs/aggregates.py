"""Statistics that clients compute apart and the server combines."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array

_FRACTION_BITS = 1074  # every float is a whole number of such steps


def moments(values: Array) -> list[float]:
    """The count, mean and variance of the values that are not NaN."""
    known = values[~np.isnan(values)].astype(np.float64)
    return [len(known), float(known.mean()), float(known.var())] if len(known) else [0, 0.0, 0.0]


def power_sums(moments: Sequence[float]) -> tuple[int, int, int]:
    """The count, sum and sum of squares as whole numbers, which add exactly and can be masked."""

    def steps(value: float) -> int:
        numerator, denominator = value.as_integer_ratio()
        return numerator << (_FRACTION_BITS + 1 - denominator.bit_length())

    count, mean, variance = int(moments[0]), steps(moments[1]), steps(moments[2])
    return count, count * mean, count * (mean * mean + (variance << _FRACTION_BITS))


def moments_of_sums(count: int, total: int, squares: int) -> list[float]:
    scale = max(count, 1) << _FRACTION_BITS
    return [count, total / scale, (count * squares - total * total) / (scale * scale)]


def standardisation(clients: Sequence[Sequence[float]]) -> tuple[int, float, float]:
    """The pooled count, mean and standard deviation. A constant column's deviation is 1."""
    count, mean, variance = moments_of_sums(*map(sum, zip(*map(power_sums, clients), strict=True)))
    deviation = math.sqrt(variance)
    return int(count), mean, deviation if deviation > 1e-12 * abs(mean) else 1.0


def commonest(counts: Counter[str], limit: int) -> list[str]:
    return sorted(counts, key=lambda name: (-counts[name], name))[:limit]


def same(descriptions: Mapping[str, Json], what: str, read: Callable[[Json], Any]) -> Any:
    values = {client: read(description) for client, description in descriptions.items()}
    ((usual, _),) = Counter(map(repr, values.values())).most_common(1)
    witness = next(client for client, value in values.items() if repr(value) == usual)
    for client, value in values.items():
        if repr(value) != usual:
            raise UserError(
                f"Client '{client}' differs in its {what}: {value}, where '{witness}' has {usual}."
            )
    return values[witness]
