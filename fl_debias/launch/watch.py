"""Follow a submitted run to its end, and give its true outcome."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

from fl_debias.base.errors import RunError, UserError
from fl_debias.folders.run import RunFolder
from fl_debias.launch import ending
from fl_debias.launch.progress import progress_display


@contextmanager
def watching(
    folder: RunFolder, console: Console, first: str = "starting Flower"
) -> Iterator[Callable[[], None]]:
    """Yields the function that refreshes the display of progress. Nothing stays "running"."""
    folder.set_status("starting")
    folder.progress_file.unlink(missing_ok=True)
    survivor = subprocess.Popen(
        [sys.executable, "-P", ending.__file__, folder.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        with progress_display(folder, console, first) as refresh:
            yield refresh
    except BaseException as error:
        failed = isinstance(error, Exception)
        status, cause = (
            ("failed", str(error).partition("\n")[0]) if failed else ("interrupted", None)
        )
        with suppress(OSError):
            ending.mark(folder.summary_file, status, cause)
        raise
    finally:
        survivor.communicate(b".")
        folder.progress_file.unlink(missing_ok=True)


def wait_for_end(
    folder: RunFolder, refresh: Callable[[], None], fault: Callable[[], str | None]
) -> str | None:
    """`flwr run` exits 0 whatever happens, so the folder has the last word. Returns the fault."""
    while (status := folder.summary()["status"]) in ending.UNFINISHED:
        if found := fault():
            return found
        if status == "running" and not folder.is_locked():
            return "The run's server stopped."
        refresh()
        time.sleep(0.15)
    return None


def raise_unless_complete(folder: RunFolder, fault: str | None = None) -> None:
    summary = folder.summary()
    if summary["status"] == "refused":
        raise UserError(summary["error"])
    if summary["status"] != "completed":
        causes = fault or "The run stopped.", _last_error(folder.log_file)
        raise RunError(
            f"{summary.get('error') or ' '.join(filter(None, causes))}\n"
            f"The checkpoints so far are kept: `fl-debias resume {folder.path}` goes on from them. "
            f"The log is {folder.log_file}."
        )


def _last_error(log: Path) -> str:
    """Of the last traceback, unless the run went on after it."""
    lines = log.read_text(errors="replace").splitlines()[-12:] if log.exists() else []
    errors = [line for line in lines if re.match(r"[\w.]+(Error|Exception|File): ", line)]
    return errors[-1].partition(": ")[2] if errors else ""
