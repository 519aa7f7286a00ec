"""A model of its own for a client that joins after training."""

import copy

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.targets import CLASSES, Labels, Number, Target
from bise_pruning.samples.weights import GroupWeights, count_groups
from fl_debias.algorithms.calibration import CalibrationSettings, calibrate
from fl_debias.base import seeds
from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Column
from fl_debias.models.split import SplitModel, split
from fl_debias.models.units import rescale


def personalize(
    model: nn.Module, inputs: Tensor, labels: Tensor, biases: ArrayLike | None = None
) -> SplitModel:
    """A shared model's copy for a client that joins after training: only its offset is fitted.

    `labels` are class numbers, a matrix of 0, 1 and NaN for several labels, or floats for a number.
    Give a debiased model `biases`, a value or a row of values for each input. The fit then
    balances them within each label; otherwise it can bring the shortcut back.
    """
    if len(inputs) != len(labels) or len(labels) == 0:
        raise UserError(f"There are {len(inputs)} inputs and {len(labels)} labels.")
    target, outputs = _target_of(labels := labels.cpu())
    if isinstance(model, SplitModel):
        model = copy.deepcopy(model)
    else:
        model = split(
            model, inputs[:2].to(next(model.parameters(), inputs).device), outputs, target
        )
    if outputs is None and (labels.min() < 0 or labels.max() >= model.head.out_features):
        raise UserError(f"Labels must be from 0 to {model.head.out_features - 1}.")
    if outputs not in (None, model.head.out_features):
        raise UserError(
            f"The model has {model.head.out_features} outputs, and the labels are for {outputs}. "
            "Give classes as whole numbers, of type long."
        )
    labels = labels if outputs is None else labels.float()
    fitted = model
    if isinstance(target, Number):  # the fit's ridge is meant for standard units
        fitted, spread = copy.deepcopy(model), float(labels.std(correction=0)) or 1.0
        rescale(fitted.head, 1 / spread, 0)
        labels = labels / spread
    samples = Samples(inputs.__getitem__, labels, torch.empty(len(labels), 0), target=target)
    balance = None if biases is None else _balance(samples, biases, model.head.out_features)
    start = torch.zeros(model.head.in_features, device=model.device)
    with seeds.seeded(0, "personalize"), torch.enable_grad():
        model.absorb(calibrate(fitted, samples, start, CalibrationSettings(), balance))
    return model


def _target_of(labels: Tensor) -> tuple[Target, int | None]:
    """With the number of outputs, where the labels show it."""
    if labels.dim() == 2:
        return Labels(), labels.shape[1]
    if labels.is_floating_point():
        return Number([]), 1
    return CLASSES, None


def _balance(samples: Samples, biases: ArrayLike, outputs: int) -> Tensor:
    values = np.atleast_1d(np.asarray(biases.cpu() if isinstance(biases, Tensor) else biases))
    if len(values) != len(samples):
        raise UserError(f"There are {len(samples)} labels and {len(values)} bias values.")
    groups = Column.of(values.tolist())  # each combination of several biases is a value
    codes, rows = torch.from_numpy(groups.codes)[:, None], outputs * samples.labels.dim()
    counts = count_groups(samples.codes, codes, (rows, len(groups.names)))
    return GroupWeights.of_any(counts, target=samples.target).of_answers(samples.codes, codes)
