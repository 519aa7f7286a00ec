"""Training on batches drawn by weight: BISE's fine-tuning, and the baselines that retrain."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from bise_pruning.calling import device_of, logits_of
from bise_pruning.errors import BiseError
from bise_pruning.samples import Samples, draw
from bise_pruning.settings import FinetuneSettings

MAX_GRADIENT_NORM = 5.0


def finetune(
    model: nn.Module,
    samples: Samples,
    weights: Tensor,
    settings: FinetuneSettings,
    steps: Iterable[int] | None = None,
) -> float:
    """Train the unfrozen parameters in place, and return the mean loss.

    The model's mode is left alone: in eval mode, BatchNorm statistics stay frozen. `steps`
    picks a stretch of the schedule, for one round of a federation.
    """
    device = device_of(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer: torch.optim.Optimizer
    if settings.optimizer == "adam":
        optimizer = torch.optim.Adam(parameters, fused=True)
    else:
        optimizer = torch.optim.SGD(parameters, momentum=0.9)

    losses = []
    for step in range(settings.steps) if steps is None else steps:
        decay = (1 + math.cos(math.pi * step / settings.steps)) / 2
        optimizer.param_groups[0]["lr"] = settings.lr * decay
        indices = draw(weights, settings.batch_size)
        loss = functional.cross_entropy(
            logits_of(model, samples.inputs(indices, device)),
            samples.labels[indices].to(device),
            label_smoothing=settings.label_smoothing,
        )
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    mean_loss = float(torch.stack(losses).mean())
    if not math.isfinite(mean_loss):
        raise BiseError(f"Fine-tuning diverged: the loss is {mean_loss}. Lower its learning rate.")
    return mean_loss
