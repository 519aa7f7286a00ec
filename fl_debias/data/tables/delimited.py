"""Read a CSV file as people really save it."""

import contextlib
import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute
from pyarrow import csv as arrow_csv

from fl_debias.base.errors import UserError
from fl_debias.base.textfiles import WESTERN, decode
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import table as tables
from fl_debias.data.tables.table import TEXT, MissingColumn, Table, matching, to_numpy

__all__ = ["MAX_BYTES", "MissingColumn", "read_csv"]

MAX_BYTES = 2 << 30
_MAX_ROW_BYTES = 1 << 24
_DELIMITERS = "\t;|,"  # on a tie the earlier wins: commas also occur in numbers and prose

csv.field_size_limit(_MAX_ROW_BYTES)


def read_csv(path: Path, expected: Sequence[str], data: DataSettings) -> Table:
    """`expected` column names help to find the delimiter and the header."""
    guesses = [*WESTERN, "cp1251", "cp932"] if data.parsing.eastern_encodings else WESTERN
    if (rows := _count_rows(path)) > tables.MAX_ROWS + tables.SAMPLE:
        tables.require_size(path, rows, 0)
    text, used = decode(path, MAX_BYTES, data.encoding.split(",") if data.encoding else guesses)
    text, note = unicodedata.normalize("NFC", text), f"{path.name} is read as {used}"
    if not text.isascii() and (word := re.search(r"\w{0,20}[^\x00-\x7f][\w ]{0,20}", text)):
        note += f", with words such as {word[0]!r}. If they look wrong, set data.encoding"
    notes = [f"{note}."]

    start = _start(text)
    try:
        delimiter = max(_DELIMITERS, key=lambda option: _regularity(start, option, expected))
        text, strays = _mend_quotes(text, delimiter, data)
        sample = _sample(_start(text), delimiter)
        tables.require_size(path, max(0, len(sample) - 1), 0)
        line, header = sample[tables.header_position([cells for _, cells in sample], expected)]
        tables.require_size(path, max(1, min(rows, tables.MAX_ROWS)), len(header))
        body, text = "".join(text.split("\n", line)[line:]).encode(), ""
        table = _rows(path, body or b"\n", delimiter, header, line + 1)
    except (csv.Error, pa.ArrowException) as error:
        raise UserError(f"{path} is not a valid CSV file: {error}.") from error
    if data.parsing.stray_quotes and body.count(b"\n", 0, -1) >= len(table):
        _require_no_swallowed_rows(table, delimiter)
    if strays:
        notes.append(
            f"{len(strays):,} cells begin with a quote that does not enclose them, such as "
            f"{strays[0][:40]!r}. The quote is kept as text."
        )
    return replace(table, delimiter=delimiter, notes=notes + table.notes)


def _count_rows(path: Path) -> int:
    """Roughly, and in little memory, so that a huge file is refused before it is read."""
    ends, is_quoted = np.zeros(2), 0
    with contextlib.suppress(OSError), path.open("rb") as file:  # decoding reports it
        while ends.max() <= 2 * tables.MAX_ROWS and file.tell() <= MAX_BYTES:
            if not len(chunk := np.frombuffer(file.read(1 << 23), np.uint8)):
                break
            quotes = np.flatnonzero(chunk == ord('"'))
            for at, end in enumerate(b"\n\r"):
                before = is_quoted + np.searchsorted(quotes, np.flatnonzero(chunk == end))
                # Quoted ends count a little, or one stray quote would hide all the rows.
                ends[at] += np.where(before % 2, 0.2, 1).sum()
            is_quoted += len(quotes)
    return int(ends[0] or ends[1])


def _start(text: str) -> str:
    """Enough to find the header in, however long its line is."""
    lines = re.match(r"(?:\n*[^\n]*){5}", text[: 4 * _MAX_ROW_BYTES])
    return text[: max(1 << 20, lines.end() if lines else 0)]


def _sample(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The first rows that are not empty, each with the line that it ends on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    records = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return list(itertools.islice((record for record in records if any(record[1])), tables.SAMPLE))


def _regularity(text: str, delimiter: str, expected: Sequence[str]) -> tuple[int, int]:
    """How many expected names this delimiter reveals, then how many rows it splits alike."""
    sample = [cells for _, cells in _sample(text, delimiter)]
    widths = Counter(len(cells) for cells in sample if len(cells) > 1)
    revealed = max((tables.matches(cells, expected) for cells in sample[:50]), default=0)
    return revealed, max(widths.values(), default=int(delimiter == ","))


def _mend_quotes(text: str, delimiter: str, data: DataSettings) -> tuple[str, list[str]]:
    """A quote opens a cell only if another closes it. Any other would swallow the next rows."""
    strays, inside = [], rf"[^{delimiter}\n]"

    def mend(cell: re.Match[str]) -> str:
        if cell[1] or not data.parsing.stray_quotes:
            return cell[1] or cell[2]
        strays.append(cell[2])
        return '"' + cell[2].replace('"', '""') + '"'

    proper = rf'("([^"]|"")*"| *([^" {delimiter}\n]{inside}*)?)'
    if (
        '"' not in text
        or matching(pa.array([text], TEXT), rf"^({proper}[{delimiter}\n])*{proper}$")[0]
    ):
        return text, strays
    pattern = rf'(?<!{inside}) *+(?:("(?:[^"]++|"")*+") *(?!{inside})|("{inside}*))'
    return re.sub(pattern, mend, text), strays


def _rows(path: Path, body: bytes, delimiter: str, header: list[str], first: int) -> Table:
    odd: dict[int, str] = {}  # rows of another length than the header, by their position

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    names = [str(position) for position in range(len(header))]
    content = arrow_csv.read_csv(
        pa.BufferReader(body),
        arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=_MAX_ROW_BYTES),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT)),
    )
    heights = np.ones(content.num_rows + len(odd), np.int64)
    even = np.delete(np.arange(len(heights)), list(odd))
    heights[list(odd)] += np.array([text.count("\n") for text in odd.values()], np.int64)
    for column in content.columns if body.count(b"\n", 0, -1) >= heights.sum() else ():
        heights[even] += compute.count_substring(column, "\n").to_numpy()
    lines = first + heights.cumsum() - heights

    fitted = {}
    for position, text in odd.items():
        cells = [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter), [])]
        if len(cells) == 1 and cells[0].startswith("#"):
            continue
        if any(cells) and (any(cells[len(header) :]) or any(header[len(cells) :])):
            raise UserError(
                f"{path}, line {lines[position]}: {len(cells)} cells, but the header has "
                f"{len(header)}." + " Look for a stray quote." * ('"' in text)
            )
        fitted[position] = (cells + [""] * len(header))[: len(header)]
    if fitted:
        more = [pa.array(cells, TEXT) for cells in zip(*fitted.values(), strict=True)]
        order = np.r_[even, list(fitted)].argsort()
        content = pa.concat_tables([content, pa.table(more, names)]).take(order)
    columns = [column.combine_chunks() for column in content.columns]
    return tables.below_header(
        path, header, columns, np.delete(lines, [*odd.keys() - fitted.keys()]), "line"
    )


def _require_no_swallowed_rows(table: Table, delimiter: str) -> None:
    """Two stray quotes can pair up. The cell between them then holds the other columns' cells."""

    def shape(text: str) -> str:
        return re.sub(r"[-+\d.,]*\d", "0", text.strip())

    shapes = [set(map(shape, table.sample(header))) for header in table.columns]
    for at, (header, column) in enumerate(table.columns.items()):
        for row in np.flatnonzero(to_numpy(compute.match_substring(column, "\n"))).tolist():
            first, *more, last = (line.split(delimiter) for line in column[row].as_py().split("\n"))
            rows = [cells for cells in ([*last[:-1], "", *first[1:]], *more) if cells != [""]]
            if not rows or len(last) != at + 1 or {len(c) for c in rows} != {len(shapes)}:
                continue
            fits = [shape(c[n]) in own for c in rows for n, own in enumerate(shapes) if n != at]
            if fits and np.mean(fits) > 0.5:
                raise table.error(
                    row,
                    f"a quote in {header} takes in the next {len(more) + 1:,} lines, which look "
                    "like rows. Remove the quote.",
                )
