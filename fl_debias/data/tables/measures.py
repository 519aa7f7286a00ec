"""Units of measurement, and words for yes and no."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.tables.dates import ORDERS
from fl_debias.data.tables.numbers import SIGN, Floats
from fl_debias.data.tables.table import Mask, matching, to_numpy

YES = r"(?i)^(1([.,]00?)?|yes|y|true|t|ja|oui|s[ií]|sim|wahr|vrai|verdadero|да)$"
NO = r"(?i)^(0([.,]0+)?|no|n|false|f|nein|non|não|falsch|faux|falso|нет)$"
# Each unit's spellings, what it measures, and its size.
_UNITS = {
    "kg": ("kgs?", "mass", 1e3),
    "g": ("g|grams?", "mass", 1),
    "mg": ("mg", "mass", 1e-3),
    "µg": ("[µμu]g|mcg", "mass", 1e-6),
    "ng": ("ng", "mass", 1e-9),
    "lb": ("lbs?|pounds?", "mass", 453.59237),
    "oz": ("oz", "mass", 28.349523125),
    "km": ("km", "length", 1e3),
    "m": ("m", "length", 1),
    "cm": ("cm", "length", 1e-2),
    "mm": ("mm", "length", 1e-3),
    "in": ("in|inch(?:es)?", "length", 0.0254),
    "ft": ("ft|feet", "length", 0.3048),
    "m²": ("m[2²]", "area", 1),
    "l": ("l", "volume", 1),
    "dl": ("dl", "volume", 0.1),
    "ml": ("ml", "volume", 1e-3),
    "mmol": ("mmol", "amount", 1),
    "µmol": ("[µμu]mol", "amount", 1e-3),
    "u": ("i?u", "activity", 1),
    "s": ("s|secs?|seconds?", "time", 1 / 86400),
    "min": ("mins?|minutes?", "time", 1 / 1440),
    "h": ("h|hrs?|hours?", "time", 1 / 24),
    "days": ("days?", "time", 1),
    "weeks": ("wks?|weeks?", "time", 7),
    "months": ("months?", "time", 365.25 / 12),
    "years": ("y|yrs?|years?", "time", 365.25),
    "mmhg": ("mm ?hg", "pressure", 1),
    "kpa": ("kpa", "pressure", 7.50062),
    "bpm": ("bpm", "pulse", 1),
    "°c": ("[°º] ?c", "temperature", 1.8),
    "°f": ("[°º] ?f", "temperature", 1),
}
_ZEROS = {"°c": 32}
# In a millimole.
_GRAMS = {"chol|[hl]dl": 0.38665, "gl[uy][ck]os": 0.18016, "creatinin": 0.11312, "trigl": 0.8857}
_ONE = "|".join(spellings for spellings, _, _ in _UNITS.values())
UNIT = rf"(?:{_ONE})(?:/(?:{_ONE}))?"
_SUFFIX = rf"(?i)^(?P<number>.*\d) ?(?P<unit>{UNIT})\.?$"
# Between a lab value's or a length's usual units, such as mmol/L and mg/dL.
_FACTORS = np.array([10, 18, 38.67, 88.4, 100, 1000])


def flags(texts: pa.Array) -> Floats:
    return np.where(matching(texts, YES), 1, np.where(matching(texts, NO), 0, np.nan))


def split_units(texts: pa.Array) -> tuple[pa.Array, NDArray[np.str_]]:
    """Each text without a unit such as kg, and its unit, currency or per cent sign."""
    number, unit = compute.extract_regex(texts, _SUFFIX).flatten()
    (sign,) = compute.extract_regex(texts, f"(?P<sign>{SIGN}|[\u066a\uff05]|$)").flatten()
    coded = compute.coalesce(unit, sign).dictionary_encode()
    names = np.array([unit_name(text) for text in coded.dictionary.to_pylist()], str)
    return compute.coalesce(number, texts), names[to_numpy(coded.indices)]


def has_unit(texts: pa.Array) -> Mask:
    return matching(texts, _SUFFIX)


def unit_name(text: str) -> str:
    def one(part: str) -> str:
        fits = (name for name, unit in _UNITS.items() if re.fullmatch(unit[0], part, re.I))
        return next(fits, "%" if part in ("\u066a", "\uff05") else part)

    return "/".join(map(one, text.split("/")))


def converted(values: Floats, unit: str, into: str, header: str) -> Floats | None:
    """None where the two measure different things, as mg/dl and mmol/l of who knows what do."""
    units = dict(_UNITS)
    for grams in (grams for name, grams in _GRAMS.items() if re.search(name, header, re.I)):
        units |= {mole: ("", "mass", grams * _UNITS[mole][2]) for mole in ("mmol", "µmol")}

    def measure(name: str) -> tuple[str, float]:
        above, _, below = name.partition("/")
        (_, what, size), (_, per, by) = (units.get(part, ("", part, 1)) for part in (above, below))
        return f"{what}/{per}", size / by

    (what, size), (other, other_size) = measure(unit), measure(into)
    if unit == into or what != other:
        return values if unit == into else None
    return (values * size + _ZEROS.get(unit, 0) - _ZEROS.get(into, 0)) / other_size


def second_unit(values: Floats) -> float | None:
    """Where bare numbers form two tight heaps, a usual factor apart, the upper one's start."""
    distinct = np.unique(values[values > 0])
    if len(distinct) < 20 or (values <= 0).any():
        return None
    low, high = np.split(distinct, [np.diff(np.log(distinct)).argmax() + 1])
    if min(len(low), len(high)) < 5:
        return None
    is_fever = 30 < low[0] < low[-1] < 44 and 86 < high[0] < high[-1] < 111
    is_apart = high[0] / low[-1] > max(2.5, np.sqrt(max(low[-1] / low[0], high[-1] / high[0])))
    is_usual = np.abs(np.log(np.median(high) / np.median(low) / _FACTORS)).min() < 0.2
    return float(high[0]) if is_fever or (is_apart and is_usual) else None


def is_code(reading: str) -> bool:
    """A column's readings are its codes for missing, its unit, and the order of its dates."""
    return reading[-1:].isdigit()


def agreed_readings(clients: Mapping[str, Json]) -> Json:
    """Each client's readings by column, as one."""
    agreed: dict[str, list[str]] = {}
    units: dict[str, tuple[str, str]] = {}
    for client, columns in clients.items():
        for column, readings in columns.items():
            agreed[column] = sorted({*agreed.get(column, ()), *readings})
            for unit in (r for r in readings if not is_code(r) and r not in ORDERS):
                witness, usual = units.setdefault(column, (client, unit))
                if unit != usual:
                    raise UserError(
                        f"Client '{client}' has {column} in {unit}, where '{witness}' has {usual}. "
                        f"Set data.units={column}:{usual}, or give the factor in the site's "
                        "node.toml, under [units]."
                    )
    return agreed
