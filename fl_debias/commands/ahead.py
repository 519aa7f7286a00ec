"""Start Flower while a command is still importing torch and checking its settings."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from fl_debias.base.errors import UserError


def flower_for(words: Sequence[str]) -> AbstractContextManager[None]:
    """`words` are the command line's. A wrong guess from them costs only time."""
    if not words or words[0] not in ("run", "resume", "prune", "compare") or "--help" in words:
        return nullcontext()
    from fl_debias.commands.apps import APP
    from fl_debias.launch.runtime import keeping_flower

    return keeping_flower(APP if _simulates_here(words[1:]) else None)


def _simulates_here(words: Sequence[str]) -> bool:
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
