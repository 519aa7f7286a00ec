"""The runs that wait for a site's operator, and those that were approved, with their settings."""

import hashlib
import json
from pathlib import Path

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.settings import did_you_mean
from fl_debias.base.storage import Json

MOST_WAITING = 100


class Approvals:
    def __init__(self, state_dir: Path) -> None:
        # No run's folder can have these names.
        self._waiting, self._approved = state_dir / "runs.waiting", state_dir / "runs.approved"

    def admits(self, run: str, settings: Json) -> bool:
        """If not, the run now waits. Other settings are another request, with another code."""
        asked = {"run": run, "settings": settings}
        name = f"{hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:12]}.json"
        if (self._approved / name).exists():
            return storage.read_json(self._approved / name) == asked
        if not (self._waiting / name).exists():  # what the operator has seen never changes
            for old in self._files()[: 1 - MOST_WAITING]:
                old.unlink()
            storage.write_json(self._waiting / name, asked)
        return False

    def waiting(self) -> dict[str, Json]:
        """By code, the latest last."""
        return {path.stem: storage.read_json(path) for path in self._files()}

    def approve(self, code: str) -> Json:
        if code not in (waiting := self.waiting()):
            hint = did_you_mean(code, waiting) if waiting else ""
            raise UserError(f"No run with the code '{code}' is waiting. {hint}".strip())
        storage.write_json(self._approved / f"{code}.json", waiting[code])
        (self._waiting / f"{code}.json").unlink()
        return waiting[code]

    def _files(self) -> list[Path]:
        return sorted(self._waiting.glob("*.json"), key=lambda path: path.stat().st_mtime)
