"""Rows as a reader finds them, and the schema that clients agree on before they encode them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bise_pruning.samples.indexed import Samples
from fl_debias.base.storage import Json
from fl_debias.data.tables.cells import category_key
from fl_debias.data.tables.table import Table
from fl_debias.tasks.base import Task
from fl_debias.tasks.table import TASKS

Array = NDArray[Any]
Fetch = Callable[[Tensor], Tensor]


class Split(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted so that site-2 comes before site-10."""

    def key(name: str) -> tuple[list[Any], str]:
        parts = re.split(r"([0-9]{1,18})", name)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], name

    return sorted(names, key=key)


@dataclass(frozen=True)
class Column:
    """A categorical column: row i holds `names[codes[i]]`."""

    names: list[str]
    codes: Array

    @classmethod
    def of(cls, values: Iterable[Any], without: str | None = None) -> "Column":
        """Rows that hold `without` get the code -1."""
        texts = [str(value) for value in values]
        names = natural_order(text for text in set(texts) if text != without)
        code_of = {name: code for code, name in enumerate(names)}
        return cls(names, np.array([code_of.get(text, -1) for text in texts], dtype=np.int64))

    def taken(self, rows: Array) -> "Column":
        return Column(self.names, self.codes[rows])

    def recode(self, rows: Array, names: Sequence[str]) -> Tensor:
        """The rows' positions in the agreed `names`; -1 for a name not among them."""
        code_of = {name: code for code, name in enumerate(names)}
        translation = np.array([code_of.get(name, -1) for name in self.names])
        return torch.from_numpy(translation[self.codes[rows]])

    def respelled(self, names: Sequence[str]) -> "Column":
        """In the agreed spelling, where this client has another: yes for Yes."""
        exact, agreed = set(names), {category_key(name): name for name in names}
        spelled = [n if n in exact else agreed.get(category_key(n), n) for n in self.names]
        return Column(spelled, self.codes)


class RawInputs(Protocol):
    """The model's inputs for every row, before any preprocessing."""

    def content(self, row: int) -> bytes:
        """The same for rows whose inputs are the same, and whatever the other rows hold."""

    def describe(self, rows: Array) -> Json:
        """The aggregates of these training rows that clients need to agree on an encoding."""

    def encoder(self, encoding: Json) -> Fetch:
        """Row numbers -> a batch, under the agreed encoding."""


@dataclass(frozen=True)
class Schema:
    labels: list[str]
    biases: dict[str, list[str]]
    encoding: Json  # has "kind" and "shape", and whatever that kind needs
    target: Json = field(default_factory=lambda: {"kind": "classes"})  # likewise
    audits: dict[str, list[str]] = field(default_factory=dict)  # attributes that are only reported
    by_site: bool = False  # the site is a bias too, though no table has it as an axis
    candidates: dict[str, list[str]] = field(default_factory=dict)  # possible shortcuts
    bands: dict[str, list[float]] = field(default_factory=dict)  # of candidates that are numbers

    @cached_property
    def task(self) -> Task:
        return TASKS[self.target["kind"]](self.labels, self.target)

    @property
    def group_shape(self) -> tuple[int, ...]:
        return len(self.task.code_names), *(len(values) for values in self.biases.values())


@dataclass(frozen=True)
class Targets:
    """Several labels, or a number."""

    kind: str  # a key of TASKS
    names: list[str]
    values: Array  # [rows, names], in the user's unit; NaN where not known


@dataclass(frozen=True)
class Dataset:
    inputs: RawInputs
    labels: Column  # a row without one has the code -1, and is not used
    biases: dict[str, Column] = field(default_factory=dict)
    splits: Array | None = None  # a Split for each row
    clients: Column | None = None
    notes: list[str] = field(default_factory=list)  # what the user should know about the reading
    groups: Array | None = None  # rows that share a number here stay in one split
    targets: Targets | None = None  # with these, `labels` only stratifies the rows
    audits: dict[str, Column] = field(default_factory=dict)
    label_type: str = "str"  # of the labels as the user gave them: bool, int or str
    group_keys: list[str] | None = None  # each row's group by a name of its own; empty for none
    # The columns among which a shortcut may be looked for. They are read only when asked for.
    candidates: Callable[[], dict[str, Column | Array]] = dict
    table: Table | None = None  # the columns that a user's rows came with

    def __len__(self) -> int:
        return len(self.labels.codes)


@dataclass(frozen=True)
class ClientData:
    train: Samples
    validation: Samples
    test: Samples
    audits: dict[Split, Tensor] = field(default_factory=dict)  # [rows, audits], as biases are coded

    def with_biases(self, train: Tensor, validation: Tensor) -> "ClientData":
        return replace(
            self,
            train=self.train.with_biases(train),
            validation=self.validation.with_biases(validation),
        )


@dataclass(frozen=True)
class Shard:
    """One client's rows of a data set."""

    dataset: Dataset
    train: Array
    validation: Array
    test: Array

    @classmethod
    def of(cls, dataset: Dataset, rows: Array, splits: Array) -> "Shard":
        return cls(dataset, *(rows[splits[rows] == split] for split in Split))

    def held_out(self) -> "Shard":
        """The same rows, all for testing."""
        rows = np.sort(np.concatenate([self.train, self.validation, self.test]))
        return Shard(self.dataset, rows[:0], rows[:0], rows)

    def describe(self) -> Json:
        dataset, targets = self.dataset, self.dataset.targets
        return {
            "labels": (targets or dataset.labels).names,
            "target": {"kind": targets.kind if targets else "classes", "type": dataset.label_type},
            "biases": {name: column.names for name, column in dataset.biases.items()},
            "audits": {name: column.names for name, column in dataset.audits.items()},
            "inputs": dataset.inputs.describe(self.train),
            "sizes": [len(self.train), len(self.validation), len(self.test)],
        }

    def encode(self, schema: Schema) -> ClientData:
        dataset, fetch = self.dataset, self.dataset.inputs.encoder(schema.encoding)

        def codes(column: Column, rows: Array, names: list[str]) -> Tensor:
            return column.respelled(names).recode(rows, names)

        def coded(columns: dict[str, Column], agreed: dict[str, list[str]], rows: Array) -> Tensor:
            each = [codes(columns[name], rows, values) for name, values in agreed.items()]
            return torch.stack(each, 1) if each else torch.empty(len(rows), 0, dtype=torch.long)

        def labels(rows: Array) -> Tensor:
            if dataset.targets is None:
                return codes(dataset.labels, rows, schema.labels)
            return schema.task.encode(torch.from_numpy(dataset.targets.values[rows]))

        def samples(rows: Array) -> Samples:
            at, biases = torch.from_numpy(rows), coded(dataset.biases, schema.biases, rows)
            return Samples(lambda own: fetch(at[own]), labels(rows), biases, target=schema.task)

        parts = dict(zip(Split, (self.train, self.validation, self.test), strict=True))
        audits = {split: coded(dataset.audits, schema.audits, own) for split, own in parts.items()}
        return ClientData(samples(self.train), samples(self.validation), samples(self.test), audits)
