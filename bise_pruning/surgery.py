"""Remove units physically, and check the result against the gated model."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from bise_pruning.attention import recount_heads
from bise_pruning.calling import CONVOLUTIONS, Inputs, logits_of
from bise_pruning.errors import BiseError
from bise_pruning.gates import GatedModel
from bise_pruning.structure import Plan, Side, Structure

Model = TypeVar("Model", bound=nn.Module)

TOLERANCE = 1e-4
_PER_OUTPUT = ("weight", "bias", "running_mean", "running_var")


def remaining(size: int, removed: list[int]) -> Tensor:
    keep = torch.ones(size, dtype=torch.bool)
    keep[removed] = False
    return keep.nonzero().flatten()


def cut(model: Model, plan: Plan) -> Model:
    """A copy of `model` without the planned positions. Kept weights are not altered."""
    model = copy.deepcopy(model)
    for name, sides in plan.items():
        for side, removed in sides.items():
            _cut_layer(model.get_submodule(name), side, removed)
    recount_heads(model)
    return model


def remove(model: Model, structure: Structure, mask: Tensor, example: Inputs) -> Model:
    """The smaller model that `mask` describes, verified on `example`."""
    pruned = cut(model, structure.plan(mask)).eval()
    error = mismatch(GatedModel(model, structure), mask, pruned, example)
    if not error <= TOLERANCE:
        raise BiseError(
            f"The pruned model differs from the gated one by {error:.1e} (limit {TOLERANCE}): "
            "an operation mixes channels in a way that the trace missed."
        )
    return pruned


@torch.no_grad()
def mismatch(gated: GatedModel, mask: Tensor, pruned: nn.Module, example: Inputs) -> float:
    """The largest logit difference; relative to the largest logit where that exceeds 1."""
    # TF32, CUDA's default for convolutions, is too coarse for this comparison.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, _ = gated(example, mask.to(gated.device))
        actual = logits_of(pruned, example)
    if actual.shape != expected.shape:
        return float("inf")
    return float((actual - expected).abs().max() / expected.abs().max().clamp(min=1))


def _cut_layer(layer: nn.Module, side: Side, removed: list[int]) -> None:
    dim, names = (1, ("weight",)) if side == "in" else (0, _PER_OUTPUT)
    for name in names:
        if (tensor := getattr(layer, name, None)) is not None:
            kept = remaining(tensor.shape[dim], removed).to(tensor.device)
            smaller = tensor.detach().index_select(dim, kept)
            if isinstance(tensor, nn.Parameter):
                smaller = nn.Parameter(smaller, tensor.requires_grad)
            setattr(layer, name, smaller)

    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, CONVOLUTIONS):
        if layer.groups > 1:  # depthwise
            layer.groups = len(layer.weight)
        layer.out_channels = len(layer.weight)
        layer.in_channels = layer.weight.shape[1] * layer.groups
    elif isinstance(layer, _NormBase):
        layer.num_features -= len(removed)
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters = len(layer.weight)
