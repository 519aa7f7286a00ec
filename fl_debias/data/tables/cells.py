"""What the text in a column's cells means: missing, a number, or a category."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import dates, measures
from fl_debias.data.tables.missing import MARKERS, NO_NUMBER, SURE, UNKNOWN, codes_among
from fl_debias.data.tables.numbers import MARKS, Decimal, Floats, parse
from fl_debias.data.tables.table import SAMPLE, TEXT, Mask, Table, header_key, matching, to_numpy

__all__ = ["MARKERS", "MISSING", "Cells", "category_key", "decimal_style", "for_column"]

MISSING = "(missing)"
_WHOLE = r"^(-?[0-9]+)[.,]0{1,2}$"
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212", "''\"\"----")


def category_key(name: str, plain_typography: bool = True) -> str:
    """The same for spellings of one value: Yes and yes, 1 and 1.0, a curly or a straight quote."""
    if plain_typography:
        name = " ".join(unicodedata.normalize("NFKC", name).translate(_TYPOGRAPHY).split())
    return re.sub(_WHOLE, r"\1", name).casefold()


def for_column(entries: Iterable[str], header: str) -> list[str]:
    """Of a setting's entries, such as -9 and chol:0, the values that hold for this column."""
    parts = (entry.rpartition(":") for entry in entries)
    return [v.strip() for name, _, v in parts if header_key(name) in ("", header_key(header))]


class Cells:
    """One column. Masks and parsed numbers are over its distinct `values`, not its rows."""

    def __init__(self, table: Table, name: str, data: DataSettings) -> None:
        self.table, self.header = table, table.header(name)
        self.data, self.rules = data, data.parsing
        column, used = table.columns[self.header], table.used
        coded = (column if used is None else column.filter(used)).dictionary_encode()
        self.values, self.codes = coded.dictionary, to_numpy(coded.indices)
        self.counts = np.bincount(self.codes)
        if used is not None:  # the other rows repeat the first value
            self.codes = np.zeros(len(table), self.codes.dtype)
            self.codes[used] = to_numpy(coded.indices)
        self.readings: list[str] = []  # what `numbers` found, and a prediction must know
        self._parsed: dict[Decimal, Floats] = {}

        lower = compute.utf8_lower(self.values)
        self.kept = _among(lower, _spellings(for_column(data.not_missing, self.header)))
        self.declared = np.zeros(len(lower), bool)
        if codes := for_column(data.missing, self.header):
            keys = compute.replace_substring_regex(lower, _WHOLE, r"\1")
            self.declared = _among(keys, _spellings(codes))
        self.marked = (_among(lower, MARKERS) & ~self.kept) | self.declared
        self.missing = self.marked
        if self.rules.finds_missing:
            self.missing = self.marked | (matching(self.values, UNKNOWN) & ~self.kept)

    def rows(self, mask: Mask) -> int:
        return int(self.counts[mask].sum())

    def first(self, mask: Mask) -> tuple[int, str]:
        """The first row that has one of these values, and its text."""
        used = self.table.used
        row = int((mask[self.codes] if used is None else mask[self.codes] & used).argmax())
        return row, self.values[self.codes[row]].as_py()

    def quoted(self, mask: Mask) -> str:
        texts = self.values.filter(mask)[:4].to_pylist()
        return ", ".join(f"'{text[:40]}'" if text else "empty" for text in texts)

    @cached_property
    def _told(self) -> list[str]:
        return for_column(self.data.units, self.header)

    @cached_property
    def _texts(self) -> pa.Array:
        return compute.if_else(self.missing, "nan", self.values)

    @cached_property
    def _split(self) -> tuple[pa.Array, NDArray[np.str_]]:
        """The texts without their units, and those."""
        if self.rules.measures and matching(self.values, r"\pN.*[^\d.,]$|[%\p{Sc}]").any():
            return measures.split_units(self._texts)
        return self._texts, np.full(len(self.values), "")

    @cached_property
    def is_dated(self) -> bool:
        sample = self.values.filter(~self.missing)[:SAMPLE]
        if not (self.rules.measures and len(sample)):
            return False
        if matching(sample, dates.COMPACT).all():
            return len(sample) > 10 or "date" in self._told or "date" in self.header.casefold()
        if not matching(sample, r"\d:\d|\d.*[-/ 年].*\d|\d[A-Za-z]{3}\d|\d\.\d+\.\d").any():
            return False
        found = np.fmin(*(dates.days(sample, order) for order in dates.ORDERS))
        return bool(np.isnan(found).mean() < 0.5)

    @cached_property
    def is_yes_or_no(self) -> bool:
        present = self.values.filter(~self.missing)
        return self.rules.yes_and_no and not np.isnan(measures.flags(present[:20])).any()

    @cached_property
    def _days(self) -> list[Floats]:
        return [dates.days(self._texts, order) for order in dates.ORDERS]

    def parsed(self, style: Decimal) -> Floats:
        """As they stand, whatever their units."""
        style = "point" if self.header in self.table.typed else style
        if style not in self._parsed:
            if self.is_dated:
                self._parsed[style] = np.fmin(*self._days)
            elif self.is_yes_or_no:
                self._parsed[style] = measures.flags(self._texts)
            else:
                self._parsed[style] = parse(self._split[0], style, self.rules)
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
        if self.rules.words_among_numbers and words.any():
            return words & ~matching(self.values, NO_NUMBER)
        return words

    def is_coded(self, values: Floats) -> Mask:
        """Which of the `values`, one for each distinct text, are codes for missing."""
        if not self.rules.finds_missing or self.is_dated:
            return np.zeros(len(values), bool)
        found = SURE if self.rules.row_by_row else codes_among(values, self.counts, self.header)
        is_meant = np.isin(values, self._listed(self.data.not_missing)) | (self._split[1] == "%")
        return np.isin(values, found) & ~is_meant

    def _listed(self, entries: list[str]) -> Floats:
        return parse(pa.array(for_column(entries, self.header), TEXT), "point", self.rules)

    def numbers(self, style: Decimal, notes: list[str], finds_codes: bool = True) -> Floats:
        """Each row's number, or NaN. A word that recurs stands for a number that is not known."""
        values, self.readings = self.parsed(style), []
        unread = np.isnan(values) & (self.is_number | self.is_word)
        if unread.any():
            recurs = (self.counts >= 3) & ~matching(self.values, r"\pN")
            unread &= ~(recurs if self.rules.words_among_numbers else _among(self.values, ["None"]))
        if unread.any():
            row, text = self.first(unread)
            what = "a date" if self.is_dated else f"a number with a decimal {style}"
            raise self.table.error(
                row,
                f"'{text}' is not {what}, as the rest of {self.header} "
                "is. Correct it, list it in data.missing, or list the column in data.categorical.",
            )
        values = np.where(np.isin(values, self._listed(self.data.missing)), np.nan, values)
        if (finds_codes or self.rules.row_by_row) and (coded := self.is_coded(values)).any():
            self.readings += [f"{code:.12g}" for code in np.unique(values[coded])]
            values[coded] = np.nan
        values = self._dated(values) if self.is_dated else self._in_one_unit(values)
        self._remark(values, style, notes)
        return values[self.codes]

    def _dated(self, values: Floats) -> Floats:
        known, readings = ~np.isnan(values), dict(zip(dates.ORDERS, self._days, strict=True))
        self.readings.append("date")
        if not (differs := known & (self._days[0] != self._days[1])).any():
            return values
        fits = [order for order, days in readings.items() if not np.isnan(days[known]).any()]
        if not fits:
            row, text = self.first(known & np.isnan(self._days[0]))
            other = self.first(known & np.isnan(self._days[1]))[1]
            raise self.table.error(row, f"{self.header} has both '{text}' and '{other}' as dates.")
        fits = [order for order in fits if len(fits) == 1 or order in self._told]
        if len(fits) != 1:
            raise self.table.question(
                *self.first(differs),
                f"the dates in {self.header} may begin with the day or with the month. "
                f"Write them as 2024-01-31, or set data.units={self.header}:day-first or "
                "month-first.",
            )
        self.readings += fits
        return np.where(known, readings[fits[0]], np.nan)

    def _in_one_unit(self, values: Floats) -> Floats:
        """That of data.units, or else the commonest. A percentage is a fraction."""
        known, units = ~np.isnan(values), self._split[1]
        found = sorted(
            np.unique(units[known & (units != "")]), key=lambda u: -self.rows(units == u)
        )
        told = [measures.unit_name(t) for t in self._told if t not in ("date", *dates.ORDERS)]
        if not (found or told):
            return values
        into, bare, values = str([*told, *found][0]), known & (units == ""), values.copy()
        if into == "%" and found and bare.any() and np.abs(values[bare]).max() > 1:
            values[bare] /= 100  # the sign was left off
        for unit in found:
            own = units == unit
            same = measures.converted(values[own], unit, into, self.header)
            if same is None or (
                unit != into and not told and (bare.any() or self.rules.row_by_row)
            ):
                remedy = f"Name the unit of its bare numbers, as in data.units={self.header}:{into}"
                raise self.table.question(
                    *self.first(own),
                    f"{self.header} mixes units, {into} and {unit}. "
                    f"{'Write it in one' if same is None else remedy}, or list it in data.ignore.",
                )
            values[own] = same / 100 if unit == "%" else same
        self.readings.append(into)
        return values

    def _remark(self, values: Floats, style: Decimal, notes: list[str]) -> None:
        column, known = f"the column '{self.header}'", ~np.isnan(values)
        if not known.all():
            is_odd = (~self.is_number & ~self.missing).any()
            codes = [f"{self.header}:{code}" for code in filter(measures.is_code, self.readings)]
            notes.append(
                f"{'Warning: in' if is_odd else 'In'} {column}, "
                f"{self.rows(~known):,} cells ({self.quoted(~known)}) are read as missing."
                + f" If a number is meant, set data.not_missing={','.join(codes)}."
                * bool(codes)
            )
        thousands = "," if self.header in self.table.typed else MARKS[style][1]
        dressed = known & matching(self.values, rf"[^0-9.,eE+-]|[{thousands}]|-$")
        if self.is_dated:
            day = np.datetime64("1899-12-30") + int(values[known][0]) if known.any() else ""
            notes.append(f"In {column}, dates count as days. '{self.first(known)[1]}' is {day}.")
        elif dressed.any() and not self.is_yes_or_no:
            text, value = self.first(dressed)[1], values[dressed][0]
            notes.append(f"In {column}, '{text}' is read as {value:.12g}, and others likewise.")

    def keys(self, missing: Mask | None = None) -> list[str]:
        """Of each distinct value."""
        pairs = zip(
            self.values.to_pylist(), self.missing if missing is None else missing, strict=True
        )
        return [
            MISSING if is_missing else category_key(text, self.rules.plain_typography)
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
            elif key != MISSING and re.sub(_WHOLE, r"\1", text) != spelling[key]:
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
            raise table.question(
                *cells.first(doubtful),
                f"numbers in {cells.header} may have a decimal or a thousands mark. "
                "Set data.decimal to point or comma.",
            )
    return "comma" if only_comma > only_point else "point"


def _spellings(entries: list[str]) -> set[str]:
    return {spelled.lower() for text in entries for spelled in (text, re.sub(_WHOLE, r"\1", text))}


def _among(texts: pa.Array, choices: Collection[str]) -> Mask:
    return to_numpy(compute.is_in(texts, pa.array(list(choices), TEXT)))
