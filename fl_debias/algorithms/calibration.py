"""Fit a copy of PRBM for inference. Training's own must stay slow, or the shared model suffers."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from bise_pruning.samples.indexed import Samples, draw
from fl_debias.base.settings import Settings
from fl_debias.models.split import SplitModel


class CalibrationSettings(Settings):
    enabled: bool | None = None
    """Fit each client's feature offset to its training data. By default: wherever PRBM is on."""
    samples: int = Field(default=1000, ge=1)
    """The most training samples that a fit uses."""
    ridge: float = Field(default=1e-4, gt=0)
    """Weight of the squared change in the logits, which keeps absent classes finite."""


def calibrate(
    model: SplitModel,
    samples: Samples,
    offset: Tensor,
    settings: CalibrationSettings,
    weights: Tensor | None = None,
) -> Tensor:
    """`offset`, refitted. With `weights`, the bias is balanced within each label."""
    if weights is not None:
        totals = torch.zeros(model.head.out_features).index_add(0, samples.labels, weights)
        sizes = samples.labels.bincount(minlength=len(totals))
        weights = weights * (sizes / totals)[samples.labels]
    if len(samples) <= settings.samples:
        rows = torch.arange(len(samples))
        weights = torch.ones(len(rows)) if weights is None else weights
    elif weights is None:
        rows, weights = (
            torch.randperm(len(samples))[: settings.samples],
            torch.ones(settings.samples),
        )
    else:
        rows, weights = draw(weights, settings.samples).unique(return_counts=True)

    with torch.no_grad():
        logits = model.head(model.features(samples.subset(rows)) + offset).cpu().double()
        head = model.head.weight.cpu().double()
    shift = _fit_logit_shift(logits, samples.labels[rows], weights / weights.sum(), settings.ridge)
    return offset + (torch.linalg.pinv(head, rtol=1e-4) @ shift).to(offset)


def _fit_logit_shift(logits: Tensor, labels: Tensor, weights: Tensor, ridge: float) -> Tensor:
    """Through a linear head an offset is a shift of the logits, a far smaller problem."""
    shift = torch.zeros(logits.shape[1], dtype=logits.dtype, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [shift], max_iter=50, history_size=8, tolerance_grad=1e-4, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        losses = functional.cross_entropy(logits + shift, labels, reduction="none")
        loss = (losses * weights).sum() + ridge * shift.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return shift.detach()
