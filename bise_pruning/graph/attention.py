"""Attention heads in transformers' BERT family, which a trace cannot see as units."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from bise_pruning.graph.structure import ChannelGroup, Slice


class _Layout(NamedTuple):
    projections: tuple[str, str, str]
    output: str
    owner: str  # the submodule that holds the head count
    counter: str


_LAYOUTS = (
    _Layout(
        ("self.query", "self.key", "self.value"), "output.dense", "self", "num_attention_heads"
    ),
    _Layout(("q_lin", "k_lin", "v_lin"), "out_lin", "", "n_heads"),  # DistilBERT
)


def _blocks(model: nn.Module) -> Iterator[tuple[str, nn.Module, _Layout]]:
    """Each attention block's name, the module that counts its heads, and its layout."""
    modules = dict(model.named_modules())
    for name, block in modules.items():
        for layout in _LAYOUTS:
            layers = [modules.get(f"{name}.{p}") for p in (*layout.projections, layout.output)]
            if all(isinstance(layer, nn.Linear) for layer in layers):
                owner = block.get_submodule(layout.owner)
                if hasattr(owner, layout.counter) and hasattr(owner, "attention_head_size"):
                    yield name, owner, layout


def _head_size(owner: nn.Module) -> int:
    return int(vars(owner)["attention_head_size"])


def head_groups(model: nn.Module) -> list[ChannelGroup]:
    groups = []
    for name, owner, layout in _blocks(model):
        heads, size = getattr(owner, layout.counter), _head_size(owner)
        positions = list(range(heads * size))
        units = [position // size for position in positions]
        slices = [Slice(f"{name}.{p}", "out", positions, units) for p in layout.projections]
        slices.append(Slice(f"{name}.{layout.output}", "in", positions, units))
        groups.append(ChannelGroup(f"{name} (heads)", heads, slices))
    return groups


def recount_heads(model: nn.Module) -> None:
    """Bring each block's bookkeeping in line with its sliced projections."""
    for name, owner, layout in _blocks(model):
        width = len(model.get_parameter(f"{name}.{layout.projections[0]}.weight"))
        setattr(owner, layout.counter, width // _head_size(owner))
        if hasattr(owner, "all_head_size"):
            vars(owner)["all_head_size"] = width
