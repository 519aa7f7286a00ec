"""Numeric and categorical columns as model inputs, scaled and coded from training data alone."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Column, Fetch
from fl_debias.data.inputs.aggregates import commonest, moments, standardisation
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import cells
from fl_debias.data.tables.delimited import Table, header_key

MAX_CATEGORIES = 200  # of one column; rarer values are coded like unseen ones
MIN_ROWS = 3  # a category's name leaves a client only if this many training rows have it
MAX_DEVIATIONS = 10
_FEW_CODES = 12  # as in 1, 2, 3+; among more numbers than this, a word is a mistake
_IDENTIFIER_NAME = re.compile(r"(.*_)?(id|uuid|index|key|no|nr|number|row)|unnamed.*")


@dataclass(frozen=True)
class Tabular:
    numeric: dict[str, Array]  # by header key; NaN where missing
    categorical: dict[str, Column]

    @classmethod
    def of(
        cls,
        table: Table,
        numeric: Sequence[str],
        categorical: Sequence[str],
        decimal: cells.Decimal | None,
    ) -> "Tabular":
        style = decimal or cells.decimal_style(table, numeric)
        return cls(
            {header_key(name): cells.numbers(table, name, style) for name in numeric},
            {header_key(name): _keyed(table[name]) for name in categorical},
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
        dense, slots = [], []
        for name, scale in encoding["numeric"].items():
            scaled = (self.numeric[name] - scale["mean"]) / scale["deviation"]
            dense.append(np.nan_to_num(scaled).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS))
            if scale["has_gaps"]:
                dense.append(np.isnan(scaled))
        start, (width,) = len(dense), encoding["shape"]
        for name, values in encoding["categorical"].items():
            column = self.categorical[name]
            codes = column.recode(np.arange(len(column.codes)), values)
            slots.append(
                torch.where(codes < 0, width, start + codes)
            )  # a spare slot for the unseen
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


def read_features(
    table: Table, headers: Sequence[str], settings: DataSettings
) -> tuple[Tabular, list[str]]:
    """The usable columns among `headers`, and notes on the others and on missing cells."""
    forced = {table.header(name) for name in settings.categorical}
    numbers = {table.header(name) for name in settings.numeric}
    if both := forced & numbers:
        raise UserError(f"The column '{min(both)}' is in both data.categorical and data.numeric.")
    numeric: list[str] = []
    categorical: list[str] = []
    notes = []
    for header in headers:
        is_free = header not in forced | numbers
        words = cells.words_among_numbers(table[header]) if is_free else None
        is_numeric = words is not None or header in numbers
        if words and len(set(table[header])) <= _FEW_CODES:
            is_numeric = False
            notes.append(
                f"The column '{header}' is read as categories, since it holds '{words[0]}'."
            )
        if is_free and (reason := _why_unusable(header, table[header], is_numeric)):
            notes.append(f"Warning: the column '{header}' is left out: {reason}.")
            continue
        (numeric if is_numeric else categorical).append(header)
        if gaps := len(table) - cells.present(table[header]).total():
            policy = "get the mean and a flag" if is_numeric else "form a category of their own"
            notes.append(f"The column '{header}' has {gaps:,} missing cells, which {policy}.")
    if not numeric and not categorical:
        raise UserError(" ".join([f"{table.path} has no column to learn from.", *notes]))
    return Tabular.of(table, numeric, categorical, settings.decimal), notes


def _why_unusable(header: str, column: Sequence[str], is_numeric: bool) -> str | None:
    counts = cells.present(column)
    if not counts:
        return "it is empty"
    if not is_numeric:
        if all(map(cells.is_date, counts)):
            return "it holds dates"
        return "it holds identifiers" if len(counts) > max(10, 0.5 * counts.total()) else None
    key = header_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", header))
    if len(counts) <= 10 or not all(cell.isascii() and cell.isdigit() for cell in counts):
        return None
    is_unique, values = len(counts) == counts.total(), [int(cell) for cell in counts]
    is_running = is_unique and max(values) - min(values) < 2 * len(values)
    is_named = key.endswith("_id") or (is_unique and _IDENTIFIER_NAME.fullmatch(key))
    return "it holds identifiers" if is_running or is_named else None


def _keyed(column: Sequence[str]) -> Column:
    keys = {cell: cells.category_key(cell) for cell in set(column)}
    return Column.of(keys[cell] for cell in column)
