"""What a client tells about its data. A value's name leaves only if it cannot point to a person.

A value is common at a client if several people there hold it. Its name leaves if it is also common
at another client, which proves that by a voucher: a hash under a key that the server lacks.
"""

import hmac
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.config.model import Config
from fl_debias.data.agreement import require_banded
from fl_debias.data.dataset import Array, Column, Shard
from fl_debias.data.inputs.tabular import MAX_CATEGORIES
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import MISSING, category_key
from fl_debias.protocol.masks import text
from fl_debias.startup.figures import table_of, tabular_of, without_figures
from fl_debias.startup.rows import all_rows
from fl_debias.tasks.table import TASKS

FEW_PEOPLE = 5
# Where a column has this many values it may list people, and unmarked visits count as people.
MANY = 20
WITHHELD = "\n"  # begins the stand-in for a value that is common, and may not be named
MOST_COMPARED = 12  # values of a column whose codes are compared, or that may be a shortcut
_LARGE_CLASS = 50, 0.2  # people, and their share: a class of this size needs no second client
_CODE = re.compile(r"-?\d{1,3}|[a-z]|yes|no|true|false")
_BAND = re.compile(r"under {0}|{0} to under {0}|{0} and over".format(r"-?[\d.]+(e[-+]\d+)?"))


@dataclass
class Guard:
    """Stands between a client's values and its description."""

    site: str
    is_real: bool
    is_private: bool  # then no category is named, and no size
    secrets: Mapping[str, bytes]  # shared with each client that may vouch; empty unless secure
    received: Mapping[str, Sequence[str]]  # vouchers, by their sender
    given: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.received = {k: own for k, own in self.received.items() if k != self.site}
        self._received = {voucher for own in self.received.values() for voucher in own}

    def lets_out(self, column: str, name: str) -> bool:
        """`name` is common at this client."""
        if name in (MISSING, self.site):
            return True
        key = category_key(name)

        def voucher(secret: bytes, sender: str) -> str:
            return hmac.digest(secret, text("voucher", sender, column, key), "sha256")[:8].hex()

        self.given.update(voucher(own, self.site) for own in self.secrets.values() or [b""])
        senders = self.secrets or dict.fromkeys(self.received, b"")
        return any(voucher(own, sender) in self._received for sender, own in senders.items())


def describe(shard: Shard, config: Config, guard: Guard | None = None) -> Json:
    """Without a `guard` nothing leaves the user's machine, and so every name is told."""
    told, dataset, data = shard.describe(), shard.dataset, config.data
    told["inputs"] = without_figures(told["inputs"], hashes=guard is not None)
    told |= {"candidates": {}, "held": {}}
    if guard and guard.is_private:  # these say no more than the settings do
        told["sizes"] = [*[int(guard.site not in data.holdout)] * 2, 1]
    if not data.is_own:  # a benchmark's names are public
        return told

    namer = _Namer(shard, guard, told["held"])
    if TASKS[told["target"]["kind"]].reads == "names":
        told["labels"] = namer.labels(data)
    for role, columns in (("biases", dataset.biases), ("audits", dataset.audits)):
        for name, column in columns.items():
            require_banded(name, column.names, data)
            told[role][name] = namer.attribute(role, name, column)
    if table := table_of(told["inputs"]):
        namer.features(table)
    for name, own in dataset.candidates().items() if config.seeks_suspects else ():
        told["candidates"][name] = namer.candidate(name, own) if isinstance(own, Column) else None
    return told | ({"vouchers": sorted(guard.given)} if guard else {})


class _Namer:
    def __init__(self, shard: Shard, guard: Guard | None, held: Json) -> None:
        """`held` is filled with the values that the client has, for comparing it with others."""
        self.shard, self.guard, self.held, self.rows = shard, guard, held, all_rows(shard)

    def labels(self, data: DataSettings) -> list[str]:
        column = self.shard.dataset.labels
        if self.guard and data.classes:
            if set(map(category_key, column.names)) - set(map(category_key, data.classes)):
                raise UserError("it has labels outside data.classes.")
            return data.classes
        people, (fewest, share) = self._people(column), _LARGE_CLASS
        large = [n for n, own in people.items() if own >= max(fewest, share * sum(people.values()))]
        if self.guard and not self.guard.is_real:  # the user's one file shows which are classes
            rows = np.flatnonzero(column.codes >= 0)
            pooled = self._holders(column.names, column.codes[rows], rows)
            large = [name for name, own in pooled.items() if own >= FEW_PEOPLE]
        named = self._named("labels", data.label or "label", people, large)
        return [name for name in column.names if name in named or not self.guard]

    def attribute(self, role: str, title: str, column: Column) -> list[str]:
        bands = [name for name in column.names if _BAND.fullmatch(name)]
        is_banded = {*bands, MISSING}.issuperset(column.names)  # so its names come from settings
        named = self._named(role, title, self._people(column), bands * is_banded)
        return [name for name in column.names if name in named or not self.guard]

    def features(self, told: Json) -> None:
        if self.guard and self.guard.is_private:
            told |= {"categorical": {title: [] for title in told["categorical"]}, "readings": {}}
            return
        table = tabular_of(self.shard)
        for title, column in table.categorical.items():
            named = self._named("columns", title, self._people(column))
            if self.guard:
                told["categorical"][title] = sorted(named.intersection(told["categorical"][title]))
        for title, values in table.numeric.items():
            own = values[self.rows]
            if np.isin(own[~np.isnan(own)], range(10)).all():
                codes = np.nan_to_num(own, nan=-1).astype(np.int64)
                self._named("codes", title, self._holders(list("0123456789"), codes, self.rows))

    def candidate(self, title: str, column: Column) -> list[str]:
        people = self._people(column)
        fewest = MANY if self.guard else FEW_PEOPLE
        largest = {n: own for n, own in list(people.items())[:MOST_COMPARED] if own >= fewest}
        return sorted(self._named("candidates", title, largest))

    def _people(self, column: Column) -> dict[str, int]:
        return self._holders(column.names, column.codes[self.rows], self.rows)

    def _holders(self, names: list[str], codes: Array, rows: Array) -> dict[str, int]:
        """How many people hold each value that occurs, most first."""
        if (groups := self.shard.dataset.groups) is not None:
            codes = np.unique(np.stack([codes, groups[rows]]), axis=1)[0]
        found, counts = np.unique(codes[codes >= 0], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return {names[found[at]]: int(counts[at]) for at in order}

    def _named(
        self, role: str, title: str, people: dict[str, int], public: Sequence[str] = ()
    ) -> set[str]:
        common, named = list(people), set(people)
        if guard := self.guard:
            fewest = MANY if len(people) > MANY else FEW_PEOPLE
            common = [name for name in people if people[name] >= fewest]
            common = common[:MAX_CATEGORIES] if role == "columns" else common
            codes = {n for n in common if fewest < MANY and _CODE.fullmatch(category_key(n))}
            named = codes.union(public, (name for name in common if guard.lets_out(title, name)))
        if role not in ("columns", "codes") or len(people) <= MOST_COMPARED:
            site = guard.site if guard else ""
            own = [category_key(name) for name in common if name in named and name != MISSING]
            own += [f"{WITHHELD}{site} {at}" for at in range(len(set(common) - named))]
            self.held.setdefault(role, {})[title] = sorted(own)
        return named
