"""A step of the mask search. Each record has gates of its own, and so a gradient of its own."""

import torch
from torch import Tensor
from torch.nn import functional

from bise_pruning.samples.weights import GroupWeights
from clients.node.client import Client
from clients.phases.private.gradients import clipping, finite, squares_of_product
from clients.phases.private.sampling import drawn_batches
from clients.phases.private.training import loss_sum, zeros_of
from clients.phases.search import frozen_model
from fl_debias.base.tensors import Tensors
from fl_debias.protocol.private.releases import NoisyMaskGradient


def gradient(client: Client, request: NoisyMaskGradient) -> Tensors:
    settings, gated = client.config.bise, frozen_model(client.run, request)
    masks = {name: values.to(gated.device) for name, values in request.masks.items()}
    task, tau = client.run.schema.task, settings.tau(request.round)
    weights = GroupWeights.of_any(request.counts, settings.weighting, task)
    sums = zeros_of(client, request)
    batches = drawn_batches(client, request.rate, request.chances, settings.augment)
    for inputs, labels, biases in batches:
        logits = masks["logits"].expand(len(labels), -1)
        if settings.gates == "random":
            gates = torch.rand_like(logits) < torch.sigmoid(logits / tau)
        else:
            gates = gated.structure.mask(logits[0]).expand_as(logits)
        output, features = gated(inputs, gates := gates.float().requires_grad_(), task)
        groups = task.codes(labels).cpu(), biases.cpu()
        losses = (task.losses(output, labels) * weights.shares(*groups).to(output)).mean(1)
        found: Tensors = {}
        conflicting = weights.conflicting(*groups).to(gated.device)
        for at, slopes in request.slopes.items():
            bias, counts = biases[:, int(at)], conflicting[:, int(at)]
            probe = masks[f"probes.{at}.weight"], masks[f"probes.{at}.bias"]
            guesses = functional.linear(features.float(), *probe).softmax(1)
            losses = losses + counts * (slopes.to(guesses)[bias] * guesses).sum(1)
            found |= _of_probe(
                at, finite(guesses.detach()), finite(features.detach()), bias, counts
            )
        (each,) = torch.autograd.grad(losses.sum(), gates)
        factors = clipping(each.square().sum(1), client.config.train.clip or 1)
        found |= {"gates": factors @ finite(each), "loss": loss_sum(losses)}
        for name, own in found.items():
            sums[name] += own.cpu()
    return sums


def _of_probe(at: str, guesses: Tensor, features: Tensor, bias: Tensor, counts: Tensor) -> Tensors:
    """Its clipped gradient, and its joint table with the bias over the rows that count."""
    truth = functional.one_hot(bias, guesses.shape[1]).to(guesses)
    errors = guesses - truth
    errors *= clipping(squares_of_product(errors, functional.pad(features, (0, 1), value=1)), 1)[
        :, None
    ]
    return {
        f"probe/probes.{at}.weight": errors.T @ features.float(),
        f"probe/probes.{at}.bias": errors.sum(0),
        f"joint/{at}": truth[counts].T @ guesses[counts],
    }
