"""Numeric and categorical columns as model inputs, scaled and coded from training data alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fl_debias.base import seeds
from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Column, Fetch
from fl_debias.data.inputs.aggregates import commonest, moments, standardisation
from fl_debias.data.tables.cells import Cells, decimal_style
from fl_debias.data.tables.table import header_key

MAX_CATEGORIES = 200  # of one column; rarer values are coded like unseen ones
MIN_ROWS = 3  # a category's name leaves a client only if this many training rows have it
MAX_DEVIATIONS = 10
SLOTS = 32  # a hashed category takes one of so many inputs, twice over


@dataclass(frozen=True)
class Tabular:
    numeric: dict[str, Array]  # by header key; NaN where missing
    categorical: dict[str, Column]
    # Simulated clients share one Tabular, and so one encoded copy of it.
    _encoders: dict[str, Fetch] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(
        cls, numeric: Sequence[Cells], categorical: Sequence[Cells], notes: list[str]
    ) -> "Tabular":
        style = decimal_style(numeric)
        return cls(
            {header_key(cells.header): cells.numbers(style, notes) for cells in numeric},
            {header_key(c.header): Column.of(c.keys()).taken(c.codes) for c in categorical},
        )

    def describe(self, rows: Array) -> Json:
        categories = {}
        for name, column in sorted(self.categorical.items()):
            counts = np.bincount(column.codes[rows], minlength=len(column.names)).tolist()
            categories[name] = {
                v: n for v, n in zip(column.names, counts, strict=True) if n >= MIN_ROWS
            }
        numeric = {name: moments(values[rows]) for name, values in sorted(self.numeric.items())}
        return {"kind": "table", "rows": len(rows), "numeric": numeric, "categorical": categories}

    def encoder(self, encoding: Json) -> Fetch:
        if (key := repr(encoding)) not in self._encoders:
            self._encoders[key] = self._encoder(encoding)
        return self._encoders[key]

    def _encoder(self, encoding: Json) -> Fetch:
        dense: list[Array] = []
        slots: list[Tensor] = []
        for name, scale in encoding["numeric"].items():
            scaled = (self.numeric[name] - scale["mean"]) / scale["deviation"]
            dense.append(np.nan_to_num(scaled).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS))
            if scale["has_gaps"]:
                dense.append(np.isnan(scaled))
        start, (width,) = len(dense), encoding["shape"]
        for name, values in encoding["categorical"].items():
            column = self.categorical[name]
            if encoding.get("hashed"):
                own = torch.tensor([_slots(name, value) for value in column.names])
                slots += (start + own[column.codes]).unbind(1)
                start += 2 * SLOTS
                continue
            codes = column.recode(np.arange(len(column.codes)), values)
            slots.append(torch.where(codes < 0, width, start + codes))  # a spare for the unseen
            start += len(values)
        numbers = torch.from_numpy(np.stack(dense, axis=1, dtype=np.float32)) if dense else None
        ones = torch.stack(slots, dim=1) if slots else None

        def fetch(rows: Tensor) -> Tensor:
            batch = torch.zeros(len(rows), width + 1)
            if numbers is not None:
                batch[:, : numbers.shape[1]] = numbers[rows]
            if ones is not None:
                batch.scatter_(1, ones[rows], 1)
            return batch[:, :width]

        return fetch


def _slots(column: str, category: str) -> tuple[int, int]:
    """Two, so that hardly any two categories are coded alike."""
    first, second = divmod(seeds.derive(0, column, category) % SLOTS**2, SLOTS)
    return first, SLOTS + second


def hashed_encoding(numeric: Mapping[str, tuple[float, float]], categorical: Sequence[str]) -> Json:
    """From each numeric column's mean and deviation. It needs no category's name."""
    return {
        "kind": "table",
        "shape": [2 * len(numeric) + 2 * SLOTS * len(categorical)],
        "numeric": {
            name: {"mean": mean, "deviation": deviation, "has_gaps": True}
            for name, (mean, deviation) in numeric.items()
        },
        "categorical": {name: [] for name in categorical},
        "hashed": True,
    }


def table_encoding(descriptions: Mapping[str, Json]) -> Json:
    clients = list(descriptions.values())
    numeric, categorical = {}, {}
    for name in clients[0]["numeric"]:
        count, mean, deviation = standardisation([client["numeric"][name] for client in clients])
        has_gaps = count < sum(client["rows"] for client in clients)
        numeric[name] = {"mean": mean, "deviation": deviation, "has_gaps": has_gaps}
    for name in clients[0]["categorical"]:
        counts: Counter[str] = Counter()
        for client in clients:
            counts.update(client["categorical"][name])
        categorical[name] = sorted(commonest(counts, MAX_CATEGORIES))
    width = sum(1 + scale["has_gaps"] for scale in numeric.values()) + sum(
        map(len, categorical.values())
    )
    if width == 0:
        raise UserError(
            f"No feature is left: no category has {MIN_ROWS} training rows at one client."
        )
    return {"kind": "table", "shape": [width], "numeric": numeric, "categorical": categorical}
