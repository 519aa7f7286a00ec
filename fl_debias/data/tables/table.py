"""Named columns of text: what every reader of rows and columns gives."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from fl_debias.base.errors import UserError
from fl_debias.base.settings import did_you_mean

MAX_ROWS = 5_000_000
MAX_COLUMNS = 5000
MAX_CELLS = 200_000_000
SAMPLE = 200  # rows that are looked at to find the header
TEXT = pa.large_string()
Mask = NDArray[np.bool_]


def header_key(name: str) -> str:
    """Headers match whatever their letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def to_numpy(array: pa.Array) -> NDArray[Any]:
    return array.to_numpy(zero_copy_only=False)


def matching(texts: pa.Array, pattern: str) -> Mask:
    return to_numpy(compute.match_substring_regex(texts, pattern))


def tidied(texts: pa.Array) -> pa.Array:
    """Without space around a cell, and with each accented letter in one form."""
    if not to_numpy(compute.string_is_ascii(texts)).all():
        composed = (unicodedata.normalize("NFC", text) for text in texts.to_pylist())
        texts = pa.array([text.strip("\ufeff\u200b") for text in composed], TEXT)
    return compute.utf8_trim_whitespace(texts)


class OpenQuestion(UserError):
    """A setting would settle it. `public` quotes no cell, so a site may pass it on."""

    def __init__(self, message: str, public: str) -> None:
        super().__init__(message)
        self.public = public


class MissingColumn(OpenQuestion):
    def __init__(self, path: Path, column: str, hint: str) -> None:
        lacks = f"has no column '{column}'."
        super().__init__(f"{path} {lacks} {hint}", f"its data {lacks}")
        self.column = column


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, pa.Array]  # of text, without nulls
    lines: NDArray[np.int64]  # where each row stands in the file
    unit: str = "line"  # what `lines` counts
    delimiter: str = ","
    typed: frozenset[str] = frozenset()  # stored as numbers, so their decimal mark is a point
    worded: frozenset[str] = frozenset()  # stored as text, whatever they spell
    used: Mask | None = None  # the other rows have no say in what a column holds
    blank: Sequence[int] = ()  # the lines of empty rows between the others
    notes: list[str] = field(default_factory=list)  # on how the file was read

    @classmethod
    def of(
        cls, path: Path, columns: Iterable[tuple[str, Any]], lines: Any, unit: str = "line"
    ) -> "Table":
        """Arrays must be tidied already. A name that repeats gets a number: dose, dose (2)."""
        named, notes, seen = {}, [], Counter[str]()
        for name, cells in columns:
            name = unicodedata.normalize("NFC", name.strip())
            seen[header_key(name)] += 1
            if (count := seen[header_key(name)]) > 1:
                notes.append(f"Another column is named '{name}'. It is read as '{name} ({count})'.")
                name = f"{name} ({count})"
            named[name] = cells if isinstance(cells, pa.Array) else tidied(pa.array(cells, TEXT))
        return cls(path, named, np.asarray(lines), unit, notes=notes)

    @cached_property
    def _headers(self) -> dict[str, str]:
        return {header_key(header): header for header in self.columns}

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, *names: str) -> str | None:
        """The header of the first of `names` that the table has."""
        return next(filter(None, (self._headers.get(header_key(name)) for name in names)), None)

    def header(self, name: str) -> str:
        if (header := self.find(name)) is None:
            raise MissingColumn(self.path, name, did_you_mean(name, self.columns))
        return header

    def __getitem__(self, name: str) -> list[str]:
        return self.columns[self.header(name)].to_pylist()

    def sample(self, name: str) -> list[str]:
        return self.columns[self.header(name)][:SAMPLE].to_pylist()

    def place(self, row: int) -> str:
        return f"{self.unit} {self.lines[row]}"

    def error(self, row: int, cause: str) -> UserError:
        return UserError(f"{self.path}, {self.place(row)}: {cause}")

    def question(self, row: int, text: str, open_point: str) -> OpenQuestion:
        where = f"{self.path}, {self.place(row)}, '{text[:40]}'"
        return OpenQuestion(f"{where}: {open_point}", open_point)


def require_size(path: Path, rows: int, columns: int) -> None:
    if rows == 0:
        raise UserError(f"{path} has no rows below a header.")
    if rows > MAX_ROWS:
        raise UserError(f"{path} has more rows than the limit of {MAX_ROWS:,}.")
    if columns > MAX_COLUMNS:
        raise UserError(f"{path} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")
    if rows * columns > MAX_CELLS:
        raise UserError(f"{path} has more cells than the limit of {MAX_CELLS:,}.")


def matches(cells: Sequence[str], expected: Sequence[str]) -> int:
    return len(set(map(header_key, expected)) & set(map(header_key, cells))) if expected else 0


def header_position(sample: Sequence[Sequence[str]], expected: Sequence[str]) -> int:
    """`expected` column names help to tell the header from any title above it."""
    filled = [sum(map(bool, cells)) for cells in sample]
    ((width, _),) = Counter(filter(None, filled)).most_common(1)
    full = [at for at, count in enumerate(filled) if count > width / 2]
    return max(full[:30], key=lambda at: matches(sample[at], expected))


def below_header(
    path: Path, header: Sequence[str], columns: Sequence[pa.Array], lines: Any, unit: str
) -> Table:
    """Without empty rows, and without the header again where files were joined end to end."""
    columns, lines = [tidied(column) for column in columns], np.asarray(lines)
    blank, again, kept = np.ones(len(lines), bool), np.ones(len(lines), bool), []
    for position, (name, column) in enumerate(zip(header, columns, strict=True), 1):
        empty = to_numpy(compute.binary_length(column)) == 0
        blank &= empty
        again &= to_numpy(compute.equal(column, name)) if again.any() else False
        if name or not empty.all():
            kept.append((name or f"Unnamed: {position}", column))
    is_row = ~blank & ~again
    require_size(path, int(is_row.sum()), len(header))
    kept = kept if is_row.all() else [(name, cells.filter(is_row)) for name, cells in kept]
    table = Table.of(path, kept, lines[is_row], unit)
    return replace(table, blank=lines[blank & (lines < table.lines[-1])].tolist())
