"""Reach the input of a model's last linear layer through hooks, leaving the model as it is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bise_pruning.graph.calling import candidates, device_of, logits_of, map_inputs
from fl_debias.base.errors import UserError

_NO_HEAD = "The model must end in an nn.Linear that yields its logits, with no softmax."


class HeadHook(ABC):
    """The head is found at the model's first call: the order of definition does not tell."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
        if not self.layers:
            raise UserError(_NO_HEAD)
        if earlier := self.of(model):  # a simulation's worker may keep one model for many clients
            earlier.remove(model)
        self.head: nn.Linear | None = None
        self._searching = False
        self._read: list[Tensor] | None = None
        self._handles = [
            model.register_forward_pre_hook(self._find, with_kwargs=True),
            *(
                layer.register_forward_pre_hook(self._enter, with_kwargs=True)
                for layer in self.layers
            ),
        ]
        vars(model)["_head_hook"] = self

    @staticmethod
    def of(model: nn.Module) -> "HeadHook | None":
        return getattr(model, "_head_hook", None)

    def remove(self, model: nn.Module) -> None:
        for handle in self._handles:
            handle.remove()
        vars(model).pop("_head_hook", None)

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
        with _evaluating(model):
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
            return None
        features = args[0] if args else kwargs["input"]
        if self._read is not None:
            self._read.append(features.flatten(0, -2).to("cpu", torch.float32, copy=True))
        return (self.shifted(features),), {}

    def _find(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.head is not None or self._searching:
            return
        outputs: dict[nn.Linear, Tensor] = {}

        def keep(layer: Any, _: Any, output: Tensor) -> None:
            outputs[layer] = output.flatten().clone()

        handles = [layer.register_forward_hook(keep) for layer in self.layers]
        self._searching = True
        try:
            with _evaluating(model):
                logits = candidates(model(*args, **kwargs))[0].flatten()
        finally:
            self._searching = False
            for handle in handles:
                handle.remove()
        for layer, output in reversed(outputs.items()):
            if torch.equal(output.to(logits).nan_to_num(), logits.nan_to_num()):
                self.found(layer)
                self.head = layer
                return
        raise UserError(_NO_HEAD)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Calls that move no running statistics, and leave each layer in the mode it had."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode
