"""What `predict` is given, read by the form that read the training data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Fetch, RawInputs
from fl_debias.data.forms.arrays import as_array
from fl_debias.data.forms.registry import form_of
from fl_debias.data.images.sets import reader_of
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.table import Table


class Reader:
    def __init__(self, encoding: Json, data: DataSettings) -> None:
        self.encoding, self.data, self.notes = encoding, data, list[str]()
        self.table: Table | None = None  # the input's columns

    def read(self, source: Any) -> tuple["_Some", list[str]]:
        """The inputs, and the name of each row."""
        form, own = form_of(self.data), list[str]()
        inputs, table, names = form.read_new(_checked(source), self.encoding, self.data, own)
        self.notes += [n for n in table.notes if re.search(r"^Warning|read as (?!utf)\w+, with", n)]
        if table.blank:
            self.notes.append(
                f"{len(table.blank):,} blank rows, from {table.unit} {table.blank[0]}, get no "
                "prediction and no row number."
            )
        self.notes += own
        columns = {header: cells.take(list(names)) for header, cells in table.columns.items()}
        self.table = replace(table, columns=columns, lines=table.lines[list(names)])
        return _Some(inputs, torch.tensor(list(names))), list(names.values())


@dataclass(frozen=True)
class _Some:
    inputs: RawInputs
    rows: torch.Tensor

    def encoder(self, encoding: Json) -> Fetch:
        fetch = self.inputs.encoder(encoding)
        return lambda rows: fetch(self.rows[rows])


def _checked(source: Any) -> Any:
    if isinstance(source, str | PathLike):
        return Path(source).expanduser().resolve()
    if reader_of(source):
        return [source]
    is_row = isinstance(source, Mapping) and not any(hasattr(v, "shape") for v in source.values())
    if is_row or not hasattr(source, "__len__"):
        raise UserError(f"Cannot predict a {type(source).__name__}. Give a list of rows.")
    if len(source) == 0:
        raise UserError("There are no rows to predict.")
    return as_array(source) if isinstance(source, torch.Tensor) else source
