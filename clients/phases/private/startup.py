"""Start-up: the form of the data without any figure, and then counts."""

import numpy as np
import torch

from clients.node.client import Client
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Array
from fl_debias.data.inputs.arrays import Numbers
from fl_debias.data.inputs.tabular import Tabular
from fl_debias.data.partition.shift import Shifted
from fl_debias.preflight import group_counts
from fl_debias.protocol.private.releases import NoisyGroups, NoisyValues
from fl_debias.protocol.statistics import names_only


def form_only(client: Client, own: Json) -> Json:
    """No category is named. The sizes say no more than the settings do."""
    inputs = names_only(own["inputs"])
    if "categorical" in inputs:
        inputs["categorical"] = {column: [] for column in inputs["categorical"]}
    trains = int(client.name not in client.config.data.holdout)
    return {"inputs": inputs, "sizes": [trains, trains, 1]}


def groups(client: Client, request: NoisyGroups) -> Tensors:
    return {"rows": group_counts(client.data.train, client.run.schema)}


def values(client: Client, request: NoisyValues) -> Tensors:
    """A record with many values in a column, as an image has, is spread over their bins."""
    counts = []
    for own, edges in zip(_columns(client, len(request.edges)), request.edges.numpy(), strict=True):
        bins = np.searchsorted(np.sort(edges), own[~np.isnan(own)], side="right")
        counts.append(np.bincount(bins, minlength=len(edges) + 1) / np.prod(own.shape[1:]))
    return {"rows": torch.from_numpy(np.stack(counts))}


def _columns(client: Client, wanted: int) -> list[Array]:
    inputs, rows = client.shard.dataset.inputs, client.shard.train
    inputs = inputs.inputs if isinstance(inputs, Shifted) else inputs
    if isinstance(inputs, Tabular):
        return [column[rows] for _, column in sorted(inputs.numeric.items())]
    assert isinstance(inputs, Numbers)
    return [inputs.values[rows]] if wanted == 1 else list(inputs.values[rows].swapaxes(0, 1))
