"""Gates on a frozen model, placed so that closing one equals removing its unit."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from bise_pruning.calling import Inputs, device_of, logits_of
from bise_pruning.structure import Structure


def straight_through(open_: Tensor, logits: Tensor, tau: float) -> Tensor:
    """Exactly `open_` going forward, with the gradient of sigmoid(logits / tau) going back."""
    soft = torch.sigmoid(logits / tau)
    return open_.to(soft.dtype) + (soft - soft.detach())


def input_width(layer: nn.Module) -> int:
    return layer.get_parameter("weight").shape[1]


class GatedModel:
    """A frozen copy of a model, with a gate on each input of every layer that mixes channels.

    A gate anywhere earlier would leak: BatchNorm and biases turn a zeroed channel into a
    constant, which removal does not keep.
    """

    def __init__(self, model: nn.Module, structure: Structure) -> None:
        self.structure = structure
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.device = device_of(model)
        self._gates = self._features = torch.empty(0)

        always_open = structure.units
        unit_of_input: dict[str, Tensor] = {}
        for piece, units in structure.slices():
            if piece.side == "in":
                width = input_width(self.model.get_submodule(piece.layer))
                inputs = unit_of_input.setdefault(piece.layer, torch.full((width,), always_open))
                inputs[piece.positions] = units
        for name, units in unit_of_input.items():
            gate = partial(self._gate, units.to(self.device))
            self.model.get_submodule(name).register_forward_pre_hook(gate)
        head = self.model.get_submodule(structure.head)
        head.register_forward_pre_hook(self._keep_features)
        self.feature_size = input_width(head)

    def __call__(self, inputs: Inputs, gates: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and the head's gated input. `gates` is [units], or [batch, units]."""
        gates = torch.atleast_2d(gates)
        self._gates = torch.cat([gates, gates.new_ones(len(gates), 1)], dim=1)
        return logits_of(self.model, inputs), self._features

    def _gate(self, units: Tensor, layer: nn.Module, args: tuple[Tensor]) -> Tensor:
        x = args[0]
        gates = self._gates.index_select(1, units).to(x.dtype)
        if len(gates) not in (1, len(x)):  # the model folds windows or tokens into the batch
            gates = gates.repeat_interleave(len(x) // len(gates), dim=0)
        spread = (1,) * (x.dim() - 2)
        if isinstance(layer, nn.Linear):
            return x * gates.view(len(gates), *spread, -1)
        return x * gates.view(len(gates), -1, *spread)

    def _keep_features(self, head: nn.Module, args: tuple[Tensor]) -> None:
        x = args[0].movedim(-1, 1) if isinstance(head, nn.Linear) else args[0]
        self._features = x.flatten(2).mean(2) if x.dim() > 2 else x
