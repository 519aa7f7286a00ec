"""A run folder of format 1, as the steps of the migration see and change it: in memory."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from fl_debias.base import storage
from fl_debias.base.settings import Flat, flatten
from fl_debias.base.storage import Json

if TYPE_CHECKING:
    from fl_debias.base.tensors import Tensors


class OldRun:
    """A file is named by its path inside the folder, such as `results/global.json`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings: Flat = dict(flatten(yaml.safe_load((path / "config.yaml").read_bytes())))
        self.is_first_release = "data.rules" not in self.settings
        self.state: Flat = {}  # further values for config.yaml, dropped where they have no effect
        self._json: dict[str, Json] = {}
        self._tensors: dict[str, tuple[Tensors, Json]] = {}

    def names(self, pattern: str) -> list[str]:
        return sorted(file.relative_to(self.path).as_posix() for file in self.path.glob(pattern))

    def json(self, name: str) -> Json | None:
        """What is changed in it is stored."""
        if name not in self._json and (self.path / name).exists():
            self._json[name] = storage.read_json(self.path / name)
        return self._json.get(name)

    def put_json(self, name: str, fields: Json) -> None:
        self._json[name] = fields

    def tensors(self, name: str) -> tuple["Tensors", Json]:
        """A change is stored only by `put_tensors`."""
        return self._tensors.get(name) or storage.read_tensors(self.path / name)

    def put_tensors(self, name: str, tensors: "Tensors", fields: Json) -> None:
        self._tensors[name] = tensors, fields

    def changes(self) -> Iterator[tuple[str, bytes]]:
        for name, fields in self._json.items():
            yield name, json.dumps({"format": storage.FORMAT} | fields, indent=1).encode()
        for name, (tensors, fields) in self._tensors.items():
            yield name, storage.packed(tensors, fields)
