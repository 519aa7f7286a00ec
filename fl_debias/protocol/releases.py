"""A sum that says how far one record can move it, and so can be asked for with or without noise.

With noise, each part is scaled so that one record moves the whole reply by a length of at most 1.
A reply with several parts gives each a share of that length, squared.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.private.accounting import MOST_NOISE
from fl_debias.protocol.requests import BadReply, Request, Sizes
from fl_debias.protocol.sums import WHOLE, Numbers, Scale, Sum

_LARGEST_SUM = 1e10  # what a damaged secure sum exceeds, and no data


@dataclass(frozen=True)
class Noised(Sum):
    # Coarse steps, since the last bits of a float can give its noise away.
    values: Annotated[Tensors, Scale(16)]


@dataclass(frozen=True)
class Exact(Sum):
    values: Numbers
    counts: Annotated[Tensors, WHOLE]


class Estimate(NamedTuple):
    sums: Tensors  # each part in its own unit
    variance: dict[str, float]  # of the noise in each entry of a part; zero in a plain run
    heard: list[str]


@dataclass(frozen=True, kw_only=True)
class Release(Request[Noised | Exact]):
    """Its handler returns the parts. Where there is noise, it must keep to the bounds of `gain`."""

    reads: ClassVar[tuple[str, ...]] = ("train",)  # the splits whose records pay for it
    # Parts, named up to any slash, that are whole numbers unless there is noise.
    whole: ClassVar[tuple[str, ...]] = ()

    # The standard deviation of the Gaussian noise that the scaled sum must hold.
    noise: Annotated[float, Field(ge=0, le=2 * MOST_NOISE)] = 0.0

    @property
    def sampling(self) -> float:
        """The highest chance that a record is in the sum."""
        return 1.0

    def parts(self, schema: Schema) -> Tensors:
        """Tensors with the names and shapes of the reply's."""
        raise NotImplementedError

    def gain(self, part: str) -> float:
        """The factor on a part: the root of its share, over the most that a record moves it."""
        return 1.0

    def check_exact(self, parts: Tensors, sizes: Sizes) -> None:
        """Raise BadReply if clients with so many rows cannot have sent these without noise."""

    def exact(self, parts: Tensors) -> Exact:
        counts = {k: own for k, own in parts.items() if k.partition("/")[0] in self.whole}
        return Exact({k: own for k, own in parts.items() if k not in counts}, counts)

    def unscaled(self, sums: Noised | Exact) -> Tensors:
        if isinstance(sums, Exact):
            return sums.values | sums.counts
        return {name: part / self.gain(name) for name, part in sums.values.items()}

    def layout(self, schema: Schema) -> Noised | Exact:
        return (Noised if self.noise else self.exact)(self.parts(schema))

    def check(self, sums: Noised | Exact, sizes: Sizes) -> None:
        if isinstance(sums, Exact):
            self.check_exact(self.unscaled(sums), sizes)
        elif any((part.abs() > _LARGEST_SUM).any() for part in sums.values.values()):
            raise BadReply("its figures are impossible.")
