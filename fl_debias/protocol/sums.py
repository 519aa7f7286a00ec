"""Replies that add, and their form as whole numbers.

Integer sums do not depend on order or grouping. So any number of workers, and any number of
clients in a message, give the same bits.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Self, TypeVar, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_debias.base.errors import RunError
from fl_debias.base.tensors import Tensors

# All the clients of a sum share this much of a word, so that it cannot wrap.
CAPACITY = 1 << 62
Words = NDArray[Any]  # NumPy's calls cost a fraction of PyTorch's, and most parts are tiny


@dataclass(frozen=True)
class Scale:
    """A value is a whole number of steps of 2 ** -bits."""

    bits: int
    is_wide: bool = False  # the whole part has a word of its own

    def encode(self, values: Tensor) -> list[Words]:
        """The words, not yet cast: a cast would hide what is out of range."""
        if not self.bits and not values.is_floating_point():
            return [values.numpy(force=True).ravel()]
        flat = values.double().numpy(force=True).ravel()
        with np.errstate(all="ignore"):
            whole = [np.rint(flat)] if self.is_wide else []
            steps = (flat - whole[0] if whole else flat) * 2.0**self.bits
            return [*whole, np.rint(steps, out=steps)]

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
    def fits(self, like: Tensor, bits: int, limit: int) -> bool:
        """If not, `values` are encoded."""

    @abstractmethod
    def add_to(self, words: Words, bits: int) -> None: ...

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


class Total:
    """Some clients' part of a sum over `among` clients, as a vector of int64."""

    def __init__(self, layout: Sum, among: int) -> None:
        self._expected, self._limit = layout.parts(), CAPACITY // among
        self._words = np.zeros(length(layout), np.int64)
        self.words = torch.from_numpy(self._words)

    def add(self, sums: Sum) -> None:
        """All is checked first, so a client that is refused leaves no trace."""
        parts, end = sums.parts(), len(self._words)
        if odd := parts.keys() ^ self._expected.keys():
            raise RunError(f"its reply has a missing or unexpected entry, '{min(odd)}'.")
        checked = [
            (words, like.numel(), scale)
            for name, (like, scale) in self._expected.items()
            for words in self._checked(name, parts[name][0])
        ]
        while checked:  # a large model's words are freed as they go in
            words, size, scale = checked.pop()
            place, end = self._words[end - size : end], end - size
            if isinstance(words, Deferred):
                words.add_to(place, scale.bits)
            else:
                np.add(place, words, out=place, dtype=np.int64, casting="unsafe")

    def _checked(self, name: str, values: Tensor | Deferred) -> Sequence[Words | Deferred]:
        like, scale = self._expected[name]
        if not isinstance(values, Tensor):
            if values.fits(like, scale.bits, self._limit):
                return [values]
            values = values.values()
        if values.shape != like.shape:
            raise RunError(f"'{name}' has shape {list(values.shape)}, not {list(like.shape)}.")
        words = scale.encode(values)
        if not all(_within(own, self._limit) for own in words):
            cause = "too large to add" if values.isfinite().all() else "NaN or infinite"
            raise RunError(f"'{name}' holds values that are {cause}.")
        return words


def encode(sums: S, layout: S, among: int) -> Tensor:
    """The words of one client alone."""
    total = Total(layout, among)
    total.add(sums)
    return total.words


def decode(vector: Tensor, layout: S) -> S:
    """Counts come back as int64, and all else as float64."""
    lengths = _lengths(layout)
    words = dict(zip(lengths, vector.split(list(lengths.values())), strict=True))

    def take(name: str, like: Tensor, scale: Scale) -> Tensor:
        return scale.decode(*words[name].view(1 + scale.is_wide, *like.shape))

    return layout.map(take)


def fits(words: Tensor, clients: int, among: int) -> bool:
    """Whether `clients` of the `among` could have sent these. NaN never fits."""
    return _within(words.numpy(), clients * (CAPACITY // among))


def _within(words: Words, limit: int) -> bool:
    return not words.size or (-limit <= words.min().item() and words.max().item() <= limit)
