"""A pruned model as one safetensors file: its weights, and the cuts that give their shapes."""

import json
from os import PathLike

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from bise_pruning.errors import BiseError
from bise_pruning.structure import Plan
from bise_pruning.surgery import cut

FORMAT = 1


def save(model: nn.Module, plan: Plan, path: str | PathLike[str]) -> None:
    # Cloned, since safetensors refuses tied weights.
    weights = {k: v.detach().cpu().contiguous().clone() for k, v in model.state_dict().items()}
    save_file(weights, path, {"bise_pruning": json.dumps({"format": FORMAT, "plan": plan})})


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
    try:
        pruned = cut(model, header["plan"])
        pruned.load_state_dict(weights)
    except (AttributeError, IndexError, RuntimeError) as error:
        raise BiseError(f"{path} was saved from another architecture: {error}") from error
    return pruned.eval()
