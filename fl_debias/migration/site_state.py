"""Upgrade what a site keeps across runs."""

from collections.abc import Iterable
from pathlib import Path

from fl_debias.base import storage
from fl_debias.base.storage import Json


def remember_crowds(state_dir: Path, log: Iterable[Json]) -> None:
    """Format 1 kept the sites of the first secure sum only in the log.

    Without them, a run after the upgrade could be subtracted from one before it.
    """
    if any(state_dir.glob("crowds.*")):
        return
    for entry in log:
        if isinstance(sent := entry.get("sent"), dict) and sent["masked"] and entry["clients"]:
            storage.write_json(state_dir / "crowds.json", {"crowds": [sorted(entry["clients"])]})
            return
