"""What every phase of a run on the server shares: its folder, federation, schema and counts."""

import logging
import time
from dataclasses import asdict

import torch
from torch import Tensor

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.data.agreement import agree
from fl_debias.data.dataset import natural_order
from fl_debias.folders.metrics_log import MetricsLog
from fl_debias.models.build import build_model
from fl_debias.models.split import SplitModel
from fl_debias.preflight import require_runnable
from fl_debias.protocol.wire import Packet
from strategies.checks import BadReply, require_tensors
from strategies.federation import Federation
from strategies.nodes import wait_for_sites

log = logging.getLogger("flwr")


class Session:
    def __init__(self, federation: Federation) -> None:
        self.federation, self.config = federation, federation.config
        self.folder = folder = federation.folder
        board = folder.path / "tensorboard" if self.config.tensorboard else None
        self.metrics = MetricsLog(folder.metrics_file, board)
        self._last_logged = 0.0

        # What real sites said at the start lets the run resume while some of them are away.
        known = storage.read_json(folder.sites_file) if folder.sites_file.exists() else {}
        quorum = None if known else 1
        if sites := self.config.sites:
            wait_for_sites(
                federation.grid,
                sites,
                bool(known),
                lambda n: self.show_progress("sites", n, len(sites)),
            )
        descriptions = known.get("descriptions", {}) | self.federation.introduce(quorum)
        names = natural_order(descriptions)
        self.schema = agree({name: descriptions[name] for name in names}, self.config.data)
        self.federation.brief(self.schema)
        self.sizes: dict[str, list[int]] = {name: descriptions[name]["sizes"] for name in names}
        self.late = names[len(names) - self.config.late_clients :]
        # The order of every exchange, and so of every sum.
        self.everyone = sorted(names, key=lambda name: -self.sizes[name][0])
        self.members = [name for name in self.everyone if name not in self.late]
        if known:
            self.counts = {name: torch.tensor(known["counts"][name]) for name in self.members}
        else:
            self.counts = self.ask_counts("query.count", Packet(), self.schema.group_shape, 1)
        total = torch.stack(list(self.counts.values())).sum(0)
        if sites:  # a simulation was checked before Flower started
            require_runnable(self.config, self.schema, self.sizes, total)
        self._record_roster(total)
        if sites and not known:
            counts = {name: table.tolist() for name, table in self.counts.items()}
            storage.write_json(folder.sites_file, {"descriptions": descriptions, "counts": counts})

    def ask_counts(
        self, route: str, request: Packet, shape: tuple[int, ...], quorum: float | None = None
    ) -> dict[str, Tensor]:
        """Each member's training rows by group."""

        def check(name: str, reply: Packet) -> None:
            require_tensors(reply, "counts", {"train": shape})
            counts = reply.sections["counts"]["train"]
            if counts.sum() != self.sizes[name][0] or (counts < 0).any():
                raise BadReply("its group counts are impossible.")

        requests = dict.fromkeys(self.members, request)
        replies = self.federation.ask(route, requests, "Counting", check, quorum)
        return {name: reply.sections["counts"]["train"] for name, reply in replies}

    def initial_model(self) -> SplitModel:
        return build_model(self.config.model, self.schema, self.config.seed)

    def show_progress(self, phase: str, done: int, total: int) -> None:
        storage.write_json(
            self.folder.progress_file, {"phase": phase, "done": done, "total": total}
        )
        if done == total or time.monotonic() - self._last_logged > 2:
            self._last_logged = time.monotonic()
            log.info("%s: %d of %d", phase, done, total)

    def _record_roster(self, counts: Tensor) -> None:
        roster = {"schema": asdict(self.schema), "sizes": self.sizes, "counts": counts.tolist()}
        path = self.folder.roster_file
        if not path.exists():
            storage.write_json(path, roster)
        elif changed := [
            key for key, value in storage.read_json(path).items() if roster[key] != value
        ]:
            raise UserError(
                f"The clients' data has changed since this run began (its {changed[0]})."
            )
