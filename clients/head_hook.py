"""Reach the input of a model's last linear layer through hooks, leaving the model as it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from bise_pruning.graph.calling import device_of, evaluating, logits_of, map_inputs
from bise_pruning.graph.endings import ending_in
from fl_debias.base.errors import UserError

_NO_HEAD = "The model must end in an nn.Linear that yields its logits."


class HeadHook(ABC):
    """The head is found at the model's first call: the order of definition does not tell."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
        if not self.layers:
            raise UserError(_NO_HEAD)
        if earlier := self.of(model):  # a simulation's worker may keep one model for many clients
            earlier.remove(model)
        self.head: nn.Linear | None = None
        self.name: str | None = None  # the head's
        self.was_bypassed = False  # a layer ran while the head was not known
        self._searching = False
        self._read: list[Tensor] | None = None
        self._handles = [
            layer.register_forward_pre_hook(self._enter, with_kwargs=True)
            for layer in self.layers
            if layer is not model
        ]
        # A hook on the model would miss a direct call of model.forward.
        forward = update_wrapper(partial(self._forward, model, model.forward), model.forward)
        self._own = {name: own for name, own in vars(model).items() if name == "forward"}
        vars(model).update(_head_hook=self, forward=forward)

    @staticmethod
    def of(model: nn.Module) -> "HeadHook | None":
        return getattr(model, "_head_hook", None)

    def remove(self, model: nn.Module) -> None:
        for handle in self._handles:
            handle.remove()
        del vars(model)["_head_hook"], vars(model)["forward"]
        vars(model).update(self._own)

    def settle(self, model: nn.Module, name: str | None) -> None:
        """Take the layer of this name as the head."""
        head = None if name is None else dict(model.named_modules()).get(name)
        if not isinstance(head, nn.Linear):
            raise UserError(_NO_HEAD)
        self.found(head)
        self.head, self.name = head, name

    @abstractmethod
    def found(self, head: nn.Linear) -> None:
        """Called once, ahead of the first `shifted`."""

    @abstractmethod
    def shifted(self, features: Tensor) -> Tensor:
        """What the head gets in place of `features`."""

    def read(self, model: nn.Module, batches: Iterable[Any]) -> tuple[Tensor, Tensor]:
        """The features and the labels of all of `batches`, on the CPU."""
        features: list[Tensor] = []
        self._read, labels = features, []
        with evaluating(model):
            for batch in batches:
                if not isinstance(batch, tuple | list) or len(batch) < 2:
                    raise UserError(
                        "Each batch must be (inputs, labels). For batches that are dicts, pass "
                        "((batch['img'], batch['label']) for batch in loader)."
                    )
                logits_of(model, map_inputs(batch[0], lambda x: x.to(device_of(model))))
                labels.append(torch.as_tensor(batch[1]).flatten().cpu())
        self._read = None
        return torch.cat(features or [torch.empty(0)]), torch.cat(labels or [torch.empty(0)])

    def _enter(
        self, layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> tuple[tuple[Tensor], dict[str, Tensor]] | None:
        if layer is not self.head:
            self.was_bypassed |= self.head is None and not self._searching
            return None
        features = args[0] if args else kwargs["input"]
        if self._read is not None:
            self._read.append(features.flatten(0, -2).to("cpu", torch.float32, copy=True))
        return (self.shifted(features),), {}

    def _forward(
        self, model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.head is None and not self._searching:
            self._searching = True
            try:
                ending = ending_in(model, partial(model, *args, **kwargs), stays=True)
            finally:
                self._searching = False
            self.settle(model, ending.layer)
        if model is self.head and (shifted := self._enter(model, args, kwargs)):
            args, kwargs = shifted
        return forward(*args, **kwargs)
