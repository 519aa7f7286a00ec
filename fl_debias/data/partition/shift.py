"""partition.kind=feature: clients that have the same labels, and differ in their inputs."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fl_debias.base import seeds
from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Fetch, RawInputs
from fl_debias.data.inputs import tabular

# At partition.shift=1. The last two are in the units of the model's inputs.
_MOST_TURN, _OFFSET, _MOST_NOISE = math.radians(45), 0.3, 0.3


@dataclass(frozen=True)
class Shifted:
    """A row looks the same each time that it is fetched, in whatever batch."""

    inputs: RawInputs
    owners: Array  # each row's client
    rows: Array  # each row's number in the whole data, which fixes its noise
    clients: int
    strength: float
    seed: int

    def content(self, row: int) -> bytes:
        return self.inputs.content(row)

    def describe(self, rows: Array) -> Json:
        return self.inputs.describe(rows)

    def encoder(self, encoding: Json) -> Fetch:
        plain, shape = self.inputs.encoder(encoding), encoding["shape"]
        changeable = _changeable(encoding)
        rng, steps = seeds.generator(self.seed, "shift"), np.linspace(0, 1, self.clients)
        angles = (2 * steps - 1) * _MOST_TURN * self.strength
        noises = rng.permutation(steps) * _MOST_NOISE * self.strength
        offsets = rng.normal(0, _OFFSET * self.strength, (self.clients, shape[0]))

        def fetch(rows: Tensor) -> Tensor:
            batch, owners = plain(rows), self.owners[rows.numpy()]
            if encoding["kind"] == "image" and len(rows):
                batch = _turned(batch, torch.from_numpy(angles[owners]).float())
            change = np.empty(batch.shape, np.float32)
            for at, (row, owner) in enumerate(zip(self.rows[rows.numpy()], owners, strict=True)):
                noise = np.random.default_rng([self.seed, row]).normal(0, noises[owner], shape)
                change[at] = ((noise.T + offsets[owner]) * changeable).T
            return batch + torch.from_numpy(change)

        return fetch


def _changeable(encoding: Json) -> Array:
    """1 for each channel or feature that is a measure, and 0 for flags and categories."""
    is_table = encoding["kind"] == "table"
    measures = tabular.measures(encoding) if is_table else np.ones(encoding["shape"][0])
    if encoding["kind"] == "text" or encoding.get("integers") or not measures.any():
        raise UserError("partition.kind=feature needs images or numbers to change.")
    return measures


def _turned(images: Tensor, angles: Tensor) -> Tensor:
    cos, sin, zero, aspect = (
        angles.cos(),
        angles.sin(),
        0 * angles,
        images.shape[2] / images.shape[3],
    )
    matrices = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
