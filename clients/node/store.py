"""A client's private state on its own disk. Flower's Context.state would not survive a restart."""

import os
import re
from pathlib import Path

from fl_debias.base import storage
from fl_debias.base.errors import RunError
from fl_debias.base.tensors import Tensors

_NAME = re.compile(r"state-([0-9]+)\.safetensors")


class Store:
    """A version is the round that wrote it.

    The server names the version to start from, because it may never have received the reply
    that went with the newest one.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def load(self, version: int | None) -> Tensors:
        if version is None:
            return {}
        try:
            return storage.read_tensors(self._path(version))[0]
        except storage.UnreadableFile as error:
            raise RunError(
                f"its private state from round {version} is gone or damaged. "
                "Restore its state folder; the state is never silently reset."
            ) from error

    def save(self, version: int, state: Tensors, based_on: int | None) -> None:
        """The server names this version only after the reply, so its sync can wait till then."""
        storage.write_tensors(self._path(version), state, may_wait=True)
        names = map(_NAME.fullmatch, os.listdir(self.folder))
        stored = sorted(int(name[1]) for name in names if name)
        # The one before `based_on` serves a server that falls back by one checkpoint.
        needed = [old for old in stored if old <= (based_on or 0)][-2:]
        for old in set(stored) - {version, *needed}:
            self._path(old).unlink()

    def _path(self, version: int) -> Path:
        return self.folder / f"state-{version:06}.safetensors"
