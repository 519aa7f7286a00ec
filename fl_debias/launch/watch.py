"""Follow a submitted run to its end, and give its true outcome."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from fl_debias.base.errors import RunError, UserError
from fl_debias.folders.run import RunFolder
from fl_debias.launch.progress import progress_display


@contextmanager
def watching(
    folder: RunFolder, console: Console, first: str = "starting Flower"
) -> Iterator[Callable[[], None]]:
    """Yields the function that refreshes the display of progress."""
    folder.set_status("starting")
    folder.progress_file.unlink(missing_ok=True)
    try:
        with progress_display(folder, console, first) as refresh:
            yield refresh
    except KeyboardInterrupt:
        if folder.summary()["status"] != "completed":
            folder.set_status("interrupted")
        raise
    finally:
        folder.progress_file.unlink(missing_ok=True)


def follow(folder: RunFolder, refresh: Callable[[], None], is_alive: Callable[[], bool]) -> None:
    """`flwr run --stream` exits 0 whatever happens, so the folder has the last word."""
    wait_for_end(folder, refresh, is_alive)
    raise_unless_complete(folder)


def wait_for_end(
    folder: RunFolder, refresh: Callable[[], None], is_alive: Callable[[], bool]
) -> None:
    while folder.summary()["status"] in ("starting", "running") and is_alive():
        refresh()
        time.sleep(0.15)


def raise_unless_complete(folder: RunFolder) -> None:
    summary = folder.summary()
    if summary["status"] == "refused":
        raise UserError(summary["error"])
    if summary["status"] != "completed":
        cause = summary.get("error") or f"Flower stopped early: {_last_error(folder.log_file)}"
        folder.set_status("failed", cause)
        raise RunError(
            f"{cause}\nThe checkpoints so far are kept, for `fl-debias resume`. "
            f"The log is {folder.log_file}."
        )


def _last_error(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()[-200:]
    return next((line.strip() for line in reversed(lines) if "Error" in line), "it gave no cause.")
