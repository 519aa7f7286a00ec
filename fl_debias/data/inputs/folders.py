"""Images in class folders, among whatever else lies around in them."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Column, Dataset, Split, natural_order
from fl_debias.data.inputs.images import SUFFIXES, image_files, image_notes
from fl_debias.data.partition.splits import parse_split
from fl_debias.data.settings import OWN, DataSettings

# What systems, editors and archives leave behind. Their folders hold copies and thumbnails.
_LITTER = (
    *(".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "#recycle", "~$"),
    *("Thumbs.db", "desktop.ini", "System Volume Information"),
)


def files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Through links too, except those that lead back up."""
    if (real := folder.resolve()) not in above:
        for entry in os.scandir(folder):
            if not entry.name.startswith(_LITTER):
                path = folder / entry.name
                yield from files_in(path, (*above, real)) if entry.is_dir() else [path]


def images_in(folder: Path, rules: int = 2) -> list[Path]:
    found = folder.rglob("[!.]*") if rules == 1 else files_in(folder) if folder.is_dir() else ()
    return sorted((path for path in found if path.suffix.lower() in SUFFIXES), key=str)


def subfolders(folder: Path) -> list[Path]:
    names = (p.name for p in folder.iterdir() if p.is_dir())
    return [folder / n for n in natural_order(names) if not n.startswith(_LITTER)]


def on_unused(root: Path, used: list[Path]) -> list[str]:
    if not (unused := sorted(set(files_in(root)) - set(used))):
        return []
    kinds = {(path.suffix.lower(), path.relative_to(root).parts[0]): path for path in unused[::-1]}
    examples = ", ".join(str(path.relative_to(root)) for path in sorted(kinds.values())[:5])
    return [
        f"Warning: {len(unused):,} files are left out, since they are no images of a known "
        f"format or lie in no class folder, such as {examples}."
    ]


def class_folders(root: Path, size: int, settings: DataSettings) -> Dataset:
    """root/CLASS/image, or root/SPLIT/CLASS/image."""
    named = {c: parse_split(c.name) for c in subfolders(root) if not c.name.isdigit()}
    parents = {folder: split for folder, split in named.items() if split is not None}
    found = [
        (path, folder, split)
        for parent, split in (parents or {root: Split.TRAIN}).items()
        for folder in subfolders(parent)
        for path in images_in(folder, settings.rules)
    ]
    if not found:
        raise UserError(
            f"{root} has no images in class folders (CLASS/a.png or train/CLASS/a.png)."
        )
    paths, folders, splits = map(list, zip(*found, strict=True))
    labels, notes = [folder.name for folder in folders], []
    if settings.rules > 1:
        labels = [unicodedata.normalize("NFC", label) for label in labels]
    if settings.name in OWN:
        notes = on_unused(root, paths) + image_notes(paths, settings)
        if deeper := next((p for p, folder, _ in found if p.parent != folder), None):
            notes.append(
                f"Warning: some images lie in folders within a class's, such as "
                f"{deeper.relative_to(root)}. The outer folder is taken for the class."
            )
    inputs = image_files(paths, size, settings.cache, settings.pixel_range)
    return Dataset(inputs, Column.of(labels), {}, np.array(splits), notes=notes)
