"""Features on a client's own disk. Several processes share them, and a kill loses one batch."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fl_debias.base.errors import RunError
from fl_debias.data.copies import private_copies_in
from fl_debias.data.dataset import Array


@dataclass(frozen=True)
class FeatureCache:
    cache: Path  # data.cache
    name: str  # a checksum of the weights, and of how they are used

    def read(self, keys: Sequence[bytes]) -> list[Array | None]:
        with self._open() as base:
            query = "SELECT features FROM known WHERE input = ?"
            rows = [base.execute(query, [key]).fetchone() for key in keys]
        return [row and np.frombuffer(row[0], "<f4") for row in rows]

    def write(self, features: Mapping[bytes, Array]) -> None:
        rows = [(key, own.astype("<f4").tobytes()) for key, own in features.items()]
        with self._open() as base:
            base.executemany("INSERT OR IGNORE INTO known VALUES (?, ?)", rows)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        path = private_copies_in(self.cache) / f"features-{self.name}.sqlite"
        try:
            with closing(sqlite3.connect(path, timeout=600)) as base, base:
                base.execute("CREATE TABLE IF NOT EXISTS known (input BLOB PRIMARY KEY, features)")
                yield base
        except sqlite3.Error as error:
            raise RunError(
                f"Cannot use {path}: {error}. If it is damaged, delete it: it is made again."
            ) from error
