"""A run's true state, and `stop`. It goes on while a process holds one of its locks."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.launch import ending

_PATIENCE_SECONDS = 10


def describe(run: Path) -> list[str]:
    summary, resume = _summary(run), f"`fl-debias resume {run}` continues it."
    status, error = summary["status"], summary.get("error")
    if is_going(run):
        lines = ["running"]
        with suppress(storage.UnreadableFile):
            now = storage.read_json(run / "progress.json")
            done = f"{now['done']} of {now['total']}"
            lines = [f"running: {now['phase']}, {done}", now.get("note", "")]
        return [*filter(None, lines), f"`fl-debias stop {run}` ends it."]
    if status == "completed":
        return [f"completed. The report is {run / 'report.html'}."]
    if status in ending.UNFINISHED:  # its machine went down, or all its processes were killed
        status, error = "interrupted", ending.KILLED
    return [f"{status}: {error}" if error else status, resume]


def stop(run: Path) -> str:
    _summary(run)
    was_going = is_going(run)
    # A command tidies up after the first two, unless it was started to ignore them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for process in _holders(run) if is_going(run) else ():
            with suppress(psutil.Error):
                process.send_signal(number)
        while is_going(run) and time.monotonic() < deadline:
            time.sleep(0.1)
    if is_going(run):
        raise RunError(f"{run} is held by another user's process, or on another machine.")
    ending.mark(run / "summary.json", "interrupted", None if was_going else ending.KILLED)
    return "\n".join(["It has stopped." if was_going else "It was not running.", *describe(run)])


def is_going(run: Path) -> bool:
    return any(map(is_held, _locks(run)))


def _summary(run: Path) -> storage.Json:
    if not (run / "summary.json").is_file():
        raise UserError(f"{run} is not a run's, a coordinator's or a site's folder.")
    return storage.read_json(run / "summary.json")


def _locks(run: Path) -> list[Path]:
    """A link in a stranger's folder must not name another program's lock."""
    paths = run.resolve() / ".launcher.lock", run.resolve() / ".server.lock"
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def is_held(lock: Path) -> bool:
    try:
        with FileLock(lock, timeout=0.1):  # another may be looking too
            return False
    except OSError as error:  # in a read-only folder nothing runs
        return isinstance(error, Timeout)


def _holders(run: Path) -> list[psutil.Process]:
    """The command; or its server, if that is all that is left."""
    lock = str(next(filter(is_held, _locks(run)), ""))
    return [
        process
        for process in psutil.process_iter(["open_files"])
        if process.pid != os.getpid() and lock in (f.path for f in process.info["open_files"] or ())
    ]
