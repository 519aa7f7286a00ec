"""Labelled samples that are fetched by index, a batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from bise_pruning.calling import Inputs, map_inputs
from bise_pruning.errors import BiseError

MAX_BATCH_VALUES = 1 << 23


@dataclass(frozen=True)
class Samples:
    fetch: Callable[[Tensor], Any]  # indices -> a batch of the model's inputs
    labels: Tensor
    biases: Tensor  # [samples, biases]; no columns where the bias is unknown
    home: torch.device | None = None  # set if `fetch` also takes indices on that device

    def __len__(self) -> int:
        return len(self.labels)

    def inputs(self, indices: Tensor, device: torch.device) -> Inputs:
        return map_inputs(self.fetch(indices), lambda tensor: tensor.to(device))

    def example(self, device: torch.device, size: int = 16) -> Inputs:
        """A batch from across the data."""
        return self.inputs(torch.linspace(0, len(self) - 1, size).long(), device)

    def batches(self, device: torch.device, size: int = 256) -> Iterator[Inputs]:
        """In order. Large inputs come in smaller batches than `size`, to bound the memory."""
        if len(self) and isinstance(first := self.fetch(torch.zeros(1, dtype=torch.long)), Tensor):
            size = min(size, max(1, MAX_BATCH_VALUES // first.numel()))
        for start in range(0, len(self), size):
            yield self.inputs(torch.arange(start, min(start + size, len(self))), device)

    def subset(self, rows: Tensor) -> "Samples":
        return Samples(lambda at: self.fetch(rows[at]), self.labels[rows], self.biases[rows])

    def with_biases(self, biases: Tensor) -> "Samples":
        return replace(self, biases=biases)

    @classmethod
    def from_dataset(cls, dataset: Any) -> "Samples":
        """Wrap a data set of (x, label), (x, label, bias) or (x, label, bias, bias, ...)."""
        if isinstance(dataset, Samples):
            return dataset
        if isinstance(dataset, torch.utils.data.DataLoader):
            raise BiseError("Pass the data set itself (loader.dataset), not its DataLoader.")
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            dataset = list(dataset)
        if len(dataset) == 0:
            raise BiseError("The data set is empty.")
        rows = [_targets(dataset[index], index) for index in range(len(dataset))]
        if len({len(row) for row in rows}) > 1:
            raise BiseError("The samples differ in their number of bias values.")
        table = torch.tensor(rows)

        def fetch(indices: Tensor) -> Any:
            return default_collate([dataset[index][0] for index in indices.tolist()])

        return cls(fetch, table[:, 0], table[:, 1:])


def _targets(item: Any, index: int) -> list[int]:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise BiseError(f"Sample {index} is not a tuple of (x, label, bias).")
    try:
        label, *biases = (torch.as_tensor(part).flatten().tolist() for part in item[1:])
        values = label + [value for bias in biases for value in bias]
        if len(label) == 1 and all(value == int(value) for value in values):
            return [int(value) for value in values]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise BiseError(f"Sample {index}: the label and bias must be whole numbers, not {item[1:]}.")


def draw(weights: Tensor, count: int) -> Tensor:
    """Indices drawn with replacement, in proportion to `weights`."""
    bounds = weights.double().cumsum(0)
    picks = torch.rand(count, dtype=torch.float64) * bounds[-1]
    return torch.searchsorted(bounds, picks).clamp(max=len(weights) - 1)
