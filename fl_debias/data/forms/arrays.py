"""Arrays of inputs and labels, in an .npz file or in memory."""

import hashlib
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fl_debias.base.errors import UserError
from fl_debias.base.settings import Flat
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, RawInputs, Split
from fl_debias.data.forms.base import ROLES, Columns, Form, Rows, bare_table
from fl_debias.data.forms.images import ImageList, of_images
from fl_debias.data.forms.table import is_table
from fl_debias.data.images.sets import DEFAULT_SIZE, HeldImages
from fl_debias.data.inputs.aggregates import same
from fl_debias.data.inputs.arrays import Numbers, array_encoding
from fl_debias.data.inputs.given import Given, agree_given
from fl_debias.data.own.features import holds_numbers, why_unusable
from fl_debias.data.own.known import on_scale
from fl_debias.data.own.listing import free_headers
from fl_debias.data.partition.repeats import unless_common, unlikely_twins
from fl_debias.data.partition.splits import parse_split
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import typed
from fl_debias.data.tables.cells import Cells, for_column
from fl_debias.data.tables.missing import SURE, codes_among
from fl_debias.data.tables.read import LABELS, mapped
from fl_debias.data.tables.table import MAX_COLUMNS, Table, header_key

MAX_BYTES = 16 << 30
INPUT_NAMES = ("x", "inputs", "input", "images", "image", "pixel_values", "features", "data")
_USUAL = {"client": ("client", "clients", "site"), "group": ("group", "groups")}
_FILE = "data.npz"


class Arrays(Form):
    settings, has_images = f"{ROLES} image_size pixel_range window", True

    def claims(self, source: Any, data: DataSettings) -> bool:
        if isinstance(source, Path):
            return source.suffix.lower() == ".npz"
        parts = source.values() if isinstance(source, Mapping) else source
        return isinstance(source, Mapping | tuple) and any(hasattr(p, "shape") for p in parts)

    def open(self, source: Any, data: DataSettings, encoding: Json | None = None) -> Rows:
        if not isinstance(source, Path) and is_table(source):
            raise UserError(
                "This run was trained on an array, whose columns have no names to match those of a "
                "table. Give an array, with its columns in the same order."
            )
        what, arrays = _named(source, data)
        if (name := next((name for name in INPUT_NAMES if name in arrays), None)) is None:
            raise UserError(
                f"{what} has no array named x; it has {', '.join(arrays) or 'none'}. Several "
                "tables go into one, with a column for data.client."
            )
        x = _checked(arrays.pop(name), f"{what}: {name}")
        table, roles = columns_of(what, arrays, len(x), data)
        rows = self._of(x, table, data, encoding)
        if encoding:
            return rows
        usual = usual_roles(table, data)

        def inputs(table: Table, notes: list[str]) -> RawInputs:
            if data.parsing.every_column:
                _require_used(arrays, table, data.model_copy(update=roles), data.ignore, notes)
            return rows.inputs(table, notes)

        if data.parsing.groups_people and "group" in usual:
            roles["group"] = usual["group"]
        found = {f"data.{key}": value for key, value in usual.items()}
        found["preset"] = "own-images" if x.ndim > 2 else self.preset
        return replace(rows, inputs=inputs, roles=roles, found=lambda: rows.found() | found)

    def _of(self, x: Array, table: Table, data: DataSettings, encoding: Json | None) -> Rows:
        if data.as_held:
            return Rows(table, lambda table, notes: Given([x[:, None]], encoding))
        if x.ndim == 5 or (data.backbone and x.ndim > 2):
            return of_images(table, HeldImages(x, data, None if encoding else data.cache), encoding)
        values = x[:, None] if x.ndim == 3 else x
        if x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
            values = x.transpose(0, 3, 1, 2)

        def inputs(table: Table, notes: list[str]) -> RawInputs:
            if encoding:
                notes += list(_on_new(values, encoding))[:5]
            elif x.ndim == 2 and data.parsing.finds_missing:
                _require_no_codes(x, table, data)
            return Numbers(values)

        if x.ndim == 2:
            return Rows(table, inputs, copies=lambda dataset: unlikely_twins(dataset, x.T))
        # A pretrained model may read them, unless it would lose a channel.
        is_large = max(values.shape[2:]) >= DEFAULT_SIZE and values.shape[1] not in (2, 4)
        return Rows(
            table,
            inputs,
            found=lambda: HeldImages(x, data).found_settings() if is_large else {},
            copies=lambda _: unless_common([looks_of(image) for image in x]),
        )

    def agree(self, descriptions: Mapping[str, Json], data: DataSettings) -> Json:
        kind = same(descriptions, "kind of input", lambda d: d["kind"])
        if kind != "array":
            return (
                agree_given(descriptions) if data.as_held else ImageList().agree(descriptions, data)
            )
        shape = same(descriptions, "input shape", lambda d: d["shape"])
        return array_encoding(shape, list(descriptions.values()))

    def write(self, inputs: Any, rows: Array, columns: Columns, folder: Path) -> None:
        x = inputs.parts[0][:, 0] if isinstance(inputs, Given) else inputs.values
        arrays = {name: np.array(column) for name, column in columns.items()}
        np.savez(folder / _FILE, allow_pickle=False, x=x[rows], **arrays)


def looks_of(image: Array) -> bytes | None:
    return hashlib.sha256(image.tobytes()).digest() if image.min() < image.max() else None


def columns_of(
    what: Path, arrays: Mapping[str, Array], rows: int, data: DataSettings
) -> tuple[Table, Flat]:
    """A matrix gives a column for each of its own, unless it is one class for each row."""
    columns: list[tuple[str, Any]] = []
    named, roles, spread = (data.label or "").split(","), dict[str, Any](), dict[str, list[str]]()
    label = next((name for name in (header_key(named[0]), *LABELS) if name in arrays), None)
    for name, values in arrays.items():
        if values.shape[:1] != (rows,):
            if name == label:
                raise UserError(
                    f"{what} has {rows:,} inputs, but {name} has {values.size:,} values."
                )
        elif name in map(header_key, data.ignore):
            continue
        elif values.size == rows:
            columns.append((name, values.ravel()))
            spread[name] = [name]
        elif name == label and values.ndim == 2 and data.task != "labels" and _is_one_hot(values):
            columns.append((name, values.argmax(1)))
            roles |= {"task": "classes"}
        elif values.ndim == 2 and values.shape[1] <= MAX_COLUMNS:
            names = [f"{name}_{at}" for at in range(values.shape[1])]
            if name == label:
                names = named if len(named) == len(names) else names
                roles["label"] = ",".join(names)
            spread[name] = names
            columns += zip(names, map(np.ascontiguousarray, values.T), strict=True)
    table = typed.from_columns(what, columns, rows) if columns else bare_table(rows)
    for role in ("features", "ignore"):  # an array's name stands for the columns that it gave
        own = (
            [n] if header_key(n) not in arrays else spread.get(header_key(n), [])
            for n in getattr(data, role)
        )
        roles[role] = [name for names in own for name in names]
    return mapped(table, data), roles


def usual_roles(table: Table, data: DataSettings) -> Flat:
    """Those that go by an array's name, where the user names no other."""
    taken = {table.find(n) for n in (*data.bias, *data.audit, *data.features, *data.ignore)}
    free = [header for header in table.columns if header not in taken]
    found: Flat = {
        role: next((header for header in free if header_key(header) in names), None)
        for role, names in _USUAL.items()
    }
    found["bias"] = [h for h in free if h.rstrip("_ 0123456789").lower() in ("bias", "biases")]
    return {role: value for role, value in found.items() if value and not getattr(data, role)}


def _is_one_hot(values: Array) -> bool:
    return bool(
        values.dtype.kind in "biuf" and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()
    )


def _require_used(
    arrays: Mapping[str, Array],
    table: Table,
    data: DataSettings,
    ignored: list[str],
    notes: list[str],
) -> None:
    known = [*data.features, *data.audit, *data.bias, *_USUAL["client"], "split"]
    known = list(map(header_key, known))
    free = free_headers(table, data.model_copy(update={"features": []}))
    columns = (Cells(table, header, data) for header in free if header_key(header) not in known)
    unused = [c.header for c in columns if not why_unusable(c, holds_numbers(c, []))]
    for name, values in arrays.items():
        if values.shape[:1] != (len(table),):
            notes.append(f"The array '{name}' has no row for each input, and is not read.")
        elif values.size > len(values) and values.ndim > 2 and name not in map(header_key, ignored):
            unused.append(name)
    if unused:
        raise UserError(
            f"{table.path} also holds {', '.join(unused[:10])}. List each in data.features to "
            "learn from it, in data.audit to report on it, or in data.ignore."
        )


def _require_no_codes(x: Array, table: Table, data: DataSettings) -> None:
    """An array has no way to say that a value is missing, so people write -999."""
    meant = for_column(data.not_missing, "x")
    for at in np.flatnonzero(np.isin(x, SURE).any(0)):
        values, counts = np.unique(x[:, at].astype(float), return_counts=True)
        for code in codes_among(values, counts, ""):
            if code in SURE and f"{code:.12g}" not in meant:
                raise table.question(
                    int((x[:, at] == code).argmax()),
                    f"{code:.12g}",
                    f"column {at} of x seems to have a code for missing. Give the data as a table, "
                    f"which may have gaps, or set data.not_missing={code:.12g}.",
                )


def _on_new(values: Array, encoding: Json) -> Iterator[str]:
    if list(values.shape[1:]) != encoding["shape"]:
        raise UserError(f"Each input has the shape {[*values.shape[1:]]}, not {encoding['shape']}.")
    scales = list(zip(encoding["mean"], encoding["deviation"], strict=True))
    if is_image := encoding["kind"] == "image":
        reach, top = max(abs(mean) + deviation for mean, deviation in scales), values.max()
        is_fractions = values.dtype.kind == "f" and 0 < top <= 1
        if (reach > 16 and is_fractions) or (reach <= 2 and top > 20):
            raise UserError(
                f"These pixels go up to {top:.4g}, and those in training lay around "
                f"{scales[0][0]:.4g}. Give them on that scale: bytes, or fractions of 1."
            )
    for at, scale in enumerate(scales):
        yield from on_scale(
            f"{'Channel' if is_image else 'Column'} {at}", values[:, at].ravel(), *scale
        )


def _checked(x: Array, what: str) -> Array:
    if x.dtype.kind not in "biuf" or not 2 <= x.ndim <= 5 or x.size == 0:
        raise UserError(f"{what} must be rows of numbers or images, not {x.dtype} {x.shape}.")
    if x.dtype.kind == "f" and not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
        raise UserError(f"{what}, row {finite.argmin()}, holds NaN or infinity.")
    return x


def _named(source: Any, data: DataSettings) -> tuple[Path, dict[str, Array]]:
    if isinstance(source, Path):
        what = source / _FILE if source.is_dir() else source
        found = _load(what)
    elif isinstance(source, tuple) and len(source) <= 3:
        what, found = Path("the data"), dict(zip(("x", "y", "bias"), source, strict=False))
    else:
        what, found = Path("the input"), source if isinstance(source, Mapping) else {"x": source}
    try:
        arrays = {header_key(str(name)): as_array(values) for name, values in found.items()}
    except ValueError as error:
        raise UserError(f"The inputs differ in their shapes: {error}") from error
    return what, _merge_splits(arrays, data)


def as_array(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if np.ma.is_masked(values):
        return values.astype(float).filled(np.nan)
    return np.asarray(values)


def _load(path: Path) -> Mapping[str, Array]:
    try:
        if path.suffix.lower() == ".npy":
            return {"x": np.load(path, allow_pickle=False)}
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise UserError(f"{path} holds more than the limit of {MAX_BYTES >> 30} GiB.")
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (OSError, ValueError, zipfile.BadZipFile, MemoryError) as error:
        hint = " Save text with .astype(str): pickles are never read." * ("pickle" in str(error))
        raise UserError(f"Cannot read {path}: {error}.{hint}") from error


def _merge_splits(arrays: dict[str, Array], data: DataSettings) -> dict[str, Array]:
    """x_train, y_train, x_valid, test_x, ... become x, y and split."""
    parts: dict[str, dict[Split, Array]] = {}
    others = {}
    for name, values in arrays.items():
        (head, _, last), (first, _, tail) = name.rpartition("_"), name.partition("_")
        stem, word = (head, last) if parse_split(last) is not None else (tail, first)
        is_read = data.parsing.every_column or word in ("train", "val", "test")
        if not (stem and word.isalpha() and is_read) or (split := parse_split(word)) is None:
            others[name] = values
        elif parts.setdefault(stem, {}).setdefault(split, values) is not values:
            raise UserError(f"{name} is the second array of {stem} for one split. Keep one.")
    if not (x := next((parts[name] for name in INPUT_NAMES if name in parts), None)):
        return arrays
    for name in others if data.parsing.every_column else ():
        if name.partition("_")[0] in INPUT_NAMES and name not in data.ignore:
            raise UserError(f"{name} is of no known split. Rename it, or list it in data.ignore.")
    splits = sorted(x)
    for stem, own in parts.items():
        if {s: a.shape[:1] for s, a in own.items()} != {s: a.shape[:1] for s, a in x.items()}:
            raise UserError(f"The arrays of {stem} lack a split or rows that the inputs have.")
    scales = {(own.dtype.kind, own.max(initial=0) > 1) for own in x.values() if own.ndim > 2}
    if scales >= {("u", True), ("f", False)}:
        raise UserError("The inputs of one split are bytes, and those of another fractions.")
    try:
        merged = {stem: np.concatenate([own[s] for s in splits]) for stem, own in parts.items()}
    except ValueError as error:
        raise UserError(f"The arrays of the splits do not match: {error}.") from error
    names = np.repeat([split.name for split in splits], [len(x[split]) for split in splits])
    return {k: v for k, v in others.items() if k not in INPUT_NAMES} | merged | {"split": names}
