"""A partition read from a CSV with the columns index, client and, optionally, split."""

import re
from pathlib import Path

import numpy as np

from fl_debias.data.dataset import Array, Column
from fl_debias.data.own.roles import read_splits
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import Cells
from fl_debias.data.tables.delimited import read_csv
from fl_debias.data.tables.rules import Rules

PARTITION_FILE = "partition.json"  # in each folder that `fl-debias partition` writes
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,3}(?:([,. '\xa0\u202f])[0-9]{3})+|[0-9]+)(?:[.,]0{1,2})?")


def read_partition(path: Path, size: int, rules: Rules) -> tuple[Array, Column, Array | None]:
    """The listed rows of a data set of `size` rows, in order, with their clients and splits."""
    data = DataSettings(parsing=rules)
    table = read_csv(path, ("index", "client", "split"), data)
    first_seen: dict[int, int] = {}
    for row, text in enumerate(table["index"]):
        index = _whole_number(text)
        if index is None or index >= size:
            raise table.error(row, f"the index '{text}' is not a row from 0 to {size - 1}.")
        if index in first_seen:
            earlier = table.lines[first_seen[index]]
            raise table.error(row, f"the index {index} is already on line {earlier}.")
        first_seen[index] = row
    if "" in table["client"]:
        raise table.error(table["client"].index(""), "the client is empty.")

    indices = np.array(list(first_seen))
    order = indices.argsort()
    cells = Cells(table, "client", data)
    names = [re.sub(r"^([0-9]+)[.,]0$", r"\1", name) for name in cells.values.to_pylist()]
    names = cells.names(np.zeros(len(names), bool), []) if rules.client_spellings else names
    clients = Column.of(names).taken(cells.codes[order])
    return (
        indices[order],
        clients,
        read_splits(table, "split")[order] if table.find("split") else None,
    )


def _whole_number(text: str) -> int | None:
    match = _WHOLE_NUMBER.fullmatch(text) if len(text) < 20 else None
    return int(match[1].replace(match[2] or " ", "")) if match else None
