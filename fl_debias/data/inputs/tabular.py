"""Numeric and categorical columns as model inputs, scaled and coded from training data alone."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fl_debias.base import seeds
from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Column, Fetch
from fl_debias.data.inputs.aggregates import commonest, moments, same, standardisation
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import category_key
from fl_debias.data.tables.measures import agreed_readings

MAX_CATEGORIES = 200  # of one column; rarer values are coded like unseen ones
MIN_ROWS = 3  # of one client, for a category to get an input of its own
MAX_DEVIATIONS = 10
SLOTS = 32  # a hashed category takes one of so many inputs, twice over


@dataclass(frozen=True)
class Tabular:
    numeric: dict[str, Array]  # by header key; NaN where missing
    categorical: dict[str, Column]
    readings: dict[str, list[str]] = field(default_factory=dict)  # how numbers were written
    # Simulated clients share one Tabular, and so one encoded copy of it.
    _encoders: dict[str, Fetch] = field(default_factory=dict, repr=False, compare=False)

    @property
    def columns(self) -> list[Array]:
        return [*self.numeric.values(), *(column.codes for column in self.categorical.values())]

    def __len__(self) -> int:
        return len(self.columns[0])

    def content(self, row: int) -> bytes:
        cells: list[float | str] = [own[row].item() for _, own in sorted(self.numeric.items())]
        cells += [category_key(c.names[c.codes[row]]) for _, c in sorted(self.categorical.items())]
        return json.dumps(cells).encode()

    def describe(self, rows: Array) -> Json:
        categories = {}
        for name, column in sorted(self.categorical.items()):
            counts = np.bincount(column.codes[rows], minlength=len(column.names)).tolist()
            categories[name] = {
                v: n for v, n in zip(column.names, counts, strict=True) if n >= MIN_ROWS
            }
        return {
            "kind": "table",
            "rows": len(rows),
            "numeric": {name: moments(own[rows]) for name, own in sorted(self.numeric.items())},
            "categorical": categories,
            "readings": self.readings,
        }

    def encoder(self, encoding: Json) -> Fetch:
        if (key := repr(encoding)) not in self._encoders:
            self._encoders[key] = self._encoder(encoding)
        return self._encoders[key]

    def _encoder(self, encoding: Json) -> Fetch:
        dense = [
            coded_numbers(torch.tensor(self.numeric[name], dtype=torch.float64), scale).float()
            for name, scale in encoding["numeric"].items()
        ]
        slots, (width,) = list[Tensor](), encoding["shape"]
        for name in encoding["categorical"]:
            column, find = self.categorical[name], slots_of(encoding, name)
            # Unseen values take a spare input, which is cut off.
            slots.append(torch.tensor([find(v) or [width] for v in column.names])[column.codes])
        numbers = torch.cat(dense, 1) if dense else None
        ones = torch.cat(slots, 1) if slots else None

        def fetch(rows: Tensor) -> Tensor:
            batch = torch.zeros(len(rows), width + 1)
            if numbers is not None:
                batch[:, : numbers.shape[1]] = numbers[rows]
            if ones is not None:
                batch.scatter_(1, ones[rows], 1)
            return batch[:, :width]

        return fetch


def coded_numbers(values: Tensor, scale: Json) -> Tensor:
    """[rows, inputs]: the number in standard units, a flag for a gap, and its pieces."""
    values = values[:, None]
    gaps, scaled = values.isnan(), (values - scale["mean"]) / scale["deviation"]
    parts = [torch.where(gaps, 0.0, scaled.clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS))]
    if scale["has_gaps"]:
        parts.append(gaps.to(values.dtype))
    if pieces := scale.get("pieces"):
        edges, means, heights = (
            values.new_tensor(pieces[k]) for k in ("edges", "means", "heights")
        )
        parts.append(torch.where(gaps, 0.0, (tents(values, edges) - means) * heights))
    return torch.cat(parts, 1)


def tents(values: Tensor, edges: Tensor) -> Tensor:
    """From [rows, 1]: for each edge but the first, 1 there and falling to 0 at its neighbours.

    They are the differences of the piecewise-linear code of Gorishniy et al. (NeurIPS 2022). They
    can express the same, and being hardly correlated, they are learnt much sooner.
    """
    risen = ((values - edges[:-1]) / (edges[1:] - edges[:-1])).clamp(0, 1)
    return torch.cat([risen[:, :-1] - risen[:, 1:], risen[:, -1:]], 1)


def slots_of(encoding: Json, column: str) -> Callable[[str], list[int]]:
    """From a category to the inputs that it sets to 1: none for an unseen one."""
    before = list(encoding["categorical"])[: list(encoding["categorical"]).index(column)]
    start = _width(encoding, before)
    if not is_hashed(encoding, column):
        slots = {name: [start + at] for at, name in enumerate(encoding["categorical"][column])}
        return lambda category: slots.get(category, [])

    def hashed(category: str) -> list[int]:
        """Two, so that hardly any two categories are coded alike."""
        first, second = divmod(seeds.derive(0, column, category) % SLOTS**2, SLOTS)
        return [start + first, start + SLOTS + second]

    return hashed


def is_hashed(encoding: Json, column: str) -> bool:
    return bool(encoding.get("hashed")) and not encoding["categorical"][column]


def measures(encoding: Json) -> Array:
    """For each input: 1 where it grows with a number, and 0 for flags and categories."""
    own = [on for scale in encoding["numeric"].values() for on in _measures(scale)]
    return np.pad(np.array(own, float), (0, encoding["shape"][0] - len(own)))


def _measures(scale: Json) -> list[int]:
    return [1] + [0] * scale["has_gaps"] + [1] * len(scale.get("pieces", {}).get("means", ()))


def _width(encoding: Json, categorical: Sequence[str]) -> int:
    """Of the numbers, and of these columns of categories."""
    return sum(len(_measures(scale)) for scale in encoding["numeric"].values()) + sum(
        2 * SLOTS if is_hashed(encoding, name) else len(encoding["categorical"][name])
        for name in categorical
    )


def table_encoding(descriptions: Mapping[str, Json], settings: DataSettings) -> Json:
    """A pooled description may add `pieces` for numbers, and have nameless columns `hashed`."""
    _require_same_columns(descriptions)
    clients = list(descriptions.values())
    numeric, categorical = {}, {}
    for name in clients[0]["numeric"]:
        count, mean, deviation = standardisation([client["numeric"][name] for client in clients])
        has_gaps = count < sum(client["rows"] for client in clients)
        numeric[name] = {"mean": mean, "deviation": deviation, "has_gaps": has_gaps}
        if pieces := clients[0].get("pieces", {}).get(name):
            numeric[name]["pieces"] = pieces
    for name in clients[0]["categorical"]:
        counts: Counter[str] = Counter()
        for client in clients:
            counts.update(client["categorical"][name])
        categorical[name] = sorted(commonest(counts, MAX_CATEGORIES))
    encoding: Json = {"kind": "table", "numeric": numeric, "categorical": categorical}
    encoding["readings"] = agreed_readings({k: own["readings"] for k, own in descriptions.items()})
    if clients[0].get("hashed") and not all(categorical.values()):
        encoding["hashed"] = True
    if not (width := _width(encoding, list(categorical))):
        raise UserError(
            f"No feature is left: no category has {MIN_ROWS} training rows at one client."
        )
    return encoding | {"shape": [width]}


def _require_same_columns(tables: Mapping[str, Json]) -> None:
    def reading(column: str) -> Callable[[Json], str]:
        sorts = {"numeric": "numbers", "categorical": "categories"}
        return lambda table: next((sorts[s] for s in sorts if column in table[s]), "none to use")

    for column in sorted({c for t in tables.values() for c in (*t["numeric"], *t["categorical"])}):
        try:
            same(tables, f"column '{column}'", reading(column))
        except UserError as error:
            raise UserError(
                f"{error} Settle it with data.numeric, data.categorical or data.ignore, or map "
                "the column in that site's node.toml."
            ) from None
