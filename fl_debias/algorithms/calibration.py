"""Fit a copy of PRBM for inference. Training's own must stay slow, or the shared model suffers."""

import torch
from pydantic import Field
from torch import Tensor

from bise_pruning.samples.indexed import Samples, draw
from fl_debias.base.settings import Settings
from fl_debias.models.split import SplitModel

_RIDGE = 1e-4  # on the squared change in the outputs, which keeps absent classes finite


class CalibrationSettings(Settings):
    enabled: bool | None = None
    """Fit each client's feature offset to its training data. By default: wherever PRBM is on."""
    samples: int = Field(default=1000, ge=1)
    """The most training samples that a fit uses."""


def calibrate(
    model: SplitModel,
    samples: Samples,
    offset: Tensor,
    settings: CalibrationSettings,
    weights: Tensor | None = None,
) -> Tensor:
    """`offset`, refitted. With `weights` for its answers, the bias is balanced within each code."""
    codes = samples.codes
    each = torch.ones(codes.shape) if weights is None else _within(codes, weights.view(codes.shape))
    if len(samples) <= settings.samples:
        rows = torch.arange(len(samples))
    elif weights is None:
        rows = torch.randperm(len(samples))[: settings.samples]
        each = each[rows]
    else:
        rows, times = draw(each.mean(1), settings.samples).unique(return_counts=True)
        each = times[:, None] * each[rows] / each[rows].mean(1, keepdim=True)
    drawn = samples.subset(rows)
    with torch.no_grad():
        logits = model.head(model.features(drawn) + offset).cpu().double()
        head = model.head.weight.cpu().double()
    shift = _fit_logit_shift(logits, drawn, each / each.sum())
    return offset + (torch.linalg.pinv(head, rtol=1e-4) @ shift).to(offset)


def _within(codes: Tensor, weights: Tensor) -> Tensor:
    """Rescaled so that each code keeps the weight of its number of rows."""
    _, at, sizes = codes.unique(return_inverse=True, return_counts=True)
    totals = torch.zeros(len(sizes)).index_add(0, at.flatten(), weights.flatten())
    return (weights * (sizes / totals)[at]).nan_to_num()


def _fit_logit_shift(logits: Tensor, samples: Samples, weights: Tensor) -> Tensor:
    """Through a linear head an offset is a shift of the logits, a far smaller problem."""
    shift = torch.zeros(logits.shape[1], dtype=logits.dtype, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [shift], max_iter=50, history_size=8, tolerance_grad=1e-4, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        losses = samples.target.losses(logits + shift, samples.labels)
        loss = (losses * weights).sum() + _RIDGE * shift.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return shift.detach()
