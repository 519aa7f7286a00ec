"""Bands and piecewise-linear codes, from a column's summed histogram."""

import math

import numpy as np
import torch

from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array
from fl_debias.data.inputs.tabular import tents

_BINS, _BINS_IN_ALL = 2048, 1 << 18
_REACH = 100  # deviations from the mean
_ROWS_FOR_NONE, _ROWS_FOR_A_PIECE = 3000, 400
_MOST_PIECES, _PIECES_IN_ALL = 64, 1000
_SPREAD, _LEAST_DEVIATION = 0.3, 0.03  # of a piece, after and before it is scaled
_FEWEST_ROWS = 10  # between two edges, and beyond the outer ones: an edge is nobody's own value


def grid(mean: float, deviation: float, columns: int) -> Array:
    """Fine near the mean, and also near zero, where an outlier may have squeezed all the rest."""
    quarter = max(64, min(_BINS, _BINS_IN_ALL // columns)) // 4
    near = mean + deviation * np.sinh(np.linspace(-1, 1, 2 * quarter) * math.asinh(_REACH))
    sizes = (abs(mean) + _REACH * deviation) * np.geomspace(1e-8, 1, quarter)
    return np.sort(np.concatenate([near, sizes, -sizes]))


def band_edges(edges: Array, counts: Array, deviation: float, bands: int) -> list[float]:
    """Round numbers that cut the rows about evenly. No band is empty."""
    below, step = counts.cumsum()[:-1], 10.0 ** math.floor(math.log10(deviation / 5))
    cuts, last = list[float](), 0.0
    for share in np.arange(1, bands) / bands:
        is_open = (below > last) & (below < counts.sum())
        if is_open.any():
            at = np.where(is_open, abs(below - share * counts.sum()), np.inf).argmin()
            cut = math.ceil(edges[at] / step) * step
            if (under := np.interp(cut, edges[1:], below[:-1])) < counts.sum():
                cuts, last = [*cuts, cut], max(under, below[at])
    return sorted({float(f"{cut:.12g}") + 0.0 for cut in cuts})


def pieces(edges: Array, counts: Array, columns: int) -> Json | None:
    """At quantiles of the rows, and of the distinct values: the first alone would miss the tail
    of a column that is mostly zero.
    """
    rows, full = counts.sum(), np.flatnonzero(counts[:-1])
    supported = int(rows - _ROWS_FOR_NONE) // _ROWS_FOR_A_PIECE
    wanted = min(supported, _MOST_PIECES, _PIECES_IN_ALL // columns)
    if wanted < 2 or len(full) < 3:
        return None
    below, shares = counts.cumsum()[full], np.linspace(0, 1, wanted + 1)
    outer = shares.clip(_FEWEST_ROWS / rows, 1 - _FEWEST_ROWS / rows)
    places = {*np.searchsorted(below, outer * rows), *(shares * (len(full) - 1)).round()}
    kept, last = list[float](), 0.0
    for at in sorted(int(place) for place in places if place < len(full)):
        if min(below[at] - last, rows - below[at] + counts[full[at]]) >= _FEWEST_ROWS:
            kept, last = [*kept, edges[full[at]]], below[at]
    if len(cuts := np.unique(kept)) < 3:
        return None
    coded = tents(torch.tensor(np.append(edges, edges[-1]))[:, None], torch.tensor(cuts)).numpy()
    means = counts @ coded / rows
    heights = _SPREAD / np.sqrt(counts @ (coded - means) ** 2 / rows).clip(_LEAST_DEVIATION)
    return {
        "edges": cuts.tolist(),
        "means": means.round(6).tolist(),
        "heights": heights.round(4).tolist(),
    }
