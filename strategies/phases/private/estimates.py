"""Counts from noised counts. This is arithmetic on what was released, and costs no privacy."""

import torch
from torch import Tensor


def not_negative(counts: Tensor) -> Tensor:
    """The nearest such table with the same total. Clamping alone would inflate every empty cell."""
    if (total := counts.sum()) <= 0:
        return torch.zeros_like(counts)
    largest = counts.flatten().sort(descending=True).values
    cuts = (largest.cumsum(0) - total) / torch.arange(1, len(largest) + 1)
    return (counts - cuts.max()).clamp(min=0)


def group_sizes(counts: Tensor, deviation: float) -> Tensor:
    """Groups that the noise drowns are drawn towards their mean, as James and Stein would."""
    counts, faint = counts.clone(), counts < 3 * deviation
    if faint.sum() > 3:
        own = counts[faint]
        counts[faint] = own.mean().lerp(own, (1 - deviation**2 / own.var()).clamp(min=0))
    return counts.round().long().clamp(min=1)
