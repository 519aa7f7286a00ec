"""Atomic, versioned files. Nothing is pickled."""

import ctypes
import hashlib
import json
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from fl_debias.base.errors import RunError, UserError

if TYPE_CHECKING:  # a service that only keeps processes running has no use for torch
    from fl_debias.base.tensors import Tensors

FORMAT = 2
Json = dict[str, Any]
_FEW_FILES = 8
_unsynced: ContextVar[list[Path] | None] = ContextVar("unsynced", default=None)


class UnreadableFile(RunError):
    """A stored file is missing, truncated or not ours."""


def write_bytes(path: Path, content: bytes, private: bool = False, durable: bool = True) -> None:
    """Either the whole new file is there afterwards, or the old one is untouched.

    Unless it is `durable`, that holds when a process dies, but not when the machine does.
    """
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    mode = 0o600 if private else 0o666
    try:
        made = list(takewhile(lambda folder: not folder.is_dir(), path.parents))
        if made:
            path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "xb", opener=lambda at, flags: os.open(at, flags, mode)) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
        if durable:  # a name is on the disk only once its folder is
            sync([own.parent for own in (path, *made)])
    except OSError as error:
        if os.path.exists(partial):
            partial.unlink()
        raise RunError(f"Cannot write {path}: {error.strerror}.") from error


def make_private_folder(path: Path) -> None:
    """Make it, or close one that is there, so that only its owner can enter it."""
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        if path.stat().st_uid == os.geteuid():
            with suppress(PermissionError):  # a disk such as a FAT one has no owners
                path.chmod(0o700)
    except OSError as error:
        raise RunError(f"Cannot make {path}: {error.strerror}.") from error


def require_no_way_out(folder: Path) -> None:
    """A link in a stranger's folder must not lead us to write or delete elsewhere."""
    for at, folders, files in os.walk(folder):
        for path in (Path(at, name) for name in (*folders, *files)):
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(folder):
                raise UserError(
                    f"{path} leads out of the run folder. Replace the link with a copy."
                )


def write_json(path: Path, fields: Json, durable: bool = True) -> None:
    text = json.dumps({"format": FORMAT} | fields, indent=1)
    write_bytes(path, f"{text}\n".encode(), durable=durable)


def read_json(path: Path) -> Json:
    try:
        return _checked(json.loads(path.read_bytes()), path)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UnreadableFile(f"Cannot read {path}: {error}") from error


def write_tensors(
    path: Path,
    tensors: "Tensors",
    fields: Json | None = None,
    may_wait: bool = False,
    durable: bool = True,
) -> None:
    """A file that nothing relies on until `syncing_once` ends `may_wait` for that."""
    waiting = _unsynced.get() if may_wait else None
    write_bytes(path, packed(tensors, fields or {}), durable=durable and waiting is None)
    if waiting is not None:
        waiting.append(path)


def packed(tensors: "Tensors", fields: Json) -> bytes:
    from safetensors.torch import save

    header = {"fl_debias": json.dumps({"format": FORMAT} | fields)}
    return save({name: tensor.contiguous() for name, tensor in tensors.items()}, header)


@contextmanager
def syncing_once() -> Iterator[None]:
    """When the block ends, the files that waited in it are on the disk. They share a disk."""
    token = _unsynced.set(paths := list[Path]())
    try:
        yield
    finally:
        _unsynced.reset(token)
    try:
        # Linux can sync a whole file system at once, but then also waits for others' files.
        if len(paths) > _FEW_FILES and sys.platform == "linux":
            sync(paths[:1], _sync_file_system)
        else:
            sync([*paths, *{folder for path in paths for folder in path.parents[:2]}])
    except OSError as error:
        raise RunError(f"Cannot write {paths[0]}: {error.strerror}.") from error


def sync(paths: Sequence[Path], how: Callable[[int], None] | None = None) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            (how or os.fsync)(descriptor)
        finally:
            os.close(descriptor)


def _sync_file_system(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def read_tensors(path: Path) -> tuple["Tensors", Json]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            fields = _checked(json.loads((file.metadata() or {})["fl_debias"]), path)
            return {name: file.get_tensor(name).clone() for name in file.keys()}, fields  # noqa: SIM118
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise UnreadableFile(f"Cannot read {path}: {error}") from error


def file_name(text: str) -> str:
    """A name that stays inside its folder, and differs for different texts on any file system."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", text):
        return text
    readable = re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:40] or "name"
    return f"{readable}.{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def newer_format(path: Path, number: object) -> UserError:
    return UserError(
        f"{path} has format {number}, and this fl-debias reads up to format {FORMAT}; "
        "upgrade fl-debias to read it."
    )


def _checked(fields: Json, path: Path) -> Json:
    if fields["format"] > FORMAT:
        raise newer_format(path, fields["format"])
    return {key: value for key, value in fields.items() if key != "format"}
