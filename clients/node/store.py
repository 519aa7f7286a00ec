"""A client's private state on its own disk. Flower's Context.state would not survive a restart."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from fl_debias.base import storage
from fl_debias.base.errors import RunError
from fl_debias.base.tensors import Tensors

_NAME = re.compile(r"state-([0-9]+)\.safetensors")
_SMALL_BYTES = 1 << 16  # a state that may wait in memory
_waiting: ContextVar[list[Callable[[], None]] | None] = ContextVar("waiting", default=None)


@contextmanager
def saving_together() -> Iterator[None]:
    """Small states are written when the block ends, and a fault then concerns all of it.

    Training empties the CPU's caches, so a file costs several times less right after another.
    """
    token = _waiting.set(writes := list[Callable[[], None]]())
    try:
        yield
    finally:
        _waiting.reset(token)
    for write in writes:
        write()


class Store:
    """A version is the round that wrote it.

    The server names the version to start from, because it may never have received the reply
    that went with the newest one.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ahead: dict[int, Tensors] = {}

    def read_ahead(self, version: int | None) -> None:
        """Keeps a small state for the next `load`."""
        self._ahead = {}
        if version is not None and self._path(version).stat().st_size <= _SMALL_BYTES:
            self._ahead = {version: self.load(version)}

    def load(self, version: int | None) -> Tensors:
        if version is None:
            return {}
        if version in self._ahead:
            return self._ahead.pop(version)
        try:
            return storage.read_tensors(self._path(version))[0]
        except storage.UnreadableFile as error:
            raise RunError(
                f"its private state from round {version} is gone or damaged. "
                "Restore its state folder; the state is never silently reset."
            ) from error

    def save(self, version: int, state: Tensors, based_on: int | None) -> None:
        """The server names this version only after the reply, so its sync can wait till then."""
        self._ahead = {}  # a round that is run again replaces its version
        writes = _waiting.get()
        if writes is not None and sum(own.nbytes for own in state.values()) <= _SMALL_BYTES:
            writes.append(partial(self._write, version, state, based_on))
        else:
            self._write(version, state, based_on)

    def _write(self, version: int, state: Tensors, based_on: int | None) -> None:
        storage.write_tensors(self._path(version), state, may_wait=True)
        names = map(_NAME.fullmatch, os.listdir(self.folder))
        stored = sorted(int(name[1]) for name in names if name)
        # The one before `based_on` serves a server that falls back by one checkpoint.
        needed = [old for old in stored if old <= (based_on or 0)][-2:]
        for old in set(stored) - {version, *needed}:
            self._path(old).unlink()

    def _path(self, version: int) -> Path:
        return self.folder / f"state-{version:06}.safetensors"
