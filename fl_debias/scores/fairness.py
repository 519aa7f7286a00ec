"""Fairness gaps and confidence intervals, from counts."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from torch import Tensor

from bise_pruning.samples.weights import against_labels
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array

CONFIDENCE = 0.95
Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


class Repeats(NamedTuple):
    """How many test rows count as one. Rows that belong together are taken to agree fully."""

    in_group: float = 1  # among those of one bias value
    overall: float = 1


def wilson(hits: Array, totals: Array, among: int = 1, repeats: float = 1) -> tuple[Array, Array]:
    """Bounds on rates, wide enough to hold for `among` of them at once. NaN without data."""
    z = NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / (2 * among))
    hits, totals = hits / repeats, np.where(totals > 0, totals / repeats, np.nan)
    centre = (hits + z**2 / 2) / (totals + z**2)
    reach = z * np.sqrt(hits * (totals - hits) / totals + z**2 / 4) / (totals + z**2)
    return (centre - reach).clip(0, 1), (centre + reach).clip(0, 1)


def accuracy_intervals(test: Tensor, repeats: Repeats) -> dict[str, list[float]]:
    hits, totals = test.numpy()[:, test[1].numpy() > 0]
    low, high = wilson(hits, totals, len(totals), repeats.in_group)
    smoothed = (hits + 1) / (totals + 2)
    error = np.sqrt(repeats.overall * (smoothed * (1 - smoothed) / totals).sum()) / len(totals)
    reach, mean = Z * error, (hits / totals).mean()
    return {
        "accuracy": list(map(float, wilson(hits.sum(), totals.sum(), 1, repeats.overall))),
        "balanced_accuracy": [max(0.0, float(mean - reach)), min(1.0, float(mean + reach))],
        "worst_group_accuracy": [float(low.min()), float(high.min())],
    }


def gap_rates(test: Tensor, predicted: Tensor, bias: int) -> dict[str, tuple[Array, Array]]:
    """For each gap, the rates that it spans, as hits and rows: [rates, bias values]."""
    hits, totals, chosen = (against_labels(table, bias).numpy() for table in (*test, predicted))
    sizes = np.broadcast_to(totals.sum(0), totals.shape)
    rows = slice(1, None) if len(totals) == 2 else slice(None)  # two classes mirror each other
    true_and_false = np.concatenate([hits[rows], (chosen - hits)[rows]])
    out_of = np.concatenate([totals[rows], (sizes - totals)[rows]])
    return {
        "demographic_parity": (chosen[rows], sizes[rows]),
        "equalized_odds": (true_and_false[out_of.any(1)], out_of[out_of.any(1)]),
    }


def gaps(test: Tensor, predicted: Tensor, bias: int, repeats: Repeats) -> Json:
    """The largest differences between one bias's values, over every class against the rest."""
    rates = gap_rates(test, predicted, bias)
    return {name: _widest_gap(*counts, repeats.in_group) for name, counts in rates.items()}


def _widest_gap(hits: Array, totals: Array, repeats: float) -> Json:
    rates = hits / np.where(totals > 0, totals, np.nan)
    low, high = wilson(hits, totals, int((totals > 0).sum()), repeats)

    def widest(upper: Array, lower: Array) -> float:
        return max(0.0, float((np.nanmax(upper, axis=1) - np.nanmin(lower, axis=1)).max()))

    return {"gap": widest(rates, rates), "interval": [widest(low, high), widest(high, low)]}
