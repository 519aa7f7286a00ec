"""The kind of target that a caller's labels and loss stand for."""

import copy
import inspect
import itertools
from collections.abc import Callable
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor

from bise_pruning.errors import BiseError
from bise_pruning.samples.targets import Classes, Labels, Number, Target

Task = Literal["classes", "labels", "number"]
Loss = Callable[[Tensor, Tensor], Tensor]

BANDS = 4  # of a number, about equally full


def target_for(labels: Tensor, task: Task | None) -> Target:
    """From the training labels. Whole numbers are classes unless `task` says otherwise."""
    if task not in (None, *get_args(Task)):
        raise BiseError(f"The task must be 'classes', 'labels' or 'number', not {task!r}.")
    match task or _guessed(labels):
        case "classes":
            return Classes()
        case "labels":
            return Labels()
    values = fitted_to(Number([]), labels).sort().values
    if values[0] == values[-1]:
        raise BiseError(f"Every sample has the number {values[0]:g}.")
    edges = values[torch.arange(1, BANDS) * len(values) // BANDS].unique()
    if not len(edges := edges[edges > values[0]]):  # as where most are zero
        edges = values[values > values[0]][:1]
    return Number(edges.tolist(), float(values.std()))


def _guessed(labels: Tensor) -> Task:
    if labels.dim() == 2:
        if (labels.sum(1) == 1).all():
            raise BiseError("Each sample has one label set. Pass task='classes' or task='labels'.")
        return "labels"
    if ((known := labels[~labels.isnan()]) == known.round()).all():
        return "classes"
    if known.min() >= 0 and known.max() <= 1:
        raise BiseError(
            "The labels lie between 0 and 1. Classes must be whole numbers; if the model predicts "
            "this number, pass task='number'."
        )
    return "number"


def fitted_to(target: Target, labels: Tensor) -> Tensor:
    """The labels in the form that `target` takes."""
    cells = labels.reshape(len(labels), -1)
    is_binary = (cells == 0) | (cells == 1)
    if isinstance(target, Labels):
        _require(is_binary | cells.isnan(), labels, "each must be 0, 1, or NaN if it is not known")
        return cells.float()
    if isinstance(target, Number):
        _require(cells.isfinite() & (labels.dim() == 1), labels, "it must be one finite number")
        return labels.float()
    if labels.dim() == 2:
        _require(is_binary & (cells.sum(1, keepdim=True) == 1), labels, "one class must be set")
        return labels.argmax(1)
    _require((cells == cells.round()) & cells.isfinite(), labels, "classes must be whole numbers")
    return labels.long()


def _require(holds: Tensor, labels: Tensor, rule: str) -> None:
    for index in (~holds.all(1)).nonzero()[:1, 0].tolist():
        raise BiseError(f"Sample {index} has the label {labels[index].tolist()}, but {rule}.")


def require_outputs(target: Target, shape: torch.Size, labels: Tensor) -> int:
    """The number of codes, if a model whose outputs have this shape can predict the labels."""
    if len(shape) != 2:
        raise BiseError(
            "The model must return [batch, classes] logits, one logit for two classes, or one "
            f"output for each label or number, but their shape is {list(shape)}."
        )
    if isinstance(target, Classes):
        _require(
            ((labels >= 0) & (labels < shape[1]))[:, None],
            labels,
            f"that is out of range: the model has {shape[1]} classes, 0 to {shape[1] - 1}. "
            "For a quantity, pass task='number'",
        )
        return shape[1]
    if shape[1] != (answers := labels[0].numel()):
        raise BiseError(
            f"The model has {shape[1]} outputs, and each sample has {answers} to predict. "
            "Classes must be whole numbers."
        )
    return len(target.edges) + 1 if isinstance(target, Number) else 2 * answers


def code_name(target: Target, code: int) -> int | str:
    if isinstance(target, Number):
        bands = itertools.pairwise([-torch.inf, *target.edges, torch.inf])
        return "[{:.6g}, {:.6g})".format(*list(bands)[code])
    return f"label {code // 2} = {code % 2}" if isinstance(target, Labels) else code


def with_loss(target: Target, loss: Loss, labels: Tensor, outputs: int) -> Target:
    """`target`, with a loss that is called as in training: on a model's `outputs` per sample."""
    if hasattr(loss, "reduction"):
        vars(loss := copy.deepcopy(loss))["reduction"] = "none"
    elif "reduction" in inspect.signature(loss).parameters:
        loss = partial(loss, reduction="none")  # type: ignore[call-arg]

    def losses(scores: Tensor, labels: Tensor) -> Tensor:
        if isinstance(loss, torch.nn.Module):
            loss.to(scores.device)
        if outputs == 1 and labels.dim() == 1:
            scores, labels = scores[:, -1], labels.to(scores)
        each = loss(scores, labels.nan_to_num())
        if each.numel() != labels.numel():
            raise BiseError("The loss must give a value for each label of each sample, not a mean.")
        return (each.view_as(labels) * ~labels.isnan()).view(len(labels), -1)

    scale = 1.0
    if isinstance(target, Number):  # as for our own loss, answering with the mean costs a half
        scale = 2 * abs(float(losses(labels.mean().expand(len(labels), 1), labels).mean())) or 1
    own = copy.copy(target)
    vars(own)["losses"] = lambda scores, labels: losses(scores, labels) / scale
    return own
