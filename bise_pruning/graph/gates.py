"""Gates on a frozen model, placed so that closing one equals removing its unit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bise_pruning.graph.calling import Inputs, device_of, logits_of, map_inputs, tensors_in
from bise_pruning.graph.copies import eval_copy
from bise_pruning.graph.structure import TRACED_ROWS, Structure
from bise_pruning.graph.widths import widths_of
from bise_pruning.samples.targets import CLASSES, Target

# Of the layers' outputs in one pass with gradients: about 2 GB, with all that autograd keeps.
MAX_KEPT_VALUES = 1 << 28


def straight_through(open_: Tensor, logits: Tensor, tau: float) -> Tensor:
    """Exactly `open_` going forward, with the gradient of sigmoid(logits / tau) going back."""
    soft = torch.sigmoid(logits / tau)
    return open_.to(soft.dtype) + (soft - soft.detach())


class GatedModel:
    """A frozen copy of a model, with a gate on each input of every layer that mixes channels.

    A gate anywhere earlier would leak: BatchNorm and biases turn a zeroed channel into a
    constant, which removal does not keep.
    """

    def __init__(self, model: nn.Module, structure: Structure) -> None:
        self.structure = structure
        self.model = eval_copy(model).requires_grad_(False)
        self.device = device_of(model)
        self._gates = self._features = torch.empty(0)
        self._rows, self._closes_to_means = 0, False
        self._values = sum(size.outputs * size.uses for size in structure.sizes) / TRACED_ROWS

        always_open, widths = structure.units, widths_of(self.model)
        unit_of_input: dict[str, Tensor] = {}
        for piece, units in structure.slices():
            if piece.side == "in":
                width, _ = widths[self.model.get_submodule(piece.layer)]
                inputs = unit_of_input.setdefault(piece.layer, torch.full((width,), always_open))
                inputs[piece.positions] = units
        for name, units in unit_of_input.items():
            gate = partial(self._gate, units.to(self.device))
            self.model.get_submodule(name).register_forward_pre_hook(gate, with_kwargs=True)
        head = self.model.get_submodule(structure.head)
        head.register_forward_pre_hook(self._keep_features, with_kwargs=True)
        self.feature_size, _ = widths[head]

    def __call__(
        self, inputs: Inputs, gates: Tensor, target: Target = CLASSES
    ) -> tuple[Tensor, Tensor]:
        """Logits and the head's gated input. `gates` is [units], or [batch, units]."""
        gates, rows = torch.atleast_2d(gates), len(next(tensors_in(inputs)))
        parts = min(math.ceil(rows * self._values / MAX_KEPT_VALUES), rows // 2)
        if parts < 2 or not gates.requires_grad:
            return self._call(inputs, gates, target)
        # Each part is computed again for its gradient, so that only one is in memory at a time.
        results = []
        for part in torch.arange(rows, device=self.device).tensor_split(parts):
            own = gates.expand(rows, -1)[part]
            results.append(checkpoint(self._call, inputs, own, target, part, use_reentrant=False))
        logits, features = map(torch.cat, zip(*results, strict=True))
        return logits, features

    @contextmanager
    def closing_to_means(self) -> Iterator[None]:
        """Meanwhile a closed gate passes on its unit's mean over the batch, in place of 0."""
        self._closes_to_means = True
        try:
            yield
        finally:
            self._closes_to_means = False

    def _call(
        self, inputs: Inputs, gates: Tensor, target: Target, part: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        inputs = inputs if part is None else map_inputs(inputs, lambda tensor: tensor[part])
        self._rows = len(next(tensors_in(inputs)))
        self._gates = torch.cat([gates, gates.new_ones(len(gates), 1)], dim=1)
        return logits_of(self.model, inputs, target), self._features

    def _gate(self, units: Tensor, layer: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        x = next(tensors_in([args, kwargs]))
        gates = self._gates.index_select(1, units).to(x.dtype)
        shape, batch = [1] * x.dim(), _batch_dim(layer, x, len(gates))
        if len(gates) not in (1, rows := x.shape[batch]):  # windows or tokens, folded into it
            gates = gates[torch.arange(rows, device=x.device) * len(gates) // rows]
        shape[batch] = len(gates)
        shape[axis := x.dim() - 1 if isinstance(layer, nn.Linear) else 1] = -1
        if self._closes_to_means:
            mean = x.detach().mean([own for own in range(x.dim()) if own != axis], keepdim=True)
            gated = mean + (x - mean) * gates.view(shape)
        else:
            gated = x * gates.view(shape)
        kwargs = {key: gated if value is x else value for key, value in kwargs.items()}
        return tuple(gated if value is x else value for value in args), kwargs

    def _keep_features(self, head: nn.Module, args: Any, kwargs: Any) -> None:
        x = next(tensors_in([args, kwargs]))
        if isinstance(head, nn.Linear) and x.dim() > 2:
            x = x.movedim(_batch_dim(head, x, self._rows), 0).movedim(-1, 1)
        x = x.flatten(2).mean(2) if x.dim() > 2 else x
        folded = len(x) > self._rows and len(x) % self._rows == 0
        self._features = x.unflatten(0, (self._rows, -1)).mean(1) if folded else x


def _batch_dim(layer: nn.Module, x: Tensor, rows: int) -> int:
    """PyTorch's sequence layers put time first."""
    return int(isinstance(layer, nn.Linear) and x.dim() > 2 and len(x) != rows == x.shape[1])
