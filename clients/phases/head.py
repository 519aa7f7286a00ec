"""A client's part in fitting a linear head from sums."""

import hashlib
from collections.abc import Iterator

import safetensors.torch
import torch
from torch import Tensor

from bise_pruning.finetune.sampling import Sampling
from bise_pruning.graph.surgery import cut
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.targets import Target
from bise_pruning.samples.weights import GroupWeights, count_groups
from bise_pruning.settings import FinetuneSettings
from clients.node.client import Client
from clients.phases.identifier import Groups
from clients.phases.private.gradients import clipping, finite
from fl_debias.algorithms.head import Rows
from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel
from fl_debias.protocol.head import LENGTH_BINS, HeadSums, InputLengths, InputMoments, TryHeads

_WITH_OFFSETS = 0.0  # the power of the groups' weights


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
    data = Groups(client, request.counts).data if request.balance == "groups" else client.data
    sampling, splits = _sampling(client, request), (data.train, data.validation)
    train, validation = (
        rows_of(features, samples, sampling, request.heads.shape[1])
        for features, samples in zip(_features(client, request), splits, strict=True)
    )
    losses = {"loss": validation.losses(request.heads).sum(1)}
    return HeadSums(train.sums(request.heads), losses, float(train.weights.sum()))


def rows_of(features: Tensor, samples: Samples, sampling: Sampling | None, outputs: int) -> Rows:
    weights, offsets = (samples.codes >= 0).float(), torch.zeros(outputs)
    if sampling:
        biases = samples.biases[:, : sampling.counts.dim() - 1]
        weights = sampling.weights.of_answers(samples.codes, biases)
        offsets = sampling.offsets[tuple(biases.T)]
    return Rows(features, samples.labels, samples.target, weights, offsets.expand(len(samples), -1))


def site_sampling(own: Tensor, task: Target) -> Sampling:
    """From a site's own rows by code. With its rates in the outputs, knowing it gains nothing.

    A number has no rates, so its bands are weighted.
    """
    weights = GroupWeights.of_any(own, "group", task)
    recipe = FinetuneSettings(sampling_power=power_for(task), logit_adjustment=1)
    return Sampling.of(own, weights, recipe, task)


def power_for(task: Target) -> float:
    """Offsets waste no rows, so weights do only what offsets cannot."""
    return _WITH_OFFSETS if task.offsets(torch.arange(1.0, 3)).any() else 1.0


def _sampling(client: Client, request: TryHeads) -> Sampling | None:
    task, train = client.run.schema.task, client.data.train
    if request.balance == "site":
        own = count_groups(train.codes, train.biases[:, :0], request.counts.shape[:1])
        return site_sampling(own, task)
    if request.balance == "groups":
        weights = GroupWeights.of_any(request.counts, client.config.bise.weighting, task)
        recipe = FinetuneSettings(sampling_power=power_for(task), logit_adjustment=1)
        return Sampling.of(request.counts, weights, recipe, task)
    return None


def _features(client: Client, request: TryHeads) -> tuple[Tensor, Tensor]:
    """Of the training and the validation rows. They last as long as the model does."""
    digest = hashlib.sha256(safetensors.torch.save(request.model)).hexdigest()
    if digest not in client.features:
        model: SplitModel = cut(client.run.skeleton, request.plan).placed(client.run.device)
        model.load_state_dict(request.model)
        train, validation = client.data.train, client.data.validation
        client.features = {digest: (model.features(train).cpu(), model.features(validation).cpu())}
    return client.features[digest]


def _inputs(client: Client) -> Iterator[Tensor]:
    for batch in client.data.train.batches(torch.device("cpu"), 2048):
        assert isinstance(batch, Tensor)
        yield batch.flatten(1).double()
