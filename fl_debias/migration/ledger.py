"""Format 1 named a site's account after a digest of the settings, and those have changed since."""

import json
from pathlib import Path

from fl_debias.base import storage


def adopt_account(account: Path, home: Path, splits: str) -> None:
    """Give a run's last account of format 1, and its stored replies, the name of `account`."""
    pinned = home / "data.json"
    if account.exists() or (pinned.exists() and storage.read_json(pinned)["digest"] != splits):
        return
    found = account.parent.glob(f"{home.name}.*.json")
    if old := [path for path in found if json.loads(path.read_bytes())["format"] == 1]:
        last = max(old, key=lambda path: path.stat().st_mtime_ns)
        for replies in home.glob(f"clients/*/released/{last.stem}"):
            replies.rename(replies.with_name(account.stem))
            storage.sync([replies.parent])
        last.rename(account)
        storage.sync([account.parent])
