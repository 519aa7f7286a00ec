"""A form of data. Training, `predict` and `partition` all read it through its `open`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.base.settings import Flat
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Column, Dataset, RawInputs
from fl_debias.data.inputs.frozen import frozen
from fl_debias.data.inputs.joined import COLUMNS, MAIN, Joined, main_encoding
from fl_debias.data.inputs.tabular import Tabular
from fl_debias.data.own import listing
from fl_debias.data.own.features import read_features
from fl_debias.data.own.known import read_known
from fl_debias.data.partition.repeats import with_repeats_together
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.table import Table

ATTRIBUTES = "classes task bias audit bands client group recode may_differ"
CELLS = "missing not_missing units decimal numeric categorical features bias_as_feature ignore"
ROLES = f"label split {ATTRIBUTES} {CELLS}"
FILES = "encoding sheet"
_MOST_NAMED = 1000
Columns = dict[str, list[str]]


@dataclass(frozen=True)
class Rows:
    """What a form finds in a file, a folder or an object."""

    table: Table  # a row for each sample, with its label and other columns if it has any
    inputs: Callable[[Table, list[str]], RawInputs]  # from that table; it may add notes
    roles: dict[str, Any] = field(default_factory=dict)  # data settings that the source dictates
    found: Callable[[], Flat] = dict  # settings that suit it, and its "preset"
    names: list[str] | None = None  # for `predict`'s output; by default the rows' numbers
    unreadable: dict[int, str] = field(default_factory=dict)  # by row, why
    copies: Callable[[Any], Sequence[Hashable | None]] | None = None  # alike for one input's rows


class Form(ABC):
    preset: ClassVar[str] = "own-table"
    settings: ClassVar[str] = ROLES  # the data settings that have an effect on it
    has_images: ClassVar[bool] = False

    @abstractmethod
    def claims(self, source: Any, data: DataSettings) -> bool:
        """Whether this path, or object in memory, is of this form."""

    @abstractmethod
    def open(self, source: Any, data: DataSettings, encoding: Json | None = None) -> Rows:
        """With a model's `encoding`, the rows are for it to predict."""

    @abstractmethod
    def agree(self, descriptions: Mapping[str, Json], data: DataSettings) -> Json:
        """The encoding, from what each client's inputs say of themselves."""

    @abstractmethod
    def write(self, inputs: Any, rows: Array, columns: Columns, folder: Path) -> None:
        """Save these rows, with `columns` beside them, so that `open` reads them from `folder`."""

    def pinned(self, data: DataSettings) -> Flat:
        """The settings under which sites read what `write` saved."""
        return {}

    def beside(self, table: Table, data: DataSettings) -> list[str]:
        """The columns that the model reads beside the form's own inputs."""
        return listing.free_headers(table, data) if data.features else []

    def recognise(self, source: Any, data: DataSettings) -> Flat:
        rows = self.open(source, data)
        found = {"preset": self.preset} | rows.found()
        settled = listing.settle(rows.table, data.model_copy(update=rows.roles))
        recipe = _image_recipe if found["preset"] == "own-images" else _table_recipe
        return settled | recipe(len(rows.table)) | found

    def read(self, source: Any, data: DataSettings) -> Dataset:
        rows = self.open(source, data)
        data = data.model_copy(update=rows.roles)
        if data.all_test:
            data = data.model_copy(update={"split": None})
        elif not data.split and not data.is_whole:  # nobody has seen a site's data before
            data = data.model_copy(update={"split": listing.split_column(rows.table, data)})

        def inputs(table: Table, notes: list[str]) -> RawInputs:
            main, headers = rows.inputs(table, notes), self.beside(table, data)
            columns = read_features(table, headers, data, notes) if headers else None
            return _joined(main, data, columns)

        dataset = replace(listing.read_rows(rows.table, data, inputs), table=rows.table)
        codes = dataset.labels.codes.copy()
        codes[_left_out(rows, codes >= 0, data, dataset.notes)] = -1
        dataset = replace(dataset, labels=Column(dataset.labels.names, codes))
        if rows.copies and data.parsing.groups_repeats and data.splitting == "stratified":
            return with_repeats_together(dataset, rows.copies(dataset))
        return dataset

    def read_new(
        self, source: Any, encoding: Json, data: DataSettings, notes: list[str]
    ) -> tuple[RawInputs, Table, dict[int, str]]:
        """For `predict`: the inputs, their table, and the name of each row that can be read."""
        rows, columns = self.open(source, data, main_encoding(encoding)), None
        table, main = rows.table, rows.inputs(rows.table, notes)
        if "parts" in encoding:
            columns = read_known(table, encoding["parts"][COLUMNS], data, notes)
        names = dict(enumerate(rows.names or map(str, range(1, len(table) + 1))))
        for row in _left_out(rows, np.ones(len(table), bool), data, notes):
            del names[row]
        return _joined(main, data, columns), table, names


def _joined(main: RawInputs, data: DataSettings, columns: Tabular | None) -> RawInputs:
    main = frozen(main, data)
    if columns is None or not (columns.numeric or columns.categorical):
        return main
    return Joined({MAIN: main, COLUMNS: columns})


def _left_out(rows: Rows, wanted: Array, data: DataSettings, notes: list[str]) -> list[int]:
    table, lost = rows.table, [row for row in rows.unreadable if wanted[row]]
    if not lost:
        return []
    places = [f"{table.path}, {table.place(row)}: " * (rows.names is None) for row in lost]
    causes = [place + rows.unreadable[row] for place, row in zip(places, lost, strict=True)]
    count = f"{len(lost):,} of {wanted.sum():,} images are missing or cannot be read"
    if len(lost) == wanted.sum():
        raise UserError("\n".join([f"{count}.", *causes[:10]]))
    if not data.skip_unreadable:
        way_out = "To leave them out, set data.skip_unreadable=true."
        raise UserError("\n".join([f"{count}. {way_out}", *causes[:_MOST_NAMED]]))
    notes.append(f"Warning: {count}, and are left out. {' '.join(causes[:20])}")
    return lost


def as_values(column: str, names: Iterable[str]) -> list[str]:
    """For data.not_missing: a class may be called NA or unknown."""
    return [f"{column}:{name}" for name in set(names) if name and ":" not in name]


def bare_table(rows: int) -> Table:
    """For inputs that come without columns."""
    return Table.of(Path("the input"), [], range(1, rows + 1), "row")


def _image_recipe(rows: int) -> Flat:
    return {"train.epochs": min(5, math.ceil(3000 / rows))}


def _table_recipe(rows: int) -> Flat:
    """A small table needs more steps from each row, and a stronger prior."""
    batch_size = min(512, max(16, 2 ** round(math.log2(rows / 300))))
    return {
        "train.batch_size": batch_size,
        "train.weight_decay": float(f"{min(0.03, 20 / rows):.1g}"),
    }
