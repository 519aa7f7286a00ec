"""Work out what a user's data is, and the settings that suit it, from data.path alone."""

import math
import re
import statistics
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Split
from fl_debias.data.inputs.arrays import read_npz
from fl_debias.data.inputs.folders import images_in
from fl_debias.data.inputs.given import given_encoding
from fl_debias.data.inputs.images import SUFFIXES, longer_side, pixel_range, some_of
from fl_debias.data.inputs.text import UNSPACED
from fl_debias.data.own import forms
from fl_debias.data.own.datasets import BY_KEY, load_datasets, read_item
from fl_debias.data.own.forms import DEFAULT_IMAGE_SIZE, LABELS, image_paths
from fl_debias.data.own.roles import even_bands, read_clients
from fl_debias.data.partition.file import read_splits
from fl_debias.data.partition.splits import parse_split
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import MARKERS, Cells
from fl_debias.data.tables.table import Table, header_key
from fl_debias.data.tables.typed import is_frame

_SPLITS = ("split", "set", "subset", "partition", "fold", "usage")
_TEXTS = ("text", "sentence", "comment", "comment_text", "review", "content", "message", "tweet")
Found = dict[str, Any]


def recognise(settings: DataSettings, name: str | None) -> tuple[str, Found]:
    """The preset to start from, and the settings that follow from the data."""
    if ":" in settings.name:
        return _datasets(settings)
    if settings.path:
        return _files(settings, settings.path, name)
    # The mark is unique, so that nothing cached for one object is taken for another's.
    mark = f"{type(settings.held('data')).__name__} {uuid.uuid4().hex[:8]}"
    settings = settings.model_copy(update={"in_memory": mark})
    is_table = is_frame(settings.held("data"))
    if name and (name == "datasets") == is_table:
        raise UserError(f"data.name={name} does not suit the data that was passed as data=.")
    preset, found = _table(settings, name) if is_table else _datasets(settings)
    return preset, found | {"data.in_memory": mark}


def _files(settings: DataSettings, path: Path, name: str | None) -> tuple[str, Found]:
    if not path.exists():
        raise UserError(f"There is no {path}. Set data.path to your file or folder.")
    if (path if name == "image-folders" else forms.manifest_or(path)).is_dir():
        files = images_in(path)
        if not files:
            raise UserError(f"{path} holds no images. If it is a benchmark, set data.name too.")
        return "own-images", {"data.name": "image-folders"} | _image_settings(files, settings)
    if path.suffix.lower() != ".npz":
        return _table(settings, name)
    inputs, table = read_npz(path)
    found: Found = {"data.name": "arrays", "data.client": table.find("client", "clients", "site")}
    found |= {"data.bias": table.find("bias", "biases"), **_roles(table, settings)}
    found |= _bands(table, settings, found)
    if inputs.values.ndim == 4:
        return "own-images", found | _image_recipe(len(table))
    return "own-table", found | _table_recipe(len(table))


def _datasets(settings: DataSettings) -> tuple[str, Found]:
    parts = load_datasets(settings)
    client, rows = next(iter(parts)), sum(map(len, parts.values()))
    x, (_, *biases) = read_item(parts[client], 0, client)
    found = {
        "data.name": settings.name if ":" in settings.name else "datasets",
        "data.bias": ["bias", *(f"bias {n + 1}" for n in range(1, len(biases)))][: len(biases)],
        "data.client": None if client is None else BY_KEY,
    }
    if given_encoding(list(x.shape), not x.is_floating_point())["kind"] == "image":
        return "own-images", found | _image_recipe(rows)
    return "own-table", found | _table_recipe(rows)


def _table(settings: DataSettings, name: str | None) -> tuple[str, Found]:
    table = forms.source_table(settings)
    found: Found = dict(_roles(table, settings))
    taken = [*found.values(), settings.client, settings.group, *settings.bias, *settings.ignore]
    never = {table.find(column) for column in taken if column}
    free = [header for header in table.columns if header not in never]
    is_benchmark = table.find("y") and table.find("split")  # Waterbirds, or SubpopBench
    may_list = name in (None, "image-list") and not settings.text
    if may_list and (image := settings.image or _image_column(table, free)):
        bias = table.find("place", "a") if is_benchmark else None
        bias = bias if bias and len(table.columns[bias].unique()) > 1 else None
        found |= {"data.name": "image-list", "data.image": image, "data.bias": bias}
        found |= _bands(table, settings, found)
        return "own-images", found | _image_settings(image_paths(table, image), settings)
    if may_list and set(table.columns) == {"id", "filename", "split", "y", "a"}:
        raise UserError(
            f"{table.path} is a SubpopBench list that holds no inputs, only their numbers in "
            "another file. Add the texts as a column, or use data.name=civilcomments."
        )
    found |= _bands(table, settings, found) | _table_recipe(len(table))
    if name in (None, "text") and (text := settings.text or _text_column(table, free)):
        return "own-text", found | {"data.name": "text", "data.text": text}
    return "own-table", found | {"data.name": name or "table", "data.columns": list(table.columns)}


def _bands(table: Table, settings: DataSettings, found: Found) -> Found:
    """Edges are settled here and recorded, from rows that are not known to be for testing."""
    if not settings.bias and found.get("data.bias"):
        settings = settings.model_copy(update={"bias": [found["data.bias"]]})
    if settings.bands or not settings.bias:
        return {}
    rows = np.ones(len(table), bool)
    if found["data.split"]:
        rows &= read_splits(table, found["data.split"]) == Split.TRAIN
    if settings.holdout and (column := settings.client or found.get("data.client")):
        clients = read_clients(Cells(table, column, settings), np.zeros(len(table), bool), [])
        rows &= ~np.isin(clients.names, settings.holdout)[clients.codes]
    return {"data.bands": even_bands(table, settings, rows)}


def _roles(table: Table, settings: DataSettings) -> Mapping[str, str | None]:
    label = settings.label or table.find(*LABELS)
    if label is None:
        raise UserError(
            f"Set data.label to the column to predict: {', '.join(list(table.columns)[:30])}."
        )
    return {"data.label": label, "data.split": settings.split or split_column(table, label)}


def split_column(table: Table, label: str) -> str | None:
    for header in table.columns:
        if not any(parse_split(cell) is not None for cell in set(table.sample(header))):
            continue
        values = table.columns[header].unique()[:20].to_pylist()
        share = sum(parse_split(value) is not None for value in values) / len(values)
        is_worded = share == 1 and {"train", "training"} & {value.casefold() for value in values}
        # A column called split is one, so that a typo in it is reported and not learnt from.
        is_named = header_key(header) == "split" and share >= 0.5
        is_coded = header_key(header) in _SPLITS and share == 1 and len(values) > 1
        if header != table.find(label) and (is_worded or is_named or is_coded):
            return header
    return None


def _image_column(table: Table, headers: Sequence[str]) -> str | None:
    def names_images(header: str) -> bool:
        sample = table.sample(header)
        return sum(cell.lower().endswith(SUFFIXES) for cell in sample) > len(sample) / 2

    candidates = [header for header in headers if names_images(header)]
    # Waterbirds also lists each background's file, which it does not ship.
    existing = [header for header in candidates if image_paths(table, header)[0].exists()]
    if len(existing) > 1:
        raise UserError(f"{table.path} has several image columns, {existing}: set data.image.")
    return next(iter(existing or candidates), None)


def _text_column(table: Table, headers: Sequence[str]) -> str | None:
    """A column of prose with a usual name, or with no other feature beside it."""

    def is_prose(header: str) -> bool:
        sample = [cell for cell in table.sample(header) if cell.casefold() not in MARKERS]
        spaced = (re.sub(f"([{UNSPACED}]{{3}})", r"\1 ", cell) for cell in sample)
        words = statistics.mean(len(cell.split()) for cell in spaced) if sample else 0
        return (
            words >= (2 if header_key(header) in _TEXTS else 4)
            and len(set(sample)) > len(sample) / 4
        )

    prose = [header for header in headers if is_prose(header)]
    usual = [header for header in prose if header_key(header) in _TEXTS]
    return next(iter(usual or (prose if len(headers) - len(prose) <= 2 else [])), None)


def _image_settings(files: Sequence[Path], settings: DataSettings) -> Found:
    sides = [side for path in some_of(files) if (side := longer_side(path))]
    size = min(DEFAULT_IMAGE_SIZE, max(8, statistics.median_low(sides or [DEFAULT_IMAGE_SIZE])))
    ends = settings.pixel_range or (pixel_range(files) if settings.rules > 1 else [])
    return {"data.image_size": size, "data.pixel_range": ends} | _image_recipe(len(files))


def _image_recipe(rows: int) -> Found:
    return {"train.epochs": min(5, math.ceil(3000 / rows))}


def _table_recipe(rows: int) -> Found:
    """A small table needs more steps from each row, and a stronger prior."""
    batch_size = min(512, max(16, 2 ** round(math.log2(rows / 300))))
    return {
        "train.batch_size": batch_size,
        "train.weight_decay": float(f"{min(0.03, 20 / rows):.1g}"),
    }
