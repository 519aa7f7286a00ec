"""The simulated client that a partition id stands for.

A Ray actor serves many clients in turn, so data is cached by client, and state never is.
"""

import json
from functools import lru_cache
from pathlib import Path

from clients.node.client import Client, Run
from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Shard
from fl_debias.data.settings import DataSettings, PartitionSettings
from fl_debias.data.sources import simulate


@lru_cache(maxsize=1)
def simulated_clients(briefing: str) -> list[Client]:
    fields = json.loads(briefing)
    if "state_root" not in fields:
        raise UserError("its node config needs name, data-path and state-dir.")
    run = Run(fields, Path(fields["state_root"]))
    if not run.state_root.parent.is_dir():
        raise UserError(f"its Ray node does not share {run.state_root.parent}, as every node must.")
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
