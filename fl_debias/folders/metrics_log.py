"""metrics.jsonl: a line for each round of each phase. Redoing a round replaces its line."""

import json
from pathlib import Path

from fl_debias.base import storage
from fl_debias.base.storage import Json


class MetricsLog:
    def __init__(self, path: Path, tensorboard: Path | None = None) -> None:
        self.path, self._board = path, None
        rows = map(json.loads, path.read_bytes().splitlines() if path.exists() else [])
        self._lines = {(row["phase"], row["round"]): json.dumps(row) for row in rows}
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(tensorboard))

    def rows(self) -> list[Json]:
        return [json.loads(line) for line in self._lines.values()]

    def record(self, phase: str, round_: int, values: Json) -> None:
        start = {"format": storage.FORMAT, "phase": phase, "round": round_}
        known = json.loads(self._lines.get((phase, round_), "{}"))
        self._lines[phase, round_] = json.dumps(start | known | values)
        for name, value in values.items():
            if self._board and value is not None:
                self._board.add_scalar(f"{phase}/{name}", value, round_)

    def keep(self, phases: tuple[str, ...]) -> None:
        self._lines = {key: line for key, line in self._lines.items() if key[0] in phases}
        self.write()

    def write(self) -> None:
        storage.write_bytes(
            self.path, "".join(f"{line}\n" for line in self._lines.values()).encode()
        )
        if self._board:
            self._board.flush()
