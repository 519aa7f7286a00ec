"""A pruned model as one safetensors file: its weights, and the cuts that give their shapes."""

import json
from collections.abc import Iterable
from os import PathLike

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from bise_pruning.errors import BiseError
from bise_pruning.graph.calling import device_of
from bise_pruning.graph.copies import clone, unsaved_buffers
from bise_pruning.graph.structure import Plan
from bise_pruning.graph.surgery import cut
from bise_pruning.graph.widths import recount_layer

FORMAT = 1


def save(model: nn.Module, plan: Plan, path: str | PathLike[str]) -> None:
    state = model.state_dict() | (unsaved := unsaved_buffers(model))
    header = {"format": FORMAT, "plan": plan, "unsaved": list(unsaved)}
    # Cloned, since safetensors refuses tied weights.
    weights = {k: v.detach().cpu().contiguous().clone() for k, v in state.items()}
    save_file(weights, path, {"bise_pruning": json.dumps(header)})


def load(model: nn.Module, path: str | PathLike[str]) -> nn.Module:
    """Rebuild a saved model from `model`: the unpruned architecture, with any weights."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["bise_pruning"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, ValueError) as error:
        raise BiseError(f"{path} is not a model saved by bise_pruning: {error}") from error
    if header["format"] > FORMAT:
        raise BiseError(f"{path} has format {header['format']}; upgrade fl-debias to read it.")
    model = clone(model)
    stored, wanted = _wrapping(weights), _wrapping(model.state_dict())

    def renamed(name: str) -> str:
        return wanted + name.removeprefix(stored)

    plan = {renamed(name): sides for name, sides in header["plan"].items()}
    weights = {renamed(name): tensor for name, tensor in weights.items()}
    try:
        pruned = cut(model, plan)
        for name in map(renamed, header.get("unsaved", [])):
            owner, _, buffer = name.rpartition(".")
            setattr(pruned.get_submodule(owner), buffer, weights.pop(name).to(device_of(pruned)))
        pruned.load_state_dict(weights)
    except (AttributeError, IndexError, RuntimeError) as error:
        raise BiseError(f"{path} was saved from another architecture: {error}") from error
    for name in plan:
        recount_layer(pruned.get_submodule(name))  # lazy ones have their shapes only now
    pruned.eval()
    return pruned


def _wrapping(names: Iterable[str]) -> str:
    """DataParallel's prefix. A model may be saved in that wrapper and loaded without."""
    return "module." if all(name.startswith("module.") for name in names) else ""
