"""Each numeric column's mean and deviation, from noised histograms. No range need be known.

A first histogram has a bin for each power of two. A column that fills only one or two of those, as
years do, is then looked at more closely.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Scale = tuple[float, float]
# From each column's edges to its noised counts, and the deviation of their noise.
Count = Callable[[Tensor], tuple[Tensor, float]]
_POWERS = 2.0 ** torch.arange(-20, 45, dtype=torch.float64)
_COARSE = torch.cat([-_POWERS.flip(0), _POWERS])
_FINE_BINS = 32
CLEAR = 4.5  # deviations. One empty bin that is taken for full would spoil its column.


def measure(columns: int, count: Count) -> list[Scale | None]:
    """None for a column that the noise drowns."""
    counts, noise = count(_COARSE.expand(columns, -1))
    coarse = _clear(counts, noise)
    scales = [_moments(_COARSE, own) for own in coarse]
    narrow = {at: ends for at, own in enumerate(coarse) if (ends := _narrow_range(own))}
    if narrow:
        ranges = (narrow.get(at, (0, 1)) for at in range(columns))
        edges = torch.stack(
            [torch.linspace(*r, _FINE_BINS + 1, dtype=torch.float64) for r in ranges]
        )
        fine = _clear(*count(edges))
        for at in narrow:
            if fine[at].sum() > 0.7 * coarse[at].sum():  # or it is spread thinly, and was right
                scales[at] = _moments(edges[at], fine[at])
    return scales


def _clear(counts: Tensor, noise: float) -> Tensor:
    """The bins between the edges that stand out, alone or with their neighbours. Others are 0."""
    counts = counts[:, 1:-1] / noise
    together = functional.avg_pool1d(counts[:, None], 3, 1, 1)[:, 0] * 3**0.5
    return counts * noise * ((counts > CLEAR) | ((together > CLEAR) & (counts > 2)))


def _narrow_range(counts: Tensor) -> tuple[float, float] | None:
    full = (counts > 0.05 * counts.sum()).nonzero()[:, 0]
    if not len(full) or full[-1] - full[0] > 1 or len(_POWERS) - 1 in full:
        return None
    return float(_COARSE[full[0]]), float(_COARSE[full[-1] + 1])


def _moments(edges: Tensor, counts: Tensor) -> Scale | None:
    if not counts.any():
        return None
    shares, middles = counts / counts.sum(), (edges[:-1] + edges[1:]) / 2
    mean = shares @ middles
    deviation = float((shares @ ((middles - mean).square() + edges.diff().square() / 12)).sqrt())
    return float(mean), deviation if deviation > _POWERS[0] else 1.0
