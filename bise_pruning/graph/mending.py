"""Let the units that remain stand in for those that were cut, by least squares.

Each layer that loses inputs predicts them from its other inputs. The prediction is linear, so it
folds into the layer's weights and costs nothing.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bise_pruning.graph.calling import Inputs, call, tensors_in
from bise_pruning.graph.surgery import remaining

_RIDGE = 0.01  # of the inputs' mean variance


def moments_size(inputs: int) -> int:
    return (inputs + 1) * (inputs + 2) // 2


@torch.no_grad()
def input_moments(
    model: nn.Module, layers: Iterable[str], batches: Iterable[Inputs]
) -> dict[str, Tensor]:
    """For each layer, the upper triangle of the summed products of its inputs and a 1.

    Each batch counts as 1, however many rows, tokens or pixels it has.
    """
    sums: dict[str, Tensor] = {}

    def add(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        x = next(tensors_in([args, kwargs]))
        x = (x if isinstance(layer, nn.Linear) else x.movedim(1, -1)).flatten(0, -2)
        x = nn.functional.pad(x.float(), (0, 1), value=1)
        if name not in sums:
            sums[name] = x.new_zeros(x.shape[1], x.shape[1])
        sums[name].addmm_(x.T, x, alpha=1 / len(x))

    hooks = [
        model.get_submodule(name).register_forward_pre_hook(partial(add, name), with_kwargs=True)
        for name in layers
    ]
    try:
        for batch in batches:
            call(model, batch)
    finally:
        for hook in hooks:
            hook.remove()
    return {name: own.cpu()[*torch.triu_indices(*own.shape)] for name, own in sums.items()}


@torch.no_grad()
def mends(layer: nn.Module, removed: Mapping[Any, list[int]], moments: Tensor) -> dict[str, Tensor]:
    """What to add to the weight and the bias of the whole `layer`, once `removed` is cut from it.

    `moments` is any multiple of the layer's `input_moments`.
    """
    weight = layer.get_parameter("weight").double().cpu()
    weight, size = weight[remaining(len(weight), removed.get("out", []))], weight.shape[1]
    products = weight.new_zeros(size + 1, size + 1)
    products[*torch.triu_indices(size + 1, size + 1)] = moments.double() / moments[-1]
    products += products.triu(1).T
    has_bias = layer.bias is not None
    mean = products[-1, :-1] * has_bias
    spread = products[:-1, :-1] - mean.outer(mean)

    kept, lost = remaining(size, removed["in"]), removed["in"]
    ridge = _RIDGE * spread.diagonal().mean().clamp(min=1e-12) * torch.eye(len(kept))
    slopes = torch.linalg.solve(spread[kept][:, kept] + ridge, spread[kept][:, lost])
    changes = {"weight": torch.einsum("ol...,kl->ok...", weight[:, lost], slopes)}
    if has_bias:
        intercepts = mean[lost] - mean[kept] @ slopes
        changes["bias"] = torch.einsum("ol...,l->o", weight[:, lost], intercepts)
    return changes
