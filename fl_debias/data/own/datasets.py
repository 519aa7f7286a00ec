"""A user's torch Datasets, from a function that the settings name, or from memory."""

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from fl_debias.base import seeds
from fl_debias.base.errors import UserError
from fl_debias.base.imports import import_attribute
from fl_debias.data.dataset import Column, Dataset
from fl_debias.data.inputs.given import Given, as_input
from fl_debias.data.own.roles import MAX_BIAS_VALUES
from fl_debias.data.settings import DataSettings

BY_KEY = "key"  # data.client, where a dict's keys name the clients


def load_datasets(data: DataSettings) -> dict[str | None, Any]:
    """By client. One Dataset alone is under None."""
    if data.name == "datasets" and data.path:
        raise UserError(f"To read Datasets from {data.path}, set data.name=module:function.")
    found = _call(data) if ":" in data.name else data.held("data")
    parts: dict[str | None, Any] = {}
    for key, part in found.items() if isinstance(found, Mapping) else [(None, found)]:
        what = "The data" if key is None else f"The data of client '{key}'"
        if isinstance(part, DataLoader):
            raise UserError(f"{what} is a DataLoader. Give its Dataset, loader.dataset.")
        if isinstance(part, IterableDataset):
            with _repeatable():
                part = list(part)
        is_indexed = hasattr(part, "__getitem__") and hasattr(part, "__len__")
        if not is_indexed or hasattr(part, "shape") or isinstance(part, str | tuple | Mapping):
            raise UserError(f"{what} must be a torch Dataset, not a {type(part).__name__}.")
        if len(part) == 0:
            raise UserError(f"{what} is empty.")
        parts[None if key is None else str(key)] = part
    if not parts:
        raise UserError("The dict of Datasets is empty.")
    if {"train", "test"} <= {str(key).casefold() for key in parts}:
        raise UserError("The keys of a dict of Datasets name clients, not train and test.")
    return parts


def read_item(part: Any, index: int, client: str | None) -> tuple[torch.Tensor, list[str]]:
    """The input, and the names of the label and of each bias value."""
    where = f"Item {index}" + (f" of client '{client}'" if client else "")
    try:
        item = part[index]
    except Exception as error:
        raise UserError(f"{where} cannot be read: {error!r}") from error
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise UserError(f"{where} must be (x, label) or (x, label, bias), not {item!r:.60}.")
    label, *biases = (_names(part) for part in item[1:])
    names = [*label, *(name for bias in biases for name in bias)]
    if len(label) != 1 or "" in names:
        raise UserError(
            f"{where}: a label or bias must be one whole number or string, not {item[1:]!r:.80}."
        )
    return as_input(item[0], where), names


def datasets(data: DataSettings, rng: np.random.Generator) -> Dataset:
    """Every item is read once, for its label. Its input is fetched again whenever it is needed."""
    parts = load_datasets(data)
    if data.own_client and data.own_client in parts:
        parts = {None: parts[data.own_client]}
    elif len(parts) > 1 and not data.is_whole:
        raise UserError(f"{data.name} gives several Datasets, and none under this site's name.")
    if data.client and None in parts:
        raise UserError("A single Dataset names no clients: leave out data.client, or give a dict.")
    rows, first = [], None
    with _repeatable():
        for client, part in parts.items():
            for index in range(len(part)):
                x, names = read_item(part, index, client)
                first = first or (list(x.shape), x.dtype, len(names) - 1)
                if (form := (list(x.shape), x.dtype, len(names) - 1)) != first:
                    raise UserError(
                        f"Item {index}{f' of client {client!r}' * bool(client)} differs from the "
                        f"first in its shape, type or number of biases: {form}, not {first}. "
                        "Resize or pad the inputs in the Dataset."
                    )
                rows.append(names)
    labels, *biases = map(Column.of, zip(*rows, strict=True))
    if len(biases) < len(data.bias):
        raise UserError(f"data.bias names {len(data.bias)}, but the items hold {len(biases)}.")
    named, notes = dict(zip(data.bias, biases, strict=False)), []
    if any(len(column.names) > MAX_BIAS_VALUES for column in named.values()):
        raise UserError(f"A bias may take {MAX_BIAS_VALUES} values. Cut it into bands first.")
    if len(biases) > len(named):
        notes.append("Warning: the items hold a bias that is not used. Name it in data.bias.")
    sizes = [len(part) for part in parts.values()]
    clients = Column.of(parts).taken(np.repeat(range(len(parts)), sizes)) if data.client else None
    return Dataset(Given(list(parts.values())), labels, named, None, clients, notes)


def _call(data: DataSettings) -> Any:
    function = import_attribute(data.name)
    # At a site the server chooses the name, and shutil:rmtree would get the site's data folder.
    if str(getattr(function, "__module__", "")).partition(".")[0] in sys.stdlib_module_names:
        raise UserError(f"data.name={data.name} is part of Python. Name a function of your own.")
    try:
        with _repeatable():
            return function(data.path)
    except Exception as error:
        raise UserError(
            f"data.name={data.name} must take data.path and return a Dataset, or a dict of them. "
            f"It raised {error!r}"
        ) from error


@contextmanager
def _repeatable() -> Iterator[None]:
    """Each worker makes the data anew, and all must draw the same, as in random_split."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with seeds.seeded(0, "datasets"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _names(value: Any) -> list[str]:
    """Empty for a value that is neither text nor a whole number."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [name for part in value for name in _names(part)]
    if isinstance(value, int | float):
        return [str(int(value)) if value % 1 == 0 else ""]
    return [value if isinstance(value, str) else ""]
