"""Yes-or-no questions: AUC and calibration from histograms. A score is the log-odds of yes.

Scores and truths are [rows, questions]. `sets` is [rows, any], of the sets that each row is in.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fl_debias.base.storage import Json
from fl_debias.tasks.base import mean, share

CALIBRATION_BINS = 10
_AUC_ERROR = 0.001
_PASSES, _BINS_SPLIT, _PARTS = 4, 32, 32


def edges_for(histograms: int, most: int = 4096) -> Tensor:
    """Finest near zero, and as many as keep so many histograms at about half a megabyte."""
    bins = min(most, max(64, (1 << 15) // histograms // 2 * 2))
    return torch.linspace(-4, 4, bins + 1, dtype=torch.float64).sinh().float()


def middles(edges: Tensor) -> Tensor:
    return torch.cat([edges[:1], (edges[1:] + edges[:-1]) / 2, edges[-1:]]).double()


def everyone(rows: int) -> Tensor:
    return torch.zeros(rows, 1, dtype=torch.long)


def count_scores(scores: Tensor, truths: Tensor, sets: Tensor, size: int, edges: Tensor) -> Tensor:
    """[size, questions, 2, bins]. A bin includes its upper edge."""
    bins = torch.bucketize(scores.float().nan_to_num().contiguous(), edges)
    places, ones = truths * (len(edges) + 1) + bins, torch.ones_like(truths)
    return _add(ones, places, truths, sets, size, 2 * len(edges) + 2).unflatten(2, (2, -1))


def sum_chances(scores: Tensor, truths: Tensor, sets: Tensor, size: int) -> Tensor:
    """[size, questions, 3, bins]: by predicted chance, the rows, the positive ones, the chances."""
    chances = scores.double().nan_to_num().sigmoid()
    bins = (chances * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    terms = torch.ones_like(chances), truths.double(), chances
    return torch.stack([_add(own, bins, truths, sets, size, CALIBRATION_BINS) for own in terms], 2)


def _add(terms: Tensor, at: Tensor, truths: Tensor, sets: Tensor, size: int, width: int) -> Tensor:
    questions = truths.shape[1]
    sums = terms.new_zeros(size * questions * width)
    for own in sets.T[..., None]:
        cells = (own * questions + torch.arange(questions)) * width + at
        known = (truths >= 0) & (own >= 0)
        sums.index_add_(0, cells[known], terms[known])
    return sums.view(size, questions, width)


def resolve(count: Callable[[Tensor], Tensor], edges: Tensor) -> tuple[Tensor, Tensor]:
    """Edges that are fine enough for every set's AUC, and what `count` gave for them.

    Only a positive and a negative row in one bin can be misjudged, so the bins that hold most such
    pairs are split. What the last pass leaves together is tied, or as good as tied.
    """
    counts, allowed = count(edges), max(_AUC_ERROR, 2 / len(edges))
    for _ in range(_PASSES - 1):
        shares = counts / counts.sum(3, keepdim=True).clamp(min=1)
        doubt = shares.prod(2).mean(1) / 2
        doubt = doubt[doubt.sum(1) > allowed].sum(0)
        if not doubt.any():
            break
        bins = doubt.argsort(descending=True, stable=True)[: min(_BINS_SPLIT, len(edges) // 16)]
        bins = bins[doubt[bins] > 0]
        ends = torch.cat([edges[:1] * _PARTS, edges, edges[-1:] * _PARTS])
        parts = ends[bins, None].lerp(ends[bins + 1, None], torch.linspace(0, 1, _PARTS + 1))
        edges = torch.cat([edges, parts.flatten()]).unique()
        counts = count(edges)
    return edges, counts


def auc(counts: Tensor) -> float | None:
    """From [2, bins]. A pair within one bin counts half."""
    negative, positive = counts.double()
    if min(negative.sum(), positive.sum()) <= 0:
        return None
    pairs = positive @ (negative.cumsum(0) - negative / 2)
    return float((pairs / negative.sum() / positive.sum()).clamp(0, 1))


def auc_by(scores: Tensor, counts: Tensor) -> float | None:
    """Of [2, cells] rows, where all the rows of a cell have its score."""
    distinct, at = scores.unique(return_inverse=True)
    return auc(counts.new_zeros(2, len(distinct)).index_add(1, at, counts))


def auc_error(area: float, negative: float, positive: float) -> float:
    """Hanley and McNeil's standard error, in Newcombe's form, which treats the classes alike."""
    area = (area * min(negative, positive) + 0.5) / (min(negative, positive) + 1)
    ties = (1 - area) / (2 - area) + area / (1 + area)
    spread = 1 + max(0, (negative + positive) / 2 - 1) * ties
    return float((area * (1 - area) * spread / (negative * positive)) ** 0.5)


def calibration(sums: Tensor) -> Json:
    """From `sum_chances`, for one set: the means over its questions."""
    rows, positive, chances = sums.unbind(1)
    gaps = (chances - positive).abs()
    parts = {"predicted_rate": chances, "observed_rate": positive, "calibration_error": gaps}
    return {name: mean(map(share, part, rows)) for name, part in parts.items()}


def exact_figures(scores: Tensor, truths: Tensor) -> Json:
    """For one who holds the scores."""
    own, is_negative, is_positive = scores.T.nan_to_num().contiguous(), truths.T == 0, truths.T == 1
    negative = own.where(is_negative, torch.inf).sort().values.contiguous()
    below = sum(torch.searchsorted(negative, own, right=side) for side in (False, True))
    pairs = 2 * is_negative.sum(1) * is_positive.sum(1)
    area = mean(map(share, (below * is_positive).sum(1), pairs))
    return {"auc": area} | calibration(sum_chances(scores, truths, everyone(len(scores)), 1)[0])


def is_missed(hits: int, rows: int) -> bool:
    """Whether a model gave the wrong answer to nine in ten of a class, and to over two rows."""
    return 10 * hits <= rows and rows >= 3
