"""Images as arrays of 8 or 16 bits, scaled a batch at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Fetch

# Mean and standard deviation of each channel, on a scale of 0 to 1.
SCALINGS = {
    "symmetric": ([0.5], [0.5]),
    "unit": ([0.0], [1.0]),
    "faint": ([0.0], [255.0]),  # the BISE paper's Multi-Color MNIST is divided by 255 twice
    "imagenet": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    "cifar": ([0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]),
}


class Pictures(ABC):
    """Inputs that a pretrained model of images can read."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def content(self, row: int) -> bytes: ...

    @abstractmethod
    def slices(self, row: int, side: int) -> Array:
        """float32 [slices, height, width, 1 or 3] from 0 to 1, to be resized to about `side`."""


class ImageArray(Protocol):
    """[rows, height, width, channels]: in memory, mapped from disk, or made on demand."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Array, /) -> Array: ...


@dataclass(frozen=True)
class Pixels(Pictures):
    images: ImageArray

    def __len__(self) -> int:
        return self.images.shape[0]

    @property
    def white(self) -> int:
        return int(np.iinfo(self.images.dtype).max)

    def content(self, row: int) -> bytes:
        return self.images[np.array([row])].tobytes()

    def slices(self, row: int, side: int) -> Array:
        return self.images[np.array([row])] / np.float32(self.white)

    def describe(self, rows: Array) -> Json:
        _, height, width, channels = self.images.shape
        return {"kind": "image", "shape": [channels, height, width]}

    def encoder(self, encoding: Json) -> Fetch:
        mean, deviation = (torch.tensor(encoding[key]) for key in ("mean", "deviation"))
        to_grey = encoding["shape"][0] == 1 < self.images.shape[3]  # files, for a model of grey
        scale, offset = 1 / (self.white * deviation), mean / deviation

        def fetch(rows: Tensor) -> Tensor:
            batch = torch.from_numpy(np.asarray(self.images[rows.numpy()], np.float32))
            batch = batch.mean(dim=3, keepdim=True) if to_grey else batch
            # The permuted view is channels-last, the layout that convolutions run fastest in.
            return batch.mul_(scale).sub_(offset).permute(0, 3, 1, 2)

        return fetch


def image_encoding(shape: list[int], scaling: str) -> Json:
    mean, deviation = SCALINGS[scaling]
    if len(mean) not in (1, shape[0]):
        mean, deviation = [float(np.mean(mean))], [float(np.mean(deviation))]
    return {"kind": "image", "shape": shape, "mean": mean, "deviation": deviation}
