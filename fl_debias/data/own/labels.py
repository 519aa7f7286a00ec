"""What is to be predicted: classes, several yes-or-no labels, or a number."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Array, Column, Targets
from fl_debias.data.own.features import holds_numbers, name_key
from fl_debias.data.own.roles import named, truly_missing
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import measures
from fl_debias.data.tables.cells import MISSING, Cells, category_key, decimal_style
from fl_debias.data.tables.missing import DOUBTFUL, FEW_CODES
from fl_debias.data.tables.read import LABELS
from fl_debias.data.tables.table import Mask, Table, matching
from fl_debias.tasks.table import TASKS

STRATA = 5  # bands of a number, by which rows are dealt and split
_MOST_CLASSES = 5000
_IGNORED = -100  # PyTorch's label for a row that has none
_QUANTITY = (
    r"(.*_)?(age|los|stay|length|duration|(minute|hour|day|night|week|month|year|visit)s|count"
    r"|number_of|amount|cost|price|weight|height|time)(_.*)?|n(um)?_.*"
)
_CLASS = r"(.*_)?(class|category|group|band|type|code|id)"


def label_headers(table: Table, data: DataSettings) -> list[str]:
    if (label := data.label or table.find(*LABELS)) is None:
        raise UserError(
            f"Set data.label to the column to predict: {', '.join(list(table.columns)[:30])}."
        )
    names = [label] if table.find(label) else label.strip("[] ").split(",")
    return [table.header(name) for name in names]


def task_of(table: Table, data: DataSettings) -> str:
    header, *others = label_headers(table, data)
    if data.task and others and TASKS[data.task].reads != "flags":
        raise UserError(f"data.task={data.task} takes one column in data.label.")
    if data.task or others or data.classes:
        return data.task or ("labels" if others else "classes")
    cells, key = Cells(table, header, data), name_key(header)
    if cells.is_dated or not holds_numbers(cells, []):
        _require_one_each(cells)
        return "classes"
    values = cells.parsed(decimal_style([cells]))
    known = ~np.isnan(values) & ~cells.is_coded(values)
    distinct = np.unique(values[known])
    has_fractions, is_many = (distinct % 1).any(), len(distinct) > FEW_CODES
    if len(distinct) <= 2:
        return "classes"
    if (has_fractions and is_many) or len(distinct) > max(20, cells.rows(known) / 2):
        return "number"
    is_numbered = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    if not has_fractions and (
        re.fullmatch(_CLASS, key)
        or (is_numbered and key in LABELS)
        or not (is_many or re.fullmatch(_QUANTITY, key))
    ):
        return "classes"
    raise table.question(
        *cells.first(known),
        f"the numbers in {header} could be classes or a quantity. "
        "Set data.task=classes, or data.task=number.",
    )


def _require_one_each(cells: Cells) -> None:
    """A cell such as Mass|Nodule joins values that also stand alone."""
    names = [name.casefold() for name in cells.values[:_MOST_CLASSES].to_pylist()]
    parts = [set(re.split(r"\s*[|;,]\s*", name)) for name in names]
    if joined := [at for at, own in enumerate(parts) if len(own.intersection(names)) > 1]:
        raise cells.table.question(
            *cells.first(np.arange(len(cells.values)) == joined[0]),
            f"{cells.header} lists several labels in one cell. Give each a yes-or-no column, as in "
            "data.label=a,b,c, or set data.task=classes to make each combination a class.",
        )


def read_target(
    table: Table, data: DataSettings, notes: list[str]
) -> tuple[Column, Targets | None, str]:
    """The classes, or else strata and the targets; and the labels' type."""
    kind = task_of(table, data)
    columns = [Cells(table, header, data) for header in label_headers(table, data)]
    if TASKS[kind].reads == "names":
        labels = _classes(columns[0], notes)
        return labels, None, _type_of(labels.names, columns[0])
    given = [name.strip() for name in (data.label or "").strip("[] ").split(",")]
    names = (
        given if data.label and len(given) == len(columns) else [data.label or columns[0].header]
    )
    if TASKS[kind].reads == "numbers":
        values = _numbers(columns[0], notes)
        return _bands(values), Targets(kind, names, values[:, None]), "float"
    values = np.stack([_flags(cells, notes) for cells in columns], 1)
    types = {_type_of(cells.values.filter(~cells.missing).to_pylist(), cells) for cells in columns}
    label_type = "bool" if types == {"bool"} else "int"
    return _rarest(values, names), Targets(kind, names, values), label_type


def as_given(names: Sequence[str], label_type: str) -> list[Any]:
    """The classes in the type that they had in the user's data."""
    if label_type == "bool":
        return [name.casefold() in ("true", "1") for name in names]
    return list(map({"int": int, "float": float}.get(label_type, str), names))


def _type_of(names: list[str], cells: Cells) -> str:
    spellings = {"bool": "true|false", "int": r"0|-?[1-9]\d*", "float": r"-?(0|[1-9]\d*)(\.\d+)?"}
    for kind, pattern in spellings.items() if cells.header not in cells.table.worded else ():
        if all(re.fullmatch(pattern, name, re.I | re.A) for name in names):
            return kind if len(set(as_given(names, kind))) == len(names) else "str"
    return "str"


def _classes(cells: Cells, notes: list[str]) -> Column:
    table, name, data = cells.table, cells.header, cells.data
    declared = np.isin(cells.keys(cells.marked), list(map(category_key, data.classes)))
    missing, values = truly_missing(cells, notes) & ~declared, cells.parsed("point")
    if cells.rules.finds_missing and set(values[values < 0]) == {_IGNORED} and 1 in values:
        missing |= (values == _IGNORED) & ~declared & ~cells.kept
    _require_sure(cells, values, missing & ~cells.missing)
    if cells.rules.finds_missing and set(values[~missing]) == {-1, 0, 1} and not data.classes:
        is_rare = cells.rows(values == -1) < 0.1 * cells.rows(~missing)
        _require_sure(cells, values, (values == -1) & is_rare & ~cells.kept)
    labels = named(cells, missing, notes, without=MISSING)
    _note_unlabelled(cells, missing, notes)
    counts = np.bincount(labels.codes[labels.codes >= 0])
    if len(counts) < 1 + (data.is_whole and not data.all_test):
        hint = f" These are read as missing: {cells.quoted(missing)}; see data.not_missing."
        raise UserError(
            f"{table.path}: the label {name} takes fewer than two values."
            + hint * bool(missing.any())
        )
    if len(counts) > max(20, counts.sum() / 2) and not data.all_test:
        raise UserError(
            f"{table.path}: the label {name} takes {len(counts):,} values: too many for classes."
        )
    if data.is_whole and counts.min() == 1 and not data.all_test:
        code = counts.argmin()
        raise table.error(
            int((labels.codes == code).argmax()),
            f"the class '{labels.names[code]}' of {name} is seen only once.",
        )
    return labels


def _require_sure(cells: Cells, values: Array, coded: Mask) -> None:
    """A feature's code keeps a flag of its own. A label's costs the row, so doubt is settled."""
    if (doubtful := coded & np.isin(values, DOUBTFUL)).any():
        entry = f"{cells.header}:{values[doubtful][0]:g}"
        raise cells.table.question(
            *cells.first(doubtful),
            f"a label may be a value or a code for missing. Set data.missing={entry}, or "
            f"data.not_missing={entry}.",
        )


def _note_unlabelled(cells: Cells, missing: Mask, notes: list[str]) -> None:
    if missing.any():
        notes.append(
            f"{cells.rows(missing):,} rows have no label and are left out, from "
            f"{cells.table.place(cells.first(missing)[0])} ({cells.quoted(missing)})."
        )


def _numbers(cells: Cells, notes: list[str]) -> Array:
    table, data = cells.table, cells.data
    if not holds_numbers(cells, []):
        raise UserError(
            f"{table.path}: data.task={data.task} needs numbers, but {cells.header} holds "
            f"{cells.quoted(~cells.is_number)}."
        )
    style = decimal_style([cells])
    _require_sure(cells, cells.parsed(style), cells.is_coded(cells.parsed(style)))
    values, missing = cells.numbers(style, notes), np.zeros(len(cells.values), bool)
    missing[cells.codes[np.isnan(values)]] = True
    _note_unlabelled(cells, missing, notes)
    if (~missing).sum() < 1 + (data.is_whole and not data.all_test):
        raise UserError(f"{table.path}: the label {cells.header} takes fewer than two values.")
    return values


def _bands(values: Array) -> Column:
    edges = np.unique(np.nanquantile(values, np.arange(1, STRATA) / STRATA, method="lower"))
    bands = np.where(np.isnan(values), -1, np.digitize(values, edges, right=True))
    present = np.unique(bands[bands >= 0])
    names = [f"from {values[bands == band].min():.6g}" for band in present]
    return Column(names, np.where(bands < 0, -1, np.searchsorted(present, bands)))


def _flags(cells: Cells, notes: list[str]) -> Array:
    missing, header = truly_missing(cells, notes), cells.header
    _require_sure(cells, cells.parsed("point"), missing & ~cells.missing)
    values = measures.flags(cells.values)
    values[matching(cells.values, r"(?i)^(\+|pos(itive)?|present)$")] = 1
    values[matching(cells.values, r"(?i)^(-|neg(ative)?|absent)$")] = 0
    if (odd := np.isnan(values) & ~missing).any():
        raise cells.table.question(
            *cells.first(odd),
            f"each of several labels must say yes or no, and {header} does not. Translate it, as "
            f"in data.recode={header}:high=yes, or list what means not known in data.missing.",
        )
    values[missing] = np.nan
    if cells.data.is_whole and not cells.data.all_test and not {0, 1} <= set(values):
        raise UserError(
            f"{cells.table.path}: the label {header} never says {'no' if 1 in values else 'yes'}. "
            f"An empty cell means not known; if it means no, set data.recode={header}:=no."
        )
    if missing.any():
        notes.append(f"The label '{header}' is not known in {cells.rows(missing):,} rows.")
    return values[cells.codes]


def _rarest(values: Array, names: list[str]) -> Column:
    """Each row under its rarest positive label, so that rare labels reach every split."""
    positive = values == 1
    rarest = np.where(positive, positive.sum(0), np.inf).argmin(1)
    return Column.of(np.where(positive.any(1), np.array(names)[rarest], "no label"))
