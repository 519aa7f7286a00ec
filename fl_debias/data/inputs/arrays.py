"""A user's .npz file: inputs and labels, and optionally biases, clients and splits."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Fetch
from fl_debias.data.inputs.aggregates import moments, standardisation
from fl_debias.data.tables.table import Table

MAX_BYTES = 16 << 30
INPUT_NAMES = ("x", "inputs", "images", "features", "data")


@dataclass(frozen=True)
class Numbers:
    """[rows, features], or images as [rows, channels, height, width]."""

    values: Array

    def describe(self, rows: Array) -> Json:
        _, *shape = self.values.shape
        channels = [moments(self.values[rows, channel].ravel()) for channel in range(shape[0])]
        return {"kind": "array", "shape": shape, "moments": channels}

    def encoder(self, encoding: Json) -> Fetch:
        spread = (-1, *[1] * (self.values.ndim - 2))
        mean, deviation = (np.reshape(encoding[key], spread) for key in ("mean", "deviation"))

        def fetch(rows: Tensor) -> Tensor:
            return torch.from_numpy((self.values[rows.numpy()] - mean) / deviation).float()

        return fetch


def array_encoding(shape: list[int], clients: list[Json]) -> Json:
    per_channel = zip(*(client["moments"] for client in clients), strict=True)
    _, mean, deviation = zip(*map(standardisation, per_channel), strict=True)
    kind = "image" if len(shape) == 3 else "vector"
    return {"kind": kind, "shape": shape, "mean": list(mean), "deviation": list(deviation)}


def read_npz(path: Path) -> tuple[Numbers, Table]:
    """The inputs, and every array with one value for each row, as a table's columns."""
    arrays = _merge_splits(_load(path))
    name = next((name for name in INPUT_NAMES if name in arrays), None)
    if name is None:
        raise UserError(f"{path} has no array named x; it has {', '.join(arrays) or 'none'}.")
    x = arrays.pop(name)
    numbers = as_numbers(x, f"{path}: {name}")
    columns = {}
    for key, values in arrays.items():
        if values.ndim and values.size == len(values):
            if len(values) == len(x):
                columns[key] = values.ravel().astype(str).tolist()
            elif key in ("y", "label", "labels"):
                raise UserError(f"{path}: {name} has {len(x)} rows, but {key} has {len(values)}.")
    return numbers, Table.of(path, columns.items(), range(len(x)), "row")


def as_numbers(x: Array, what: str) -> Numbers:
    if x.dtype.kind not in "biuf" or not 2 <= x.ndim <= 4 or x.size == 0:
        raise UserError(f"{what} must be rows of numbers or images, not {x.dtype} {x.shape}.")
    if x.dtype.kind == "f" and not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
        raise UserError(f"{what}, row {finite.argmin()}, holds NaN or infinity.")
    if x.ndim == 3:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
        x = x.transpose(0, 3, 1, 2)
    return Numbers(x)


def _load(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise UserError(f"{path} holds more than the limit of {MAX_BYTES >> 30} GiB.")
        with np.load(path, allow_pickle=False) as file:
            return {name.casefold(): np.asarray(file[name]) for name in file.files}
    except (OSError, ValueError, zipfile.BadZipFile, MemoryError) as error:
        hint = " Save text with .astype(str): pickles are never read." * ("pickle" in str(error))
        raise UserError(f"Cannot read {path}: {error}.{hint}") from error


def _merge_splits(arrays: dict[str, Array]) -> dict[str, Array]:
    """x_train, y_train, x_test, ... become x, y and split."""
    splits = [split for split in ("train", "val", "test") if f"x_{split}" in arrays]
    if not splits:
        return arrays
    stems = {name.rpartition("_")[0] for name in arrays if name.endswith(f"_{splits[0]}")}
    try:
        merged = {
            stem: np.concatenate([arrays[f"{stem}_{s}"] for s in splits]) for stem in sorted(stems)
        }
    except (KeyError, ValueError) as error:
        raise UserError(f"The arrays of the splits {splits} do not match: {error}.") from error
    return merged | {"split": np.repeat(splits, [len(arrays[f"x_{s}"]) for s in splits])}
