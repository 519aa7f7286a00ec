"""Copies of a user's model, which keep its frozen layers, its ties and its buffers."""

import copy
from collections import Counter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bise_pruning.graph.calling import Inputs, call, fresh, tensors_in

Model = TypeVar("Model", bound=nn.Module)


def clone(model: Model) -> Model:
    """A deep copy that runs eagerly, and on one device."""
    twin = copy.deepcopy(model, prepare_copy(model, {}))
    for module in twin.modules():
        if isinstance(module, nn.DataParallel):
            module.device_ids = []
    return twin


def eval_copy(model: Model, example: Inputs | None = None) -> Model:
    """In eval mode. With an `example`, lazy layers get their shapes."""
    twin = clone(model)
    twin.eval()  # not chained: a user's `train` often returns nothing
    if example is not None and any(map(is_lazy, [*twin.parameters(), *twin.buffers()])):
        with torch.no_grad():
            call(twin, fresh(example))
    return twin


def prepare_copy(model: nn.Module, memo: dict[int, Any]) -> dict[int, Any]:
    """Enter into deepcopy's `memo` what it would refuse, or get wrong."""
    for module in model.modules():
        for tensor in tensors_in(vars(module)):
            if not tensor.is_leaf:  # computed and kept, as weight_norm's weight is
                memo.setdefault(id(tensor), tensor.detach().clone())
    for weight in _sharing_memory(list(model.parameters())):
        twin = nn.Parameter(copy.deepcopy(weight.data, memo), weight.requires_grad)
        memo.setdefault(id(weight), twin)
    for module in reversed(list(model.modules())):
        distributed = isinstance(module, nn.parallel.DistributedDataParallel)
        if (inner := module._modules.get("module" if distributed else "_orig_mod")) is not None:
            memo[id(module)] = copy.deepcopy(inner, memo)  # `_orig_mod` is torch.compile's
    return memo


def tied_layers(model: nn.Module) -> set[nn.Module]:
    """The modules that share a parameter with another."""
    owned = [(m, weight) for m in model.modules() for weight in m.parameters(recurse=False)]
    shared = set(_sharing_memory([weight for _, weight in owned]))
    return {module for module, weight in owned if weight in shared}


def unsaved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that are not persistent."""
    saved = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name not in saved}


def _sharing_memory(weights: list[nn.Parameter]) -> list[nn.Parameter]:
    weights = [weight for weight in weights if not is_lazy(weight) and weight.data_ptr()]
    uses = Counter(weight.data_ptr() for weight in weights)
    return [weight for weight in weights if uses[weight.data_ptr()] > 1]
