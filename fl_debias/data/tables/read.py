"""A table from any file or frame, in the federation's names, codes and units."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from pyarrow import compute

from fl_debias.base.errors import UserError
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import packages, sheets, typed
from fl_debias.data.tables.delimited import read_csv
from fl_debias.data.tables.mapping import mapped
from fl_debias.data.tables.measures import UNIT
from fl_debias.data.tables.numbers import SIGN
from fl_debias.data.tables.rules import Rules
from fl_debias.data.tables.table import SAMPLE, Table, header_key, matching

__all__ = ["LABELS", "expected_columns", "mapped", "read_table"]

LABELS = ("label", "labels", "y", "target", "class")
_TOTAL = (
    r"(?i)^(grand |overall )?(totals?|sum|summe|gesamt|totale|totaal|mean|average|итого|合計|合计)"
    r"( ?\(.*\))?:?$"
)
_UNIT = rf"(?i)^([(\[].*[)\]]|{SIGN}|{UNIT})$"


def expected_columns(data: DataSettings) -> list[str]:
    """They help to find the sheet and the header."""
    label = data.label or LABELS[0]
    is_usual = header_key(label) in LABELS  # asked alike before and once it is found
    return [*(LABELS if is_usual else {label: 0, **dict.fromkeys(label.split(","))}), *data.bias]


def read_table(source: Any, data: DataSettings, expected: Sequence[str]) -> Table:
    """The last file is remembered, since its kind is found before it is used."""
    if not isinstance(source, Path):
        return mapped(typed.from_frame(source, data.parsing), data)
    if not source.is_file():
        raise UserError(f"There is no file {source}.")
    names, state = (*expected, *data.own_mapping.columns), source.stat()
    how = data.encoding, data.sheet, data.parsing
    return mapped(_read_file(source, names, *how, (state.st_mtime_ns, state.st_size)), data)


@lru_cache(maxsize=1)
def _read_file(
    path: Path,
    expected: tuple[str, ...],
    encoding: str | None,
    sheet: str | None,
    rules: Rules,
    version: object,
) -> Table:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq", ".feather", ".arrow"):
        return typed.read_columnar(path, rules)
    if suffix in packages.READERS:
        return packages.read_package(path, encoding)
    if suffix in sheets.SUFFIXES:
        table = sheets.read_sheet(path, expected, sheet)
    else:
        table = read_csv(path, expected, DataSettings(encoding=encoding, parsing=rules))
    while rules.skips_unlabelled and len(table) > 2:
        if _is_total(table):
            table = _without(table, -1, "totals")
        elif _is_units(table):
            table = _without(table, 0, "units")
        else:
            break
    return table


def _is_total(table: Table) -> bool:
    """Whether the last row's first cell says Total or Mean, as no cell above it does."""
    column = next(cells for cells in table.columns.values() if cells[-1].as_py())
    is_new = compute.index(column, column[-1]).as_py() == len(table) - 1
    # In a short list, or as a text, the word may be a value.
    is_apart = matching(column[-2:], r"^\S*\d$")[0] or (len(table) > 50 and len(table.columns) > 2)
    return bool(is_new and is_apart and matching(column[-1:], _TOTAL)[0])


def _is_units(table: Table) -> bool:
    """Whether the first row has nothing but units, above numbers."""
    filled = [cells for cells in table.columns.values() if cells[0].as_py() not in ("", "-")]
    return all(matching(cells[:1], _UNIT)[0] for cells in filled) and any(
        matching(cells[1:SAMPLE], r"^[-\d.,]+$").mean() > 0.5 for cells in filled
    )


def _without(table: Table, row: int, what: str) -> Table:
    kept = slice(None, -1) if row else slice(1, None)
    return replace(
        table,
        columns={header: cells[kept] for header, cells in table.columns.items()},
        lines=table.lines[kept],
        blank=[line for line in table.blank if line < table.lines[kept][-1]],
        notes=[*table.notes, f"A row of {what}, {table.place(row)}, is left out."],
    )
