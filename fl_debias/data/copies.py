"""The one folder for all that is derived from a user's data: decoded images, and features."""

from pathlib import Path


def copies_in(cache: Path) -> Path:
    return cache / "decoded"


def private_copies_in(cache: Path) -> Path:
    """The same, made if need be, and closed to other users of the machine."""
    folder = copies_in(cache)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder
