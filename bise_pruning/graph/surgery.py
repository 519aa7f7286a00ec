"""Remove units physically, and check the result against the gated model."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from bise_pruning.errors import BiseError
from bise_pruning.graph.attention import attention_blocks
from bise_pruning.graph.calling import Inputs, fresh, logits_of, steady
from bise_pruning.graph.copies import Model, clone, eval_copy
from bise_pruning.graph.gates import GatedModel
from bise_pruning.graph.structure import Plan, Side, Structure
from bise_pruning.graph.widths import recount_blocks, recount_layer, widths_of

TOLERANCE = 1e-4
_PER_OUTPUT = ("weight", "bias", "running_mean", "running_var")


def remaining(size: int, removed: list[int]) -> Tensor:
    keep = torch.ones(size, dtype=torch.bool)
    keep[removed] = False
    return keep.nonzero().flatten()


def cut(model: Model, plan: Plan) -> Model:
    """A copy without the planned positions. Kept weights keep their values and layout."""
    model = clone(model)
    before, blocks = widths_of(model), list(attention_blocks(model))
    for name, sides in plan.items():
        for side, removed in sides.items():
            _cut_layer(model.get_submodule(name), side, removed)
    for block in blocks:
        block.recount(model)
    recount_blocks(model, before)
    return model


def remove(model: Model, structure: Structure, mask: Tensor, example: Inputs) -> Model:
    """The smaller model that `mask` describes, verified on `example`."""
    pruned = cut(model, structure.plan(mask))
    pruned.eval()
    error = mismatch(GatedModel(model, structure), mask, eval_copy(pruned), example)
    if not error <= TOLERANCE:
        raise BiseError(
            f"The pruned model differs from the gated one by {error:.1e} (limit {TOLERANCE}): "
            "an operation mixes channels in a way that the trace missed."
        )
    return pruned


@torch.no_grad()
def mismatch(gated: GatedModel, mask: Tensor, pruned: nn.Module, example: Inputs) -> float:
    # TF32, CUDA's default for convolutions, is too coarse for this comparison.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with steady():
            expected, _ = gated(fresh(example), mask.to(gated.device))
        with steady():
            return difference(logits_of(pruned, fresh(example)), expected)


def difference(actual: Tensor, expected: Tensor) -> float:
    """The largest one; relative to the largest logit where that exceeds 1."""
    if actual.shape != expected.shape:
        return float("inf")
    return float((actual - expected).abs().max() / expected.abs().max().clamp(min=1))


def _cut_layer(layer: nn.Module, side: Side, removed: list[int]) -> None:
    dim, names = (1, ("weight",)) if side == "in" else (0, _PER_OUTPUT)
    for name in names:
        # A lazy layer takes its shape from the weights that are loaded into it.
        if (tensor := getattr(layer, name, None)) is not None and not is_lazy(tensor):
            kept = remaining(tensor.shape[dim], removed).to(tensor.device)
            smaller = tensor.detach().index_select(dim, kept)
            if tensor.dim() == 4 and tensor.stride(1) == 1 < tensor.stride(2):
                smaller = torch.empty_like(smaller, memory_format=torch.channels_last).copy_(
                    smaller
                )
            if isinstance(tensor, nn.Parameter):
                smaller = nn.Parameter(smaller, tensor.requires_grad)
            setattr(layer, name, smaller)
    if isinstance(layer, _NormBase):  # it may have no tensor to tell
        layer.num_features -= len(removed)
    recount_layer(layer)
