"""Fairness gaps and confidence intervals, from counts."""

from statistics import NormalDist

import numpy as np
from torch import Tensor

from bise_pruning.weights import against_labels
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array

CONFIDENCE = 0.95


def wilson(hits: Array, totals: Array, among: int = 1) -> tuple[Array, Array]:
    """Bounds on rates, wide enough to hold for `among` of them at once. NaN without data."""
    z = NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / (2 * among))
    totals = np.where(totals > 0, totals, np.nan)
    centre = (hits + z**2 / 2) / (totals + z**2)
    reach = z * np.sqrt(hits * (totals - hits) / totals + z**2 / 4) / (totals + z**2)
    return (centre - reach).clip(0, 1), (centre + reach).clip(0, 1)


def accuracy_intervals(test: Tensor) -> dict[str, list[float]]:
    hits, totals = test.numpy()[:, test[1].numpy() > 0]
    low, high = wilson(hits, totals, among=len(totals))
    smoothed = (hits + 1) / (totals + 2)
    error = np.sqrt((smoothed * (1 - smoothed) / totals).sum()) / len(totals)
    reach, mean = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * error, (hits / totals).mean()
    return {
        "accuracy": [float(bound) for bound in wilson(hits.sum(), totals.sum())],
        "balanced_accuracy": [max(0.0, float(mean - reach)), min(1.0, float(mean + reach))],
        "worst_group_accuracy": [float(low.min()), float(high.min())],
    }


def gaps(test: Tensor, predicted: Tensor, bias: int) -> Json:
    """The largest differences between one bias's values, over every class against the rest."""
    hits, totals, chosen = (against_labels(table, bias).numpy() for table in (*test, predicted))
    sizes = np.broadcast_to(totals.sum(0), totals.shape)
    rows = slice(1, None) if len(totals) == 2 else slice(None)  # two classes mirror each other
    true_and_false = np.concatenate([hits[rows], (chosen - hits)[rows]])
    out_of = np.concatenate([totals[rows], (sizes - totals)[rows]])
    return {
        "demographic_parity": _widest_gap(chosen[rows], sizes[rows]),
        "equalized_odds": _widest_gap(true_and_false, out_of),
    }


def _widest_gap(hits: Array, totals: Array) -> Json:
    hits, totals = hits[totals.any(1)], totals[totals.any(1)]
    rates = hits / np.where(totals > 0, totals, np.nan)
    low, high = wilson(hits, totals, among=int((totals > 0).sum()))

    def widest(upper: Array, lower: Array) -> float:
        return max(0.0, float((np.nanmax(upper, axis=1) - np.nanmin(lower, axis=1)).max()))

    return {"gap": widest(rates, rates), "interval": [widest(low, high), widest(high, low)]}
