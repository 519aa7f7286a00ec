"""Call any classifier, whatever form its inputs and outputs take."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bise_pruning.errors import BiseError
from bise_pruning.samples.targets import CLASSES, Target

Inputs = Tensor | Sequence[Tensor] | Mapping[str, Tensor]

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
MIXING_LAYERS = (nn.Linear, *CONVOLUTIONS)


def call(model: nn.Module, inputs: Inputs) -> Any:
    if isinstance(inputs, Tensor):
        return model(inputs)
    return model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)


def logits_of(model: nn.Module, inputs: Inputs, target: Target = CLASSES) -> Tensor:
    """[batch, outputs]: a logit for each class or label, or the number."""
    return target.shaped(candidates(call(model, inputs))[0])


def candidates(output: Any) -> list[Tensor]:
    """The tensors in a model's output that may be its logits."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if found := list(tensors_in(output if named is None else named)):
        return found
    raise BiseError("The model must return logits: a tensor, or an output with 'logits'.")


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def map_inputs(inputs: Inputs, function: Callable[[Tensor], Tensor]) -> Inputs:
    if isinstance(inputs, Tensor):
        return function(inputs)
    if isinstance(inputs, Mapping):
        return {name: function(tensor) for name, tensor in inputs.items()}
    return [function(tensor) for tensor in inputs]


def fresh(inputs: Inputs) -> Inputs:
    """For inputs that are used again: a forward pass may change them in place."""
    return map_inputs(inputs, torch.clone)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def failure(error: BaseException) -> str:
    """What was raised, and in which layer."""
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [module for module in selves if isinstance(module, nn.Module)]
    names = {module: name for name, module in modules[0].named_modules()} if modules else {}
    said = f"{type(error).__name__}: {error}".rstrip(".")
    for module in reversed(modules):
        if name := names.get(module):
            return f"{said}, in the layer '{name}' ({type(module).__name__})"
    return said


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Calls that move no running statistics, and leave each layer in the mode it had."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


@contextmanager
def steady() -> Iterator[None]:
    """Makes passes comparable, also where a model drops units or adds noise in eval mode."""
    with torch.random.fork_rng([]), _WithoutNoise():
        torch.default_generator.manual_seed(0)
        yield


class _WithoutNoise(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if "dropout" in name and args:
            return args[0]
        output = func(*args, **kwargs or {})
        return output.zero_() if name in ("randn", "randn_like") else output
