"""A client's part in weighing a later stage against the global model."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from bise_pruning.graph.surgery import cut
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.weights import GroupWeights
from clients.node.client import Client
from clients.phases.groups import Groups
from clients.phases.thresholds import outputs_of
from fl_debias.base.tensors import Tensors
from fl_debias.models.decision import Decision
from fl_debias.models.thresholded import restored
from fl_debias.protocol.crossfit import MODELS, FeatureMoments, LeaveOneOut
from fl_debias.scores.binary import everyone
from fl_debias.scores.choice import terms
from fl_debias.scores.counts import add_by_group

_ROWS_AT_ONCE = 4096


def evidence(
    client: Client, counts: Tensor, split: str, old: Tensor, new: Tensor, shape: tuple[int, ...]
) -> Tensor:
    """From two models' outputs on a split's rows, by the groups of `shape`."""
    samples, weights = _weighed(client, counts, split)
    if client.config.goal == "accuracy":
        weights = (samples.codes >= 0).float()
    merits = (client.run.schema.task.merits(own, samples.labels).nan_to_num() for own in (old, new))
    each = terms(weights, *merits)
    return add_by_group(each, samples.codes, samples.biases, shape) if shape else each.sum((1, 2))


def moments(client: Client, request: FeatureMoments) -> Tensors:
    sums = {k: own.double() for k, own in request.parts(client.run.schema).items()}
    for model in MODELS:
        for features, weights, targets in _batches(client, request, model):
            weighted, size = features.T * weights.T[:, None], features.shape[1]
            sums[f"{model}/products"] += (weighted @ features)[:, *torch.triu_indices(size, size)]
            sums[f"{model}/targets"] += weighted @ targets
            sums[f"{model}/squared weights"] += weights.square().sum(0)
    return sums


def leave_one_out(client: Client, request: LeaveOneOut) -> Tensors:
    def outputs(model: str) -> Iterator[Tensor]:
        yield torch.zeros(0, client.run.schema.task.outputs)
        for features, weights, targets in _batches(client, request, model):
            pull = (((features @ request.inverses[model]) * features).sum(2) * weights.T)[..., None]
            unseen = (features @ request.heads[model] - pull * targets) / (1 - pull).clamp(min=1e-6)
            yield unseen.movedim(0, 1).flatten(1).float()

    def as_it_is(model: str) -> Tensor:
        plan, train = {} if model == MODELS[0] else request.plan, client.data.train
        network = restored(
            cut(client.run.skeleton, plan).placed(client.run.device), getattr(request, model)
        )
        decision = Decision(client.run.schema, request.decisions[model])
        return decision.decided(outputs_of(network, train), train.biases)

    old, new = (torch.cat([*outputs(k)]) if request.heads else as_it_is(k) for k in MODELS)
    return {"evidence": evidence(client, request.counts, "train", old, new, request.weighs)}


def _weighed(client: Client, counts: Tensor, split: str) -> tuple[Samples, Tensor]:
    groups = Groups(client, counts)
    samples: Samples = getattr(groups.data, split)
    weights = GroupWeights.of_any(groups.counts, "group", client.run.schema.task)
    return samples, weights.of_answers(samples.codes, samples.biases)


def _batches(
    client: Client, request: FeatureMoments | LeaveOneOut, model: str
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Features, weights by answer, and targets as [answers, rows, outputs of each]."""
    task, (samples, weights) = client.run.schema.task, _weighed(client, request.counts, "train")
    if is_first := model == MODELS[0]:  # the labels count alike, as under a threshold that is moved
        by_code = request.counts.reshape(len(request.counts), -1).sum(1, True)
        even = GroupWeights.of_any(by_code, "group" if task.questions else "none", task)
        weights = even.of_answers(samples.codes, everyone(len(samples)))
    features = client.features_under(getattr(request, model), None if is_first else request.plan)[0]
    answers, size = request.size(client.run.schema, model)
    if features.shape[1] >= size:
        same = torch.Generator().manual_seed(0)
        features = features @ torch.randn(features.shape[1], size - 1, generator=same)
    with torch.enable_grad():  # where the loss pulls an output of zero
        outputs = torch.zeros(len(samples), task.outputs, requires_grad=True)
        (slopes,) = torch.autograd.grad(task.losses(outputs, samples.labels).sum(), outputs)
    for at in torch.arange(len(samples)).split(_ROWS_AT_ONCE):
        targets = -slopes[at].unflatten(1, (answers, -1)).movedim(1, 0).double()
        yield functional.pad(features[at].double(), (0, 1), value=1), weights[at].double(), targets
