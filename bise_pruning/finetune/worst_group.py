"""The goal `worst-group`: weights that move towards the groups that do worst.

They need only counts of hits, which add across the holders of the data. The hits are those on
training samples: a rare group has few others, and validation data stays fit to judge the result.
"""

import torch
from torch import Tensor, nn

from bise_pruning.graph.calling import evaluating
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.targets import UNKNOWN
from bise_pruning.samples.weights import TINY_GROUP, count_groups

MOVES = 20  # of the weights, in a fine-tuning with at least as many steps or rounds
# A move looks at about this many samples at most, so that its cost does not grow with the data.
SAMPLES_COUNTED = 16_384
# No weight falls below this factor, so that a group that was let go can come back.
LEAST_EMPHASIS = 0.02


def moves_after(done: int, total: int) -> bool:
    """Whether the weights move after this step or round."""
    return done < total and done * MOVES // total > (done - 1) * MOVES // total


def count_hits(model: nn.Module, samples: Samples, counts: Tensor) -> Tensor:
    """[2, *groups]: the right answers, and the answers asked. `counts` are of all the data."""
    sizes = counts[(codes := samples.codes, *samples.biases.T[..., None])]
    chances = (SAMPLES_COUNTED / counts.count_nonzero() / sizes).where(codes >= 0, 0).sum(1)
    if not (asked := samples.subset((torch.rand(len(samples)) < chances).nonzero()[:, 0])):
        return counts.new_zeros(2, *counts.shape, dtype=torch.long)
    with evaluating(model):
        right = asked.target.hits(asked.outputs_of(model), asked.labels)
    tables = asked.codes.where(right, UNKNOWN), asked.codes
    return torch.stack([count_groups(own, asked.biases, counts.shape) for own in tables])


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
