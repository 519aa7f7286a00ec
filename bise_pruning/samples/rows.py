"""Read a user's data set, whose rows are tuples or dicts."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from bise_pruning.errors import BiseError
from bise_pruning.graph.calling import map_inputs
from bise_pruning.progress import Progress

Value = int | str
Names = str | Sequence[str] | None

_LABELS = ("label", "labels", "y", "target")
_BIASES = ("bias", "biases", "bias_label")
_INPUTS = ("x", "input", "inputs", "image", "img", "pixel_values", "features")


class Rows(NamedTuple):
    fetch: Callable[[Tensor], Any]
    labels: Tensor  # [rows], or [rows, labels]; NaN where one is not known
    biases: list[list[Value]]  # each row's values


@dataclass(frozen=True)
class Keys:
    """Where a dict holds each part of a sample. None stands for the usual names."""

    inputs: Names = None
    label: Names = None
    bias: Names = None
    model: nn.Module | None = None  # its arguments are usual names for inputs

    def unpacker(self, row: Mapping[str, Any]) -> Callable[[Any], tuple[Any, ...]]:
        """Turns a dict like `row` into (x, label, bias, ...)."""
        has = f"The samples have the keys {list(row)}"
        labels = _given(self.label, [key for key in _LABELS if key in row])
        biases = _given(self.bias, [key for key in _BIASES if key in row])
        rest = [key for key in row if key not in labels + biases]
        arguments = [key for key in rest if key in self._arguments()]
        usual = arguments or [key for key in rest if key in _INPUTS] or rest
        inputs = _given(self.inputs, usual)
        if not labels or (self.label is None and len(labels) > 1):
            raise BiseError(f"{has}. Say which is the label: label=KEY.")
        if self.inputs is None and not arguments and len(inputs) != 1:
            raise BiseError(f"{has}. Say which the model takes: inputs=KEY, and bias=KEY.")
        if self.bias is None and not biases and set(rest) - set(inputs):
            raise BiseError(f"{has}. Say which is the bias: bias=KEY, or bias=[] for none.")

        def unpack(row: Mapping[str, Any]) -> tuple[Any, ...]:
            if missing := [key for key in inputs + labels + biases if key not in row]:
                raise ValueError(f"it lacks '{missing[0]}', and has the keys {list(row)}")
            x: Any = {key: _tensor(row[key]) for key in inputs}
            if not set(inputs) <= set(arguments):
                x = x[inputs[0]] if len(inputs) == 1 else list(x.values())
            return x, [row[key] for key in labels], *(row[key] for key in biases)

        return unpack

    def _arguments(self) -> list[str]:
        model = self.model.module if isinstance(self.model, nn.DataParallel) else self.model
        return [] if model is None else list(inspect.signature(model.forward).parameters)


def read_rows(dataset: Any, keys: Keys | None = None, progress: Progress | None = None) -> Rows:
    keys, progress = keys or Keys(), progress or Progress()
    if isinstance(dataset, DataLoader):
        raise BiseError("Pass the data set itself (loader.dataset), not its DataLoader.")
    if hasattr(dataset, "keys"):
        raise BiseError(f"Pass a data set of samples, not a {type(dataset).__name__} of columns.")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        dataset = list(dataset)
    if len(dataset) == 0:
        raise BiseError("The data set is empty.")
    unpack: Callable[[Any], tuple[Any, ...]] = _unpack_tuple
    if isinstance(first := dataset[0], Mapping):
        unpack = keys.unpacker(first)
    elif (keys.inputs, keys.label, keys.bias) != (None, None, None):
        raise BiseError("inputs, label and bias name the keys of dicts, but sample 0 is no dict.")

    labels, biases = [], []
    for index in progress.over("Reading the labels", range(len(dataset))):
        item = dataset[index]
        try:
            _, label, *values = unpack(item)
            labels.append(_numbers(label))
            biases.append([value for part in values for value in _values(part)])
        except (TypeError, ValueError, RuntimeError) as error:
            raise BiseError(f"Sample {index}: {error}.") from None
    for what, rows in ("labels", labels), ("bias values", biases):
        if len({len(row) for row in rows}) > 1:
            raise BiseError(f"The samples differ in their number of {what}.")

    def fetch(indices: Tensor) -> Any:
        inputs = [unpack(dataset[index])[0] for index in indices.tolist()]
        try:
            return map_inputs(default_collate(inputs), lambda tensor: tensor.contiguous())
        except (TypeError, RuntimeError, AttributeError) as error:
            raise BiseError(f"The inputs must be tensors of one shape: {error}") from error

    return Rows(fetch, torch.tensor(labels, dtype=torch.float64).squeeze(1), biases)


def number_biases(splits: list[Rows]) -> tuple[list[Tensor], list[list[Value]]]:
    """Each split's biases, numbered from 0 whatever the caller's codes; and each bias's values."""
    if len({len(rows.biases[0]) for rows in splits}) > 1:
        raise BiseError("The training and validation data differ in their number of biases.")
    pooled = [values for rows in splits for values in rows.biases]
    names = [
        sorted(set(column), key=lambda value: (isinstance(value, str), value))
        for column in zip(*pooled, strict=True)
    ]
    codes = [{value: code for code, value in enumerate(values)} for values in names]
    table = [[code[value] for code, value in zip(codes, row, strict=True)] for row in pooled]
    sizes = [len(rows.labels) for rows in splits]
    return list(torch.tensor(table, dtype=torch.long).split(sizes)), names


def _given(names: Names, usual: list[str]) -> list[str]:
    return usual if names is None else [names] if isinstance(names, str) else list(names)


def _unpack_tuple(item: Any) -> tuple[Any, ...]:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise ValueError("it is not a tuple of (x, label, bias), nor a dict")
    return tuple(item)


def _tensor(value: Any) -> Any:
    """Collating would turn lists of numbers inside out."""
    return torch.tensor(value) if isinstance(value, list) else value


def _numbers(label: Any) -> list[float]:
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, list | tuple) and label:
        return [number for item in label for number in _numbers(item)]
    if label is None or isinstance(label, int | float):
        return [math.nan if label is None else label]
    raise ValueError(f"labels must be numbers, and classes whole numbers, not {label!r}")


def _values(part: Any) -> list[Value]:
    part = part.tolist() if hasattr(part, "tolist") else part
    if isinstance(part, list | tuple):
        return [value for item in part for value in _values(item)]
    if isinstance(part, str):
        return [part]
    if isinstance(part, int | float) and float(part).is_integer():
        return [int(part)]
    raise ValueError(f"bias values must be whole numbers or text, not {part!r}")
