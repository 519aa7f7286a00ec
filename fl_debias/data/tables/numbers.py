"""Numbers as people write them, read a column at a time."""

import contextlib
import re
import unicodedata
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from fl_debias.data.tables.rules import Rules
from fl_debias.data.tables.table import TEXT, matching, to_numpy

Decimal = Literal["point", "comma"]
Floats = NDArray[np.float64]

MARKS = {"point": (".", ","), "comma": (",", ".")}  # decimal, and between thousands
SIGN = r"[\p{Sc}%]"  # a currency, or per cent
_PLAIN = str.maketrans(
    "\u2212\u2013\u2019\xa0\u202f\u2009\u066b\u066c\u066a\uff0d\uff0b\uff0e\uff0c\uff05",
    "--'   .,%-+.,%",
)
_ANYWHERE = [(r"[$€£¥%' ]", "")]  # this reads 5'10 as 510
_AT_ENDS = [(rf"^'?([(+-]?) ?{SIGN}? ?", r"\1"), (rf" ?{SIGN}([)-]?)$", r"\1")]
_MINUS = [(r"^\((.*)\)$", r"-\1"), (r"^(.*)-$", r"-\1"), (r"^\+", "")]  # as accountants write it


def parse(texts: pa.Array, style: Decimal, rules: Rules) -> Floats:
    """NaN for a text that is no finite number."""
    if style == "point":
        with contextlib.suppress(pa.ArrowInvalid):
            return _finite(texts)
    bare = compute.if_else(compute.less(compute.utf8_length(texts), 50), texts, "")
    if not to_numpy(compute.string_is_ascii(bare)).all():
        bare = pa.array([_in_ascii(text, rules) for text in bare.to_pylist()], TEXT)
    if matching(bare, r"[^0-9.,eE-]|-$").any():
        for pattern, replacement in (*(_AT_ENDS if rules.marks_at_ends else _ANYWHERE), *_MINUS):
            bare = compute.replace_substring_regex(
                bare, pattern, replacement, max_replacements=1 if rules.marks_at_ends else None
            )
    decimal, thousands = MARKS[style]
    between = f"[{thousands} ']"
    grouped = rf"[1-9]\d{{0,2}}({between}\d{{3}})+"
    if style == "point" and rules.marks_at_ends:
        grouped += r"|[1-9]\d?(,\d\d)+,\d{3}"  # in lakhs
    number = rf"^-?(({grouped}|\d+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d{{1,3}})?$"
    digits = compute.if_else(matching(bare, number), bare, "nan")
    for mark, replacement in ((thousands, ""), (" ", ""), ("'", ""), (decimal, ".")):
        digits = compute.replace_substring(digits, mark, replacement)
    return _finite(digits)


def _finite(texts: pa.Array) -> Floats:
    values = to_numpy(texts.cast(pa.float64()))
    return np.where(np.isfinite(values), values, np.nan)


def _in_ascii(text: str, rules: Rules) -> str:
    text = text if rules.marks_at_ends else unicodedata.normalize("NFKC", text)
    return re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text).translate(_PLAIN)
