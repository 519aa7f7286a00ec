"""Metrics are counts that add across clients. Predictions never travel."""

import torch
from torch import Tensor

from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.weights import GroupWeights, conflicting_cells, count_groups


def count_hits(predictions: Tensor, samples: Samples, shape: tuple[int, ...]) -> Tensor:
    """[2, *shape]: each group's correct predictions, and its size."""
    correct = predictions == samples.labels
    hits = count_groups(samples.labels[correct], samples.biases[correct], shape)
    return torch.stack([hits, count_groups(samples.labels, samples.biases, shape)])


def count_answers(outputs: Tensor, samples: Samples, shape: tuple[int, ...]) -> Tensor:
    """[2, *shape]: each group's right answers, and all that are known."""
    codes = samples.codes
    right = codes.where(samples.target.hits(outputs, samples.labels), -1)
    return torch.stack([count_groups(own, samples.biases, shape) for own in (right, codes)])


def accuracy(hits: Tensor | None) -> float | None:
    if hits is None or hits[1].sum() == 0:
        return None
    return float(hits[0].double().sum() / hits[1].sum())


def group_accuracies(hits: Tensor | None) -> dict[str, float | None]:
    """Groups without samples are left out. Without bias labels, a group is a label."""
    if hits is None or hits[1].sum() == 0:
        return dict.fromkeys(("accuracy", "balanced_accuracy", "worst_group_accuracy"))
    each = (hits[0].double() / hits[1])[hits[1] > 0]
    return {
        "accuracy": accuracy(hits),
        "balanced_accuracy": float(each.mean()),
        "worst_group_accuracy": float(each.min()),
    }


def weighted_accuracy(hits: Tensor | None, weights: GroupWeights) -> float | None:
    """An estimate of balanced accuracy from data as biased as the training data."""
    return None if hits is None else accuracy(hits * weights.table)


def pattern_accuracy(hits: Tensor, training_counts: Tensor) -> float:
    """For several biases: the mean over each combination of aligned and conflicting."""
    biases = training_counts.dim() - 1
    pattern = torch.zeros_like(training_counts)
    for bias in range(biases):
        shape = [len(pattern)] + [-1 if other == bias else 1 for other in range(biases)]
        pattern = 2 * pattern + conflicting_cells(training_counts, bias).view(shape)
    scores = [accuracy(hits[:, pattern == code]) for code in pattern.unique()]
    present = [score for score in scores if score is not None]
    return sum(present) / len(present)
