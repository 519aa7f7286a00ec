"""Replies that add, and their form as whole numbers.

Integer sums do not depend on order or grouping. So any number of workers, and any number of
clients in a message, give the same bits.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Self, TypeVar, get_args

import torch
from torch import Tensor

from fl_debias.base.errors import RunError
from fl_debias.base.tensors import Tensors

# All the clients of a sum share this much of a word, so that it cannot wrap.
CAPACITY = 1 << 62


@dataclass(frozen=True)
class Scale:
    """A value is a whole number of steps of 2 ** -bits."""

    bits: int
    is_wide: bool = False  # the whole part has a word of its own

    def encode(self, values: Tensor) -> list[Tensor]:
        """The words, not yet cast: a cast would hide what is out of range."""
        if not self.bits and not values.is_floating_point():
            return [values]
        values = values.double()
        if self.is_wide:
            return [whole := values.round(), ((values - whole) * 2.0**self.bits).round_()]
        return [(values * 2.0**self.bits).round_()]

    def decode(self, *words: Tensor) -> Tensor:
        fraction = words[-1].double() / 2.0**self.bits if self.bits else words[-1]
        return words[0] + fraction if self.is_wide else fraction


# Each range is that of the sum. One of n clients may use an n-th of it.
WHOLE = Scale(0)  # up to 4e18
COMPACT = Scale(36)  # up to 6e7, in steps of 1.5e-11
WIDE = Scale(48, is_wide=True)  # up to 4e18, in steps of 3.6e-15

Count = Annotated[int, WHOLE]
Counts = Annotated[Tensor, WHOLE]
Number = Annotated[float, WIDE]
Numbers = Annotated[Tensors, WIDE]
Changes = Annotated[Tensors, COMPACT]  # of a model's weights, which are most of the traffic


@dataclass(frozen=True)
class Sum:
    """What one client, or many together, reply. Each field has a scale, or is a Sum itself."""

    def map(self, change: Callable[[str, Tensor, Scale], Tensor], prefix: str = "") -> Self:
        """A copy with `change` applied to each named tensor. Numbers go through it as tensors."""
        changed: dict[str, Any] = {}
        for field in fields(self):
            name, value = prefix + field.name, getattr(self, field.name)
            if isinstance(value, Sum):
                changed[field.name] = value.map(change, f"{name}.")
                continue
            (scale,) = get_args(field.type)[1:]
            if isinstance(value, dict):
                changed[field.name] = {k: change(f"{name}/{k}", v, scale) for k, v in value.items()}
            elif isinstance(value, Tensor):
                changed[field.name] = change(name, value, scale)
            else:
                number = torch.tensor(value, dtype=torch.float64 if scale.bits else torch.long)
                changed[field.name] = change(name, number, scale).item()
        return replace(self, **changed)

    def parts(self) -> dict[str, tuple[Tensor, Scale]]:
        """By name, so that stored words mean the same when a checkpoint has reordered a model."""
        found = {}

        def note(name: str, values: Tensor, scale: Scale) -> Tensor:
            found[name] = values, scale
            return values

        self.map(note)
        return dict(sorted(found.items()))


class Deferred(ABC):
    """Stands for a tensor of `Changes`, and has a quicker way to its words."""

    @abstractmethod
    def write(self, words: Tensor, bits: int, limit: int) -> bool:
        """Whether it could. If not, `values` are encoded."""

    @abstractmethod
    def values(self) -> Tensor: ...


S = TypeVar("S", bound=Sum)


def zeros(*shape: int) -> Tensor:
    """For a layout, in which only the shape counts. It takes no memory."""
    return torch.zeros((), dtype=torch.long).expand(shape)


def length(layout: Sum) -> int:
    return sum(_lengths(layout).values())


def _lengths(layout: Sum) -> dict[str, int]:
    return {
        k: values.numel() * (1 + scale.is_wide) for k, (values, scale) in layout.parts().items()
    }


def encode(sums: S, layout: S, among: int) -> Tensor:
    """One client's part of a sum over `among` clients, as a vector of int64."""
    parts, expected = sums.parts(), layout.parts()
    if odd := parts.keys() ^ expected.keys():
        raise RunError(f"its reply has a missing or unexpected entry, '{min(odd)}'.")
    vector, done = torch.empty(length(layout), dtype=torch.long), 0
    for name, (like, scale) in expected.items():
        if isinstance(values := parts[name][0], Deferred):
            if values.write(vector[done : done + like.numel()], scale.bits, CAPACITY // among):
                done += like.numel()
                continue
            values = values.values()
        values = values.detach().cpu()
        if values.shape != like.shape:
            raise RunError(f"'{name}' has shape {list(values.shape)}, not {list(like.shape)}.")
        for word in scale.encode(values.flatten()):
            if not fits(word, 1, among):
                cause = "too large to add" if values.isfinite().all() else "NaN or infinite"
                raise RunError(f"'{name}' holds values that are {cause}.")
            vector[done : done + len(word)] = word
            done += len(word)
    return vector


def decode(vector: Tensor, layout: S) -> S:
    """Counts come back as int64, and all else as float64."""
    lengths = _lengths(layout)
    words = dict(zip(lengths, vector.split(list(lengths.values())), strict=True))

    def take(name: str, like: Tensor, scale: Scale) -> Tensor:
        return scale.decode(*words[name].view(1 + scale.is_wide, *like.shape))

    return layout.map(take)


def fits(words: Tensor, clients: int, among: int) -> bool:
    """Whether `clients` of the `among` could have sent these. NaN never fits."""
    limit = clients * (CAPACITY // among)
    return not words.numel() or all(abs(extreme.item()) <= limit for extreme in words.aminmax())
