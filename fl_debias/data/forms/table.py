"""A table of numbers and categories, in a file or in memory."""

import contextlib
import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, RawInputs
from fl_debias.data.forms.base import FILES, ROLES, Columns, Form, Rows
from fl_debias.data.inputs.given import Given, agree_given
from fl_debias.data.inputs.tabular import table_encoding
from fl_debias.data.own.features import read_features
from fl_debias.data.own.known import in_file_order, read_known
from fl_debias.data.own.listing import free_headers, split_column
from fl_debias.data.partition.repeats import unlikely_twins
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import typed
from fl_debias.data.tables.cells import Cells, decimal_style
from fl_debias.data.tables.read import expected_columns, mapped, read_table
from fl_debias.data.tables.sheets import MissingSheet
from fl_debias.data.tables.table import Table

LIST_FILE = "metadata.csv"


class TableForm(Form):
    settings = f"{ROLES} {FILES} columns"

    def claims(self, source: Any, data: DataSettings) -> bool:
        return is_table(source)

    def open(self, source: Any, data: DataSettings, encoding: Json | None = None) -> Rows:
        if data.as_held:
            return _as_held(source, data, encoding)
        if encoding is None:
            table = table_of(source, data)
            return Rows(
                table,
                lambda table, notes: read_features(table, free_headers(table, data), data, notes),
                found=lambda: {"data.columns": list(table.columns)},
                copies=lambda dataset: unlikely_twins(dataset, dataset.inputs.columns),
            )
        if is_table(source) or isinstance(source, Path):
            table = table_of(source, data, [*encoding["numeric"], *encoding["categorical"]])
        else:
            array = np.asarray(source, getattr(source, "dtype", object))
            table = mapped(in_file_order(array, encoding, data), data)
        return Rows(table, lambda table, notes: read_known(table, encoding, data, notes))

    def beside(self, table: Table, data: DataSettings) -> list[str]:
        return []

    def agree(self, descriptions: Mapping[str, Json], data: DataSettings) -> Json:
        return agree_given(descriptions) if data.as_held else table_encoding(descriptions, data)

    def write(self, inputs: Any, rows: Array, columns: Columns, folder: Path) -> None:
        write_list(columns, folder)


def _as_held(source: Any, data: DataSettings, encoding: Json | None) -> Rows:
    """For a model that was trained elsewhere: the feature columns' numbers, in the file's order."""
    if is_table(source):
        table = table_of(source, data, data.columns if encoding else None)
    else:
        columns = zip(data.columns, np.asarray(source).T, strict=True)
        table = typed.from_columns(Path("the input"), list(columns), len(source))

    def headers() -> list[str]:
        if data.columns:
            return data.columns
        split = data.split or split_column(table, data)
        return free_headers(table, data.model_copy(update={"split": split}))

    def inputs(table: Table, notes: list[str]) -> RawInputs:
        cells = [Cells(table, header, data) for header in headers()]
        for column in cells:
            if not column.is_number.all():
                row, text = column.first(~column.is_number)
                raise table.error(
                    row,
                    f"{column.header} holds '{text}', but a model that is taken as it is needs "
                    "plain numbers. Give a Dataset of the inputs that it was trained on.",
                )
        style = decimal_style(cells)
        return Given([np.stack([c.parsed(style)[c.codes] for c in cells], 1)[:, None]])

    return Rows(table, inputs, found=lambda: {"data.columns": headers()})


def is_table(source: Any) -> bool:
    if isinstance(source, Path):
        return not manifest_or(source).is_dir()
    is_rows = isinstance(source, list | tuple) and source and isinstance(source[0], Mapping)
    return typed.is_frame(source) or bool(is_rows)


def table_of(source: Any, data: DataSettings, read: Sequence[str] | None = None) -> Table:
    """`read` are the columns that a trained model reads, if the table is for it to predict."""
    if not isinstance(source, Path):
        if not is_table(source):
            raise UserError(f"This run's data is a table, not a {type(source).__name__}.")
        is_frame = typed.is_frame(source)
        return read_table(source, data, ()) if is_frame else mapped(typed.from_rows(source), data)
    if read is None:
        return read_table(manifest_or(source), data, expected_columns(data))
    if data.encoding:  # a new file need not be saved as the training file was
        data = data.model_copy(update={"encoding": f"{data.encoding},utf_8"})
    with contextlib.suppress(MissingSheet):
        return read_table(manifest_or(source), data, read)
    return read_table(source, data.model_copy(update={"sheet": None}), read)


def manifest_or(path: Path) -> Path:
    """A folder stands for its metadata.csv (Waterbirds) or metadata_NAME.csv (SubpopBench)."""
    lists = [*path.glob(LIST_FILE)] or [*path.glob("metadata_*.csv")]
    return lists[0] if len(lists) == 1 else path


def write_list(columns: Columns, folder: Path) -> None:
    with (folder / LIST_FILE).open("w", encoding="utf-8", newline="") as file:
        lines: list[Sequence[str]] = [list(columns), *zip(*columns.values(), strict=True)]
        csv.writer(file, lineterminator="\n").writerows(lines)
