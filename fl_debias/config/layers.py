"""Read settings from YAML files, presets and KEY=VALUE words, as flat dotted keys.

Values stay text until their field's type reads them, so `1e-3` is a number and a column called
`no` is not a boolean.
"""

from collections.abc import Iterable
from functools import lru_cache
from importlib.resources import files
from pathlib import Path

import yaml

from fl_debias.base.errors import UserError
from fl_debias.base.settings import Flat, did_you_mean, flatten, nest
from fl_debias.base.storage import FORMAT, newer_format
from fl_debias.base.textfiles import read_text
from fl_debias.migration.settings import upgraded

__all__ = ["Flat", "flatten", "nest"]

_PRESETS = files("fl_debias") / "presets"
_MAX_BYTES = 1 << 20
_MAX_KEYS = 2000
_NULLS = ("null", "Null", "NULL", "~", "")


def presets() -> dict[str, str]:
    """Each preset's name and its one-line description."""
    found = sorted(
        (f for f in _PRESETS.iterdir() if f.name.endswith(".yaml")), key=lambda f: f.name[:-5]
    )
    return {f.name[:-5]: f.read_text("utf-8").splitlines()[0].lstrip("# ") for f in found}


def read_preset(name: str) -> Flat:
    if name not in presets():
        raise UserError(f"'{name}' is neither a preset nor a file. {did_you_mean(name, presets())}")
    own = _parse((_PRESETS / f"{name}.yaml").read_text("utf-8"), name)
    return (read_preset(own.pop("preset")) if "preset" in own else {}) | own


def read_file(path: Path) -> tuple[Flat, Flat]:
    """Its settings; and, if a run wrote it, that run's state."""
    settings = _parse(read_text(path, _MAX_BYTES), str(path))
    if _format(settings, path) < FORMAT:
        return upgraded(settings)
    state = {key: settings.pop(key) for key in list(settings) if key.startswith("state.")}
    settings.pop("format", None)
    return settings, {key.removeprefix("state."): value for key, value in state.items()}


def format_of(path: Path) -> int:
    return _format(_parse(read_text(path, _MAX_BYTES), str(path)), path)


def _format(settings: Flat, path: Path) -> int:
    if (version := settings.get("format", str(FORMAT))) not in map(str, range(1, FORMAT + 1)):
        raise newer_format(path, version)
    return int(version)


def read_overrides(words: Iterable[str]) -> Flat:
    settings = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not key.strip():
            raise UserError(f"'{word}' is not of the form KEY=VALUE.")
        settings[key.strip()] = None if value.strip() in _NULLS else value.strip()
    return settings


@lru_cache(maxsize=8)  # a run reads its own file many times
def _composed(text: str) -> yaml.Node | None:
    return yaml.compose(text, yaml.BaseLoader)


def _parse(text: str, source: str) -> Flat:
    try:
        root = _composed(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{source} is not valid YAML: {error}") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(f"{source} must hold settings, one `key: value` on each line.")
    settings: Flat = {}
    pending = [("", root)] if root else []
    for _ in range(_MAX_KEYS):  # bounded, since aliases can make a small file endless
        if not pending:
            return settings
        key, node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            prefix = f"{key}." if key else ""
            pending += [
                (f"{prefix}{_text(name, source)}", value) for name, value in node.value[::-1]
            ]
        elif key in settings:
            raise UserError(f"{source}, line {node.start_mark.line + 1}: '{key}' is set twice.")
        elif isinstance(node, yaml.SequenceNode):
            settings[key] = [_text(item, source) for item in node.value]
        else:
            is_null = node.value in _NULLS and not getattr(node, "style", None)
            settings[key] = None if is_null else node.value
    raise UserError(f"{source} has more than the limit of {_MAX_KEYS} keys.")


def _text(node: yaml.Node, source: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(f"{source}, line {node.start_mark.line + 1}: expected a plain value.")
    return str(node.value)
