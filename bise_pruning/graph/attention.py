"""Attention heads in transformers and timm, which a trace cannot see as units."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from bise_pruning.graph.structure import ChannelGroup, Slice

# The submodule that counts the heads; its projections; and the block's output layer.
_LAYOUTS = (
    ("self", ("query", "key", "value"), "output.dense"),  # BERT
    ("attention", ("query", "key", "value"), "output.dense"),  # ViT, DINOv2 in transformers 4
    ("", ("q_proj", "k_proj", "v_proj"), "o_proj"),  # and in transformers 5
    ("", ("q_proj", "k_proj", "v_proj"), "out_proj"),  # CLIP, SigLIP
    ("", ("q_lin", "k_lin", "v_lin"), "out_lin"),  # DistilBERT
    ("", ("qkv",), "proj"),  # timm
)
_COUNTS = ("num_attention_heads", "num_heads", "n_heads")
_WIDTHS = ("all_head_size", "attn_dim")


class Attention(NamedTuple):
    name: str
    owner: nn.Module
    projections: list[str]
    output: str
    heads: int
    width: int

    def group(self) -> ChannelGroup:
        units = [position * self.heads // self.width for position in range(self.width)]
        made = units * (3 // len(self.projections))  # one layer may yield all three
        slices = [Slice(name, "out", list(range(len(made))), made) for name in self.projections]
        slices.append(Slice(self.output, "in", list(range(self.width)), units))
        return ChannelGroup(f"{self.name} (heads)", self.heads, slices)

    def recount(self, model: nn.Module) -> None:
        """Bring the block's bookkeeping in line with its layers, after a cut."""
        width, known = vars(model.get_submodule(self.output))["in_features"], vars(self.owner)
        known |= {key: self.heads * width // self.width for key in _COUNTS if key in known}
        known |= {key: width for key in _WIDTHS if known.get(key) == self.width}


def attention_blocks(model: nn.Module) -> Iterator[Attention]:
    modules = dict(model.named_modules())
    linear = {name: layer for name, layer in modules.items() if isinstance(layer, nn.Linear)}
    for name in modules:
        for inner, inputs, last in _LAYOUTS:
            owner, output = f"{name}.{inner}".strip("."), f"{name}.{last}".strip(".")
            projections = [f"{owner}.{layer}".strip(".") for layer in inputs]
            if not all(layer in linear for layer in (*projections, output)):
                continue
            known, width = vars(modules[owner]), linear[output].in_features
            counts = [known[key] for key in _COUNTS if type(known.get(key)) is int]
            made = {linear[layer].out_features * len(inputs) for layer in projections}
            if counts and made == {3 * width}:
                yield Attention(name, modules[owner], projections, output, counts[0], width)
