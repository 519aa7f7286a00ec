"""Start Flower while a command is still importing torch and checking its settings."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fl_debias.base.errors import UserError

_RUNNING = "run", "resume", "prune", "compare"


@contextmanager
def head_start(words: Sequence[str]) -> Iterator[None]:
    """For a process that ends with its command, whose `words` these are."""
    if not words or words[0] not in (*_RUNNING, "check", "evaluate") or "--help" in words:
        yield
        return
    from fl_debias.commands.apps import APP
    from fl_debias.launch import tuning
    from fl_debias.launch.runtime import keeping_flower

    runs = words[0] in _RUNNING
    with keeping_flower(APP if runs and simulates_here(words[1:]) else None):
        tuning.prepare("fl_debias.commands.runs" if runs else "fl_debias.preflight")
        yield
    gc.freeze()  # or the interpreter would collect several times on its way out


def simulates_here(words: Sequence[str]) -> bool:
    """A guess, without torch. A wrong one costs only time."""
    from fl_debias.config.layers import read_file, read_overrides

    try:
        settings = read_overrides(word for word in words if "=" in word)
        for file in (Path(words[0]), Path(words[0], "config.yaml")) if words else ():
            if file.is_file():
                settings = read_file(file)[0] | settings
    except (UserError, OSError):
        return False
    is_remote = settings.get("coordinator") or os.environ.get("RAY_ADDRESS")
    return settings.get("engine") != "inline" and not is_remote
