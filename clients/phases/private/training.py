"""A step of training or fine-tuning, and DBE's means.

PRBM takes no part: fitted to all of a client's records, it would carry each into every other's
gradient. It is fitted afterwards, for the client's own model.
"""

import math

import torch
from torch import Tensor

from bise_pruning.graph.surgery import cut
from bise_pruning.samples.targets import UNKNOWN
from bise_pruning.samples.weights import GroupWeights, count_groups
from clients.node.client import Client
from clients.phases.private.gradients import clipped_sum, clipping, finite
from clients.phases.private.replies import Replies
from clients.phases.private.sampling import drawn_batches
from fl_debias.base.tensors import Tensors
from fl_debias.debiasing.stages import GLOBAL
from fl_debias.protocol.private.releases import (
    LARGEST_LOSS,
    NoisyFeatures,
    NoisyGradient,
    Release,
)


@torch.no_grad()
def features(client: Client, request: NoisyFeatures) -> Tensors:
    (model := client.run.skeleton).eval().load_state_dict(request.model)
    sums = zeros_of(client, request)
    for inputs, _, _ in drawn_batches(client, request.rate, request.chances, "none"):
        sums["features"] += _bounded(model.extractor(inputs)).sum(0).cpu()
        sums["rows"] += len(inputs)
    return sums


def gradient(client: Client, request: NoisyGradient) -> Tensors:
    config, run, is_first = client.config, client.run, request.stage == GLOBAL.name
    model = cut(run.skeleton, request.plan).placed(run.device) if request.plan else run.skeleton
    # Not strict: of weights that are tied, one name comes.
    model.eval().load_state_dict(request.trained | request.fixed, strict=False)
    offsets, pull = request.offsets.to(run.device), _pull(client, request.consensus)
    task, weights = run.schema.task, GroupWeights(request.chances.float().to(run.device), [])

    def loss(logits: Tensor, features: Tensor, *columns: Tensor) -> Tensor:
        labels, shifts, shares = columns
        own = (task.losses(logits + shifts, labels) * shares).mean(1)
        return own if pull is None else own + _bounded(features) @ pull

    sums = zeros_of(client, request)
    augment = config.train.augment if is_first else config.bise.finetune.augment
    for inputs, labels, biases in drawn_batches(client, request.rate, request.chances, augment):
        shifts = offsets[tuple(biases.T)].expand(len(labels), -1)
        names, bound = list(request.trained), config.train.clip or 1
        shares = weights.shares(codes := task.codes(labels), biases)
        gradients, logits = clipped_sum(model, names, bound, loss, inputs, labels, shifts, shares)
        for name, own in gradients.items():
            sums[f"gradient/{name}"] += own.cpu()
        sums["loss"] += loss_sum(task.losses(logits + shifts, labels).mean(1))
        if request.counts_hits:
            right, shape = task.hits(logits, labels), run.schema.group_shape
            tables = [
                count_groups(codes.where(own, UNKNOWN), biases, shape) for own in (right, ~right)
            ]
            sums["hits"] += torch.stack(tables).cpu() / codes.shape[1] ** 0.5
    return sums


def zeros_of(client: Client, request: Release) -> Tensors:
    return {k: torch.zeros(v.shape).double() for k, v in request.parts(client.run.schema).items()}


def loss_sum(losses: Tensor) -> Tensor:
    return (finite(losses.detach()) / LARGEST_LOSS).clamp(0, 1).sum().cpu()


def _bounded(features: Tensor) -> Tensor:
    """Clipped to a root mean square of 1, and then scaled to a length of 1."""
    features = features.nan_to_num(0, 0, 0)
    squares = features.detach().square().sum(1, keepdim=True)
    return features * clipping(squares, math.sqrt(features.shape[1]))


def _pull(client: Client, consensus: Tensor) -> Tensor | None:
    """The derivative of DBE's penalty by this client's mean, at the noised mean that it sent."""
    sent = Replies(client).last(NoisyFeatures) if consensus.numel() else None
    if sent is None:
        return None
    mean, dbe = NoisyFeatures.mean(sent), client.config.dbe
    scale = 1 if dbe.distance == "mse" else 2 * len(mean)
    return (dbe.kappa * scale * (mean - consensus)).float().to(client.run.device)
