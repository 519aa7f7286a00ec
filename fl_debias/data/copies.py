"""The one folder for all that is derived from a user's data: decoded images, and features."""

from pathlib import Path

from fl_debias.base.storage import make_private_folder


def copies_in(cache: Path) -> Path:
    return cache / "decoded"


def private_copies_in(cache: Path) -> Path:
    """The same, made if need be, and closed to other users of the machine."""
    make_private_folder(folder := copies_in(cache))
    return folder
