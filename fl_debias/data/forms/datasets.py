"""A user's torch Datasets, from a function that the settings name, or from memory."""

import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from fl_debias.base import seeds
from fl_debias.base.errors import UserError
from fl_debias.base.imports import import_attribute
from fl_debias.base.settings import Flat
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array
from fl_debias.data.forms.arrays import INPUT_NAMES, as_array, columns_of, looks_of, usual_roles
from fl_debias.data.forms.base import ROLES, Columns, Form, Rows, as_values, bare_table
from fl_debias.data.forms.table import LIST_FILE, is_table, table_of, write_list
from fl_debias.data.images.sets import DEFAULT_SIZE
from fl_debias.data.inputs.given import Given, agree_given, as_input, is_image
from fl_debias.data.own.classes import class_name, require_same_classes
from fl_debias.data.partition.file import PARTITION_FILE
from fl_debias.data.partition.repeats import unless_common
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.read import LABELS

BY_KEY = "key"  # data.client, where a dict's keys name the clients
INPUTS_FILE = "inputs.npy"


@dataclass(frozen=True)
class _Items:
    """A Dataset whose items, be they tuples, dicts or bare inputs, begin with the input."""

    part: Any

    def __len__(self) -> int:
        return len(self.part)

    def __getitem__(self, index: int) -> Sequence[Any]:
        item = self.part[index]
        if isinstance(item, Mapping):
            name = next((key for key in item if str(key).casefold() in INPUT_NAMES), None)
            return item.get(name), {key: value for key, value in item.items() if key != name}
        is_bare = not isinstance(item, tuple | list) or isinstance(item[0], int | float)
        return (item,) if is_bare else item


class Datasets(Form):
    """Every item is read at the start, for its label, and again whenever its input is needed."""

    preset, settings, has_images = "own-images", ROLES, True

    def claims(self, source: Any, data: DataSettings) -> bool:
        if isinstance(source, list) and source and isinstance(source[0], Mapping):
            return any(np.ndim(value) for value in source[0].values())
        return ":" in data.name or not (isinstance(source, Path) or is_table(source))

    def open(self, source: Any, data: DataSettings, encoding: Json | None = None) -> Rows:
        if encoding:
            return _to_predict(source, data, encoding)
        if isinstance(source, Path) and (source / PARTITION_FILE).exists():
            x = np.load(source / INPUTS_FILE, mmap_mode="r", allow_pickle=False)
            return Rows(table_of(source / LIST_FILE, data), lambda *_: Given([x[:, None]]))
        parts = _parts(source, data)
        if data.client == BY_KEY and None in parts:
            raise UserError(
                "A single Dataset names no clients: leave out data.client, or give a dict."
            )
        given = Given([_Items(part) for part in parts.values()])
        arrays, looks, is_plain = _read_items(parts, data)
        if data.parsing.class_names and "label" in arrays and arrays["label"].dtype.kind in "iu":
            require_same_classes(parts)
        if None not in parts:
            arrays[BY_KEY] = np.repeat(list(parts), [len(part) for part in parts.values()])
        table, roles = columns_of(Path("the Dataset"), arrays, len(given), data)
        label = next((name for name in LABELS if name in arrays), None)
        if label and arrays[label].size == len(given) and arrays[label].dtype.kind != "f":
            roles["task"] = data.task or "classes"
            names = np.unique(arrays[label]).tolist() if arrays[label].dtype.kind == "U" else []
            roles["not_missing"] = data.not_missing + as_values(label, names)
        usual = usual_roles(table, data)
        if data.parsing.groups_people and "group" in usual:
            roles["group"] = usual["group"]
        if "bias" in usual and not data.is_whole:
            table.notes.append("Warning: the items hold a bias that data.bias does not name.")
        usual |= {} if None in parts else {"client": BY_KEY}
        found = {f"data.{key}": value for key, value in usual.items()} | _found(given, is_plain)
        return Rows(
            table, lambda *_: given, roles, lambda: found, copies=lambda _: unless_common(looks)
        )

    def agree(self, descriptions: Mapping[str, Json], data: DataSettings) -> Json:
        return agree_given(descriptions)

    def write(self, inputs: Any, rows: Array, columns: Columns, folder: Path) -> None:
        first = inputs[0].numpy()
        shape = len(rows), *first.shape
        stored = np.lib.format.open_memmap(folder / INPUTS_FILE, "w+", first.dtype, shape)
        for position, row in enumerate(rows.tolist()):
            stored[position] = inputs[row].numpy()
        stored.flush()
        write_list(columns, folder)


def _found(given: Given, is_plain: bool) -> Flat:
    x, some = given[0], range(min(len(given), 16))
    found: Flat = {
        "preset": "own-images" if is_image(x.shape, not x.is_floating_point()) else "own-table"
    }
    is_steady = is_plain and all(torch.equal(given[row], given[row]) for row in some)
    if is_steady and x.ndim in (3, 4) and len(x) in (1, 3):  # a pretrained model can read them
        found["data.image_size"] = int(np.clip(max(x.shape[-2:]), 8, DEFAULT_SIZE))
    return found


def _to_predict(source: Any, data: DataSettings, encoding: Json) -> Rows:
    if isinstance(source, Path) or (is_table(source) and not isinstance(source, list)):
        raise UserError(
            "This run's Dataset prepared its inputs. Predict on such inputs, in Python."
        )
    items, table = _Items(source), bare_table(len(source))
    if encoding.get("bytes") is False and "int" in str(getattr(items[0][0], "dtype", "")):
        raise UserError("This model was not trained on bytes. Scale the pixels as its Dataset did.")
    if isinstance(source[0], Mapping):
        table = columns_of(table.path, _read_items({None: source}, data)[0], len(source), data)[0]
    return Rows(table, lambda *_: Given([items], encoding))


def _parts(source: Any, data: DataSettings) -> dict[str | None, Any]:
    """By client. One Dataset alone is under None."""
    if ":" not in data.name and isinstance(source, Path):
        raise UserError(f"To read Datasets from {source}, set data.name=module:function.")
    found = _call(data) if ":" in data.name else source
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
    if data.own_client and data.own_client in parts:
        return {None: parts[data.own_client]}
    if len(parts) > 1 and not data.is_whole:
        raise UserError(f"{data.name} gives several Datasets, and none under this site's name.")
    return parts


def _read_items(
    parts: Mapping[str | None, Any], data: DataSettings
) -> tuple[dict[str, Array], list[bytes | None], bool]:
    """All but the inputs, by name; what each image looks like; and if all lie from 0 to 1."""
    rows, looks, first, is_plain = [], [], None, True
    with _repeatable():
        for client, part in parts.items():
            for index in range(len(part)):
                where = f"Item {index}" + (f" of client '{client}'" if client else "")
                try:
                    x, *others = _Items(part)[index]
                except Exception as error:
                    raise UserError(f"{where} cannot be read: {error!r}") from error
                if not others:
                    raise UserError(
                        f"{where} must be (x, label) or (x, label, bias), not {x!r:.60}."
                    )
                x, fields = as_input(x, where), _fields(others, data)
                if data.parsing.class_names and "label" in fields:
                    fields["label"] = class_name(part, index, fields["label"])
                form = list(x.shape), x.dtype, {name: [*v.shape] for name, v in fields.items()}
                if form != (first := first or form):
                    raise UserError(
                        f"{where} differs from the first in its shape, type or further values: "
                        f"{form}, not {first}. Resize or pad the inputs in the Dataset."
                    )
                rows.append(fields)
                looks.append(looks_of(x.numpy()) if x.ndim > 2 else None)
                is_plain &= x.is_floating_point() and bool(0 <= x.min() <= x.max() <= 1)
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}, looks, is_plain


def _fields(others: Sequence[Any], data: DataSettings) -> dict[str, Array]:
    """After its label, a tuple holds the biases, then what is audited, and last the group."""
    if isinstance(others[0], Mapping):
        return {str(key).casefold(): as_array(value) for key, value in others[0].items()}
    values = [value for other in others[1:] for value in as_array(other).ravel()]
    is_group = data.group and data.group.casefold() != "none"
    named = [
        *(name for name in data.audit if name not in data.bias),
        *[data.group] * bool(is_group),
    ]
    if (count := len(values) - len(named)) < len(data.bias):
        raise UserError(
            f"data.bias, data.audit and data.group name {len(data.bias) + len(named)} values, but "
            f"the items hold {len(values)} after their label."
        )
    unnamed = ["bias", *(f"bias {at + 1}" for at in range(1, count))][len(data.bias) : count]
    label = "label" if "," in (data.label or ",") else str(data.label)
    names = [label, *data.bias, *unnamed, *map(str, named)]
    return dict(zip(names, map(as_array, [others[0], *values]), strict=True))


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
