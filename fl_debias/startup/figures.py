"""A client's figures, which leave it only in sums, and the description that the sums make.

A figure's key says where it belongs: column/age, channel/0, candidate/age, target or words.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Array, Column, RawInputs, Schema, Shard
from fl_debias.data.inputs.aggregates import moments, moments_of_sums, power_sums
from fl_debias.data.inputs.arrays import Numbers
from fl_debias.data.inputs.joined import Joined
from fl_debias.data.inputs.tabular import Tabular
from fl_debias.data.partition.shift import Shifted
from fl_debias.protocol.startup import LIMBS, Histograms, Measure
from fl_debias.startup.rows import all_rows, is_unnamed, only_at

TARGET, WORDS, ARRAY = "target", "words", "channel/all"
_COVERED = 0.95  # of the rows must hold a named category, or the column is hashed


@dataclass
class Pooled:
    rows: int = 0
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    moments: dict[str, list[float]] = field(default_factory=dict)  # count, mean and variance
    unnamed: dict[str, int] = field(default_factory=dict)
    pieces: dict[str, Json] = field(default_factory=dict)

    @classmethod
    def of(cls, request: Measure, sums: Tensors) -> "Pooled":
        counts = iter(sums["counts"].tolist())
        found = (moments_of_sums(*map(_whole, limbs)) for limbs in sums["moments"].numpy())
        return cls(
            int(sums["rows"]),
            {key: {n: next(counts) for n in names} for key, names in request.counted.items()},
            dict(zip(request.measured, found, strict=True)),
            dict(zip(request.attributes, sums["unnamed"].tolist(), strict=True)),
        )


def without_figures(inputs: Json, hashes: bool) -> Json:
    """Names are sorted, since their order would tell which is commoner."""
    if "parts" in inputs:
        return inputs | {
            "parts": {k: without_figures(v, hashes) for k, v in inputs["parts"].items()}
        }
    told = {key: own for key, own in inputs.items() if key not in ("rows", "moments")}
    if WORDS in inputs:
        told |= {WORDS: [] if hashes else sorted(inputs[WORDS]), "hashed": hashes}
    if inputs["kind"] == "table":
        categories = {name: sorted(own) for name, own in inputs["categorical"].items()}
        told |= {"numeric": sorted(inputs["numeric"]), "categorical": categories, "hashed": hashes}
    return told


def with_figures(told: Json, pooled: Pooled | None = None) -> Json:
    """As if one client held all the rows. Without `pooled`, figures that stand in for any."""
    if "parts" in told:
        return told | {"parts": {k: with_figures(v, pooled) for k, v in told["parts"].items()}}
    found = pooled or Pooled()

    def counts(key: str) -> dict[str, int]:
        own = found.counts.get(key, {}) if pooled else {"": 1}
        return {} if told["hashed"] and sum(own.values()) < _COVERED * found.rows else own

    def measured(key: str) -> list[float]:
        return found.moments.get(key) or found.moments.get(ARRAY, [0, 0.0, 0.0])

    if told["kind"] == "table":
        return told | {
            "rows": found.rows,
            "numeric": {name: measured(f"column/{name}") for name in told["numeric"]},
            "categorical": {name: counts(f"column/{name}") for name in told["categorical"]},
            "pieces": {name: found.pieces.get(f"column/{name}") for name in told["numeric"]},
        }
    if told["kind"] == "array":
        return told | {"moments": [measured(f"channel/{at}") for at in range(told["shape"][0])]}
    return told | ({WORDS: counts(WORDS)} if WORDS in told else {})


def figures_of(inputs: Json) -> tuple[Json, Json]:
    """What is counted and what is measured, by key. Of a description without figures, the names."""
    counted: Json = {}
    measured: Json = {}
    for own in _parts(inputs):
        counted |= {f"column/{name}": found for name, found in own.get("categorical", {}).items()}
        counted |= {WORDS: own[WORDS]} if own.get(WORDS) else {}
        if own["kind"] == "table":
            numeric = own["numeric"]
            numeric = numeric if isinstance(numeric, dict) else dict.fromkeys(numeric)
            measured |= {f"column/{name}": found for name, found in numeric.items()}
        elif own["kind"] == "array":
            channels = own.get("moments", [None] * own["shape"][0])
            measured |= {f"channel/{at}": found for at, found in enumerate(channels)}
    return counted, measured


def measured_in(encoding: Json) -> tuple[dict[str, tuple[float, float]], dict[str, list[str]]]:
    """An encoding's means and deviations, and its categories, by key."""
    scales: dict[str, tuple[float, float]] = {}
    categories: dict[str, list[str]] = {}
    for own in _parts(encoding):
        pairs = zip(own.get("mean", ()), own.get("deviation", ()), strict=True)
        scales |= {f"channel/{at}": pair for at, pair in enumerate(pairs)}
        for name, scale in own.get("numeric", {}).items():
            scales[f"column/{name}"] = scale["mean"], scale["deviation"]
        categories |= {f"column/{k}": names for k, names in own.get("categorical", {}).items()}
    return scales, categories


def table_of(inputs: Json) -> Json | None:
    return next((own for own in _parts(inputs) if own["kind"] == "table"), None)


def tabular_of(shard: Shard) -> Tabular:
    return next(own for own in _raw_parts(shard.dataset.inputs) if isinstance(own, Tabular))


def measure(shard: Shard, schema: Schema, site: str, request: Measure) -> Tensors:
    dataset, rows = shard.dataset, shard.train
    counted, measured = figures_of(dataset.inputs.describe(rows))
    if others := [key for key in request.measured if key not in measured]:
        columns = zip(others, numbers(shard, others, rows), strict=True)
        measured |= {key: moments(own) for key, own in columns}
    counts = [counted.get(k, {}).get(n, 0) for k, names in request.counted.items() for n in names]
    limbs = [list(map(_limbs, power_sums(measured[key]))) for key in request.measured]

    def unnamed(key: str) -> int:
        role, _, name = key.partition("/")
        columns = dataset.candidates() if role == "candidates" else getattr(dataset, role)
        column = columns[name]
        assert isinstance(column, Column)
        agreed = getattr(schema, role)[name]
        is_left = is_unnamed(column, agreed, all_rows(shard)) & (only_at(site) not in agreed)
        return int(is_left.sum())

    return {
        "rows": torch.tensor(len(rows)),
        "counts": torch.tensor(counts, dtype=torch.long),
        "moments": torch.from_numpy(np.array(limbs, np.int64).reshape(len(limbs), 3, LIMBS)),
        "unnamed": torch.tensor(list(map(unnamed, request.attributes)), dtype=torch.long),
    }


def histograms(shard: Shard, request: Histograms, rows: Array) -> Tensors:
    """A record with many values in a column, as an image has, is spread over their bins."""
    counts = []
    for own, edges in zip(
        numbers(shard, request.columns, rows), request.edges.numpy(), strict=True
    ):
        bins = np.searchsorted(np.sort(edges), own[~np.isnan(own)], side="right")
        counts.append(np.bincount(bins, minlength=len(edges) + 1) / np.prod(own.shape[1:]))
    return {"rows": torch.from_numpy(np.stack(counts))}


def numbers(shard: Shard, keys: list[str], rows: Array) -> Iterator[Array]:
    dataset = shard.dataset
    candidates = dataset.candidates() if any(k.startswith("candidate/") for k in keys) else {}
    for role, _, name in (key.partition("/") for key in keys):
        if role == TARGET:
            assert dataset.targets is not None
            yield dataset.targets.values[rows, 0]
        elif role == "channel":
            array = next(own for own in _raw_parts(dataset.inputs) if isinstance(own, Numbers))
            yield array.values[rows] if name == "all" else array.values[rows, int(name)]
        else:
            column = candidates[name] if role == "candidate" else tabular_of(shard).numeric[name]
            assert isinstance(column, np.ndarray)
            yield column[rows]


def _parts(inputs: Json) -> list[Json]:
    return list(inputs["parts"].values()) if "parts" in inputs else [inputs]


def _raw_parts(inputs: RawInputs) -> list[RawInputs]:
    inputs = inputs.inputs if isinstance(inputs, Shifted) else inputs
    return list(inputs.parts.values()) if isinstance(inputs, Joined) else [inputs]


def _limbs(number: int) -> Array:
    limbs = np.frombuffer(abs(number).to_bytes(4 * LIMBS, "little"), "<u4").astype(np.int64)
    return -limbs if number < 0 else limbs


def _whole(limbs: Array) -> int:
    return sum(int(limbs[at]) << 32 * at for at in np.flatnonzero(limbs).tolist())
