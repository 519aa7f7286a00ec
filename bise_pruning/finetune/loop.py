"""Training on batches drawn by weight: BISE's fine-tuning, and the baselines that retrain."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from bise_pruning.errors import BiseError
from bise_pruning.finetune.invariance import contrastive_loss, convolutions, features_into, mixing
from bise_pruning.finetune.sampling import Sampling
from bise_pruning.finetune.worst_group import count_hits, moved, moves_after
from bise_pruning.graph.calling import device_of, logits_of
from bise_pruning.samples.indexed import Samples, draw
from bise_pruning.samples.weights import GroupWeights
from bise_pruning.settings import FinetuneSettings

MAX_GRADIENT_NORM = 5.0
MOMENTUM = 0.9


def recipe_for(
    model: nn.Module, wanted: FinetuneSettings | bool, goal: str
) -> FinetuneSettings | None:
    """What `extract` was asked for. The goal `worst-group` implies fine-tuning."""
    if goal not in ("balanced", "worst-group"):
        raise BiseError(f"The goal must be 'balanced' or 'worst-group', not {goal!r}.")
    if not isinstance(wanted, FinetuneSettings):
        return FinetuneSettings() if wanted or goal == "worst-group" else None
    if wanted.mix_statistics and not convolutions(model):
        raise BiseError("mix_statistics needs a model with a convolution, and this one has none.")
    return wanted


def finetune(
    model: nn.Module,
    head: str,
    samples: Samples,
    sampling: Sampling,
    settings: FinetuneSettings,
    steps: Iterable[int] | None = None,
    *,
    follows_errors: bool = False,
    unit: float = 1.0,
) -> float:
    """Train the unfrozen parameters in place, and return the mean loss.

    The model's mode is left alone: in eval mode, BatchNorm statistics stay frozen. `steps`
    picks a stretch of the schedule, for one round of a federation. With `follows_errors` the
    weights move towards the worst groups; in a federation, the server moves them. The head
    trains as it would if its outputs were divided by `unit`.
    """
    weights = sampling.weights
    chances = weights.of(samples.codes, samples.biases)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    in_head = set(model.get_submodule(head).parameters()) if unit != 1 else set()
    groups = [{"params": [p for p in parameters if (p in in_head) == own]} for own in (False, True)]
    optimizer: torch.optim.Optimizer
    if settings.optimizer == "adam":
        optimizer = torch.optim.Adam(groups, fused=True)
    else:
        optimizer = torch.optim.SGD(groups, momentum=MOMENTUM)

    losses, emphasis = [], torch.ones(sampling.counts.shape)
    for step in range(settings.steps) if steps is None else steps:
        decay = (1 + math.cos(math.pi * step / settings.steps)) / 2
        for group, factor in zip(optimizer.param_groups, (1, unit), strict=True):
            group["lr"] = settings.lr * decay * factor
        batch = samples.subset(draw(chances, settings.batch_size))
        loss = _loss(model, head, batch, weights, sampling.offsets, settings)
        loss.backward()
        for gradient in (p.grad for p in in_head if p.grad is not None):
            gradient *= unit
        nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if follows_errors and moves_after(step + 1, settings.steps):
            hits = count_hits(model, samples, sampling.counts)
            emphasis = moved(emphasis, hits, sampling.counts, settings.group_lr)
            weights = sampling.emphasised(emphasis).weights
            chances = weights.of(samples.codes, samples.biases)

    mean_loss = float(torch.stack(losses).mean())
    if not math.isfinite(mean_loss):
        raise BiseError(f"Fine-tuning diverged: the loss is {mean_loss}. Lower its learning rate.")
    return mean_loss


def _loss(
    model: nn.Module,
    head: str,
    batch: Samples,
    weights: GroupWeights,
    offsets: Tensor,
    settings: FinetuneSettings,
) -> Tensor:
    device, codes, biases = device_of(model), batch.codes, batch.biases
    with features_into(model.get_submodule(head)) as seen, mixing(model, settings.mix_statistics):
        logits = logits_of(model, batch.inputs(torch.arange(len(batch)), device), batch.target)
    if settings.logit_adjustment:
        logits = logits + offsets[tuple(biases.T)].to(logits)
    losses = batch.target.losses(logits, batch.labels.to(device))
    loss = (losses * weights.shares(codes, biases).to(device)).mean()
    if settings.contrast:
        contrast = contrastive_loss(seen[-1], codes.to(device), biases.to(device))
        loss = loss + settings.contrast * contrast
    return loss
