"""Metrics are counts that add across clients. Predictions never travel."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.weights import GroupWeights, conflicting_cells, count_groups
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.tasks.base import Task, over_groups

_MOST_IN_A_PAIR = 400
_MOST_HISTOGRAMS = 64, 1024  # of many classes, and of yes-or-no questions


def count_hits(predictions: Tensor, samples: Samples, shape: tuple[int, ...]) -> Tensor:
    """[2, *shape]: each group's correct predictions of a class, and its size."""
    correct = predictions == samples.labels
    hits = count_groups(samples.labels[correct], samples.biases[correct], shape)
    return torch.stack([hits, count_groups(samples.labels, samples.biases, shape)])


def add_by_group(terms: Tensor, codes: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """[statistics, *shape], from terms that are [statistics, rows, answers]."""
    cells, known = codes, (codes >= 0) & (values >= 0).all(1, keepdim=True)
    for own, size in zip(values.T, shape[1:], strict=True):
        cells = cells * size + own[:, None]
    sums = terms.new_zeros(len(terms), math.prod(shape))
    return sums.index_add_(1, cells[known], terms[:, known]).view(len(terms), *shape)


def tally(
    task: Task,
    outputs: Tensor,
    labels: Tensor,
    values: Tensor,
    shape: Sequence[int],
    is_bounded: bool = False,
) -> Tensors:
    """The task's metrics by group, under the prefixes of their names in a result."""
    codes, hits = task.codes(labels), task.hits(outputs, labels)
    guesses = task.guesses(outputs).where(codes >= 0, -1)
    sums = {
        "": add_by_group(torch.stack([hits, ~hits]).long(), codes, values, shape),
        "predicted/": add_by_group(torch.ones_like(codes)[None], guesses, values, shape)[0],
    }
    if terms := task.statistics(outputs, labels):
        bounds = task.bounds if is_bounded else dict.fromkeys(terms, 1e12)
        cut = [terms[k].double().nan_to_num().clamp(-most, most) for k, most in bounds.items()]
        sums["sums/"] = add_by_group(torch.stack(cut), codes, values, shape)
    return sums


def as_stored(sums: Tensors, has_shared_model: bool) -> Tensors:
    """The sums of a `Score`, with hits and rows in place of right and wrong answers."""
    absent = [] if has_shared_model else ["test", "validation", "audited", "confusion"]
    absent += [] if sums["alone"].any() else ["alone"]
    return {
        name: own.cumsum(0) if name in ("test", "validation", "audited", "own", "alone") else own
        for name, own in sums.items()
        if name.rpartition("/")[2] not in absent
    }


def named_sums(task: Task, counts: Tensors, scope: str) -> Tensors:
    """What `Task.figures` takes, from a result's counts."""
    sums = dict(zip(("hits", "rows"), counts[scope], strict=True))
    sums |= dict(zip(task.bounds, counts.get(f"sums/{scope}", ()), strict=True))
    given = counts.get(f"predicted/{scope}")
    return sums if given is None else sums | {"predicted": given}


def attributes(schema: Schema) -> dict[str, list[str]]:
    """The biases, and then the audits that are none."""
    return schema.biases | {k: v for k, v in schema.audits.items() if k not in schema.biases}


def audited(schema: Schema) -> dict[tuple[str, ...], list[int]]:
    """Each audit, and its pairs with the other attributes, with their numbers of values."""
    sizes = {name: len(values) for name, values in attributes(schema).items()}
    return {
        names: shape
        for names in (*itertools.combinations(sizes, 1), *itertools.combinations(sizes, 2))
        for shape in [[sizes[name] for name in names]]
        if names[-1] not in schema.biases and (not names[1:] or math.prod(shape) <= _MOST_IN_A_PAIR)
    }


def ranked(schema: Schema) -> dict[str, list[str]]:
    """The attributes for whose values there is an AUC."""
    task, every = schema.task, attributes(schema)
    histograms = len(task.questions) * sum(map(len, every.values()))
    return every if 0 < histograms <= _MOST_HISTOGRAMS[task.is_yes_or_no] else {}


def accuracy(hits: Tensor | None) -> float | None:
    if hits is None or hits[1].sum() == 0:
        return None
    return float(hits[0].double().sum() / hits[1].sum())


def group_accuracies(hits: Tensor | None) -> dict[str, float | None]:
    """Groups without samples are left out. Without bias labels, a group is a label."""
    figures = (None,) * 3 if hits is None else over_groups(*hits)
    return dict(zip(Task.measures, figures, strict=True))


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
