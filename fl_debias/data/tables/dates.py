"""Dates and times as days since 30 December 1899, which is how spreadsheets count them."""

import numpy as np
import pyarrow as pa
from pyarrow import compute

from fl_debias.data.tables.numbers import Floats
from fl_debias.data.tables.table import matching, to_numpy

ORDERS = ("day-first", "month-first")
COMPACT = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-2]\d|3[01])$"
_MONTHS = (
    *("jan|ene|gen", "f[eé][bv]", "m[aä]r|mrz", "a[pbv]r", "ma[yig]", "jun|juin|giu"),
    *("jul|juil|lug", "aug|ao[uû]|ago", "se[pt]", "o[cktu]t", "nov", "d[eéi][cz]"),
)
_PART = rf"\d{{1,4}}|(?:{'|'.join(_MONTHS)})\pL*"
_MOMENT = (
    r"^(?:(?:(?:mon|tue|wed|thu|fri|sat|sun)\pL*,? )?"
    rf"(?P<a>{_PART})(?:st|nd|rd|th)?[-/.年 ]+(?P<b>{_PART})(?:st|nd|rd|th)?[-/.,月 ]+"
    r"(?P<c>\d{1,4})日?|(?P<span>-?\d+) days?)?[t,: +]*"
    r"(?:(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?:(?P<zone>[+-]\d\d):?(?P<part>\d\d)?)?)?$"
)


def days(texts: pa.Array, order: str) -> Floats:
    """NaN for a text that is no date, time of day or span such as `3 days 04:00:00`."""
    texts = compute.utf8_lower(texts)
    for pattern in (COMPACT, r"^(\d\d?)(\pL{3})(\d\d)"):  # 20240131, and 31jan2024
        texts = compute.replace_substring_regex(texts, pattern, r"\1-\2-\3")
    found = compute.extract_regex(texts, _MOMENT)
    parts = dict(zip((field.name for field in found.type), found.flatten(), strict=True))
    parts = {name: cells.fill_null("") for name, cells in parts.items()}
    a, b, c, span, hour, minute, second, zone, part = (
        _numbers(cells) for name, cells in parts.items() if name != "half"
    )

    year_first = matching(parts["a"], r"^\d{4}")
    month_first = matching(parts["a"], r"^\pL")
    if order == "month-first":
        month_first |= ~matching(parts["b"], r"^\pL") & ~matching(texts, r"^\d+\.")
    year = np.where(year_first, a, np.where(c < 30, 2000 + c, np.where(c < 100, 1900 + c, c)))
    month = np.where(month_first & ~year_first, a, b)
    day = np.where(year_first, c, np.where(month_first, b, a))
    start = np.nan_to_num((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    first, following = ((start + n - np.datetime64("1899-12-30")).astype(float) for n in (0, 1))
    is_real = (year > 999) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
    is_real &= (year_first | matching(parts["c"], "^..")) & ~matching(texts, r"^\d+ \d+ ")
    date = np.where(is_real, first + day - 1, np.nan)
    date = np.where(np.isnan(a), np.where(np.isnan(hour), span, np.nan_to_num(span)), date)

    hour = np.where(
        matching(parts["half"], "m"), hour % 12 + 12 * matching(parts["half"], "p"), hour
    )
    clock = [3600 * hour, 60 * minute, second, -3600 * zone, -60 * np.copysign(part, zone)]
    return date + np.nansum(clock, axis=0) / 86400


def _numbers(texts: pa.Array) -> Floats:
    """A month's name is its number."""
    digits = compute.if_else(matching(texts, r"\d$"), texts, "nan")
    values = to_numpy(compute.utf8_ltrim(digits, "+").cast(pa.float64()))
    for number, month in enumerate(_MONTHS if matching(texts, r"\pL").any() else (), 1):
        values = np.where(matching(texts, f"^({month})"), number, values)
    return values
