"""What the text in a column's cells means: missing, a number, or a category."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyarrow import compute

from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.numbers import MARKS, SIGN, Decimal, Floats, likely_code, parse
from fl_debias.data.tables.table import TEXT, Mask, Table, header_key, matching, to_numpy

MISSING = "(missing)"
MARKERS = {"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "-", "--", ".", "\\n"}
# These could name a category, but among numbers they can only say that there is none.
_NO_NUMBER = (
    r"(?i)^(unk(nown)?|missing|none|nil|n\.?[/ ]?[ad]\.?|not \pL+|no data|[+-]?(inf(inity)?|∞)"
    r"|#[\pL/0]+[!?]|[\p{Pd}.?*…]+)$"
)
_WHOLE = r"^(-?[0-9]+)[.,]0{1,2}$"
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212", "''\"\"----")


def category_key(name: str, rules: int = 2) -> str:
    """The same for spellings of one value: Yes and yes, 1 and 1.0, a curly or a straight quote."""
    if rules > 1:
        name = " ".join(unicodedata.normalize("NFKC", name).translate(_TYPOGRAPHY).split())
    return re.sub(_WHOLE, r"\1", name).casefold()


def for_column(entries: Iterable[str], header: str) -> list[str]:
    """Of a setting's entries, such as -9 and chol:0, the values that hold for this column."""
    parts = (entry.rpartition(":") for entry in entries)
    return [v.strip() for name, _, v in parts if header_key(name) in ("", header_key(header))]


class Cells:
    """One column. Masks and parsed numbers are over its distinct `values`, not its rows."""

    def __init__(self, table: Table, name: str, data: DataSettings) -> None:
        self.table, self.header, self.data = table, table.header(name), data
        coded = table.columns[self.header].dictionary_encode()
        self.values, self.codes = coded.dictionary, to_numpy(coded.indices)
        self.counts = np.bincount(self.codes)
        self._parsed: dict[Decimal, Floats] = {}

        lower = compute.utf8_lower(self.values)
        kept = {value.lower() for value in for_column(data.not_missing, self.header)}
        self.declared = np.zeros(len(lower), bool)
        if codes := for_column(data.missing, self.header):
            keys = compute.replace_substring_regex(lower, _WHOLE, r"\1")
            self.declared = _among(keys, {re.sub(_WHOLE, r"\1", code).lower() for code in codes})
        self.missing = _among(lower, MARKERS - kept) | self.declared

    def rows(self, mask: Mask) -> int:
        return int(self.counts[mask].sum())

    def first(self, mask: Mask) -> tuple[int, str]:
        """The first row that has one of these values, and its text."""
        row = int(mask[self.codes].argmax())
        return row, self.values[self.codes[row]].as_py()

    def quoted(self, mask: Mask) -> str:
        texts = self.values.filter(mask)[:4].to_pylist()
        return ", ".join(f"'{text[:40]}'" if text else "empty" for text in texts)

    def parsed(self, style: Decimal) -> Floats:
        style = "point" if self.header in self.table.typed else style
        if style not in self._parsed:
            texts = compute.if_else(self.missing, "nan", self.values)
            self._parsed[style] = parse(texts, style, self.data.rules)
        return self._parsed[style]

    @cached_property
    def is_number(self) -> Mask:
        """With either decimal mark."""
        found = ~np.isnan(self.parsed("point"))
        return found if (found | self.missing).all() else found | ~np.isnan(self.parsed("comma"))

    @cached_property
    def is_word(self) -> Mask:
        """Neither a number nor a way to say that there is none."""
        words = ~self.is_number & ~self.missing
        return (
            words & ~matching(self.values, _NO_NUMBER)
            if self.data.rules > 1 and words.any()
            else words
        )

    def numbers(self, style: Decimal, notes: list[str]) -> Floats:
        """Each row's number, or NaN. A word that recurs stands for a number that is not known."""
        values, data = self.parsed(style), self.data
        codes = parse(pa.array(for_column(data.missing, self.header), TEXT), "point", data.rules)
        unread = np.isnan(values) & (self.is_number | self.is_word)
        if unread.any():
            recurs = (self.counts >= 3) & ~matching(self.values, r"\pN")
            unread &= ~(recurs if data.rules > 1 else _among(self.values, ["None"]))
        if unread.any():
            row, text = self.first(unread)
            raise self.table.error(
                row,
                f"'{text}' is not a number with a decimal {style}, as the rest of {self.header} "
                "is. Correct it, list it in data.missing, or list the column in data.categorical.",
            )
        values = np.where(np.isin(values, codes), np.nan, values)
        self._remark(values, style, notes)
        return values[self.codes]

    def _remark(self, values: Floats, style: Decimal, notes: list[str]) -> None:
        column, known = f"the column '{self.header}'", ~np.isnan(values)
        if not known.all():
            is_odd = (~self.is_number & ~self.missing).any()
            notes.append(
                f"{'Warning: in' if is_odd else 'In'} {column}, "
                f"{self.rows(~known):,} cells ({self.quoted(~known)}) are read as missing."
            )
        thousands = "," if self.header in self.table.typed else MARKS[style][1]
        dressed = known & matching(self.values, rf"[^0-9.,eE+-]|[{thousands}]|-$")
        if dressed.any():
            text, value = self.first(dressed)[1], values[dressed][0]
            notes.append(f"In {column}, '{text}' is read as {value:.12g}, and others likewise.")
            found = compute.extract_regex(self.values.filter(known), f"(?P<sign>{SIGN}|$)")
            signs = [sign or "none" for sign in found.field("sign").unique().to_pylist()]
            if len(signs) > 1:
                notes.append(f"Warning: {column} mixes units ({', '.join(signs)}), as if alike.")
        if (code := likely_code(values[self.codes])) is not None:
            notes.append(
                f"Warning: in {column}, {self.rows(values == code):,} cells hold {code:.10g}, far "
                f"from the rest. If that means missing, set data.missing={self.header}:{code:.10g}."
            )

    def keys(self, missing: Mask | None = None) -> list[str]:
        """Of each distinct value."""
        pairs = zip(
            self.values.to_pylist(), self.missing if missing is None else missing, strict=True
        )
        return [
            MISSING if is_missing else category_key(text, self.data.rules)
            for text, is_missing in pairs
        ]

    def names(self, missing: Mask, notes: list[str]) -> list[str]:
        """Each distinct value under its commonest spelling."""
        texts, keys, spelling = self.values.to_pylist(), self.keys(missing), {}
        merged = []
        for at in sorted(range(len(texts)), key=lambda at: (-self.counts[at], texts[at])):
            text, key = texts[at], keys[at]
            if key not in spelling:
                spelling[key] = key if key == MISSING else re.sub(_WHOLE, r"\1", text)
            elif key != MISSING and text != spelling[key]:
                merged.append(f"'{text}' as '{spelling[key]}'")
        if merged:
            notes.append(f"The column '{self.header}' is read with {', '.join(merged[:4])}.")
        return [spelling[key] for key in keys]


def decimal_style(columns: Sequence[Cells]) -> Decimal:
    """One style for the file, from the cells that can be read in only one way."""
    columns = [cells for cells in columns if cells.header not in cells.table.typed]
    if not columns or columns[0].data.decimal:
        return (columns and columns[0].data.decimal) or "point"
    table = columns[0].table
    only_comma = sum(int((c.is_number & np.isnan(c.parsed("point"))).sum()) for c in columns)
    if not only_comma and table.delimiter == ",":
        return "point"
    only_point = sum(int((c.is_number & np.isnan(c.parsed("comma"))).sum()) for c in columns)
    for cells in () if only_comma or only_point else columns:
        if (doubtful := cells.is_number & (cells.parsed("point") != cells.parsed("comma"))).any():
            row, text = cells.first(doubtful)
            raise table.error(
                row,
                f"'{text}' in {cells.header} may have a decimal or a thousands mark. "
                "Set data.decimal to point or comma.",
            )
    return "comma" if only_comma > only_point else "point"


def _among(texts: pa.Array, choices: Collection[str]) -> Mask:
    return to_numpy(compute.is_in(texts, pa.array(list(choices), TEXT)))
