"""Work out what a user's data is, and the settings that suit it, from data.path alone."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fl_debias.base.errors import UserError
from fl_debias.data.inputs.arrays import read_npz
from fl_debias.data.inputs.images import SUFFIXES, images_in, longer_side
from fl_debias.data.own.forms import DEFAULT_IMAGE_SIZE, image_paths, manifest_or, read_table
from fl_debias.data.partition.splits import parse_split
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import cells
from fl_debias.data.tables.delimited import Table, header_key

_LABELS = ("label", "labels", "y", "target", "class")
_SPLITS = ("split", "set", "subset", "partition", "fold", "usage")
_TEXTS = ("text", "sentence", "comment", "comment_text", "review", "content", "message", "tweet")
_SAMPLE = 200


def recognise(settings: DataSettings, name: str | None) -> tuple[str, dict[str, Any]]:
    """The preset to start from, and the settings that follow from the data."""
    path = settings.path
    if path is None or not path.exists():
        raise UserError(f"There is no {path}. Set data.path to your file or folder.")
    found: dict[str, Any] = {}
    if name != "image-folders":
        path = manifest_or(path)

    if path.is_dir():
        files = images_in(path)
        if not files:
            raise UserError(f"{path} holds no images. If it is a benchmark, set data.name too.")
        return "own-images", {"data.name": "image-folders"} | _image_settings(files)
    if path.suffix.lower() == ".npz":
        inputs, table = read_npz(path)
        found |= {"data.name": "arrays", "data.client": table.find("client", "clients", "site")}
        found |= {"data.bias": table.find("bias", "biases"), **_roles(table, settings)}
        if inputs.values.ndim == 4:
            return "own-images", found | _image_recipe(len(table))
        return "own-table", found | _table_recipe(len(table))

    table = read_table(path, settings)
    found |= _roles(table, settings)
    taken = [
        found["data.label"],
        found["data.split"],
        settings.client,
        *settings.bias,
        *settings.ignore,
    ]
    free = [header for header in table.columns if header not in {table.find(n) for n in taken if n}]
    if (
        name in (None, "image-list")
        and not settings.text
        and (image := settings.image or _image_column(table, free))
    ):
        # Waterbirds calls its bias "place", and SubpopBench "a".
        bias = table.find("place", "a") if table.find("y") and table.find("split") else None
        found |= {"data.name": "image-list", "data.image": image, "data.bias": bias}
        return "own-images", found | _image_settings(image_paths(table, image))
    if name in (None, "text") and (text := settings.text or _text_column(table, free)):
        return "own-text", found | {"data.name": "text", "data.text": text} | _table_recipe(
            len(table)
        )
    return "own-table", found | {"data.name": name or "table"} | _table_recipe(len(table))


def _roles(table: Table, settings: DataSettings) -> Mapping[str, str | None]:
    label = settings.label or table.find(*_LABELS)
    if label is None:
        raise UserError(
            f"Set data.label to the column to predict: {', '.join(list(table.columns)[:30])}."
        )
    return {"data.label": label, "data.split": settings.split or split_column(table, label)}


def split_column(table: Table, label: str) -> str | None:
    for header in table.columns:
        values = set(table[header][: 1 << 20])
        share = sum(parse_split(value) is not None for value in list(values)[:20]) / min(
            len(values), 20
        )
        is_worded = share == 1 and {"train", "training"} & {value.casefold() for value in values}
        # A column called split is one, so that a typo in it is reported and not learnt from.
        is_named = header_key(header) == "split" and share >= 0.5
        is_coded = header_key(header) in _SPLITS and share == 1 and len(values) > 1
        if header != table.find(label) and (is_worded or is_named or is_coded):
            return header
    return None


def _image_column(table: Table, headers: Sequence[str]) -> str | None:
    def names_images(header: str) -> bool:
        sample = table[header][:_SAMPLE]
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
        sample = [cell for cell in table[header][:_SAMPLE] if not cells.is_missing(cell)]
        words = statistics.mean(len(cell.split()) for cell in sample) if sample else 0
        return (
            words >= (2 if header_key(header) in _TEXTS else 4)
            and len(set(sample)) > len(sample) / 4
        )

    prose = [header for header in headers if is_prose(header)]
    usual = [header for header in prose if header_key(header) in _TEXTS]
    return next(iter(usual or (prose if len(headers) - len(prose) <= 2 else [])), None)


def _image_settings(files: Sequence[Path]) -> dict[str, Any]:
    sides = [side for path in files[:: max(1, len(files) // 20)] if (side := longer_side(path))]
    size = min(DEFAULT_IMAGE_SIZE, max(8, statistics.median_low(sides or [DEFAULT_IMAGE_SIZE])))
    return {"data.image_size": size} | _image_recipe(len(files))


def _image_recipe(rows: int) -> dict[str, Any]:
    return {"train.epochs": min(5, math.ceil(3000 / rows))}


def _table_recipe(rows: int) -> dict[str, Any]:
    """A small table needs more steps from each row, and a stronger prior."""
    batch_size = min(512, max(16, 2 ** round(math.log2(rows / 300))))
    return {
        "train.batch_size": batch_size,
        "train.weight_decay": float(f"{min(0.03, 20 / rows):.1g}"),
    }
