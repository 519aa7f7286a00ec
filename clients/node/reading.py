"""A real site's data: read once, and again only when its files have been touched."""

import hashlib
import json
import logging
import os
from functools import cached_property
from pathlib import Path

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.config.model import Config
from fl_debias.data.dataset import Shard
from fl_debias.data.site import read_site
from fl_debias.data.tables.table import OpenQuestion
from fl_debias.folders.deployment import NodeConfig

log = logging.getLogger("flwr")


class Reading:
    def __init__(self, config: Config, node: NodeConfig) -> None:
        self.node, self.settings = node, (config.data, config.seed)
        self.stamp = _stamp(node)  # first, so that a change during the reading shows next time
        self.shard = _read(config, node)
        for note in self.shard.dataset.notes:  # a run that is refused leaves no report
            log.info("%s", note)

    def is_current(self, config: Config, node: NodeConfig) -> bool:
        is_alike = (node, (config.data, config.seed)) == (self.node, self.settings)
        return is_alike and self.stamp == _stamp(node)

    def require_unchanged(self, path: Path, has_begun: bool) -> None:
        """Other rows would mean other splits, and other values another model."""
        stored = storage.read_json(path) if path.exists() else {}
        if not (stored or has_begun):
            return
        # Hashing the files can take minutes, so it is done only if they were touched.
        content = stored["content"] if stored.get("stamp") == self.stamp else self._content
        now = {"digest": self.digest, "content": content, "stamp": self.stamp}
        if any(stored.get(key, now[key]) != now[key] for key in ("digest", "content")):
            raise UserError("its data has changed since this run began. Put it back.")
        if stored != now:
            storage.write_json(path, now)

    @cached_property
    def digest(self) -> str:
        """Of the rows' labels, biases and splits."""
        digest, shard = hashlib.sha256(), self.shard
        for column in (shard.dataset.labels, *shard.dataset.biases.values()):
            digest.update(json.dumps(column.names).encode() + column.codes.astype("<i8").tobytes())
        if targets := shard.dataset.targets:
            digest.update(targets.values.astype("<f8").tobytes())
        for rows in (shard.train, shard.validation, shard.test):
            digest.update(rows.astype("<i8").tobytes() + b"|")
        return digest.hexdigest()

    @cached_property
    def _content(self) -> str:
        digest = hashlib.sha256()
        for path in _files(self.node):
            with open(path, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def _read(config: Config, node: NodeConfig) -> Shard:
    """A reader's error may quote a cell or a file's name, so it stays in this site's log."""
    try:
        return read_site(
            config.data, node.data_path, node.cache, config.seed, node.name, node.mapping
        )
    except UserError as error:
        log.error("%s", error)
        if isinstance(error, OpenQuestion):
            raise UserError(error.public) from None
        raise UserError(
            f"its data cannot be read as data.name={config.data.name}. The site's log says why."
        ) from None


def _stamp(node: NodeConfig) -> str:
    # Unlike the time of modification, that of the last change cannot be set back.
    states = ((path, os.stat(path)) for path in _files(node))
    facts = [(path, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for path, own in states]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _files(node: NodeConfig) -> list[str]:
    found = [str(node.data_path)]
    for folder, inner, names in os.walk(node.data_path):
        inner[:] = (n for n in inner if n[0] != "." and Path(folder, n) != node.state_dir)
        found += (os.path.join(folder, name) for name in names if name[0] != ".")
    return sorted(filter(os.path.isfile, found))
