"""Two classes: AUC and calibration from histograms. A score is the log-odds of the second class."""

from collections.abc import Callable

import torch
from torch import Tensor

from fl_debias.base.storage import Json

FIRST_EDGES = torch.linspace(-4, 4, 513, dtype=torch.float64).sinh().float()
AUC_ERROR = 0.004
CALIBRATION_BINS = 10
_PASSES, _BINS_SPLIT, _PARTS = 4, 32, 32


def log_odds(logits: Tensor) -> Tensor:
    return (logits[:, 1] - logits[:, 0]).float().nan_to_num()


def count_scores(scores: Tensor, labels: Tensor, sets: Tensor, size: int, edges: Tensor) -> Tensor:
    """[size, 2, bins], by set and label. `sets` is [rows, any]. A bin includes its upper edge."""
    bins = len(edges) + 1
    cells = (2 * sets + labels[:, None]) * bins + torch.bucketize(scores, edges)[:, None]
    return cells.flatten().bincount(minlength=size * 2 * bins).view(size, 2, bins)


def sum_chances(scores: Tensor, labels: Tensor, sets: Tensor, size: int) -> Tensor:
    """[size, 3, bins]: by predicted chance, the rows, the positive ones, and the chances' sum."""
    chances = scores.double().sigmoid()
    bins = (chances * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    terms = torch.stack([torch.ones_like(chances), labels.double(), chances], 1)
    sums = terms.new_zeros(size * CALIBRATION_BINS, 3)
    for own in sets.T:
        sums.index_add_(0, own * CALIBRATION_BINS + bins, terms)
    return sums.view(size, CALIBRATION_BINS, 3).mT


def resolve(count: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Edges that are fine enough for every set's AUC, and what `count` gave for them.

    Only a positive and a negative row in one bin can be misjudged, so the bins that hold most such
    pairs are split. What the last pass leaves together is tied, or as good as tied.
    """
    edges, counts = FIRST_EDGES, count(FIRST_EDGES)
    for _ in range(_PASSES - 1):
        shares = counts / counts.sum(2, keepdim=True).clamp(min=1)
        doubt = shares[:, 0] * shares[:, 1] / 2
        doubt = doubt[doubt.sum(1) > AUC_ERROR].sum(0)
        if not doubt.any():
            break
        bins = doubt.argsort(descending=True, stable=True)[:_BINS_SPLIT]
        bins = bins[doubt[bins] > 0]
        ends = torch.cat([edges[:1] * _PARTS, edges, edges[-1:] * _PARTS])
        parts = ends[bins, None].lerp(ends[bins + 1, None], torch.linspace(0, 1, _PARTS + 1))
        edges = torch.cat([edges, parts.flatten()]).unique()
        counts = count(edges)
    return edges, counts


def auc(counts: Tensor) -> float | None:
    """From [2, bins]. A pair within one bin counts half."""
    negative, positive = counts.double()
    pairs = negative.sum() * positive.sum()
    return float(positive @ (negative.cumsum(0) - negative / 2) / pairs) if pairs else None


def calibration(sums: Tensor) -> Json:
    """From one set of `sum_chances`."""
    rows, positive, chances = sums
    parts = {
        "predicted_rate": chances.sum(),
        "observed_rate": positive.sum(),
        "calibration_error": (chances - positive).abs().sum(),
    }
    return {name: float(part / rows.sum()) if rows.any() else None for name, part in parts.items()}


def exact_figures(scores: Tensor, labels: Tensor) -> Json:
    """For one who holds the scores."""
    everyone = torch.zeros(len(labels), 1, dtype=torch.long)
    counts = count_scores(scores, labels, everyone, 1, scores.unique())
    return {"auc": auc(counts[0])} | calibration(sum_chances(scores, labels, everyone, 1)[0])


def is_missed(hits: int, rows: int) -> bool:
    """Whether a model gave the wrong answer to nine in ten of a class, and to over two rows."""
    return 10 * hits <= rows and rows >= 3
