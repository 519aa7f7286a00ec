"""A user's own data: a table, a list of images or texts, class folders, or arrays."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Column, Dataset, RawInputs
from fl_debias.data.inputs.arrays import read_npz
from fl_debias.data.inputs.images import UnreadableImage, class_folders, image_files
from fl_debias.data.inputs.tabular import read_features
from fl_debias.data.inputs.text import Texts
from fl_debias.data.partition.file import read_splits
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import cells
from fl_debias.data.tables.delimited import Table, read_csv
from fl_debias.data.tables.parquet import read_parquet

DEFAULT_IMAGE_SIZE = 64
MAX_BIAS_VALUES = 200


def read_table(path: Path, data: DataSettings, expected: Sequence[str] = ()) -> Table:
    """CSV or Parquet. The last one is remembered, since its kind is found before it is used."""
    names = tuple(name for name in expected or (data.label, *data.bias) if name)
    return _read_table(path, names, data.encoding, path.exists() and path.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _read_table(
    path: Path, expected: tuple[str, ...], encoding: str | None, modified: int
) -> Table:
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise UserError(f"{path} is a spreadsheet. Save it as CSV.")
    is_parquet = path.suffix.lower() in (".parquet", ".pq")
    return read_parquet(path) if is_parquet else read_csv(path, expected, encoding)


def manifest_or(path: Path) -> Path:
    """A folder with a metadata.csv, such as Waterbirds, stands for that file."""
    return path / "metadata.csv" if (path / "metadata.csv").is_file() else path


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


def listed(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    """Every form that has a row for each sample."""
    if settings.label is None:
        raise UserError("Set data.label to the column to predict.")
    inputs: RawInputs
    if settings.name == "arrays":
        inputs, table = read_npz(arrays_or(_path(settings)))
    else:
        table = read_table(manifest_or(_path(settings)), settings)
    roles = [
        table.header(name) for name in (settings.label, settings.split, *settings.bias) if name
    ]
    if len(set(roles)) < len(roles) or table.find(settings.client or "") in roles[:1]:
        raise UserError("data.label, data.split and data.bias must name different columns.")

    labels = cells.categories(table[settings.label])
    usable = np.array([label != cells.MISSING for label in labels])
    notes = list(table.notes)
    if unlabelled := int((~usable).sum()):
        first = table.lines[int(usable.argmin())]
        notes.append(
            f"{unlabelled:,} rows have no label and are left out, from {table.unit} {first}."
        )
    _require_classes(table, settings.label, labels, settings.is_whole)

    if settings.name == "image-list":
        size = settings.image_size or DEFAULT_IMAGE_SIZE
        inputs = listed_images(table, _named(settings.image, "image"), size, settings.cache)
    elif settings.name == "text":
        inputs = Texts(table[_named(settings.text, "text")], settings.tokenizer)
        if empty := inputs.texts.count(""):
            notes.append(f"{empty:,} texts are empty; they are kept.")
    elif settings.name == "table":
        hidden = [settings.label, settings.client, settings.split, *settings.ignore]
        hidden += [] if settings.bias_as_feature else settings.bias
        never = {table.header(name) for name in hidden if name}
        inputs, remarks = read_features(
            table, [h for h in table.columns if h not in never], settings
        )
        notes += remarks

    biases = {name: _bias(table, name, notes) for name in settings.bias}
    return Dataset(
        inputs,
        Column.of(labels, without=cells.MISSING),
        biases,
        read_splits(table, settings.split) if settings.split else None,
        _clients(table, settings.client) if settings.client else None,
        notes,
    )


def listed_images(table: Table, column: str, size: int, cache: Path | None) -> RawInputs:
    paths = image_paths(table, column)
    try:
        return image_files(paths, size, cache)
    except UnreadableImage as error:
        raise table.error(paths.index(error.path), str(error)) from error


def image_paths(table: Table, column: str) -> list[Path]:
    """Relative to the list's own folder, or to an images folder beside it."""
    names = [cell.replace("\\", "/") for cell in table[column]]
    roots = table.path.parent, table.path.parent / "images"
    root = next((root for root in roots if (root / names[0]).exists()), roots[0])
    return [root / name for name in names]


def _path(settings: DataSettings) -> Path:
    if settings.path is None:
        raise UserError(f"data.name={settings.name} needs data.path.")
    return settings.path


def _named(column: str | None, role: str) -> str:
    if column is None:
        raise UserError(f"Set data.{role} to the column that holds each row's {role}.")
    return column


def _require_classes(table: Table, column: str, labels: list[str], is_whole: bool) -> None:
    counts = Counter(label for label in labels if label != cells.MISSING)
    if len(counts) < 1 + is_whole:
        raise UserError(f"{table.path}: the label {column} takes fewer than two values.")
    if len(counts) > max(20, counts.total() / 2):
        raise UserError(
            f"{table.path}: the label {column} takes {len(counts):,} values: too many for classes."
        )
    for label, count in counts.items():
        if count == 1 and is_whole:
            raise table.error(
                labels.index(label), f"the class '{label}' of {column} is seen only once."
            )


def _bias(table: Table, name: str, notes: list[str]) -> Column:
    values = cells.categories(table[name])
    column = Column.of(values)
    if len(column.names) > MAX_BIAS_VALUES:
        raise UserError(
            f"{table.path}: the bias {name} takes {len(column.names):,} values; the limit is "
            f"{MAX_BIAS_VALUES}. Group them into bands."
        )
    if gaps := values.count(cells.MISSING):
        notes.append(
            f"The bias '{name}' has {gaps:,} missing cells, which form a group of their own."
        )
    return column


def _clients(table: Table, name: str) -> Column:
    if "" in table[name]:
        raise table.error(table[name].index(""), f"the client, {name}, is empty.")
    return Column.of(table[name])
