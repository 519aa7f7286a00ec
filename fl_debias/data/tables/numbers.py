"""Numbers as people write them, read a column at a time."""

import contextlib
import re
import unicodedata
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from fl_debias.data.tables.table import TEXT, matching, to_numpy

Decimal = Literal["point", "comma"]
Floats = NDArray[np.float64]

MARKS = {"point": (".", ","), "comma": (",", ".")}  # decimal, and between thousands
SIGN = r"[\p{Sc}%]"  # a currency, or per cent
_PLAIN = str.maketrans(
    "\u2212\u2013\u2019\xa0\u202f\u2009\u066b\u066c\u066a\uff0d\uff0b\uff0e\uff0c\uff05",
    "--'   .,%-+.,%",
)
# By data.rules. The first dropped these marks anywhere, and so read 5'10 as 510.
_DECORATIONS = {
    1: [(r"[$€£¥%' ]", "")],
    2: [(rf"^'?([(+-]?) ?{SIGN}? ?", r"\1"), (rf" ?{SIGN}([)-]?)$", r"\1")],
}
_MINUS = [(r"^\((.*)\)$", r"-\1"), (r"^(.*)-$", r"-\1"), (r"^\+", "")]  # as accountants write it


def parse(texts: pa.Array, style: Decimal, rules: int) -> Floats:
    """NaN for a text that is no finite number."""
    if style == "point":
        with contextlib.suppress(pa.ArrowInvalid):
            return _finite(texts)
    bare = compute.if_else(compute.less(compute.utf8_length(texts), 50), texts, "")
    if not to_numpy(compute.string_is_ascii(bare)).all():
        bare = pa.array([_in_ascii(text, rules) for text in bare.to_pylist()], TEXT)
    if matching(bare, r"[^0-9.,eE-]|-$").any():
        for pattern, replacement in (*_DECORATIONS[rules], *_MINUS):
            bare = compute.replace_substring_regex(
                bare, pattern, replacement, max_replacements=None if rules == 1 else 1
            )
    decimal, thousands = MARKS[style]
    between = f"[{thousands} ']"
    grouped = rf"[1-9]\d{{0,2}}({between}\d{{3}})+"
    if style == "point" and rules > 1:
        grouped += r"|[1-9]\d?(,\d\d)+,\d{3}"  # in lakhs
    number = rf"^-?(({grouped}|\d+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d{{1,3}})?$"
    digits = compute.if_else(matching(bare, number), bare, "nan")
    for mark, replacement in ((thousands, ""), (" ", ""), ("'", ""), (decimal, ".")):
        digits = compute.replace_substring(digits, mark, replacement)
    return _finite(digits)


def _finite(texts: pa.Array) -> Floats:
    values = to_numpy(texts.cast(pa.float64()))
    return np.where(np.isfinite(values), values, np.nan)


def _in_ascii(text: str, rules: int) -> str:
    text = unicodedata.normalize("NFKC", text) if rules == 1 else text
    return re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text).translate(_PLAIN)


def likely_code(values: Floats) -> float | None:
    """A value such as -9, 999 or 0 that lies far from the others, as a code for missing does."""
    known = values[~np.isnan(values)]
    for code in (known.min(), known.max()) if len(known) else ():
        rest = known[known != code]
        if not re.fullmatch(
            r"0|-[178]|-?9+(\.9+)?|-?(9+[678]|8{2,}|7{2,})", f"{code:.10g}"
        ) or not len(rest):
            continue
        is_varied, spread = len(np.unique(rest[:5000])) > 12, rest.std()
        is_far = np.abs(rest - code).min() > 3 * spread and (
            is_varied or abs(code) > 10 * np.abs(rest).max()
        )
        if code == 0:
            is_far = is_varied and np.median(rest) > 3.5 * spread
        elif code < 0 <= rest.min():
            is_far = code < -1 or rest.max() > 1
        if is_far:
            return float(code)
    return None
