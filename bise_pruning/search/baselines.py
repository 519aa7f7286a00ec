"""Masks that know nothing of the bias, at the sparsity of one that does."""

import torch
from torch import Tensor, nn

from bise_pruning.graph.structure import Structure


def random_mask(structure: Structure, like: Tensor) -> Tensor:
    return _keep_best(structure, torch.rand(structure.units), like)


@torch.no_grad()
def magnitude_mask(structure: Structure, like: Tensor, model: nn.Module) -> Tensor:
    """Keep the units whose incoming weights have the largest L1 norm."""
    norms = torch.zeros(structure.units)
    for piece, units in structure.slices():
        weight = getattr(model.get_submodule(piece.layer), "weight", None)
        if piece.side == "out" and weight is not None and weight.dim() > 1:
            norms.index_add_(0, units, weight[piece.positions].flatten(1).abs().sum(1).cpu())
    return _keep_best(structure, norms, like)


def _keep_best(structure: Structure, scores: Tensor, like: Tensor) -> Tensor:
    """As many units in each group as `like` keeps, so parameters and MACs match too."""
    margins = []
    for name, part in structure.split(scores).items():
        ranks = part.argsort(descending=True, stable=True).argsort()
        margins.append(structure.split(like.cpu())[name].sum() - 1 - ranks)
    return structure.mask(torch.cat(margins))
