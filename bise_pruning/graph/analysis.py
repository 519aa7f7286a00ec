"""Find a model's head and the groups that can be removed from it exactly."""

import difflib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from bise_pruning.errors import BiseError
from bise_pruning.graph.attention import attention_blocks
from bise_pruning.graph.calling import (
    MIXING_LAYERS,
    Inputs,
    call,
    failure,
    fresh,
    logits_of,
    map_inputs,
)
from bise_pruning.graph.copies import eval_copy
from bise_pruning.graph.cost import count_parameters
from bise_pruning.graph.gates import GatedModel
from bise_pruning.graph.structure import TRACED_ROWS, ChannelGroup, Structure
from bise_pruning.graph.surgery import TOLERANCE, cut, mismatch
from bise_pruning.graph.tracing import Trace
from bise_pruning.graph.widths import widths_of

_TOLERANCE_IN_FLOAT64 = 1e-10


def find_structure(model: nn.Module, example: Inputs, head: str | None = None) -> Structure:
    """Trace a copy of `model` on a batch. The head is by default the last layer to the logits."""
    with torch.random.fork_rng([]):
        return _find_structure(
            model, map_inputs(example, lambda tensor: tensor[:TRACED_ROWS].cpu()), head
        )


def a_third_off(structure: Structure) -> Tensor:
    """A mask to try a cut with."""
    generator = torch.Generator().manual_seed(0)
    scores = [
        torch.randperm(group.size, generator=generator) - max(1, group.size // 3)
        for group in structure.groups
    ]
    return structure.mask(torch.cat(scores))


def _find_structure(model: nn.Module, example: Inputs, head: str | None) -> Structure:
    if not any(isinstance(module, MIXING_LAYERS) for module in model.modules()):
        raise BiseError(
            "The model cannot be traced: it has no nn.Linear or nn.Conv layer. "
            "If it is scripted or exported, pass the original module."
        )
    try:
        model = eval_copy(eval_copy(model).cpu(), example)
        traced = eval_copy(model)
        for weight in traced.parameters():
            weight.requires_grad_(weight.is_floating_point())
        with torch.enable_grad():
            trace = Trace(traced, example)
    except Exception as error:
        raise untraceable(error) from error
    if not trace.deciding:
        raise BiseError(
            "The model cannot be traced: no gradient leads from its layers to its output. "
            "Does its forward pass detach, use no_grad or go through NumPy?"
        )
    head = _find_head(traced, trace, head)

    groups, left_whole = trace.groups(head if _yields_logits(traced, trace, head) else None)
    sliceable = set(trace.deciding) - set(trace.obstacles)
    blocks = list(attention_blocks(model))
    groups += [b.group() for b in blocks if sliceable >= {*b.projections, b.output}]
    exact = list(_ExactnessCheck(model, example, head, trace.trains).passing(groups))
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
    order = {name: place for place, name in enumerate(dict.fromkeys(trace.called))}
    exact.sort(key=lambda group: order.get(group.slices[0].layer, len(order)))
    # For each of its channels, attention multiplies twice for every pair of tokens.
    products = {block.output: 2 * trace.pairs[block.output] for block in blocks}
    sizes = [replace(size, products=products.get(size.layer, 0)) for size in trace.sizes]
    return Structure(head, exact, left_whole, sizes, count_parameters(model))


def untraceable(error: Exception) -> BiseError:
    return BiseError(f"The model cannot be traced: calling it raised {failure(error)}.")


def _find_head(model: nn.Module, trace: Trace, given: str | None) -> str:
    last = trace.deciding[-1]
    if given is None:
        return last
    modules = dict(model.named_modules(remove_duplicate=False))
    # With or without the prefixes of torch.compile and DataParallel.
    bare = given.replace("_orig_mod.", "")
    spellings = (bare, f"module.{bare}", bare.removeprefix("module."))
    if (head := next((modules[name] for name in spellings if name in modules), None)) is None:
        (guess,) = difflib.get_close_matches(given, modules, n=1) or [last]
        raise BiseError(f"The model has no head named '{given}'. Did you mean '{guess}'?")
    own = set(head.modules())
    if inside := [name for name in trace.deciding if modules[name] in own]:
        if inside[-1] == last or _yields_logits(model, trace, inside[-1]):
            return inside[-1]
    elif {getattr(node, "variable", None) for node in trace.nodes} & set(head.parameters()):
        return last  # the head applies its weights itself, so this is the last layer to gate
    raise BiseError(f"'{given}' is not the model's head: the logits come from '{last}'.")


def _yields_logits(model: nn.Module, trace: Trace, name: str) -> bool:
    _, width = widths_of(model)[model.get_submodule(name)]
    return max(width, 2) == trace.logits.shape[-1] and not trace.feeds_another_layer(name)


class _ExactnessCheck:
    """A trace cannot see a width written into the code, as in x.view(-1, 320). A run can."""

    def __init__(self, model: nn.Module, example: Inputs, head: str, trains: bool) -> None:
        self.model, self.example, self.head, self.tolerance = model, example, head, TOLERANCE
        self.trains, precise = trains, eval_copy(model).double()
        doubled = map_inputs(example, lambda x: x.double() if x.is_floating_point() else x)
        try:
            with torch.no_grad():
                logits_of(precise, fresh(doubled))
        except Exception:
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
        mask = a_third_off(structure)
        try:
            pruned = cut(self.model, structure.plan(mask))
            error = mismatch(GatedModel(self.model, structure), mask, pruned, self.example)
            if self.trains:
                pruned.train()
                with torch.no_grad():
                    call(pruned, fresh(self.example))
        except Exception:
            return False
        return error <= self.tolerance
