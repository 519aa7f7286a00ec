"""Find a model's head and the groups that can be removed from it exactly."""

import copy
import difflib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from bise_pruning.attention import head_groups
from bise_pruning.calling import MIXING_LAYERS, Inputs, logits_of, map_inputs
from bise_pruning.errors import BiseError
from bise_pruning.gates import GatedModel
from bise_pruning.structure import ChannelGroup, Structure
from bise_pruning.surgery import TOLERANCE, cut, mismatch
from bise_pruning.tracing import Trace

_TOLERANCE_IN_FLOAT64 = 1e-10


def find_structure(model: nn.Module, example: Inputs, head: str | None = None) -> Structure:
    """Trace a copy of `model` on a batch. The head is by default the last layer called."""
    if not any(isinstance(module, MIXING_LAYERS) for module in model.modules()):
        raise BiseError(
            "The model cannot be traced: it has no nn.Linear or nn.Conv layer. "
            "If it is scripted or exported, pass the original module."
        )
    example = map_inputs(example, lambda tensor: tensor[:2].cpu())
    try:
        model = copy.deepcopy(model).cpu().eval().requires_grad_(True)
        with torch.enable_grad():
            trace = Trace(copy.deepcopy(model), example)
    except Exception as error:
        raise BiseError(f"The model cannot be traced: calling it raised {error!r}") from error
    if not trace.logits.requires_grad or not trace.called:
        raise BiseError(
            "The model cannot be traced: no gradient leads from its layers to its output. "
            "Does its forward pass detach, use no_grad or go through NumPy?"
        )
    head = _find_head(model, trace, head)

    groups, left_whole = trace.groups(head)
    groups += head_groups(model)
    exact = list(_ExactnessCheck(model, example, head).passing(groups))
    for group in groups:
        if group in exact:
            for piece in group.slices:
                if piece.side == "out":
                    left_whole.pop(piece.layer, None)
        else:
            left_whole[group.name] = "the forward pass depends on its number of channels"
    if not exact:
        reasons = "; ".join(f"{name}: {why}" for name, why in list(left_whole.items())[:3])
        raise BiseError(f"No part of this model can be removed ({reasons or 'no hidden layer'}).")
    exact.sort(key=lambda group: trace.called.index(group.slices[0].layer))
    return Structure(head, exact, left_whole)


def _find_head(model: nn.Module, trace: Trace, name: str | None) -> str:
    last = trace.called[-1]
    if name is None:
        return last
    names = [key for key, _ in model.named_modules()]
    if name not in names:
        (guess,) = difflib.get_close_matches(name, names, n=1) or [last]
        raise BiseError(f"The model has no head named '{name}'. Did you mean '{guess}'?")
    inside = [key for key in trace.called if key == name or key.startswith(f"{name}.")]
    if not inside or (inside[-1] != last and not _yields_logits(model, trace, inside[-1])):
        raise BiseError(f"'{name}' is not the model's head: the logits come from '{last}'.")
    return inside[-1]


def _yields_logits(model: nn.Module, trace: Trace, name: str) -> bool:
    width = len(model.get_parameter(f"{name}.weight"))
    return width == trace.logits.shape[-1] and not trace.feeds_another_layer(name)


class _ExactnessCheck:
    """A trace cannot see a width written into the code, as in x.view(-1, 320). A run can."""

    def __init__(self, model: nn.Module, example: Inputs, head: str) -> None:
        self.model, self.example, self.head, self.tolerance = model, example, head, TOLERANCE
        precise = copy.deepcopy(model).double()
        doubled = map_inputs(example, lambda x: x.double() if x.is_floating_point() else x)
        try:
            with torch.no_grad():
                logits_of(precise, doubled)
        except RuntimeError:
            return  # the model fixes its own dtype
        self.model, self.example, self.tolerance = precise, doubled, _TOLERANCE_IN_FLOAT64

    def passing(self, groups: list[ChannelGroup]) -> Iterator[ChannelGroup]:
        """Bisect, so that a model with no surprises costs one check."""
        if not groups or self._holds(groups):
            yield from groups
        elif len(groups) > 1:
            yield from self.passing(groups[: len(groups) // 2])
            yield from self.passing(groups[len(groups) // 2 :])

    def _holds(self, groups: list[ChannelGroup]) -> bool:
        structure = Structure(self.head, groups)
        generator = torch.Generator().manual_seed(0)
        mask = structure.mask(torch.cat([_a_third_off(g.size, generator) for g in groups]))
        try:
            pruned = cut(self.model, structure.plan(mask))
            error = mismatch(GatedModel(self.model, structure), mask, pruned, self.example)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return False
        return error <= self.tolerance


def _a_third_off(size: int, generator: torch.Generator) -> Tensor:
    return torch.randperm(size, generator=generator).float() - max(1, size // 3)
