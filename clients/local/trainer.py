"""The one local loop, which every algorithm runs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.targets import Classes, Target
from clients.local.kernels.choose import plain_descent, training_forward
from fl_debias.algorithms.base import Phase, Step
from fl_debias.algorithms.recipe import TrainSettings
from fl_debias.base.errors import RunError
from fl_debias.base.tensors import Tensors
from fl_debias.data.inputs.augment import augmented
from fl_debias.models.modes import train_mode
from fl_debias.models.split import SplitModel

# Clipping can keep a diverged loss finite. A model that only guesses scores under 10.
DIVERGED_LOSS = 1000


def batches(order: Tensor, settings: TrainSettings) -> list[Tensor]:
    parts = list(order.split(settings.batch_size))
    if len(parts) > 1 and len(parts[-1]) < settings.batch_size:
        if settings.drop_last:
            parts.pop()
        elif len(parts[-1]) == 1:  # BatchNorm and the reported mean both need two samples
            parts[-2:] = [torch.cat(parts[-2:])]
    return parts


def _epoch(
    samples: Samples, settings: TrainSettings, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """The order and the labels move to the device once, so that no step waits for a copy."""
    order, fetch = torch.randperm(len(samples)), augmented(samples, settings.augment).fetch
    labels = batches(samples.labels[order].to(device), settings)
    for rows, own in zip(batches(order.to(samples.home), settings), labels, strict=True):
        yield fetch(rows).to(device, non_blocking=True), own


def train_phase(
    phase: Phase, samples: Samples, settings: TrainSettings, lr: float, moments: Tensors
) -> tuple[float, Tensors]:
    """The mean loss, and the optimiser's state. `moments` is such a state, or empty."""
    weights = [parameter for parameter in phase.parameters if parameter.requires_grad]
    epochs, device = range(phase.epochs or settings.epochs), phase.model.device
    steps = (batch for _ in epochs for batch in _epoch(samples, settings, device))
    with _training_only(phase.model, weights):
        if min(len(samples), settings.batch_size) == 1:
            for layer in phase.model.modules():
                if isinstance(layer, _BatchNorm):
                    layer.eval()
        if isinstance(samples.target, Classes) and (descent := plain_descent(phase, settings, lr)):
            loss, moments = descent.train(steps), {}
        else:
            loss, moments = _train(phase, samples.target, weights, steps, settings, lr, moments)
    checksum = sum(weight.detach().sum() for weight in weights)  # any NaN or infinity reaches it
    if not (loss < DIVERGED_LOSS and math.isfinite(checksum)):
        raise RunError(f"its loss diverged ({loss:.3g}). Lower train.lr.")
    return loss, moments


@contextmanager
def _training_only(model: SplitModel, weights: list[nn.Parameter]) -> Iterator[None]:
    """What the user froze stays frozen. What only this phase leaves out is thawed afterwards."""
    train_mode(model)
    resting = {p for p in model.parameters() if p.requires_grad}.difference(weights)
    for parameter in resting:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in resting:
            parameter.requires_grad_(True)


def _train(
    phase: Phase,
    target: Target,
    weights: list[nn.Parameter],
    steps: Iterator[tuple[Tensor, Tensor]],
    settings: TrainSettings,
    lr: float,
    moments: Tensors,
) -> tuple[float, Tensors]:
    model = phase.model
    of_model = {id(parameter) for parameter in model.parameters()}
    private = [
        parameter
        for plugin in phase.plugins
        for parameter in plugin.parameters()
        if parameter.requires_grad and id(parameter) not in of_model
    ]
    optimizer = settings.build_optimizer(weights, private, lr)
    _restore(optimizer, moments)
    extract = training_forward(model.extractor, settings, model.device)
    # Summed in place: small tensors kept among large batches would fragment the heap.
    total, taken = torch.zeros((), device=model.device), 0
    for inputs, labels in steps:
        features = shifted = extract(inputs)
        for plugin in phase.plugins:
            if (offset := plugin.offset()) is not None:
                shifted = shifted + offset
        loss = target.loss(model.head(shifted), labels)
        total += loss.detach()
        taken += 1
        for plugin in phase.plugins:
            if (penalty := plugin.penalty(Step(model, inputs, labels, features))) is not None:
                loss = loss + penalty
        if loss.requires_grad:  # all that this phase trains may be frozen
            loss.backward()
        if settings.clip:
            nn.utils.clip_grad_norm_([*weights, *private], settings.clip, foreach=True)
        for plugin in phase.plugins:
            plugin.adjust_gradients(model)
        optimizer.step()
        for parameter in (*weights, *private):  # zero_grad() would call the profiler
            parameter.grad = None
    return float(total) / taken, _moments(optimizer) if settings.keep_optimizer else {}


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _moments(optimizer: torch.optim.Optimizer) -> Tensors:
    return {
        f"{index}.{name}": value.cpu()
        for index, parameter in enumerate(_parameters(optimizer))
        for name, value in optimizer.state[parameter].items()
        if isinstance(value, Tensor)
    }


def _restore(optimizer: torch.optim.Optimizer, moments: Tensors) -> None:
    parameters = _parameters(optimizer)
    for key, value in moments.items():
        index, name = key.split(".")
        parameter = parameters[int(index)]
        # Fused optimisers walk memory in order, so a moment must share its weight's layout.
        like = (
            torch.empty_like(parameter)
            if value.shape == parameter.shape
            else value.to(parameter.device)
        )
        optimizer.state[parameter][name] = like.copy_(value)
