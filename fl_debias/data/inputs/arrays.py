"""Arrays of numbers, standardised by each column's or channel's mean and deviation."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Fetch
from fl_debias.data.inputs.aggregates import moments, standardisation


@dataclass(frozen=True)
class Numbers:
    """[rows, features], or images as [rows, channels, height, width]."""

    values: Array

    def content(self, row: int) -> bytes:
        return self.values[row].tobytes()

    def describe(self, rows: Array) -> Json:
        _, *shape = self.values.shape
        channels = [moments(self.values[rows, channel].ravel()) for channel in range(shape[0])]
        return {"kind": "array", "shape": shape, "moments": channels}

    def encoder(self, encoding: Json) -> Fetch:
        spread = (-1, *[1] * (self.values.ndim - 2))
        mean, deviation = (np.reshape(encoding[key], spread) for key in ("mean", "deviation"))

        def fetch(rows: Tensor) -> Tensor:
            return torch.from_numpy((self.values[rows.numpy()] - mean) / deviation).float()

        return fetch


def array_encoding(shape: list[int], clients: list[Json]) -> Json:
    per_channel = zip(*(client["moments"] for client in clients), strict=True)
    _, mean, deviation = zip(*map(standardisation, per_channel), strict=True)
    kind = "image" if len(shape) == 3 else "vector"
    return {"kind": kind, "shape": shape, "mean": list(mean), "deviation": list(deviation)}
