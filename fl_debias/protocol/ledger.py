"""Which clients each request was summed over. Two different groups would expose the odd one out."""

import json
from pathlib import Path
from typing import NamedTuple

from fl_debias.base import storage


class Entry(NamedTuple):
    nonce: str
    clients: list[str]


class Ledger:
    """The server keeps one, and so does each client, which need not trust the server's."""

    def __init__(self, folder: Path, durable: bool) -> None:
        self.folder, self.durable = folder, durable

    def entries(self, digest: str) -> list[Entry]:
        path = self._path(digest)
        return [Entry(*e) for e in storage.read_json(path).get(digest, [])] if path.exists() else []

    def add(self, digest: str, entry: Entry) -> None:
        path = self._path(digest)
        page = storage.read_json(path) if path.exists() else {}
        page.setdefault(digest, []).append(entry)
        text = json.dumps({"format": storage.FORMAT} | page)
        storage.write_bytes(path, text.encode(), durable=self.durable)

    def _path(self, digest: str) -> Path:
        return self.folder / f"{digest[:2]}.json"  # few files, and none of them long
