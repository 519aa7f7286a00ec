"""A user's model as an extractor. Its `forward` sees inputs as a DataLoader would give them."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from bise_pruning.graph.copies import prepare_copy, tied_layers
from bise_pruning.graph.endings import Ending
from bise_pruning.samples.targets import Classes, Target
from fl_debias.base.errors import UserError


class Copyable(nn.Module):
    """`copy.deepcopy` works, whatever the layers inside have kept from their last pass."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), prepare_copy(self, memo)))
        return twin


class Adapter(Copyable):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.takes_any_layout = all(map(_is_stock, body.modules())) and not tied_layers(body)
        self.pads = False  # for a body whose .squeeze() spoils a batch of one

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = plain(inputs, self.takes_any_layout)
        if self.pads and inputs.shape[0] == 1:
            return self.extract(torch.cat([inputs, inputs]))[:1]
        return self.extract(inputs)

    def extract(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError


class Features(Adapter):
    """Runs a body up to the `Exit` that stands where its head was."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__(body)
        self.exit = next(name for name, part in body.named_modules() if isinstance(part, Exit))

    def extract(self, inputs: Tensor) -> Tensor:
        try:
            self.body(inputs)
        except _Arrived as arrived:
            return arrived.args[0]
        if traced := vars(self.body.get_submodule(self.exit))["traced"]:
            return traced.pop()
        mode = "train" if self.training else "eval"
        raise UserError(f"in {mode} mode, the model does not call the layer that yields its logits")


class Scores(Adapter):
    """A whole classifier that has no linear head."""

    def __init__(self, body: nn.Module, ending: Ending) -> None:
        super().__init__(body)
        self.ending = ending

    def extract(self, inputs: Tensor) -> Tensor:
        return comparable(self.ending.logits(self.body(inputs)), self.ending.target)


class Exit(nn.Module):
    """Leaves the forward pass, so that nothing meant for logits is applied to features."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = head.in_features, head.out_features
        self.traced: list[Tensor] = []

    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            raise _Arrived(input)
        # torch.export cannot follow an exception. Threads could not share this list.
        self.traced.append(input)
        return input.new_zeros(input.shape[0], self.out_features)


class _Arrived(Exception):
    pass


def comparable(outputs: Tensor, target: Target) -> Tensor:
    """The same for outputs that mean the same, and in a form that the trace will not cut."""
    if isinstance(target, Classes):
        return outputs.log_softmax(1)
    return outputs.flip(1).flip(1)


def plain(inputs: Tensor, any_layout: bool = False) -> Tensor:
    """A copy, since `forward` may work in place. For one channel, .contiguous() would not do."""
    layout = torch.preserve_format if any_layout else torch.contiguous_format
    dtype = torch.float32 if inputs.is_floating_point() else inputs.dtype
    return inputs.to(dtype).clone(memory_format=layout)


def _is_stock(module: nn.Module) -> bool:
    """Whether it runs only PyTorch's own code, which never takes a view that needs one layout."""
    changed = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    stock = type(module).__module__.startswith(("torch.nn.modules.", "torchvision."))
    return isinstance(module, Exit) or (stock and not changed)
