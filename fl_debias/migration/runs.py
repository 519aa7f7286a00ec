"""Upgrade a run folder. Its new files are prepared apart, and its old ones kept in format-1/."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import yaml
from filelock import FileLock

from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.base.settings import nest
from fl_debias.migration import results, settings
from fl_debias.migration.stored import OldRun

_CONFIG = "config.yaml"  # it says the folder's format, and so is replaced last
_ORIGINALS, _PARTIAL, _READY = "format-1", ".format-2.partial", ".format-2"


def upgraded(path: Path) -> Path:
    """`path` itself; or a passing copy, where it is read-only or the old release is writing it."""
    try:
        with FileLock(path / ".migration.lock"), FileLock(path / ".server.lock", timeout=0):
            _upgrade(path)
        return path
    except (OSError, RunError) as error:
        if isinstance(error, storage.UnreadableFile):
            raise
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(), ignore_errors=True)
    copy = Path(scratch, path.name)
    for folder, _, files in os.walk(path):
        (own := copy / Path(folder).relative_to(path)).mkdir()
        for name in files:
            (own / name).symlink_to(Path(folder, name))
    _upgrade(copy)
    return copy


def _upgrade(path: Path) -> None:
    """Once `_READY` is there, an interrupted upgrade is finished; before that, it starts anew."""
    ready = _inside(path, _READY)
    if not (ready / _CONFIG).exists():
        run = OldRun(path)
        if int(run.settings.get("format", 1)) == storage.FORMAT:  # another process was quicker
            return
        shutil.rmtree(partial := _inside(path, _PARTIAL), ignore_errors=True)
        for name, content in _new_files(run).items():
            storage.write_bytes(partial / name, content)
            if (path / name).exists():
                kept = _inside(path, f"{_ORIGINALS}/{name}")
                storage.write_bytes(kept, (path / name).read_bytes())
        shutil.rmtree(ready, ignore_errors=True)
        partial.rename(ready)
        storage.sync([path])
    names = [Path(at, name).relative_to(ready) for at, _, own in os.walk(ready) for name in own]
    for name_ in sorted(names, key=lambda name: name == Path(_CONFIG)):
        storage.write_bytes(_inside(path, name_), (ready / name_).read_bytes())
    shutil.rmtree(ready)


def _new_files(run: OldRun) -> dict[str, bytes]:
    try:
        run.settings, run.state = settings.upgraded(run.settings)
        _unwrap_compiled(run)
        _mark_shared(run)
        _finish_central_search(run)
        results.upgrade(run)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{run.path} is damaged: {type(error).__name__}: {error}") from error
    for name in ("summary.json", "federation.json", *run.names("models/*.json")):
        run.json(name)  # programs read these, and should see their format
    config = {"format": storage.FORMAT} | nest(run.settings) | {"state": run.state}
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    return dict(run.changes()) | {_CONFIG: text.encode()}


def _unwrap_compiled(run: OldRun) -> None:
    """The first release kept torch.compile's wrapper, and its name in the keys."""
    if not run.is_first_release:
        return
    for pattern in ("models/*", "checkpoints/*/*", "clients/*/personal/*"):
        for name in run.names(f"{pattern}.safetensors"):
            try:
                tensors, fields = run.tensors(name)
            except storage.UnreadableFile:  # the checkpoint before it may still serve
                continue
            if any("._orig_mod." in key for key in tensors):
                bare = {key.replace("._orig_mod.", "."): own for key, own in tensors.items()}
                run.put_tensors(name, bare, fields)


def _mark_shared(run: OldRun) -> None:
    """Without a global model, no counts of it were kept."""
    for name in run.names("models/*.json"):
        if result := run.json(name.replace("models", "results", 1)):
            (run.json(name) or {})["is_shared"] = "test" in result["counts"]


def _finish_central_search(run: OldRun) -> None:
    """Its one checkpoint held the mask. It becomes the last round's, with logits that give it."""
    name = "checkpoints/search/{:07}.safetensors"
    if run.settings.get("bise.where") == "central" and run.names(name.format(1)):
        rounds = run.settings.get("bise.steps") or run.settings["bise.epochs"]
        mask = run.tensors(name.format(1))[0]["mask"]
        run.put_tensors(name.format(rounds), {"logits": mask * 2.0 - 1}, {})


def _inside(folder: Path, name: str | Path) -> Path:
    """A link in a stranger's folder must not lead the migration to write elsewhere."""
    path = folder / name
    if not (path if path.is_dir() else path.parent).resolve().is_relative_to(folder.resolve()):
        raise UserError(f"{path} leads out of the run folder. Replace the link with a copy.")
    return path
