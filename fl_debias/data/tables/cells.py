"""What the text in a table's cells means: missing, a number, a date, or a category."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fl_debias.data.tables.delimited import Table

Decimal = Literal["point", "comma"]

MISSING = "(missing)"
_MARKERS = {"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "-", "--", ".", "\\n"}
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}"
    r"|[A-Za-z]{3,9} \d\d?, \d{4})([T ]\d\d?:.*)?"
)
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # decimal, and between thousands
_DECORATION = str.maketrans({"\u2212": "-", **dict.fromkeys("$€£¥%'\u2019 \xa0\u202f")})
_NUMBERS = {
    style: re.compile(
        rf"[+-]?(([1-9][0-9]{{0,2}}(\{thousands}[0-9]{{3}})+|[0-9]+)(\{decimal}[0-9]*)?"
        rf"|\{decimal}[0-9]+)([eE][+-]?[0-9]{{1,2}})?"
    )
    for style, (decimal, thousands) in _MARKS.items()
}


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MARKERS


def is_date(cell: str) -> bool:
    return _DATE.fullmatch(cell) is not None


def parse_number(cell: str, style: Decimal) -> float | None:
    bare = unicodedata.normalize("NFKC", cell).translate(_DECORATION)
    if bare.endswith("-") or (bare.startswith("(") and bare.endswith(")")):  # accountants' minus
        bare = f"-{bare.strip('()-')}"
    if len(bare) > 40 or not _NUMBERS[style].fullmatch(bare):
        return None
    decimal, thousands = _MARKS[style]
    return float(bare.replace(thousands, "").replace(decimal, "."))


def present(cells: Iterable[str]) -> Counter[str]:
    return Counter({cell: count for cell, count in Counter(cells).items() if not is_missing(cell)})


def words_among_numbers(cells: Sequence[str]) -> list[str] | None:
    """The values that are not numbers, in a column of mostly numbers. None for any other."""
    counts = present(cells)
    words = [
        c for c in counts if parse_number(c, "point") is None and parse_number(c, "comma") is None
    ]
    return words if sum(counts[word] for word in words) < 0.2 * counts.total() else None


def decimal_style(table: Table, columns: Iterable[str]) -> Decimal:
    """One style for the file, from the cells that can be read in only one way."""
    votes: Counter[Decimal] = Counter()
    doubt = None
    for column in columns:
        for cell in present(table[column]):
            if "." in cell or "," in cell:
                point, comma = parse_number(cell, "point"), parse_number(cell, "comma")
                if (point is None) != (comma is None):
                    votes["comma" if point is None else "point"] += 1
                elif point != comma:
                    doubt = doubt or (column, cell)
    if votes:
        return votes.most_common(1)[0][0]
    if doubt and table.delimiter != ",":
        column, cell = doubt
        raise table.error(
            table[column].index(cell),
            f"'{cell}' in {column} may have a decimal or a thousands mark. "
            "Set data.decimal to point or comma.",
        )
    return "point"


def numbers(table: Table, column: str, style: Decimal) -> NDArray[np.float64]:
    """NaN where a cell is missing."""
    cells, values = table[column], {}
    for cell in dict.fromkeys(cells):
        value = np.nan if is_missing(cell) or cell == "None" else parse_number(cell, style)
        if value is None:
            raise table.error(
                cells.index(cell),
                f"'{cell}' is not a number with a decimal {style}, as the rest of {column} is. "
                "Correct it, empty it, or list the column in data.categorical.",
            )
        values[cell] = value
    return np.array([values[cell] for cell in cells])


def category_key(cell: str) -> str:
    """The same for spellings of one value: Yes and yes, 1 and 1.0."""
    return (
        MISSING if is_missing(cell) else re.sub(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", cell).casefold()
    )


def categories(cells: Sequence[str]) -> list[str]:
    """Each cell under its value's commonest spelling."""
    counts = Counter(cells)
    spelling: dict[str, str] = {}
    for cell in sorted(counts, key=lambda cell: (-counts[cell], cell)):
        key = category_key(cell)
        spelling.setdefault(key, cell if key == cell.casefold() else key)
    names = {cell: spelling[category_key(cell)] for cell in counts}
    return [names[cell] for cell in cells]
