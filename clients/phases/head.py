"""A client's part in fitting a linear head from sums."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bise_pruning.finetune.sampling import Sampling
from bise_pruning.samples.indexed import Samples
from bise_pruning.settings import FinetuneSettings
from clients.node.client import Client
from clients.phases.groups import Groups
from clients.phases.private.gradients import clipping, finite
from fl_debias.algorithms.head import Rows
from fl_debias.base.tensors import Tensors
from fl_debias.protocol.head import LENGTH_BINS, HeadSums, InputLengths, InputMoments, TryHeads


def lengths(client: Client, request: InputLengths) -> Tensors:
    counts = torch.zeros(LENGTH_BINS)
    for inputs in _inputs(client):
        steps = 4 * (inputs - request.centre).norm(dim=1).log2() + LENGTH_BINS // 2
        counts += steps.nan_to_num().clamp(0, LENGTH_BINS - 1).long().bincount(None, LENGTH_BINS)
    return {"rows": counts}


def moments(client: Client, request: InputMoments) -> Tensors:
    total, size = torch.zeros(request.size, dtype=torch.float64), request.size
    sums = {"rows": torch.tensor(len(client.data.train)), "inputs": total}
    if request.noise:
        for inputs in map(finite, _inputs(client)):
            total += request.bound * clipping(inputs.square().sum(1), request.bound) @ inputs
        return sums
    products = total.new_zeros(size, size)
    for inputs in _inputs(client):
        total += inputs.sum(0)
        products.addmm_(inputs.T, inputs)
    return sums | {"products": products[tuple(torch.triu_indices(size, size))]}


def try_heads(client: Client, request: TryHeads) -> HeadSums:
    features = client.features_under(request.model, request.plan)
    train, validation = rows_for(client, features, request.counts if request.balances else None)
    losses = {"loss": validation.losses(request.heads).sum(1)}
    return HeadSums(train.sums(request.heads), losses, float(train.weights.sum()))


def rows_for(client: Client, features: list[Tensor], counts: Tensor | None) -> list[Rows]:
    """The training and validation rows. With `counts`, knowing the bias gains a head nothing."""
    data, task, sampling = client.data, client.run.schema.task, None
    if counts is not None:
        groups = Groups(client, counts)
        # Offsets waste no rows, so weights serve only a target that has no rates to offset.
        has_rates = bool(task.offsets(torch.arange(1.0, 3)).any())
        recipe = FinetuneSettings(sampling_power=not has_rates, logit_adjustment=1)
        data, sampling = groups.data, Sampling.of(groups.counts, groups.weights, recipe, task)

    def rows(own: Tensor, samples: Samples) -> Rows:
        weights, offsets = (samples.codes >= 0).float(), torch.zeros(len(samples), task.outputs)
        if sampling:
            weights = sampling.weights.of_answers(samples.codes, samples.biases)
            offsets = sampling.offsets[tuple(samples.biases.T)]
        return Rows(own, samples.labels, task, weights, offsets)

    return list(map(rows, features, (data.train, data.validation)))


def _inputs(client: Client) -> Iterator[Tensor]:
    for batch in client.data.train.batches(torch.device("cpu"), 2048):
        assert isinstance(batch, Tensor)
        yield batch.flatten(1).double()
