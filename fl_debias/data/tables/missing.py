"""The ways in which people and statistics packages write that a value is not known."""

import re

import numpy as np
from numpy.typing import NDArray

from fl_debias.data.tables.numbers import Floats

MARKERS = {"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "-", "--", ".", "\\n"}
UNKNOWN = (
    r"(?i)^[(<\[]?(unk(nown)?|missing( data| value)?|sysmis|n/k|n\.[adk]\.|k\.a\.|refused|declined"
    r"|not (known|recorded|available|applicable|stated|reported|specified|asked|assessed|done"
    r"|measured|tested|documented)|(do not|don.?t) know|prefer not to (say|answer)"
    r"|no (data|answer|response)|unbekannt|keine angabe|inconnu|desconocido|(?-i:NaT|\.[a-zA-Z_])"
    r"|#(null!|div/0!|value!|ref!|num!|name\?|nv)|\?+|[\p{Pd}]{3,}|[\x{2013}\x{2014}])[)>\]]?$"
)
# These could name a category, but among numbers they can only say that there is none.
NO_NUMBER = (
    r"(?i)^(unk(nown)?|missing|none|nil|n\.?[/ ]?[ad]\.?|not \pL+|no data|[+-]?(inf(inity)?|∞)"
    r"|#[\pL/0]+[!?]|[\p{Pd}.?*…]+)$"
)
FEW_CODES = 12  # as in 1, 2, 3+; among more numbers than this, a word is no further code

_NINES = [10**digits - 1 for digits in range(2, 10)]
_LONG = [
    *(nines - less for nines in _NINES for less in (0, 1, 2)),
    *(nines // 9 * digit for nines in _NINES for digit in (7, 8)),
    *(float(f"{nines}.{more}") for nines in _NINES for more in (9, 99)),
]
DOUBTFUL = [-1, 0, 7, 8, 9]  # these are often meant as they stand
CODES = [*DOUBTFUL, -7, -8, -9, -9.9, -9.99, *_LONG, *(-code for code in _LONG)]
SURE = [-9, *(-nines for nines in _NINES), *_NINES[1:]]
_NEVER_ZERO = (
    r"chol|gluc|bp|pressure|systol|diastol|bmi|weight|height|pulse|heart_?rate|sodium|creat"
    r"|album|h(a?emo)?g(lo)?b|spo2"
)


def codes_among(values: Floats, counts: NDArray[np.int64], header: str) -> list[float]:
    """Numbers such as -9 and 999 that stand apart from a column's other distinct `values`."""
    known = ~np.isnan(values)
    values, at = np.unique(values[known], return_inverse=True)
    counts = np.bincount(at, counts[known]).astype(np.int64)
    shaped = np.isin(values, CODES) & (values != 0)
    if shaped.all():
        return values[np.isin(values, SURE)].tolist()
    first, last = np.flatnonzero(~shaped)[[0, -1]]
    above = _first_code(values, counts, last)
    below = len(values) - _first_code(-values[::-1], counts[::-1], len(values) - 1 - first)
    if first and values[first] >= 0 > values[0]:
        below = int((values < 0).sum())
        if values[below - 1] == -1 and (values[above - 1] <= 1 or counts[below - 1] < 2):
            below -= 1
    if values[below] == 0 and re.search(_NEVER_ZERO, key := header.casefold()):
        rest, rows = values[below + 1 : above], counts[below + 1 : above]
        if len(rest) > FEW_CODES:
            below += bool(np.average(rest, weights=rows) > 3 * _spread(rest, rows))
        elif not len(rest):  # this site never measures it
            below += bool(re.fullmatch(f"({_NEVER_ZERO})[a-z]*", key))
    return [*values[:below].tolist(), *values[above:].tolist()]


def _first_code(values: Floats, counts: NDArray[np.int64], last: int) -> int:
    """Of rising values, those after `last` look like codes. The first that also lies apart."""
    for at in range(last + 1, len(values)):
        code, top, rest, recurs = values[at], values[at - 1], values[:at], counts[at:].sum() >= 3
        if code < 10 and at <= FEW_CODES:  # as in 1, 2, 3 and 9
            is_scale = at > 1 and set(rest[rest >= 0]) <= set(range(6)) and 9 in values
            is_apart = is_scale and recurs and code - top >= 3
        elif at <= FEW_CODES:
            is_apart = code > 5 * abs(top) and (recurs or code in _NINES)
        elif recurs:
            is_apart = code > 1.08 * top and code - top > 4 * np.diff(rest[-10:]).mean()
        else:
            is_far = code - top > 3 * _spread(rest, counts[:at])
            is_apart = is_far and code > (1.5 if int(code) in (9, *_NINES) else 5) * top
        if is_apart:
            return at
    return len(values)


def _spread(values: Floats, counts: NDArray[np.int64]) -> float:
    return float(np.sqrt(np.cov(values, fweights=counts, ddof=0)))
