"""A client's part in cutting a pretrained backbone: what to cut, and how to mend the rest."""

import torch

from bise_pruning.graph.mending import input_moments
from bise_pruning.samples.indexed import Samples
from bise_pruning.search.saliency import saliency
from clients.node.client import Client
from clients.phases.groups import Groups
from clients.phases.search import frozen_model
from fl_debias.protocol.search import LayerMoments, MaskSaliency, MaskSums, MomentSums

_ROWS_TO_MEND = 256  # of all the clients together; more did not help


def saliencies(client: Client, request: MaskSaliency) -> MaskSums:
    gated, groups = frozen_model(client.run, request), Groups(client, request.counts)
    with client.seeded(request.round, "saliency"):
        found = saliency(gated, _drawn(groups, client.config.bise.batch_size))
    share = groups.share_of_weight
    return MaskSums({"logits": found.double() * share}, 0.0, share)


def moments(client: Client, request: LayerMoments) -> MomentSums:
    model, groups = client.model_of(request.model), Groups(client, request.counts)
    with client.seeded("moments"):
        rows = _drawn(groups, _ROWS_TO_MEND)
    # One at a time, so that no text is padded.
    found = input_moments(model.eval(), request.inputs, rows.batches(client.run.device, 1))
    return MomentSums({k: own * groups.share_of_weight / len(rows) for k, own in found.items()})


def _drawn(groups: Groups, total: int) -> Samples:
    """This client's part of `total` rows, by their groups' weights. A repeat would add little."""
    train = groups.data.train
    weights = groups.weights.of(train.codes, train.biases)
    count = min(groups.batch_size(total), int(weights.count_nonzero()))
    return train.subset(torch.multinomial(weights, count))
