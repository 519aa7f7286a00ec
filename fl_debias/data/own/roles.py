"""The columns that are no inputs: the label, the biases, the client and the group."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Array, Column
from fl_debias.data.own.features import FEW_CODES, holds_numbers
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import MISSING, Cells, decimal_style, for_column
from fl_debias.data.tables.table import Mask, Table, header_key, matching

MAX_BIAS_VALUES = 200
BANDS = 3


def read_labels(table: Table, name: str, data: DataSettings, notes: list[str]) -> Column:
    cells = Cells(table, name, data)
    missing = _truly_missing(cells, notes)
    labels = _named(cells, missing, notes, without=MISSING)
    if missing.any():
        notes.append(
            f"{cells.rows(missing):,} rows have no label and are left out, from "
            f"{table.place(cells.first(missing)[0])} ({cells.quoted(missing)})."
        )
    counts = np.bincount(labels.codes[labels.codes >= 0])
    if len(counts) < 1 + data.is_whole:
        hint = f" These are read as missing: {cells.quoted(missing)}; see data.not_missing."
        raise UserError(
            f"{table.path}: the label {name} takes fewer than two values."
            + hint * bool(missing.any())
        )
    if len(counts) > max(20, counts.sum() / 2):
        raise UserError(
            f"{table.path}: the label {name} takes {len(counts):,} values: too many for classes."
        )
    if data.is_whole and counts.min() == 1:
        code = counts.argmin()
        raise table.error(
            int((labels.codes == code).argmax()),
            f"the class '{labels.names[code]}' of {name} is seen only once.",
        )
    return labels


def read_bias(table: Table, name: str, data: DataSettings, notes: list[str]) -> Column:
    cells = Cells(table, name, data)
    if edges := band_edges(cells):
        values = cells.numbers(decimal_style([cells]), notes)
        shown = [f"{edge:.12g}" for edge in edges]
        between = (f"{low} to under {high}" for low, high in itertools.pairwise(shown))
        names = [f"under {shown[0]}", *between, f"{shown[-1]} and over"]
        notes.append(f"The bias '{name}' is cut into bands at {', '.join(shown)} (data.bands).")
        codes = np.where(np.isnan(values), len(names), np.digitize(values, edges))
        return Column(names + [MISSING] * bool(np.isnan(values).any()), codes)
    missing = _truly_missing(cells, notes)
    column = _named(cells, missing, notes)
    if len(column.names) > MAX_BIAS_VALUES:
        raise UserError(
            f"{table.path}: the bias {name} takes {len(column.names):,} values; the limit is "
            f"{MAX_BIAS_VALUES}. For numbers, set the edges of bands in data.bands."
        )
    if missing.any():
        notes.append(
            f"The bias '{name}' has {cells.rows(missing):,} missing cells "
            f"({cells.quoted(missing)}), which form a group of their own."
        )
    return column


def band_edges(cells: Cells) -> list[float]:
    """Among several biases, edges without a column's name are for those that need bands."""
    entries = cells.data.bands
    if len(cells.data.bias) > 1 and not _needs_bands(cells):
        entries = [entry for entry in entries if ":" in entry]
    named = for_column([entry for entry in entries if ":" in entry], cells.header)
    return sorted(set(map(float, named or for_column(entries, cells.header))))


def even_bands(table: Table, data: DataSettings, rows: Mask) -> list[str]:
    """data.bands, with about as many of these rows in each band, for each bias that needs them."""
    entries = []
    for cells in filter(_needs_bands, (Cells(table, name, data) for name in data.bias)):
        values = cells.numbers(decimal_style([cells]), [])[rows]
        if len(known := values[~np.isnan(values)]):
            above = np.unique(known)[1:]  # an edge at the least value would leave a band empty
            edges = np.quantile(known, np.arange(1, BANDS) / BANDS, method="higher")
            edges = np.unique(edges.clip(above[0])) if len(above) else edges[:1]
            entries += [f"{cells.header}:{edge:.12g}" for edge in edges]
    return entries


def is_quantity(name: str, values: Sequence[float] | Array, data: DataSettings) -> bool:
    """Whether a bias with these distinct numbers is a measure, and not a list of codes."""
    is_listed = header_key(name) in map(header_key, data.categorical)
    if data.rules == 1 or is_listed or len(values) <= FEW_CODES:
        return False
    is_numbered = set(values) <= set(range(31)) and min(values) <= 1
    return not is_numbered and not re.fullmatch(r"(.*_)?(id|code)", header_key(name))


def _needs_bands(cells: Cells) -> bool:
    values = np.fmin(cells.parsed("point"), cells.parsed("comma"))[cells.is_number]
    return holds_numbers(cells, []) and is_quantity(cells.header, np.unique(values), cells.data)


def read_clients(cells: Cells, used: Mask, notes: list[str]) -> Column:
    """`used` are the rows that must name one."""
    if cells.data.rules == 1:
        missing = matching(cells.values, "^$")
        column = Column.of(cells.values.to_pylist()).taken(cells.codes)
    else:
        # Initials, and the name that UCI's tables give to their category "unknown".
        names = cells.missing & ~cells.declared & matching(cells.values, r"^(NA|\?)$")
        missing = cells.missing & ~names
        notes += [
            f"Warning: '{name}' in {cells.header} is taken for a client's name."
            for name in cells.values.filter(names).to_pylist()
        ]
        column = _named(cells, missing, notes)
    if (nameless := missing[cells.codes] & used).any():
        text = cells.values[cells.codes[row := int(nameless.argmax())]].as_py()
        cause = f"'{text}', which means missing. If it is a name, set data.not_missing={text}"
        raise cells.table.error(
            row, f"the client, {cells.header}, is {cause if text else 'empty'}."
        )
    return column


def read_groups(cells: Cells, notes: list[str]) -> Array:
    """A number for each row. One whose group is not known is a group of its own."""
    column = Column.of(cells.keys(), without=MISSING).taken(cells.codes)
    if alone := int((column.codes < 0).sum()):
        notes.append(f"{alone:,} rows have no {cells.header}, and each is a group of its own.")
    return np.where(column.codes < 0, len(column.names) + np.arange(len(cells.codes)), column.codes)


def _named(cells: Cells, missing: Mask, notes: list[str], without: str | None = None) -> Column:
    column = Column.of(cells.names(missing, notes), without).taken(cells.codes)
    seen: dict[str, str] = {}
    for name in column.names:
        bare = re.sub(r"(?<=[^\W\d])[\s_.'\u2019-]+(?=\w)|\.$", "", name.casefold())
        if (alike := seen.setdefault(bare, name)) != name:
            notes.append(f"Warning: in {cells.header}, '{alike}' and '{name}' are kept apart.")
            break
    return column


def _truly_missing(cells: Cells, notes: list[str]) -> Mask:
    """Not a minus beside a plus, nor NA beside other initials such as EU."""
    others = cells.values.filter(~cells.missing)
    values = matching(cells.values, "^-+$") & matching(others, r"^\++$").any()
    initials = matching(others, r"^[A-Z]{2,5}$") & ~matching(others, "^(YES|NO|TRUE|FALSE|MALE)$")
    if initials.all() and matching(others, "^..$").any():
        values |= matching(cells.values, "^NA$")
    values &= cells.missing & ~cells.declared
    if cells.data.rules == 1 or not values.any():
        return cells.missing
    notes.append(
        f"In {cells.header}, {cells.quoted(values)} is read as a value. If it means missing, "
        "list it in data.missing."
    )
    return cells.missing & ~values


def require_bands(data: DataSettings, is_deployed: bool) -> None:
    biases = data.bias
    for name, _, edge in (entry.rpartition(":") for entry in data.bands):
        if name and header_key(name) not in map(header_key, biases):
            raise UserError(f"data.bands names '{name}', which is not in data.bias.")
        if not name and len(biases) > 1 and is_deployed:
            raise UserError(
                f"Say which bias each edge is for, as in data.bands={biases[0]}:{edge}."
            )
