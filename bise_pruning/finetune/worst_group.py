"""The goal `worst-group`: weights that move towards the groups that do worst.

They need only counts of hits, which add across the holders of the data. The hits are those on
training samples: a rare group has few others, and validation data stays fit to judge the result.
"""

import torch
from torch import Tensor, nn

from bise_pruning.graph.calling import device_of, logits_of
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.weights import TINY_GROUP, count_groups

MOVES = 20  # of the weights, in a fine-tuning with at least as many steps or rounds
# A move looks at about this many samples at most, so that its cost does not grow with the data.
SAMPLES_COUNTED = 16_384
# No weight falls below this factor, so that a group that was let go can come back.
LEAST_EMPHASIS = 0.02


def moves_after(done: int, total: int) -> bool:
    """Whether the weights move after this step or round."""
    return done < total and done * MOVES // total > (done - 1) * MOVES // total


@torch.no_grad()
def count_hits(model: nn.Module, samples: Samples, counts: Tensor) -> Tensor:
    """[2, *groups]: the right answers, and the samples asked. `counts` are of all the data."""
    chances = SAMPLES_COUNTED / counts.count_nonzero() / counts[(samples.labels, *samples.biases.T)]
    asked = samples.subset((torch.rand(len(samples)) < chances).nonzero()[:, 0])
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    answers = [logits_of(model, batch).argmax(1).cpu() for batch in asked.batches(device_of(model))]
    for layer, mode in modes.items():
        layer.training = mode
    right = torch.cat([asked.labels[:0], *answers]) == asked.labels
    hits = count_groups(asked.labels[right], asked.biases[right], counts.shape)
    return torch.stack([hits, count_groups(asked.labels, asked.biases, counts.shape)])


def moved(emphasis: Tensor, hits: Tensor, counts: Tensor, rate: float) -> Tensor:
    """Each group's factor on its weight, times exp(rate * its error), with a mean of about 1.

    A small group's error is mostly chance. So it is pulled towards its label's, and the factor
    of a group of n samples stays within 1 + n / TINY_GROUP.
    """
    wrong, asked = (hits[1] - hits[0]).flatten(1), hits[1].flatten(1)
    of_label = wrong.sum(1, keepdim=True) / asked.sum(1, keepdim=True).clamp(min=1)
    errors = (wrong + TINY_GROUP * of_label) / (asked + TINY_GROUP)
    raised = emphasis * (rate * errors.view_as(emphasis)).exp()
    raised = (raised / raised[counts > 0].mean()).clamp(min=LEAST_EMPHASIS)
    return raised.minimum(1 + counts / TINY_GROUP)
