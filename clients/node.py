"""Who this node is, and the data and models that it keeps in memory between messages.

A Ray actor serves many clients in turn, so data is cached by client, and state never is.
"""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path

import torch

from clients.store import Store
from fl_debias.config.model import Config
from fl_debias.data.dataset import ClientData, Schema, Shard
from fl_debias.data.settings import DataSettings, PartitionSettings
from fl_debias.data.sources import simulate
from fl_debias.models.build import build_model
from fl_debias.models.split import SplitModel
from fl_debias.storage import Json, file_name


class Run:
    """What the clients of one run have in common."""

    def __init__(self, briefing: Json) -> None:
        self.config = Config.model_validate(briefing["config"])
        self.state_root = Path(briefing["state_root"])
        self._schema = briefing["schema"]
        wants_gpu = self.config.device != "cpu" and torch.cuda.is_available()
        self.device = torch.device("cuda" if wants_gpu else "cpu")

    @cached_property
    def schema(self) -> Schema:
        return Schema(**self._schema)

    @cached_property
    def skeleton(self) -> SplitModel:
        """The architecture. Each message overwrites all its weights."""
        model = build_model(self.config.model, self.schema, self.config.seed, with_weights=False)
        return model.placed(self.device)


class Client:
    def __init__(self, run: Run, name: str, shard: Shard) -> None:
        self.run, self.config, self.name, self.shard = run, run.config, name, shard
        self.folder = run.state_root / file_name(name)
        self.store = Store(self.folder)

    @cached_property
    def data(self) -> ClientData:
        return self.shard.encode(self.run.schema)


def client_for(briefing: str, node_config: Mapping[str, object]) -> Client:
    client = _clients(briefing)[int(str(node_config["partition-id"]))]
    torch.set_num_threads(client.config.threads)
    return client


@lru_cache(maxsize=1)
def _clients(briefing: str) -> list[Client]:
    run = Run(json.loads(briefing))
    config = run.config
    shards = _simulate(
        config.data.model_dump_json(),
        config.partition.model_dump_json(),
        config.clients,
        config.seed,
    )
    # Flower serves nodes in order of partition id: with the largest first, workers end together.
    by_size = sorted(shards, key=lambda name: -len(shards[name].train))
    return [Client(run, name, shards[name]) for name in by_size]


@lru_cache(maxsize=1)
def _simulate(data: str, partition: str, clients: int | None, seed: int) -> dict[str, Shard]:
    """Cached apart, since the briefing changes once the schema is agreed."""
    return simulate(
        DataSettings.model_validate_json(data),
        PartitionSettings.model_validate_json(partition),
        clients,
        seed,
    )
