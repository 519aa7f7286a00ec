"""One phase's checkpoints. The newest two are kept, so a damaged one costs a single round."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from fl_debias.base import storage
from fl_debias.base.errors import RunError
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors


@dataclass
class Checkpoint:
    round: int
    state: Tensors
    notes: Json = field(default_factory=dict)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def latest(self) -> Checkpoint | None:
        paths = self._newest_first()
        for path in paths:
            try:
                return Checkpoint(int(path.stem), *storage.read_tensors(path))
            except storage.UnreadableFile as error:
                logging.getLogger("flwr.fl_debias").warning("%s. Falling back by one round.", error)
        if paths and int(paths[-1].stem) > 1:
            raise RunError(f"Every checkpoint in {self.folder} is damaged.")
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        path = self.folder / f"{checkpoint.round:07}.safetensors"
        storage.write_tensors(path, checkpoint.state, checkpoint.notes)
        for old in self._newest_first():
            if int(old.stem) < checkpoint.round - 1:
                old.unlink()

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.safetensors"), reverse=True)
