"""A client's part in the search for a shortcut."""

import numpy as np
import torch
from torch import Tensor

from bise_pruning.samples.targets import Target
from clients.node.client import Client
from clients.phases.groups import keep_stand_in
from fl_debias.base import storage
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Array
from fl_debias.protocol.identifier import GroupSums
from fl_debias.protocol.suspects import (
    CLUSTERS,
    Cluster,
    Clustering,
    ClusterSums,
    Evidence,
    Examine,
    TakeAsBias,
)
from fl_debias.startup.rows import candidate_codes

EXAMPLES_FILE = "clusters.json"  # for the site's own report: each cluster's most typical rows
_FEWEST_PEOPLE = 5  # the total of fewer would come close to one person's features
_EXAMPLES = 6
_LEAST_LOSS = 1e-6


def cluster(client: Client, request: Cluster) -> ClusterSums:
    features, _ = client.features_under(request.untrained)
    features = features[_one_each(client, client.shard.train)].double()
    nearest = torch.cdist(features, request.centres).argmin(1)
    rows = nearest.bincount(minlength=len(request.centres))
    totals = torch.zeros_like(request.centres).index_add(0, nearest, features)
    may_leave = rows >= _FEWEST_PEOPLE
    return ClusterSums(rows * may_leave, {"totals": totals * may_leave[:, None]})


def examine(client: Client, request: Examine) -> Evidence:
    schema, data, rows = client.run.schema, client.data, _rows(client)
    task, size = schema.task, schema.group_shape[0]
    at = _one_each(client, rows)
    labels = torch.cat([data.train.labels, data.validation.labels])[at]
    features = torch.cat(client.features_under(request.untrained))[at].double()
    learnt = torch.cat(client.features_under(request.model))[at]
    with torch.no_grad():
        outputs = client.model_of(request.model).head.cpu()(learnt).double()
    codes, losses = task.codes(labels), task.losses(outputs, labels)
    scores = (losses + _LEAST_LOSS).log()  # near enough to a margin for an analysis of variance
    moments = torch.stack([scores**0, scores, scores**2, losses, task.hits(outputs, labels)])
    is_known = codes >= 0

    def table(values: Tensor, count: int) -> Tensor:
        cells = (codes * count + values[:, None])[is_known]
        sums = moments.new_zeros(len(moments), size * count).index_add(
            1, cells, moments[:, is_known]
        )
        return sums.view(-1, size, count)

    attributes, sizes = _attributes(client, request), request.sizes(schema)
    tables = {name: table(attributes[name][at], count) for name, count in sizes.items()}
    return Evidence(tables, _of_site(features, codes, task, size))


def _of_site(features: Tensor, codes: Tensor, task: Target, size: int) -> Tensors:
    members = features.new_zeros(size + 1, len(codes)).scatter(0, codes.T + 1, 1)[1:]
    rows, totals = members.sum(1), members @ features
    answered = torch.cat([part.sum().expand(len(part)) for part in task.tables(rows)])
    by_code = {
        "cells": rows.sign(),
        "likelihood": rows.xlogy(rows / answered.clamp(min=1)),
        "features": totals.square().sum(1) / rows.clamp(min=1),
        "squares": members @ features.square().sum(1),
    }
    # Only their totals leave. By code, they would hint at each site's own counts.
    found = {k: torch.stack([p.sum() for p in task.tables(own)]) for k, own in by_code.items()}
    return found | {"sites": torch.tensor(1), "rows": rows, "totals": totals}


def take_as_bias(client: Client, request: TakeAsBias) -> GroupSums:
    values = _attributes(client.whole, request)[request.attribute][:, None]
    cut = len(client.whole.shard.train)
    biases = {"train": values[:cut].clone(), "validation": values[cut:].clone()}
    return keep_stand_in(client, biases, request.values(client.run.schema))


def _rows(client: Client) -> Array:
    return np.concatenate([client.shard.train, client.shard.validation])


def _one_each(client: Client, rows: Array) -> Tensor:
    """The place of each person's first row. Their other rows are no further evidence."""
    groups = client.shard.dataset.groups
    return torch.from_numpy(np.unique(rows if groups is None else groups[rows], True)[1])


def _attributes(client: Client, request: Clustering) -> Tensors:
    """Each one's value in the training rows, and then in the validation rows."""
    schema, rows = client.run.schema, _rows(client)
    found = dict(zip(schema.candidates, candidate_codes(client.shard, schema, rows).T, strict=True))
    if len(request.centres):
        features = torch.cat(client.features_under(request.untrained)).double()
        distances, found[CLUSTERS] = torch.cdist(features, request.centres).min(1)
        order = distances.argsort()
        examples = {
            f"cluster {at + 1}": rows[
                order[found[CLUSTERS][order] == at][:_EXAMPLES].numpy()
            ].tolist()
            for at in range(len(request.centres))
        }
        storage.write_json(client.folder / EXAMPLES_FILE, examples, durable=False)
    return found
