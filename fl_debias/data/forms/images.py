"""Image files and volumes, in class folders or listed in a table."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa

from fl_debias.base.errors import UserError
from fl_debias.base.settings import Flat
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Dataset, RawInputs, Split
from fl_debias.data.forms.base import (
    ATTRIBUTES,
    FILES,
    ROLES,
    Columns,
    Form,
    Rows,
    as_values,
    bare_table,
)
from fl_debias.data.forms.table import is_table, manifest_or, table_of, write_list
from fl_debias.data.images import folders, medical
from fl_debias.data.images.decoded import eight_bit_files
from fl_debias.data.images.files import SUFFIXES, Facts, is_image, of_series, survey
from fl_debias.data.images.listed import image_column, listed_paths
from fl_debias.data.images.sets import DEFAULT_SIZE, HeldImages, ImageFiles, Images
from fl_debias.data.inputs.aggregates import same
from fl_debias.data.inputs.pixels import Pixels, image_encoding
from fl_debias.data.own.features import people_column
from fl_debias.data.partition.repeats import unless_common
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.read import mapped
from fl_debias.data.tables.table import TEXT, Table, header_key

PIXELS = "image_size pixel_range window pixels skip_unreadable"
_UNSCALED = "Give them as files hold them, such as from 0 to 255, or as fractions from 0 to 1."
WRITTEN = "fl_debias_image"
_IN_PATH = "person in the path"


@dataclass(frozen=True)
class _Listed(Pixels):
    files: Sequence[Sequence[Path]]


class ImageList(Form):
    preset, has_images = "own-images", True
    settings = f"{ROLES} {FILES} {PIXELS} image"

    def claims(self, source: Any, data: DataSettings) -> bool:
        if data.text or not is_table(source):
            return False
        return bool(data.image or image_column(table_of(source, data), data))

    def open(self, source: Any, data: DataSettings, encoding: Json | None = None) -> Rows:
        is_file = isinstance(source, Path) and not source.is_dir() and is_image(source)
        if encoding and (is_file or not is_table(source)):
            return _unlisted(source, data, encoding)
        table = table_of(source, data, [data.image or "image"] if encoding else None)
        if not (column := data.image or ("image" if encoding else image_column(table, data))):
            raise UserError("Set data.image to the column that holds each row's image.")
        paths = listed_paths(table, column)
        files = [
            (folders.images_in(path, data.parsing) if name else []) or [path]
            for name, path in zip(table[column], paths, strict=True)
        ]
        facts = _survey([path for own in files for path in own], data, encoding)
        rows = _of_files(table, files, facts, data.model_copy(update={"image": column}), encoding)
        named: Flat = {"image": column}
        is_benchmark = table.find("y") and table.find("split")  # Waterbirds, or SubpopBench
        if is_benchmark and not data.bias and (bias := table.find("place", "a")):
            named["bias"] = [bias] * (len(table.columns[bias].unique()) > 1)
        found = {f"data.{key}": value for key, value in named.items()}
        return replace(
            rows, roles=rows.roles | {"image": column}, found=lambda: rows.found() | found
        )

    def agree(self, descriptions: Mapping[str, Json], data: DataSettings) -> Json:
        return image_encoding(same(descriptions, "input shape", lambda d: d["shape"]), data.pixels)

    def write(self, inputs: Any, rows: Array, columns: Columns, folder: Path) -> None:
        names = []
        for row in rows:
            first, *others = files = inputs.files[row]
            names.append(f"images/{row}{'' if others else _suffix(first)}")
            for at, file in enumerate(files):
                copy = folder / names[-1] / (f"{at:05}{_suffix(file)}" if others else "")
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        write_list({WRITTEN: names} | columns, folder)

    def pinned(self, data: DataSettings) -> Flat:
        return {"data.name": "image-list", "data.image": WRITTEN}


class ImageFolders(ImageList):
    settings = f"{ATTRIBUTES} features {PIXELS}"

    def claims(self, source: Any, data: DataSettings) -> bool:
        return isinstance(source, Path) and manifest_or(source).is_dir()

    def open(self, source: Any, data: DataSettings, encoding: Json | None = None) -> Rows:
        if encoding:
            is_folder = isinstance(source, Path) and source.is_dir()
            return (_unlisted if is_folder else super().open)(source, data, encoding)
        if not isinstance(source, Path) or not source.is_dir():
            raise UserError(f"There is no folder {source}.")
        if not folders.images_in(source, data.parsing):
            raise UserError(
                f"{source} holds no images. Tables go into one file, with a column for "
                "data.client. If it is a benchmark, set data.name too."
            )
        places = folders.class_files(source, data.parsing)
        facts = {p: f for p, f in _survey(list(places), data, None).items() if f.is_image}
        files = folders.as_series(facts, {folder for folder, _ in places.values()}.__contains__)
        classes, splits = zip(*(places[own[0]] for own in files), strict=True)
        labels = [folders.class_name(folder, data.parsing) for folder in classes]
        columns = [("label", labels), ("split", [Split(split).name for split in splits])]
        table = Table.of(source, columns, range(1, len(files) + 1), "image")
        table.notes.extend(folders.on_unused(source, list(facts)))
        for own, folder in zip(files, classes, strict=True):
            if len(own) == 1 and own[0].parent != folder and not facts[own[0]].header:
                table.notes.append(
                    f"Warning: some images lie in folders within a class's, such as "
                    f"{own[0].relative_to(source)}. The outer folder is taken for the class."
                )
                break
        roles: Flat = {"label": "label", "split": "split", "task": "classes"}
        roles["not_missing"] = as_values("label", labels)
        rows = _of_files(table, files, facts, data.model_copy(update=roles), None)
        label = {"label": mapped(rows.table, data).columns["label"]}  # a site's own class names
        table = replace(rows.table, columns=rows.table.columns | label)
        return replace(rows, table=table, roles=roles | rows.roles, names=_names(files, source))


def _unlisted(source: Any, data: DataSettings, encoding: Json) -> Rows:
    """For `predict`: a file, a folder, paths, or images in memory."""
    if isinstance(source, Path):
        paths = folders.images_in(source, data.parsing) if source.is_dir() else [source]
        found = _survey(paths, data, encoding).items()
        if not (facts := {p: f for p, f in found if f.is_image or p == source}):
            raise UserError(f"{source} holds no images.")
        files = folders.as_series(facts, lambda _: False)
        files = [[path] for path in facts] if data.parsing.volumes is False else files
        table, root = bare_table(len(files)), source if source.is_dir() else source.parent
        table.notes.extend(folders.on_unused(source, list(facts)) if source.is_dir() else [])
        return replace(_of_files(table, files, facts, data, encoding), names=_names(files, root))
    if isinstance(source[0], str | PathLike):
        listed = [{data.image or "image": str(Path(path).absolute())} for path in source]
        return ImageList().open(listed, data, encoding)
    axes = getattr(source, "ndim", 0)
    if axes == 2 or (axes == 3 and (min(source.shape[1:]) <= 4 or data.parsing.volumes)):
        source = source[None]  # one image, or one volume
    images = HeldImages(source, data)
    # Standardised pixels fit some depth too, and would come out flat.
    is_scaled = any(-256 < facts.low < 0 for facts in images.facts)
    if is_scaled and not (data.pixel_range or data.window):
        raise UserError(f"These pixels seem to be scaled already. {_UNSCALED}")
    if all(0 <= f.low <= f.high <= 1 for f in images.facts) and data.pixel_range[1:] != [1]:
        images.data = data.model_copy(update={"pixel_range": [], "window": []})  # fractions
    if problem := next(images.problems(), None):
        raise UserError(f"{problem[1]} {_UNSCALED}")
    return of_images(bare_table(len(images)), images, encoding)


def of_images(table: Table, images: Images, encoding: Json | None) -> Rows:
    def inputs(table: Table, notes: list[str]) -> RawInputs:
        if encoding:
            notes += images.on_depth()
            return images
        images.require_one_depth(notes)
        if volumes := sum(facts.slices > 1 for facts in images.facts):
            notes.append(f"{volumes:,} inputs have several slices or frames, which are pooled.")
        return images

    return Rows(
        table,
        inputs,
        found=images.found_settings,
        unreadable=dict(images.problems()),
        copies=lambda _: unless_common([f.looks if f.low < f.high else None for f in images.facts]),
    )


def _survey(paths: Sequence[Path], data: DataSettings, encoding: Json | None) -> dict[Path, Facts]:
    return dict(zip(paths, survey(paths, None if encoding else data.cache), strict=True))


def _of_files(
    table: Table,
    files: Sequence[Sequence[Path]],
    facts: Mapping[Path, Facts],
    data: DataSettings,
    encoding: Json | None,
) -> Rows:
    cache = None if encoding else data.cache  # `predict` leaves no copies behind
    if not data.parsing.full_depth:
        size = encoding["shape"][1] if encoding else data.image_size or DEFAULT_SIZE
        pixels = eight_bit_files([own[0] for own in files], size, cache, data.pixel_range)
        return Rows(table, lambda table, notes: _Listed(pixels.images, files))
    own = [[path for path in row if facts[path].is_image] or row for row in files]
    merged = [of_series(row, [facts[path] for path in row]) for row in own]
    table, roles = _with_headers(table, [one.header for one in merged], data, encoding is None)
    if not (encoding or roles or data.group):
        table, roles = _with_people(table, [row[0] for row in own], data)
    rows = of_images(table, ImageFiles(own, merged, data, cache), encoding)

    def copies(dataset: Dataset) -> list[Any]:
        alike = rows.copies(dataset) if rows.copies else ()
        return [looks or row[0] for looks, row in zip(alike, own, strict=True)]

    return replace(rows, roles=roles, copies=copies)


def _with_headers(
    table: Table, headers: Sequence[Mapping[str, str]], data: DataSettings, is_training: bool
) -> tuple[Table, Flat]:
    """DICOM's fields become columns, but only those that a setting names and the table lacks."""
    if not any(headers):
        return table, {}
    group, roles = data.group, dict[str, Any]()
    patients = {header.get(medical.PATIENT) for header in headers} - {None}
    if is_training and not group and len(patients) > 1 and not _has_people(table, data):
        roles["group"] = group = medical.PATIENT
    columns, named = {}, [*data.bias, *data.audit, *data.features, data.client]
    for fields, names in ((medical.FIELDS, named), (medical.GROUPS, [group])):
        keys = {
            key: f for f, short in fields.items() for key in (f.lower(), short.replace("_", ""))
        }
        for name in (name for name in names if name and not table.find(name)):
            if field := keys.get(header_key(name).replace("_", "")):
                columns[name] = pa.array([header.get(field, "") for header in headers], TEXT)
            elif is_training and fields is medical.FIELDS:
                raise UserError(
                    f"{table.path} has no column '{name}'. Of a DICOM header, a setting can "
                    f"name: {', '.join(fields.values())}."
                )
    notes = ["Images that share their DICOM PatientID stay in one split."] * bool(roles)
    own = mapped(replace(table, columns=table.columns | columns), data).columns if columns else {}
    added = {name: own[name] for name in columns}
    return replace(table, columns=table.columns | added, notes=table.notes + notes), roles


def _with_people(table: Table, paths: Sequence[Path], data: DataSettings) -> tuple[Table, Flat]:
    """Paths such as patient0042/view1.png say whose image it is, where no column does."""
    people = folders.people_in(paths)
    is_shared = 10 < len(set(people) - {""}) < sum(map(bool, people))
    if not (is_shared and data.parsing.groups_people) or _has_people(table, data):
        return table, {}
    note = "Images whose paths name one person stay in one split. data.group=none turns that off."
    columns = table.columns | {_IN_PATH: pa.array(people, TEXT)}
    return replace(table, columns=columns, notes=[*table.notes, note]), {"group": _IN_PATH}


def _has_people(table: Table, data: DataSettings) -> bool:
    free = [header for header in table.columns if header not in (data.label, data.image)]
    return bool(people_column(table, free, data))


def _names(files: Sequence[Sequence[Path]], root: Path) -> list[str]:
    """A series goes by its folder, unless it shares that."""
    homes = Counter(own[0].parent for own in files)
    return [
        str(own[0].relative_to(root))
        if len(own) == 1 or homes[own[0].parent] > 1
        else str(own[0].parent.relative_to(root) if own[0].parent != root else root.name)
        for own in files
    ]


def _suffix(path: Path) -> str:
    """Never a part of the name, which may be a patient's."""
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), ".dcm")
