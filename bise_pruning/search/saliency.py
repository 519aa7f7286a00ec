"""How much the outputs depend on each unit, for a cut that is mended afterwards."""

import torch
from torch import Tensor

from bise_pruning.graph.gates import GatedModel
from bise_pruning.samples.indexed import Samples

_ROWS_AT_ONCE = 4


def saliency(gated: GatedModel, samples: Samples) -> Tensor:
    """The mean squared change of a row's outputs, to first order, as a unit falls to its mean.

    This is Fisher pruning (Theis et al., 2018), but on the outputs: a head that fits its rows
    leaves the loss almost no gradient. Random signs let one backward pass stand for all outputs.
    """
    total = torch.zeros(gated.structure.units, device=gated.device)
    for rows in torch.arange(len(samples)).tensor_split(max(1, len(samples) // _ROWS_AT_ONCE)):
        gates = total.new_ones(len(rows), len(total)).requires_grad_()
        with gated.closing_to_means():
            outputs, _ = gated(samples.inputs(rows, gated.device), gates, samples.target)
            signs = 2 * torch.randint(2, outputs.shape).to(outputs) - 1
            total += torch.autograd.grad(outputs, gates, signs)[0].square().sum(0)
    return total / len(samples)
