"""The columns that are no inputs: the biases, the audits, the client, the group and the split."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Array, Column
from fl_debias.data.own.features import holds_numbers
from fl_debias.data.partition.splits import parse_split
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import MISSING, Cells, decimal_style, for_column
from fl_debias.data.tables.missing import FEW_CODES
from fl_debias.data.tables.table import Mask, Table, header_key, matching

MAX_BIAS_VALUES = 200
BANDS = 3


def read_bias(table: Table, name: str, data: DataSettings, notes: list[str]) -> Column:
    cells = Cells(table, name, data)
    return _attribute(cells, f"bias '{name}'", band_edges(cells), notes)


def read_audit(table: Table, name: str, data: DataSettings, notes: list[str]) -> Column:
    cells = Cells(table, name, data)
    if not (edges := band_edges(cells)) and data.is_whole:
        edges = even_edges(cells, np.ones(len(table), bool))
    elif not edges and needs_bands(cells):
        raise table.question(
            *cells.first(cells.is_number),
            f"{name} holds numbers, and every site must cut them into the same bands. Set their "
            f"edges, as in data.bands={name}:40,{name}:60.",
        )
    return _attribute(cells, f"attribute '{name}'", edges, notes)


def _attribute(cells: Cells, what: str, edges: list[float], notes: list[str]) -> Column:
    if edges:
        values = cells.numbers(decimal_style([cells]), notes)
        shown = [f"{edge:.12g}" for edge in edges]
        between = (f"{low} to under {high}" for low, high in itertools.pairwise(shown))
        names = [f"under {shown[0]}", *between, f"{shown[-1]} and over"]
        notes.append(f"The {what} is cut into bands at {', '.join(shown)} (data.bands).")
        codes = np.where(np.isnan(values), len(names), np.digitize(values, edges))
        return Column(names + [MISSING] * bool(np.isnan(values).any()), codes)
    missing = truly_missing(cells, notes)
    column = named(cells, missing, notes)
    if len(column.names) > MAX_BIAS_VALUES:
        raise UserError(
            f"{cells.table.path}: the {what} takes {len(column.names):,} values; the limit is "
            f"{MAX_BIAS_VALUES}. For numbers, set the edges of bands in data.bands."
        )
    if missing.any():
        notes.append(
            f"The {what} has {cells.rows(missing):,} missing cells "
            f"({cells.quoted(missing)}), which form a group of their own."
        )
    return column


def band_edges(cells: Cells) -> list[float]:
    """Among several biases, edges without a column's name are for those that need bands."""
    entries, biases = cells.data.bands, list(map(header_key, cells.data.bias))
    is_alone = [header_key(cells.header)] == (biases or list(map(header_key, cells.data.audit)))
    is_sharing = header_key(cells.header) in biases or not biases
    if entries and not (is_alone or (is_sharing and needs_bands(cells))):
        entries = [entry for entry in entries if ":" in entry]
    own = for_column([entry for entry in entries if ":" in entry], cells.header)
    return sorted(set(map(float, own or for_column(entries, cells.header))))


def even_edges(cells: Cells, rows: Mask) -> list[float]:
    """With about as many of these rows in each band, if the column needs bands."""
    if not needs_bands(cells):
        return []
    values = cells.numbers(decimal_style([cells]), [])[rows]
    if not len(known := values[~np.isnan(values)]):
        return []
    above = np.unique(known)[1:]  # an edge at the least value would leave a band empty
    edges = np.quantile(known, np.arange(1, BANDS) / BANDS, method="higher")
    return (np.unique(edges.clip(above[0])) if len(above) else edges[:1]).tolist()


def is_quantity(name: str, values: Sequence[float] | Array, data: DataSettings) -> bool:
    """Whether a bias with these distinct numbers is a measure, and not a list of codes."""
    is_listed = header_key(name) in map(header_key, data.categorical)
    if not data.parsing.bias_bands or is_listed or len(values) <= FEW_CODES:
        return False
    is_numbered = set(values) <= set(range(31)) and min(values) <= 1
    return not is_numbered and not re.fullmatch(r"(.*_)?(id|code)", header_key(name))


def needs_bands(cells: Cells) -> bool:
    values = np.fmin(cells.parsed("point"), cells.parsed("comma"))
    values = values[cells.is_number & ~cells.is_coded(values)]
    return holds_numbers(cells, []) and is_quantity(cells.header, np.unique(values), cells.data)


def read_clients(cells: Cells, used: Mask, notes: list[str]) -> Column:
    """`used` are the rows that must name one."""
    if not cells.rules.client_spellings:
        missing = matching(cells.values, "^$")
        column = Column.of(cells.values.to_pylist()).taken(cells.codes)
    else:
        # Initials, and the name that UCI's tables give to their category "unknown".
        names = cells.marked & ~cells.declared & matching(cells.values, r"^(NA|\?)$")
        missing = cells.marked & ~names
        notes += [
            f"Warning: '{name}' in {cells.header} is taken for a client's name."
            for name in cells.values.filter(names).to_pylist()
        ]
        column = named(cells, missing, notes)
    if (nameless := missing[cells.codes] & used).any():
        text = cells.values[cells.codes[row := int(nameless.argmax())]].as_py()
        cause = f"'{text}', which means missing. If it is a name, set data.not_missing={text}"
        raise cells.table.error(
            row, f"the client, {cells.header}, is {cause if text else 'empty'}."
        )
    return column


def read_people(cells: Cells, notes: list[str]) -> tuple[Array, list[str]]:
    """A number and a name for each row. One whose group is not known is a group of its own."""
    column = Column.of(cells.keys(), without=MISSING).taken(cells.codes)
    if alone := int((column.codes < 0).sum()):
        notes.append(f"{alone:,} rows have no {cells.header}, and each is a group of its own.")
    own = len(column.names) + np.arange(len(cells.codes))
    keys = np.array([*column.names, ""], object)[column.codes].tolist()
    return np.where(column.codes < 0, own, column.codes), keys


def read_splits(table: Table, column: str) -> Array:
    cells = Cells(table, column, DataSettings())
    splits = [parse_split(text) for text in cells.values.to_pylist()]
    if None in splits:
        row, text = cells.first(np.array([split is None for split in splits]))
        raise table.error(row, f"the split '{text}' is none of train, validation and test.")
    return np.array(splits, np.int64)[cells.codes]


def named(cells: Cells, missing: Mask, notes: list[str], without: str | None = None) -> Column:
    column = Column.of(cells.names(missing, notes), without).taken(cells.codes)
    seen: dict[str, str] = {}
    for name in column.names:
        bare = re.sub(r"(?<=[^\W\d])[\s_.'\u2019-]+(?=\w)|\.$", "", name.casefold())
        if (alike := seen.setdefault(bare, name)) != name:
            notes.append(f"Warning: in {cells.header}, '{alike}' and '{name}' are kept apart.")
            break
    return column


def truly_missing(cells: Cells, notes: list[str]) -> Mask:
    """With codes such as -9, but not a minus beside a plus, nor NA beside initials such as EU."""
    numbers = cells.parsed("point")
    missing = cells.missing | cells.is_coded(numbers)
    if cells.rules.finds_missing and cells.is_word.any() and np.nansum(numbers) == 99:
        missing |= (numbers == 99) & ~cells.kept
    others = cells.values.filter(~cells.missing)
    values = matching(cells.values, "^-+$") & matching(others, r"^\++$").any()
    initials = matching(others, r"^[A-Z]{2,5}$") & ~matching(others, "^(YES|NO|TRUE|FALSE|MALE)$")
    if initials.all() and matching(others, "^..$").any():
        values |= matching(cells.values, "^NA$")
    values &= cells.missing & ~cells.declared
    if not (cells.rules.signs_and_initials and values.any()):
        return missing
    notes.append(
        f"In {cells.header}, {cells.quoted(values)} is read as a value. If it means missing, "
        "list it in data.missing."
    )
    return missing & ~values


def require_bands(data: DataSettings, is_deployed: bool) -> None:
    if data.recode and is_deployed:
        raise UserError("data.recode is for simulations. A real site maps its data in node.toml.")
    biases = data.bias + data.audit
    for name, _, edge in (entry.rpartition(":") for entry in data.bands):
        if name and header_key(name) not in map(header_key, biases):
            raise UserError(f"data.bands names '{name}', which is not in data.bias or data.audit.")
        if not name and len(data.bias or biases) > 1 and is_deployed:
            raise UserError(
                f"Say which bias each edge is for, as in data.bands={biases[0]}:{edge}."
            )
