"""The records of one step, in batches that fit in memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bise_pruning.samples.indexed import MAX_BATCH_VALUES, Samples
from bise_pruning.samples.weights import GroupWeights
from clients.node.client import Client
from clients.phases.private import noise
from fl_debias.data.inputs.augment import augmented

_BATCH = 256


def drawn_batches(
    client: Client, rate: float, chances: Tensor, augment: str
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Inputs, labels and biases. Whatever `chances` the server sent, none exceeds `rate`."""
    train, device = client.data.train, client.run.device
    rows = noise.poisson_sample(
        rate * GroupWeights(chances.double().clamp(0, 1), []).of(train.codes, train.biases)
    )
    values = torch.Size(client.run.schema.encoding["shape"]).numel()
    for part in rows.split(max(1, min(_BATCH, MAX_BATCH_VALUES // values))) if len(rows) else ():
        inputs = _inputs(train, part, augment)
        yield inputs.to(device), train.labels[part].to(device), train.biases[part].to(device)


def _inputs(samples: Samples, rows: Tensor, augment: str) -> Tensor:
    """A user's augmentation gets one record at a time, since it might mix them."""
    fetch = augmented(samples, augment).fetch
    return torch.cat([fetch(row) for row in rows.split(1)]) if ":" in augment else fetch(rows)
