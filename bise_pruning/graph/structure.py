"""What can be removed from a model: groups of units, and the layer slices tied to each."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

Side = Literal["in", "out"]
# Layer name -> side -> the positions to remove there.
Plan = dict[str, dict[Side, list[int]]]
TRACED_ROWS = 2  # the batch that a structure's sizes are counted on


@dataclass(frozen=True)
class Slice:
    """Positions along one side of a layer; `positions[i]` goes when `units[i]` does."""

    layer: str
    side: Side
    positions: list[int]
    units: list[int]


@dataclass(frozen=True)
class ChannelGroup:
    """Units (channels, neurons or attention heads) that share one gate vector."""

    name: str
    size: int
    slices: list[Slice]


@dataclass(frozen=True)
class LayerSize:
    """What a layer costs at any width."""

    layer: str
    inputs: int  # that each output sees
    outputs: int
    kernel: int  # weights that join one input to one output
    others: int  # further parameters of each output
    uses: int  # of each weight, in a forward pass
    products: int = 0  # of attention, for each input


@dataclass(frozen=True)
class Structure:
    """A model's groups. A mask is one flat vector over all their units, in order."""

    head: str
    groups: Sequence[ChannelGroup]
    left_whole: dict[str, str] = field(default_factory=dict)  # layer name -> reason
    sizes: Sequence[LayerSize] = field(default_factory=list)
    parameters: int = 0  # of the whole model

    @property
    def units(self) -> int:
        return sum(group.size for group in self.groups)

    def slices(self) -> Iterator[tuple[Slice, Tensor]]:
        """Each slice, with its units numbered as in a mask."""
        offset = 0
        for group in self.groups:
            for piece in group.slices:
                yield piece, torch.tensor(piece.units) + offset
            offset += group.size

    def split(self, mask: Tensor) -> dict[str, Tensor]:
        parts = mask.split([group.size for group in self.groups])
        return {group.name: part for group, part in zip(self.groups, parts, strict=True)}

    def mask(self, scores: Tensor) -> Tensor:
        """Keep each unit that scores 0 or more, and always the best of every layer."""
        keep = scores >= 0
        for units in self._unit_sets:
            units = units.to(scores.device)
            keep[units[scores[units].argmax()]] = True
        return keep

    def plan(self, mask: Tensor) -> Plan:
        plan: Plan = {}
        removed = ~mask.cpu()
        for piece, units in self.slices():
            if positions := torch.tensor(piece.positions)[removed[units]].tolist():
                plan.setdefault(piece.layer, {}).setdefault(piece.side, []).extend(positions)
        return plan

    def kept(self, mask: Tensor) -> dict[str, tuple[int, int]]:
        """(kept, total) for each group."""
        return {name: (int(part.sum()), len(part)) for name, part in self.split(mask).items()}

    def shares(self, gates: Tensor) -> Tensor:
        """Of the parameters, and of the MACs, that remain. Differentiable in `gates`."""
        table, places, units = self._costs
        inputs, outputs, kernel, others, uses, products = table
        lost = table.new_zeros(2 * len(inputs)).index_add(0, places, 1 - gates.double()[units])
        left_in, left_out = table[:2] - lost.view(2, -1)
        whole, weights = kernel * inputs * outputs, kernel * left_in * left_out
        removed = (whole - weights + others * (outputs - left_out)).sum()
        macs = (weights @ uses + left_in @ products) / (whole @ uses + inputs @ products)
        return torch.stack([1 - removed / self.parameters, macs])

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Structure":
        """The inverse of `dataclasses.asdict`."""
        groups = [
            ChannelGroup(group["name"], group["size"], [Slice(**s) for s in group["slices"]])
            for group in fields["groups"]
        ]
        sizes = [LayerSize(**size) for size in fields.get("sizes", ())]
        return cls(fields["head"], groups, fields["left_whole"], sizes, fields.get("parameters", 0))

    @cached_property
    def _costs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The sizes as columns; and for each position of a slice, its layer's side and its unit."""
        table = torch.tensor([astuple(size)[1:] for size in self.sizes], dtype=torch.float64).T
        row = {size.layer: index for index, size in enumerate(self.sizes)}
        places = [
            torch.full_like(units, row[piece.layer] + (piece.side == "out") * len(row))
            for piece, units in self.slices()
        ]
        return table, torch.cat(places), torch.cat([units for _, units in self.slices()])

    @cached_property
    def _unit_sets(self) -> list[Tensor]:
        distinct = {tuple(units.unique().tolist()) for _, units in self.slices()}
        return [torch.tensor(units) for units in sorted(distinct)]
