"""A user's own data: a table, a list of images or texts, class folders, or arrays."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Dataset, RawInputs
from fl_debias.data.inputs.arrays import read_npz
from fl_debias.data.inputs.folders import class_folders, subfolders
from fl_debias.data.inputs.images import UnreadableImage, image_files, image_notes
from fl_debias.data.inputs.text import Texts
from fl_debias.data.own import roles
from fl_debias.data.own.features import names_people, read_features
from fl_debias.data.partition.file import read_splits
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import sheets, typed
from fl_debias.data.tables.cells import Cells
from fl_debias.data.tables.delimited import read_csv
from fl_debias.data.tables.table import Table, header_key

DEFAULT_IMAGE_SIZE = 64
LABELS = ("label", "labels", "y", "target", "class")


def source_table(data: DataSettings) -> Table:
    """The table that the settings name, in a file or in memory."""
    if data.in_memory and not data.path:  # with bise.data_path, it has both
        if not typed.is_frame(frame := data.held("data")):
            raise UserError(f"This run's data is a DataFrame, not a {type(frame).__name__}.")
        return typed.from_frame(frame)
    if data.name == "arrays":
        return read_npz(arrays_or(_path(data)))[1]
    is_usual = header_key(data.label or LABELS[0]) in LABELS  # asked alike before and once found
    expected = [*(LABELS if is_usual else [str(data.label)]), *data.bias]
    return read_table(manifest_or(_path(data)), data, expected)


def read_table(path: Path, data: DataSettings, expected: Sequence[str]) -> Table:
    """The last one is remembered, since its kind is found before it is used."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    how = data.encoding, data.sheet, data.rules
    return _read_table(path, how, tuple(expected), (path.stat().st_mtime_ns, path.stat().st_size))


@lru_cache(maxsize=1)
def _read_table(
    path: Path, how: tuple[Any, ...], expected: tuple[str, ...], version: object
) -> Table:
    data = DataSettings(encoding=how[0], sheet=how[1], rules=how[2])
    if path.suffix.lower() in sheets.SUFFIXES:
        return sheets.read_sheet(path, expected, data.sheet)
    if path.suffix.lower() in (".parquet", ".pq"):
        return typed.read_parquet(path, data)
    return read_csv(path, expected, data)


def manifest_or(path: Path) -> Path:
    """A folder stands for its metadata.csv (Waterbirds) or metadata_NAME.csv (SubpopBench)."""
    lists = [*path.glob("metadata.csv")] or [*path.glob("metadata_*.csv")]
    return lists[0] if len(lists) == 1 else path


def arrays_or(path: Path) -> Path:
    return path / "data.npz" if path.is_dir() else path


def image_folders(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    path = _path(settings)
    if not path.is_dir():
        raise UserError(f"There is no folder {path}.")
    dataset = class_folders(path, settings.image_size or DEFAULT_IMAGE_SIZE, settings)
    for name, count in zip(dataset.labels.names, np.bincount(dataset.labels.codes), strict=True):
        if count == 1 and settings.is_whole:
            raise UserError(f"{path}: the class '{name}' has only one image.")
    return dataset


def listed(data: DataSettings, rng: np.random.Generator) -> Dataset:
    """Every form that has a row for each sample."""
    if data.label is None:
        raise UserError("Set data.label to the column to predict.")
    inputs: RawInputs
    if data.name == "arrays":
        inputs, table = read_npz(arrays_or(_path(data)))
    else:
        table = source_table(data)
    _require_distinct_roles(table, data)
    notes = list(table.notes)
    labels = roles.read_labels(table, data.label, data, notes)

    if data.name == "image-list":
        size, column = data.image_size or DEFAULT_IMAGE_SIZE, _named(data.image, "image")
        inputs = listed_images(table, column, size, data.cache, data)
        notes += image_notes(image_paths(table, column), data)
    elif data.name == "text":
        inputs = Texts(table[_named(data.text, "text")], data.tokenizer, data.rules)
        if empty := inputs.texts.count(""):
            notes.append(f"{empty:,} texts are empty; they are kept.")
    elif data.name == "table":
        inputs = read_features(table, feature_headers(table, data), data, notes)

    biases = {name: roles.read_bias(table, name, data, notes) for name in data.bias}
    clients = groups = None
    if data.client:
        clients = roles.read_clients(Cells(table, data.client, data), labels.codes >= 0, notes)
    if data.group:
        groups = roles.read_groups(Cells(table, data.group, data), notes)
    elif not data.split:
        notes += _on_repeats(table, data)
    splits = read_splits(table, data.split) if data.split else None
    return Dataset(inputs, labels, biases, splits, clients, list(dict.fromkeys(notes)), groups)


def feature_headers(table: Table, data: DataSettings) -> list[str]:
    hidden = [data.label, data.client, data.split, data.group, *data.ignore]
    hidden += [] if data.bias_as_feature else data.bias
    never = {table.header(name) for name in hidden if name}
    return [header for header in table.columns if header not in never]


def listed_images(
    table: Table, column: str, size: int, cache: Path | None, data: DataSettings
) -> RawInputs:
    paths = image_paths(table, column)
    try:
        return image_files(paths, size, cache, data.pixel_range)
    except UnreadableImage as error:
        raise table.error(paths.index(error.path), str(error)) from error


def image_paths(table: Table, column: str) -> list[Path]:
    """Relative to the list's own folder, or to the one folder beside the list that has them."""
    names, home = [cell.replace("\\", "/") for cell in table[column]], table.path.parent
    first = next(filter(None, names), "")
    roots = [root for root in (home, home / "images") if (root / first).exists()][:1]
    roots = roots or [root for root in subfolders(home) if (root / first).exists()] or [home]
    if len(roots) > 1:
        raise UserError(
            f"{table.path}: {first} is in both {roots[0].name} and {roots[1].name}. "
            "Begin the listed paths with the folder that you mean."
        )
    return [roots[0] / name for name in names]


def _path(settings: DataSettings) -> Path:
    if settings.path is None:
        raise UserError(f"data.name={settings.name} needs data.path.")
    return settings.path


def _named(column: str | None, role: str) -> str:
    if column is None:
        raise UserError(f"Set data.{role} to the column that holds each row's {role}.")
    return column


def _require_distinct_roles(table: Table, data: DataSettings) -> None:
    headers = [table.header(name) for name in (data.label, data.split, *data.bias) if name]
    others = [table.header(name) for name in (data.client, data.group) if name]
    if len(set(headers)) < len(headers) or headers[0] in others:
        raise UserError("data.label, data.split and data.bias must name different columns.")
    for header in (*headers, *others):
        if table.find(f"{header} (2)"):
            raise UserError(f"{table.path} has two columns named '{header}'.")
    for entry in (*data.missing, *data.not_missing) if data.is_whole else ():
        if name := entry.rpartition(":")[0]:
            table.header(name)


def _on_repeats(table: Table, data: DataSettings) -> list[str]:
    taken = {
        table.find(n) for n in (data.label, data.client, data.image, data.text, *data.bias) if n
    }
    for header in table.columns:
        has_fractions = any(re.fullmatch(r"-?\d+[.,]\d*[1-9]", c) for c in table.sample(header)[:9])
        if (
            header not in taken
            and not has_fractions
            and names_people(cells := Cells(table, header, data))
        ):
            return [
                f"Warning: {len(table):,} rows share {int((~cells.missing).sum()):,} values of "
                f"'{header}', so one person's rows may be in both training and test. To keep "
                f"them together, set data.group={header}."
            ]
    return []
