"""Call any classifier, whatever form its inputs and outputs take."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from bise_pruning.errors import BiseError

Inputs = Tensor | Sequence[Tensor] | Mapping[str, Tensor]

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
MIXING_LAYERS = (nn.Linear, *CONVOLUTIONS)


def logits_of(model: nn.Module, inputs: Inputs) -> Tensor:
    if isinstance(inputs, Tensor):
        output = model(inputs)
    elif isinstance(inputs, Mapping):
        output = model(**inputs)
    else:
        output = model(*inputs)
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise BiseError("The model must return logits: a tensor, or an output with 'logits'.")
    return output


def map_inputs(inputs: Inputs, function: Callable[[Tensor], Tensor]) -> Inputs:
    if isinstance(inputs, Tensor):
        return function(inputs)
    if isinstance(inputs, Mapping):
        return {name: function(tensor) for name, tensor in inputs.items()}
    return [function(tensor) for tensor in inputs]


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
