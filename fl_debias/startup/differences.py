"""Codes, spellings and units that differ between sites, told apart from patients that differ."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Shard
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.table import header_key
from fl_debias.protocol.startup import Compare, Histograms
from fl_debias.startup.figures import histograms
from fl_debias.startup.names import WITHHELD

Values = frozenset[str]
_FEWEST_ROWS = 15
_FEWEST_VALUES = 6  # fewer are codes or counts, whose spread says nothing
_SMALLEST_FACTOR = 1.9  # a pound is 1 / 2.2 of a kilogram
_PLAIN_FACTOR = 8  # no two populations differ by so much, whatever their spreads
_SPREADS_WITHIN = 1.6  # degrees Fahrenheit spread 1.8 times as far, and are 2.7 times as large


def require_same_codes(told: Mapping[str, Json], data: DataSettings) -> None:
    for role in ("labels", "biases", "audits", "columns", "codes"):
        for column in sorted({c for own in told.values() for c in own["held"].get(role, ())}):
            if may_differ(column, data) or (role == "labels" and data.classes):
                continue
            held = {site: own["held"].get(role, {}).get(column) for site, own in told.items()}
            sets = {site: frozenset(values) for site, values in held.items() if values}
            sites = Counter(sets.values())
            odd = {own: usual for own in sites if (usual := _replaced(own, sites, role))}
            if odd:
                site = min((s for s in sets if sets[s] in odd), key=lambda s: sites[sets[s]])
                remedy = "list all the classes in data.classes" if role == "labels" else None
                _refuse(
                    f"Client '{site}' differs in its column '{column}': it has "
                    f"{_shown(sets[site])}, where others have {_shown(odd[sets[site]])}.",
                    f"[codes.{column}]",
                    f"{site}@{column}:OLD=NEW",
                    remedy or f"set data.may_differ={column}",
                )


def _replaced(own: Values, sites: Counter[Values], role: str) -> Values | None:
    """The usual values, if a site has others in their place. To lack some is no fault."""
    others = sites - Counter([own])
    holders = Counter[str]()
    for values, count in others.items():
        holders.update(dict.fromkeys(values, count))
    if role == "labels" and holders and own.isdisjoint(holders):
        return frozenset(holders)
    usual = frozenset(value for value, count in holders.items() if 2 * count >= sites.total())
    lacked = usual - own
    foreign = own.difference(usual, *(values for values in others if values & lacked))
    if not (foreign and lacked) or len(own) < 2:
        return None
    if all(value.isdecimal() for value in own | usual):
        step = min(map(int, own)) - min(map(int, usual))
        if {int(value) - step for value in own} == set(map(int, usual)):
            return usual
    is_as_many = len(own) == len(usual)
    if role == "labels":
        return usual if is_as_many else None
    is_most = 2 * len(foreign) > len(own) and 2 * len(lacked) > len(usual)
    return usual if role != "codes" and is_most and (is_as_many or others.total() > 1) else None


def _shown(values: Values) -> str:
    named = sorted(value for value in values if not value.startswith(WITHHELD))
    hidden = len(values) - len(named)
    return " and ".join([str(named[:5])] * bool(named) + [f"{hidden} of its own"] * bool(hidden))


def unit_factors(shard: Shard, asked: Compare) -> dict[str, int]:
    """For the columns that seem to be in another unit at this site."""
    if not asked.columns:
        return {}
    request = Histograms(columns=asked.columns, edges=asked.edges)
    own = histograms(shard, request, shard.train if len(shard.train) else shard.test)["rows"]
    rest = (asked.rows - own * bool(len(shard.train))).clamp(min=0)
    found = map(_unit_factor, asked.columns, asked.edges.numpy(), own.numpy(), rest.numpy())
    return {column: sign for column, sign in zip(asked.columns, found, strict=True) if sign}


def _unit_factor(column: str, edges: Array, own: Array, rest: Array) -> int:
    """1 if a site's numbers are a multiple of most others', -1 if a fraction of them, or else 0.

    Another unit moves the middle and the spread by one factor. Other patients hardly ever do.
    """
    low, high = edges[:-1], edges[1:]
    is_positive = low > 0  # a zero is the same in any unit, and often means missing
    own, rest = (counts[1:-1] * is_positive for counts in (own, rest))
    if min(own.sum(), rest.sum()) < _FEWEST_ROWS:
        return 0

    def quantiles(counts: Array, *shares: float) -> Array:
        below, wanted = counts.cumsum(), np.array(shares) * counts.sum()
        at = np.searchsorted(below, wanted)
        return high[at] - (high - low)[at] * (below[at] - wanted) / counts[at]

    least, first, middle, third, most = quantiles(own, 0.05, 0.25, 0.5, 0.75, 0.95)
    for sign, beyond in ((1, rest * (high <= least)), (-1, rest * (low >= most))):
        if beyond.sum() >= rest.sum() / 2:
            theirs = quantiles(beyond, 0.25, 0.5, 0.75)
            factor = (middle / theirs[1]) ** sign
            spreads = ((third - first) / (theirs[2] - theirs[0])) ** sign
            is_varied = min((own > 0).sum(), (beyond > 0).sum()) >= _FEWEST_VALUES
            is_scaled = is_varied and abs(np.log(spreads / factor)) < np.log(_SPREADS_WITHIN)
            if re.search(r"(^|[/_])age(_|$)", column):  # young and old sites are common
                return sign * bool(factor > _PLAIN_FACTOR and (is_scaled or not is_varied))
            return sign * bool(factor > _PLAIN_FACTOR or (factor > _SMALLEST_FACTOR and is_scaled))
    return 0


def require_same_units(factors: Mapping[str, Mapping[str, int]], data: DataSettings) -> None:
    """`factors` are each site's findings. Where both sides find fault, the fewer are named."""
    for key in sorted({key for own in factors.values() for key in own}):
        signs = {site: own[key] for site, own in factors.items() if key in own}
        sides, column = Counter(signs.values()), title_of(key, data)
        site = min(signs, key=lambda site: sides[signs[site]])
        _refuse(
            f"Client '{site}' differs in its column '{column}': the numbers are many times "
            f"{'larger' if signs[site] > 0 else 'smaller'} than elsewhere, as in another unit.",
            "[units]",
            f"{site}@{column}*FACTOR",
            f"set data.may_differ={column}",
        )


def title_of(key: str, data: DataSettings) -> str:
    return key.partition("/")[2] or data.label or key


def may_differ(column: str, data: DataSettings) -> bool:
    return header_key(column) in map(header_key, data.may_differ)


def _refuse(fault: str, section: str, recode: str, remedy: str) -> NoReturn:
    raise UserError(
        f"{fault} Convert them under {section} in that site's node.toml, or in a simulation with "
        f"data.recode={recode}. If the difference is real, {remedy}."
    )
