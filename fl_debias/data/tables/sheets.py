"""One sheet of a spreadsheet: .xlsx, .xls or .ods."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from fl_debias.base.errors import UserError
from fl_debias.base.settings import did_you_mean
from fl_debias.data.tables import table as tables
from fl_debias.data.tables.table import SAMPLE, TEXT, Table

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_BYTES = 256 << 20


class MissingSheet(UserError):
    pass


def read_sheet(path: Path, expected: Sequence[str], name: str | None) -> Table:
    """Without a name, the one sheet that has the most `expected` columns."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB.")
        with CalamineWorkbook.from_path(path) as book:
            names = [s.name for s in book.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
            chosen = [n for n in names if not name or n.strip().casefold() == name.casefold()]
            if name and not chosen:
                raise MissingSheet(f"{path} has no sheet '{name}'. {did_you_mean(name, names)}")
            sheet = _likeliest(path, [book.get_sheet_by_name(n) for n in chosen], expected)
    except (OSError, CalamineError) as error:
        raise UserError(f"Cannot read the spreadsheet {path}: {error}.") from error
    tables.require_size(path, sheet.total_height, sheet.total_width)
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    start = tables.header_position(
        [_texts(row) for row in rows[: SAMPLE + (sheet.start or [0])[0]]], expected
    )
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if top > start and left < len(rows[0]):  # one value, shown beside several rows
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]

    header, notes = _texts(rows[start]), [f"{path.name} is read from its sheet '{sheet.name}'."]
    while len(rows) > start + 2 and _is_footnote(rows[-1], header):
        if text := "".join(_texts(rows.pop())):
            notes.append(f"Warning: row {len(rows) + 1}, {text[:40]!r}, is left out as a footnote.")
    tables.require_size(path, len(rows) - start - 1, len(header))
    columns = list(zip(*rows[start + 1 :], strict=True))
    texts = [pa.array(_texts(column), TEXT) for column in columns]
    table = tables.below_header(path, header, texts, range(start + 2, len(rows) + 1), "row")
    filled = (c for title, c in zip(header, columns, strict=True) if title or any(_texts(c)))
    typed = (
        title
        for title, column in zip(table.columns, filled, strict=True)
        if any(isinstance(cell, float) and cell % 1 for cell in column)
    )
    return replace(table, typed=frozenset(typed), notes=notes + table.notes)


def _likeliest(path: Path, sheets: list[CalamineSheet], expected: Sequence[str]) -> CalamineSheet:
    scores = {
        position: max(tables.matches(_texts(row), expected) for row in sheet.to_python(nrows=40))
        for position, sheet in enumerate(sheets)
        if sheet.height > 1
    }
    best = [sheets[at] for at, score in scores.items() if score == max(scores.values())]
    tables.require_size(path, len(best), 0)
    if len(best) > 1:
        names = ", ".join(f"'{sheet.name}'" for sheet in best)
        raise UserError(f"{path} has several sheets, {names}. Name one in data.sheet.")
    return best[0]


def _texts(cells: Sequence[Any]) -> list[str]:
    return [str(c).removesuffix(".0") if isinstance(c, float) else str(c).strip() for c in cells]


def _is_footnote(row: Sequence[Any], header: Sequence[str]) -> bool:
    """Nothing, or a few words alone in the first column of a wider table."""
    first, *others = _texts(row)[next(at for at, name in enumerate(header) if name) :]
    return not any(others) and (not first or (" " in first and len(others) > 1))
