"""Start-up under secure sums: a client shows only names, and the figures behind them are added."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from fl_debias.base.storage import Json
from fl_debias.data.dataset import Schema
from fl_debias.data.inputs.aggregates import moments_of_sums, power_sums
from fl_debias.protocol.requests import BadReply, Request, Sizes
from fl_debias.protocol.sums import Counts, Sum, zeros

_BITS, _LIMBS = 48, 89  # enough words for any sum of squares of floats, so none is rounded
_WORDS = "words"


def names_only(inputs: Json) -> Json:
    """Sorted, since their order would tell which is commoner. Nothing else is let through."""
    shown: Json = {key: inputs[key] for key in ("kind", "shape", "integers") if key in inputs}
    if _WORDS in inputs:
        shown[_WORDS] = sorted(inputs[_WORDS])
    if inputs["kind"] == "table":
        shown["numeric"] = sorted(inputs["numeric"])
        shown["categorical"] = {k: sorted(names) for k, names in inputs["categorical"].items()}
    return shown


@dataclass(frozen=True)
class StatisticSums(Sum):
    counts: Counts  # of each category or word
    moments: Counts  # for each column or channel: its count, its sum, and its sum of squares


@dataclass(frozen=True)
class Measure(Request[StatisticSums]):
    category = "query"

    counted: dict[str, list[str]]  # by column
    measured: list[str]

    @classmethod
    def of(cls, shown: Iterable[Json]) -> "Measure":
        counted: dict[str, set[str]] = {}
        for inputs in map(with_figures, shown):
            counts, moments = _figures(inputs)
            for column, names in counts.items():
                counted.setdefault(column, set()).update(names)
        return cls({column: sorted(names) for column, names in counted.items()}, list(moments))

    def layout(self, schema: Schema) -> StatisticSums:
        names = sum(map(len, self.counted.values()))
        return StatisticSums(zeros(names), zeros(len(self.measured), 3, _LIMBS))

    def check(self, sums: StatisticSums, sizes: Sizes) -> None:
        if ((sums.counts < 0) | (sums.counts > sizes.train)).any():
            raise BadReply("its counts of categories or words are impossible.")

    def part(self, inputs: Json) -> StatisticSums:
        """From a client's full description of its inputs."""
        counts, moments = _figures(inputs)
        own = [counts[k].get(name, 0) for k, names in self.counted.items() for name in names]
        limbs = [list(map(_limbs, power_sums(moments[name]))) for name in self.measured]
        return StatisticSums(
            torch.tensor(own, dtype=torch.long),
            torch.tensor(limbs, dtype=torch.long).view(len(limbs), 3, _LIMBS),
        )

    def pooled(self, sums: StatisticSums, rows: int) -> Json:
        """For `with_figures`."""
        counts = iter(sums.counts.tolist())
        moments = (moments_of_sums(*map(_whole, limbs)) for limbs in sums.moments.tolist())
        return {
            "rows": rows,
            "counts": {k: {n: next(counts) for n in names} for k, names in self.counted.items()},
            "moments": dict(zip(self.measured, moments, strict=True)),
        }


def with_figures(shown: Json, pooled: Json | None = None) -> Json:
    """A description of the inputs, as if one client held all the rows; or else, none of them."""
    pooled = pooled or {"rows": 0, "counts": {}, "moments": {}}

    def counts(column: str, names: list[str]) -> Json:
        return pooled["counts"].get(column, dict.fromkeys(names, 0))

    def moments(name: str) -> list[float]:
        return pooled["moments"].get(name, [0, 0.0, 0.0])

    if shown["kind"] == "table":
        return shown | {
            "rows": pooled["rows"],
            "numeric": {name: moments(name) for name in shown["numeric"]},
            "categorical": {k: counts(k, names) for k, names in shown["categorical"].items()},
        }
    if shown["kind"] == "array":
        return shown | {"moments": [moments(str(at)) for at in range(shown["shape"][0])]}
    return shown | ({_WORDS: counts(_WORDS, shown[_WORDS])} if _WORDS in shown else {})


def _figures(inputs: Json) -> tuple[Mapping[str, Json], Mapping[str, list[float]]]:
    if inputs["kind"] == "table":
        return inputs["categorical"], inputs["numeric"]
    channels = {str(at): moments for at, moments in enumerate(inputs.get("moments", []))}
    return {_WORDS: inputs[_WORDS]} if _WORDS in inputs else {}, channels


def _limbs(number: int) -> list[int]:
    sign, size = -1 if number < 0 else 1, abs(number)
    return [sign * ((size >> _BITS * at) % (1 << _BITS)) for at in range(_LIMBS)]


def _whole(limbs: list[int]) -> int:
    return sum(limb << _BITS * at for at, limb in enumerate(limbs))
