"""Labelled samples that are fetched by index, a batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bise_pruning.graph.calling import Inputs, device_of, logits_of, map_inputs
from bise_pruning.samples.targets import CLASSES, Target

MAX_BATCH_VALUES = 1 << 23


@dataclass(frozen=True)
class Samples:
    fetch: Callable[[Tensor], Any]  # indices -> a batch of the model's inputs
    labels: Tensor
    biases: Tensor  # [samples, biases]; no columns where the bias is unknown
    home: torch.device | None = None  # set if `fetch` also takes indices on that device
    target: Target = CLASSES

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def codes(self) -> Tensor:
        """[samples, answers]: each answer's place on the first axis of a table of groups."""
        return self.target.codes(self.labels)

    def inputs(self, indices: Tensor, device: torch.device) -> Inputs:
        return map_inputs(self.fetch(indices), lambda tensor: tensor.to(device))

    def example(self, device: torch.device, size: int = 16) -> Inputs:
        """A batch from across the data."""
        return self.inputs(torch.linspace(0, len(self) - 1, size).long(), device)

    def batches(self, device: torch.device, size: int = 256) -> Iterator[Inputs]:
        """In order. Large inputs come in smaller batches than `size`, to bound the memory."""
        if len(self) and isinstance(first := self.fetch(torch.zeros(1, dtype=torch.long)), Tensor):
            size = min(size, max(2, MAX_BATCH_VALUES // first.numel()))
        for indices in in_batches(torch.arange(len(self)), size):
            yield self.inputs(indices, device)

    @torch.no_grad()
    def outputs_of(self, model: nn.Module) -> Tensor:
        """[samples, outputs], on the CPU. There must be a sample."""
        batches = self.batches(device_of(model))
        return torch.cat([logits_of(model, batch, self.target).float().cpu() for batch in batches])

    def subset(self, rows: Tensor) -> "Samples":
        labels, biases = self.labels[rows], self.biases[rows]
        return Samples(lambda at: self.fetch(rows[at]), labels, biases, None, self.target)

    def with_biases(self, biases: Tensor) -> "Samples":
        return replace(self, biases=biases)


def in_batches(indices: Tensor, size: int) -> list[Tensor]:
    """A last sample joins the batch before it, since .squeeze() spoils a batch of one."""
    batches = list(indices.split(size)) if len(indices) else []
    if len(batches) > 1 and len(batches[-1]) == 1 < size:
        batches[-2:] = [torch.cat(batches[-2:])]
    return batches


def draw(weights: Tensor, count: int) -> Tensor:
    """Indices drawn with replacement, in proportion to `weights`."""
    bounds = weights.double().cumsum(0)
    picks = torch.rand(count, dtype=torch.float64) * bounds[-1]
    return torch.searchsorted(bounds, picks).clamp(max=len(weights) - 1)
