"""The files that a table's column names."""

import os
import unicodedata
from contextlib import suppress
from functools import cache
from pathlib import Path

from fl_debias.base.errors import UserError
from fl_debias.data.images import folders
from fl_debias.data.images.files import SUFFIXES, is_image
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.table import Table

_TRIED = 50  # names that show which folders hold the files


def image_column(table: Table, data: DataSettings) -> str | None:
    def is_named(header: str) -> bool:
        sample = table.sample(header)
        return sum(cell.lower().endswith(SUFFIXES) for cell in sample) > len(sample) / 2

    def leads_to_images(header: str) -> bool:
        # A row's number, or an age, may be some file's name by chance.
        is_counted = all(cell.isdigit() for cell in table.sample(header))
        try:
            paths = set(listed_paths(table, header, 9, adds_suffix=not is_counted))
            found = sum(is_image(p) if os.path.isfile(p) else folders.has_images(p) for p in paths)
        except OSError:  # a folder that this user may not list
            return False
        return found > (0 if is_named(header) else len(paths) / 2)

    if set(table.columns) == {"id", "filename", "split", "y", "a"} and not is_named("filename"):
        raise UserError(
            f"{table.path} is a SubpopBench list that holds no inputs, only their numbers in "
            "another file. Add the texts as a column, or use data.name=civilcomments."
        )
    taken = {
        table.find(name) for name in (data.client, data.group, *data.bias, *data.ignore) if name
    }
    headers = [header for header in table.columns if header not in taken]
    named = list(filter(is_named, headers))
    # A DICOM file, a series' folder or an image's id has no suffix, but each row has its own.
    unique = [h for h in headers if len(set(s := table.sample(h))) > len(s) / 2]
    # Waterbirds also lists each background's file, which it does not ship.
    if len(existing := list(filter(leads_to_images, named or unique[:20]))) > 1:
        raise UserError(f"{table.path} has several image columns, {existing}: set data.image.")
    return next(iter(existing or named), None)


def listed_paths(
    table: Table, column: str, rows: int | None = None, adds_suffix: bool = True
) -> list[Path]:
    """Relative to the list's own folder, or to the folders beside the list that have them."""
    names = [
        cell.replace("\\", "/") for cell in table.columns[table.header(column)][:rows].to_pylist()
    ]
    home, filled, stems_in = table.path.parent, list(filter(None, names)), cache(_by_stem)
    some = filled[:_TRIED] + filled[_TRIED :: len(filled) // _TRIED + 1]

    def found(root: Path, name: str) -> list[Path]:
        # A table's accented letters are composed, and those in a Mac's file names are not.
        for path in (root / unicodedata.normalize("NFD", name), root / name):
            if os.path.exists(path):
                return [path]
        return stems_in(path.parent).get(path.name, []) if adds_suffix else []

    def holds(root: Path) -> bool:
        return any(found(root, name) for name in some)

    roots = [root for root in (home, home / "images") if holds(root)][:1]
    roots = roots or list(filter(holds, folders.subfolders(home))) or [home]

    def path_of(name: str) -> Path:
        paths = [path for root in roots for path in found(root, name)] if name else []
        if len(paths) > 1 and not rows:
            one, other = (os.path.relpath(path, home) for path in paths[:2])
            raise UserError(
                f"{table.path}: {name} could be both {one} and {other}. "
                "List the whole path that you mean."
            )
        return paths[0] if paths else roots[0] / name

    return list(map(path_of, names))


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    with suppress(OSError, ValueError):  # each row then names its missing file
        for name in sorted(os.listdir(folder)):
            if suffix := next(filter(name.lower().endswith, SUFFIXES), None):
                found.setdefault(name[: -len(suffix)], []).append(folder / name)
    return found
