"""Images in folders, among whatever else lies around in them."""

import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Column, Dataset, Split, natural_order
from fl_debias.data.images import ordinary
from fl_debias.data.images.decoded import eight_bit_files
from fl_debias.data.images.files import ORIGIN, Facts, is_image
from fl_debias.data.images.medical import SERIES
from fl_debias.data.partition.splits import parse_split
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.rules import Rules

# What systems, editors and archives leave behind. Their folders hold copies and thumbnails.
_LITTER = (
    *(".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "#recycle", "~$"),
    *("Thumbs.db", "desktop.ini", "System Volume Information"),
)
_PERSON = re.compile(
    r"(?i)(?<![a-z])(?:patient|pat|pid|person|subject|sub|participant)[-_ ]?(?:id|no)?[-_ ]?(\d+)"
)


def files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Through links too, except those that lead back up."""
    if (real := folder.resolve()) not in above:
        for entry in os.scandir(folder):
            if not entry.name.startswith(_LITTER):
                path = folder / entry.name
                yield from files_in(path, (*above, real)) if entry.is_dir() else [path]


def images_in(folder: Path, rules: Rules = Rules()) -> list[Path]:  # noqa: B008
    if not os.path.isdir(folder):
        return []
    found = files_in(folder) if rules.skips_litter else folder.rglob("[!.]*")
    if rules.full_depth:
        return sorted(filter(is_image, found), key=str)
    return sorted((path for path in found if path.suffix.lower() in ordinary.SUFFIXES), key=str)


def has_images(folder: Path) -> bool:
    return os.path.isdir(folder) and any(map(is_image, itertools.islice(files_in(folder), 20)))


def people_in(paths: Sequence[Path]) -> list[str]:
    """The last number in each path that follows a word such as patient, if there is one."""
    whole = list(map(os.path.abspath, paths))
    shared = len(os.path.commonpath(whole))
    return [["", *_PERSON.findall(path[shared:])][-1] for path in whole]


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


def class_files(root: Path, rules: Rules) -> dict[Path, tuple[Path, Split]]:
    """Each image's class folder and split: root/CLASS/image, or root/SPLIT/CLASS/image."""
    named = {c: parse_split(c.name) for c in subfolders(root) if not c.name.isdigit()}
    parents = {folder: split for folder, split in named.items() if split is not None}
    found = {
        path: (folder, split)
        for parent, split in (parents or {root: Split.TRAIN}).items()
        for folder in subfolders(parent)
        for path in images_in(folder, rules)
    }
    if not found:
        raise UserError(
            f"{root} has no images in class folders (CLASS/a.png or train/CLASS/a.png)."
        )
    return found


def class_name(folder: Path, rules: Rules) -> str:
    return unicodedata.normalize("NFC", folder.name) if rules.composed_names else folder.name


def class_folders(root: Path, size: int, data: DataSettings) -> Dataset:
    """A benchmark that is laid out so."""
    found = class_files(root, data.parsing)
    labels = Column.of(class_name(folder, data.parsing) for folder, _ in found.values())
    splits = np.array([split for _, split in found.values()])
    return Dataset(eight_bit_files(list(found), size, data.cache), labels, {}, splits)


def as_series(
    facts: dict[Path, Facts], is_class: Callable[[Path], bool]
) -> Sequence[Sequence[Path]]:
    """The files in their order, with the slices of each series together.

    Slices stay apart if they lie in several folders, as when each has a class of its own, or if
    one series is all that a class has.
    """
    series: dict[object, list[Path]] = defaultdict(list)
    for path, own in facts.items():
        is_slice = ORIGIN in own.header and SERIES in own.header
        series[own.header[SERIES] if is_slice else path].append(path)
    in_folder = Counter(paths[0].parent for paths in series.values())
    broken = defaultdict(list)  # a slice that cannot be read spoils its series
    for path in (path for path, own in facts.items() if own.problem):
        broken[path.parent].append(path)

    rows: list[Sequence[Path]] = []
    for paths in series.values():
        folder, places = paths[0].parent, {facts[path].header.get(ORIGIN) for path in paths}
        is_volume = len(places) > 1 and all(path.parent == folder for path in paths)
        is_alone = in_folder[folder] == 1 + len(broken[folder])
        if is_volume and not (is_alone and is_class(folder)):
            rows.append([*paths, *(broken[folder] if is_alone else ())])
        else:
            rows += [[path] for path in paths]
    joined = {path for paths in rows if len(paths) > 1 for path in paths}
    return sorted((r for r in rows if len(r) > 1 or r[0] not in joined), key=lambda r: str(r[0]))
