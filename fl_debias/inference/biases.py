"""Each row's bias values, which a thresholded model needs when it predicts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Schema
from fl_debias.data.own.roles import read_bias
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import typed
from fl_debias.data.tables.table import Table

_WAY_OUT = "or use a stage that does without, such as global"


def bias_codes(
    table: Table | None, given: Any, rows: int, schema: Schema, data: DataSettings
) -> Tensor:
    """[rows, biases], as positions in the schema: from `given`, or else from the input's table."""
    if given is not None:
        table = _as_table(given, rows, list(schema.biases))
    columns = []
    for name, values in schema.biases.items():
        if table is None or table.find(name) is None:
            raise UserError(
                f"The thresholded model needs each row's {name}. Give it as a column (in Python "
                f"also as biases=), {_WAY_OUT}."
            )
        # Whether it has bands was settled in training, and must not depend on these few rows.
        has_bands = any(value.endswith(" and over") for value in values)
        own = data.model_copy(update={"bias": [name], "bands": data.bands * has_bands})
        column = read_bias(table, name, own, []).respelled(values)
        codes = column.recode(np.arange(rows), values)
        if (codes < 0).any():
            row = int(codes.argmin())
            raise table.error(
                row,
                f"the thresholded model has no line for {name} '{column.names[column.codes[row]]}'"
                f". Give one of {', '.join(values[:10])}, {_WAY_OUT}.",
            )
        columns.append(codes)
    return torch.stack(columns, 1)


def _as_table(given: Any, rows: int, names: list[str]) -> Table:
    if typed.is_frame(given):
        if len(table := typed.from_frame(given)) != rows:
            raise UserError(f"biases= needs one row for each of the {rows:,} rows.")
        return table
    if not isinstance(given, Mapping):
        if len(names) > 1:
            raise UserError(f"Give biases= as a dict with the keys {', '.join(names)}.")
        given = {names[0]: given}
    columns = [(str(name), np.asarray(values, object)) for name, values in given.items()]
    for name, values in columns:
        if values.shape != (rows,):
            raise UserError(f"biases= needs one value of {name} for each of the {rows:,} rows.")
    return typed.from_columns(Path("biases="), columns, rows)
