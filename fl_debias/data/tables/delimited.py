"""Read a CSV file as people really save it, into named columns of text."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fl_debias.base.errors import UserError
from fl_debias.base.settings import did_you_mean
from fl_debias.base.textfiles import WESTERN, decode

MAX_BYTES = 2 << 30
MAX_ROWS = 5_000_000
MAX_COLUMNS = 5000
_DELIMITERS = "\t;|,"  # on a tie the earlier wins: commas also occur in numbers and prose
_SAMPLE = 200

csv.field_size_limit(1 << 24)
Record = tuple[int, list[str]]  # the line it starts on, and its cells


def header_key(name: str) -> str:
    """Headers match whatever their letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class MissingColumn(UserError):
    def __init__(self, path: Path, column: str, hint: str) -> None:
        super().__init__(f"{path} has no column '{column}'. {hint}")
        self.column = column


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, Sequence[str]]
    lines: Sequence[int]  # where each row stands in the file
    delimiter: str = ","
    unit: str = "line"  # what `lines` counts
    notes: Sequence[str] = ()  # on how the file was read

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

    def __getitem__(self, name: str) -> Sequence[str]:
        return self.columns[self.header(name)]

    def error(self, row: int, cause: str) -> UserError:
        return UserError(f"{self.path}, {self.unit} {self.lines[row]}: {cause}")


def read_csv(path: Path, expected: Sequence[str] = (), encoding: str | None = None) -> Table:
    """`expected` column names help to tell the header from any title above it."""
    text, used = decode(path, MAX_BYTES, [encoding] if encoding else [*WESTERN, "cp1251", "cp932"])
    text, note = unicodedata.normalize("NFC", text), f"{path.name} is read as {used}"
    if not text.isascii() and (word := re.search(r"\w{0,20}[^\x00-\x7f][\w ]{0,20}", text)):
        note += f", with words such as {word[0]!r}. If they look wrong, set data.encoding"
    delimiter = max(_DELIMITERS, key=lambda candidate: _regularity(text, candidate, expected))
    try:
        records = _records(text, delimiter)
        sample = list(itertools.islice(records, _SAMPLE))
        if len(sample) < 2:
            raise UserError(f"{path} has no rows below a header.")
        start = _header_position(sample, expected)
        header = sample[start][1]
        if len(header) > MAX_COLUMNS:
            raise UserError(f"{path} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}.")
        lines, rows = [], []
        for line, cells in itertools.chain(sample[start + 1 :], records):
            if cells == header or (len(cells) == 1 < len(header) and cells[0].startswith("#")):
                continue  # files joined end to end; a comment
            if any(cells[len(header) :]) or any(header[len(cells) :]):
                raise UserError(
                    f"{path}, line {line}: {len(cells)} cells, but the header has {len(header)}."
                )
            lines.append(line)
            rows.append(cells + [""] * (len(header) - len(cells)))
            if len(rows) > MAX_ROWS:
                raise UserError(f"{path} has more rows than the limit of {MAX_ROWS:,}.")
    except csv.Error as error:
        raise UserError(f"{path} is not a valid CSV file: {error}.") from error
    if not rows:
        raise UserError(f"{path} has no rows below its header.")
    return Table(path, _named_columns(path, header, rows), lines, delimiter, notes=[f"{note}."])


def _records(text: str, delimiter: str) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for record in reader:
        cells = [cell.strip() for cell in record]
        if any(cells):
            yield line, cells
        line = reader.line_num + 1


def _regularity(text: str, delimiter: str, expected: Sequence[str]) -> tuple[int, int]:
    """How many expected names this delimiter reveals, then how many rows it splits alike."""
    try:
        sample = [
            cells for _, cells in itertools.islice(_records(text[: 1 << 20], delimiter), _SAMPLE)
        ]
    except csv.Error:
        return 0, 0
    widths = Counter(len(cells) for cells in sample if len(cells) > 1)
    revealed = max((_matches(cells, expected) for cells in sample), default=0)
    return revealed, max(widths.values(), default=int(delimiter == ","))


def _matches(cells: list[str], expected: Sequence[str]) -> int:
    return len(set(map(header_key, expected)) & set(map(header_key, cells))) if expected else 0


def _header_position(sample: list[Record], expected: Sequence[str]) -> int:
    ((width, _),) = Counter(sum(map(bool, cells)) for _, cells in sample).most_common(1)
    full = [at for at, (_, cells) in enumerate(sample) if sum(map(bool, cells)) > width / 2]
    return max(full[:30], key=lambda at: _matches(sample[at][1], expected))


def _named_columns(
    path: Path, header: list[str], rows: list[list[str]]
) -> dict[str, Sequence[str]]:
    columns: dict[str, Sequence[str]] = {}
    keys = Counter(header_key(name) for name in header if name)
    for position, (name, *cells) in enumerate(zip(header, *rows, strict=False), 1):
        if keys[header_key(name)] > 1:
            raise UserError(f"{path} has two columns named '{name}'.")
        if name or any(cells):
            columns[name or f"Unnamed: {position}"] = cells
    return columns
