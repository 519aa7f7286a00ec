"""A real site. Its name, data and state folder come from its node config, never from the server.

For each run it keeps a run folder of its own, so that `predict` and `export` work there offline.
"""

import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path

from clients.node.client import Client, Run
from clients.node.identity import Identity
from clients.node.report import write_own_report
from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.tensors import Tensors
from fl_debias.config.model import Config
from fl_debias.config.resolve import to_yaml
from fl_debias.data.dataset import Shard
from fl_debias.data.site import read_site
from fl_debias.data.tables.delimited import MissingColumn
from fl_debias.debiasing.stages import GLOBAL
from fl_debias.folders.deployment import NodeConfig, SiteFolder
from fl_debias.folders.run import RunFolder
from fl_debias.models.saved import SavedModel
from fl_debias.protocol.envelopes import Briefing

log = logging.getLogger("flwr")


class SiteNode:
    def __init__(self, values: dict[str, object]) -> None:
        self.values = values

    def client(self, briefing: Briefing, name: str, has_begun: bool) -> Client:
        site = Site(briefing, NodeConfig.of(self.values, Path.cwd()))
        site.require_same_data(has_begun)
        return site


class Site(Client):
    def __init__(self, briefing: Briefing, node: NodeConfig) -> None:
        if briefing.identity is None:
            raise UserError("it is a real site, and the run is a simulation.")
        self.home = RunFolder(node.state_dir / storage.file_name(briefing.identity))
        self.edition, self.node = briefing.edition, node
        run = Run(briefing, self.home.clients)
        super().__init__(run, node.name, _read(run.config, node))
        if briefing.agreed is None:
            for note in self.shard.dataset.notes:  # they may quote data
                log.info("%s", note)

    @property
    def identity(self) -> Identity:
        return Identity(SiteFolder(self.node.folder))

    def require_same_data(self, has_begun: bool) -> None:
        """The data is read anew for each message, and other rows would mean other splits."""
        path, digest = self.home.path / "data.json", _digest(self.shard)
        if path.exists():
            if storage.read_json(path)["digest"] != digest:
                raise UserError("its data has changed since this run began. Put it back.")
        elif has_begun:
            storage.write_json(path, {"digest": digest})

    def keep(self, stage: str, shared: SavedModel, own: Tensors, counts: Tensors) -> None:
        home, marker = self.home, self.home.path / "edition.json"
        if marker.exists() and storage.read_json(marker)["edition"] != self.edition:
            home.archive(keep_global=stage != GLOBAL.name)
        storage.write_json(marker, {"edition": self.edition})
        sizes = {self.name: self.shard.describe()["sizes"]}
        storage.write_json(home.roster_file, {"schema": asdict(shared.schema), "sizes": sizes})
        storage.write_bytes(home.config_file, to_yaml(self.config).encode())
        shared.save(home.models / stage)
        super().keep(stage, shared, own, counts)
        home.write_result(stage, {"counts": {key: t.tolist() for key, t in counts.items()}})
        write_own_report(home, self.name, shared.schema)


def _read(config: Config, node: NodeConfig) -> Shard:
    """A reader's error may quote a cell or a file's name, so it stays in this site's log."""
    try:
        cache = node.state_dir / "cache"
        return read_site(config.data, node.data_path, cache, config.seed, node.name)
    except UserError as error:
        log.error("%s", error)
        if isinstance(error, MissingColumn):
            raise UserError(f"its data has no column '{error.column}'.") from None
        raise UserError(
            f"its data cannot be read as data.name={config.data.name}. The site's log says why."
        ) from None


def _digest(shard: Shard) -> str:
    """Of the rows' labels, biases and splits. The inputs could take minutes to hash."""
    digest = hashlib.sha256()
    for column in (shard.dataset.labels, *shard.dataset.biases.values()):
        digest.update(json.dumps(column.names).encode() + column.codes.astype("<i8").tobytes())
    for rows in (shard.train, shard.validation, shard.test):
        digest.update(rows.astype("<i8").tobytes() + b"|")
    return digest.hexdigest()
