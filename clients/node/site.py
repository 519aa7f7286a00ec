"""A real site. Its name, data and state folder come from its node config, never from the server.

For each run it keeps a run folder of its own, so that `predict` and `export` work there offline.
"""

from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from clients import policy
from clients.node import log
from clients.node.client import Client, Run
from clients.node.identity import Identity
from clients.node.ledger import account_of
from clients.node.reading import Reading
from clients.node.report import write_own_report
from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.tensors import Tensors
from fl_debias.config.model import Config
from fl_debias.config.resolve import to_yaml
from fl_debias.debiasing.stages import GLOBAL
from fl_debias.folders.deployment import NodeConfig, SiteFolder
from fl_debias.folders.run import RunFolder
from fl_debias.models.saved import SavedModel
from fl_debias.protocol.envelopes import Briefing, Order, Reply
from fl_debias.protocol.private.account import Account

_LAST: dict[str, "Site"] = {}  # by name; it lasts as long as the site's worker process


class SiteNode:
    def __init__(self, values: dict[str, object]) -> None:
        self.values = values

    @cached_property
    def node(self) -> NodeConfig:
        return NodeConfig.of(self.values, Path.cwd())

    def holds(self, briefing: Briefing) -> bool:
        """Whether the run must wait for the operator. One that is refused anyway need not."""
        with suppress(UserError):
            if self.node.policy.approve:
                self._allowed(briefing)
                return not policy.is_approved(self.node, briefing)
        return False

    def _allowed(self, briefing: Briefing) -> Config:
        config = Config.model_validate(briefing.config)
        if briefing.identity is None:
            raise UserError("it is a real site, and the run is a simulation.")
        policy.require_allowed(self.node.policy, config, briefing)
        storage.make_private_folder(self.node.state_dir)
        return config

    def client(self, briefing: Briefing, name: str, has_begun: bool) -> Client:
        node, config = self.node, self._allowed(briefing)
        site = _LAST.pop(node.name, None)
        if site is None or not site.reading.is_current(config, node):
            del site  # or the data would be in memory twice
            site = Site(briefing, Reading(config, node))
        elif site.run.briefing != briefing:
            site = Site(briefing, site.reading)
        _LAST[node.name] = site
        site.reading.require_unchanged(site.home.path / "data.json", has_begun)
        return site

    def record(self, order: Order, reply: Reply) -> None:
        with suppress(UserError):  # then the reply only says what its node config lacks
            log.record(self.node, order, reply)


class Site(Client):
    is_real = True

    def __init__(self, briefing: Briefing, reading: Reading) -> None:
        self.reading, self.node, self.edition = reading, reading.node, briefing.edition
        self.home = RunFolder.at(self.node.state_dir / storage.file_name(str(briefing.identity)))
        super().__init__(Run(briefing, self.home.clients), self.node.name, reading.shard)
        self.fewest = self.node.policy.min_sites
        if self.config.privacy.is_private:
            policy.require_budget(self.node, self.config, self.shard, self.account_file)
        if briefing.agreed:  # for its own report: the coordinator learns only how many there are
            storage.write_json(self.home.notes_file, {"notes": self.shard.dataset.notes})

    @property
    def identity(self) -> Identity:
        return Identity(SiteFolder(self.node.folder))

    @cached_property
    def account_file(self) -> Path:
        return account_of(self.node, self.home.path, self.reading.digest)

    def require_affordable(self, account: Account) -> None:
        policy.require_within_total(self.node, account)

    def keep(self, stage: str, shared: SavedModel, own: Tensors, result: storage.Json) -> None:
        home, marker = self.home, self.home.path / "edition.json"
        if marker.exists() and storage.read_json(marker)["edition"] != self.edition:
            home.archive(keep_global=stage != GLOBAL.name)
        storage.write_json(marker, {"edition": self.edition})
        sizes = {self.name: self.shard.describe()["sizes"]}
        storage.write_json(home.roster_file, {"schema": asdict(shared.schema), "sizes": sizes})
        # `predict` then reads a file in this site's own coding.
        data = self.config.data.model_copy(update={"recode": self.node.mapping.as_recode()})
        text = to_yaml(self.config.model_copy(update={"data": data}))
        storage.write_bytes(home.config_file, text.encode())
        shared.save(home.models / stage)
        super().keep(stage, shared, own, result)
        home.write_result(stage, result)
        write_own_report(home, self.name, shared.schema, self.node.data_path)

    def use_by_default(self, stage: str) -> None:
        storage.write_json(self.home.summary_file, self.home.summary() | {"chosen": stage})
        write_own_report(self.home, self.name, self.run.schema, self.node.data_path)
