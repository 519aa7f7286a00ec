"""The settings that name code. A run folder may be a stranger's, so its word is not enough."""

import shlex
from collections.abc import Collection

from fl_debias.base.errors import UserError
from fl_debias.base.settings import Flat

_KEYS = ("model.name", "algorithm.name", "data.name")


def named_code(settings: Flat) -> dict[str, str]:
    """Each `module:attribute` among them, by its key."""
    return {
        key: name
        for key, name in settings.items()
        if (key in _KEYS or key.endswith(".augment")) and isinstance(name, str) and ":" in name
    }


def require_trusted(settings: Flat, trusted: Collection[str], where: object) -> None:
    if strange := {key: name for key, name in named_code(settings).items() if name not in trusted}:
        names = list(dict.fromkeys(strange.values()))
        uses = [f"{key}={name!r}" for key, name in strange.items()]
        if "data.name" in strange:
            uses.append(f"called with data.path={settings.get('data.path')!r}")
        raise UserError(
            f"{where} asks to run code: {', '.join(uses)}. If you trust it, name it again: add "
            f"{' '.join(f'--trust {shlex.quote(name)}' for name in names)}, or in Python "
            f"trust={names}."
        )
