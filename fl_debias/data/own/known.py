"""A table to predict on, read as the training table was, with notes on what looks wrong."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array
from fl_debias.data.inputs.tabular import MAX_DEVIATIONS, Tabular
from fl_debias.data.own.features import categories_of
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import typed
from fl_debias.data.tables.cells import MISSING, Cells, decimal_style
from fl_debias.data.tables.measures import is_code
from fl_debias.data.tables.missing import CODES, DOUBTFUL
from fl_debias.data.tables.table import Mask, Table, header_key, matching


def as_trained(data: DataSettings, encoding: Json) -> DataSettings:
    """With the codes and units that training found, as if the user had listed them."""
    found = [f"{name}:{one}" for name, own in encoding.get("readings", {}).items() for one in own]
    missing = [*data.missing, *filter(is_code, found)]
    units = [*data.units, *(entry for entry in found if not is_code(entry))]
    return data.model_copy(update={"missing": missing, "units": units})


def read_known(table: Table, encoding: Json, data: DataSettings, notes: list[str]) -> Tabular:
    scales, known, data = encoding["numeric"], encoding["categorical"], as_trained(data, encoding)
    for name in (*scales, *known):
        if (twin := table.find(f"{name} (2)")) and header_key(twin) not in scales | known:
            raise UserError(f"{table.path} has two columns named '{name}'.")
    columns = {name: Cells(table, name, data) for name in scales}
    style, remarks = decimal_style(list(columns.values())), list[str]()
    numeric, categorical, blank = {}, {}, np.ones(len(table), bool)
    for name, cells in columns.items():
        values = cells.numbers(style, remarks, finds_codes=False)
        scale, column = scales[name], f"The column '{cells.header}'"
        numeric[name] = values = _on_its_scale(cells, values, scale, encoding.get("readings", {}))
        blank &= (gaps := np.isnan(values))
        if gaps.all():
            notes.append(f"{column} is empty, so every row gets its mean in training.")
            continue
        if gaps.any() and not scale["has_gaps"]:
            notes.append(f"{column} has {gaps.sum():,} missing cells, which get the mean.")
        notes += on_scale(column, values[~gaps], scale["mean"], scale["deviation"])
    notes += [note for note in remarks if note.startswith("Warning")]
    for name, values in known.items():
        cells = Cells(table, name, data)
        categorical[name] = own = categories_of(cells)
        blank &= (gaps := (np.array(own.names) == MISSING)[own.codes])
        if gaps.all():
            notes.append(f"The column '{cells.header}' is empty.")
        elif values and (unseen := ~np.isin(own.names, values)[own.codes]).any():
            _require_same_coding(cells, values)
            notes.append(
                f"The column '{cells.header}' has unseen or rare values in {unseen.sum():,} "
                f"of {len(table):,} rows, such as '{own.names[own.codes[unseen.argmax()]]}'."
            )
    notes += on_blank(table, blank, "are blank in every column that the model reads")
    return Tabular(numeric, categorical)


def in_file_order(array: Array, encoding: Json, data: DataSettings) -> Table:
    used = encoding["numeric"] | encoding["categorical"]
    names = [name for name in data.columns if header_key(name) in used]
    if not names:
        raise UserError("This run finds its columns by name: give a DataFrame, or dicts.")
    if array.ndim != 2 or array.shape[1] != len(names):
        raise UserError(
            f"The input has the shape {list(array.shape)}. Give a DataFrame, or rows of these "
            f"{len(names)} columns: {', '.join(names[:30])}."
        )
    columns = [(name, array[:, at].copy()) for at, name in enumerate(names)]
    return typed.from_columns(Path("the input"), columns, len(array))


def _on_its_scale(cells: Cells, values: Array, scale: Json, readings: Json) -> Array:
    """What only the training scale can tell: a new code for missing, and 25 from 25%."""
    mean, reach = scale["mean"], MAX_DEVIATIONS * scale["deviation"]
    if cells.rules.finds_missing:
        is_far = (np.abs(values - mean) > reach) & ~cells.kept[cells.codes]
        values = np.where(is_far & np.isin(values, np.setdiff1d(CODES, DOUBTFUL)), np.nan, values)
    if "%" not in cells.readings:
        return values
    if "%" not in readings.get(header_key(cells.header), ()):
        return values * 100 if abs(mean) > 1 else values  # training had 25, without the sign
    is_bare = ~matching(cells.values, "%")[cells.codes]
    if (odd := is_bare & (np.abs(values) > max(1, abs(mean) + reach))).any():
        row = int(odd.argmax())
        raise cells.table.error(
            row,
            f"{cells.header} held percentages in training. Write {values[row]:g}% with its sign, "
            f"or as {values[row] / 100:g}.",
        )
    return values


def _require_same_coding(cells: Cells, known: list[str]) -> None:
    """A file that was exported without its value labels has 1 and 2 for male and female."""
    words = [name for name in known if name != MISSING]
    is_worded = len(words) > 1 and not any(re.match(r"-?\d", name) for name in words)
    if is_worded and matching(cells.values, r"^\d+$")[~cells.missing].all():
        row, text = cells.first(~cells.missing)
        raise cells.table.error(
            row, f"{cells.header} holds '{text}', where training had {', '.join(words[:5])}."
        )


def on_blank(table: Table, blank: Mask, what: str) -> Iterator[str]:
    if blank.any():
        yield (
            f"{blank.sum():,} rows, from {table.place(int(blank.argmax()))}, {what}. "
            "Their predictions say nothing about them."
        )


def on_scale(what: str, values: Array, mean: float, deviation: float) -> Iterator[str]:
    away = np.abs(values - mean) / deviation
    is_narrow = len(np.unique(values[:1000])) > 10 and values.std() < deviation / 20
    if is_narrow or np.median(away) > (3 if len(values) >= 10 else 5):
        yield (
            f"{what} seems to be on another scale: it lies around {np.median(values):.4g}, and "
            f"in training around {mean:.4g}, with a standard deviation of {deviation:.3g}."
        )
    elif (far := away > MAX_DEVIATIONS).any():
        yield (
            f"{what} has {far.sum():,} values far outside its scale in training, such as "
            f"{values[far][0]:.4g} beside a mean of {mean:.4g}."
        )
