"""Stand-in bias labels: a briefly trained model has learnt the shortcut and little else."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from bise_pruning.graph.calling import device_of, logits_of
from bise_pruning.graph.copies import clone
from bise_pruning.progress import Progress
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.targets import Number


def train_identifier(
    model: nn.Module, samples: Samples, progress: Progress, batch_size: int = 32
) -> nn.Module:
    """A copy of `model`, reset and trained for one epoch."""
    identifier = clone(model).requires_grad_(True)
    identifier.train()
    for module in identifier.modules():
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    device = device_of(identifier)
    optimizer = torch.optim.Adam(identifier.parameters(), lr=1e-3)
    batches = torch.randperm(len(samples)).split(batch_size)
    for indices in progress.over("Learning the shortcut", batches):
        if len(indices) > 1:  # BatchNorm cannot train on one sample
            logits = logits_of(identifier, samples.inputs(indices, device), samples.target)
            samples.target.loss(logits, samples.labels[indices].to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
    identifier.eval()
    return identifier


def in_standard_units(splits: list[Samples]) -> list[Samples]:
    """One epoch would not even bring a fresh model's output to the mean of a large number."""
    if not isinstance(target := splits[0].target, Number):
        return splits
    mean, spread = float(splits[0].labels.mean()), target.spread
    standard = Number([(edge - mean) / spread for edge in target.edges])
    return [replace(own, labels=(own.labels - mean) / spread, target=standard) for own in splits]


def predicted_biases(identifier: nn.Module, samples: Samples) -> Tensor:
    """The identifier's predictions, as one bias column."""
    if not len(samples):
        return torch.empty(0, 1, dtype=torch.long)
    return samples.target.stand_in(samples.outputs_of(identifier))
