"""A client, and the data and models that it keeps in memory between messages."""

from functools import cached_property
from pathlib import Path

import torch

from clients.node.store import Store
from fl_debias.base.storage import Json, file_name, write_tensors
from fl_debias.base.tensors import Tensors
from fl_debias.config.model import Config
from fl_debias.data.dataset import ClientData, Schema, Shard
from fl_debias.data.inputs.resident import resident, resident_bytes
from fl_debias.models.build import build_model
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel


class Run:
    """What the clients of one run have in common."""

    def __init__(self, briefing: Json, state_root: Path) -> None:
        self.config, self.state_root = Config.model_validate(briefing["config"]), state_root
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
        data, schema, device = self.shard.encode(self.run.schema), self.run.schema, self.run.device
        if device.type == "cpu" or not resident_bytes(len(self.shard.dataset), schema):
            return data
        return ClientData(*(resident(s, device) for s in (data.train, data.validation, data.test)))

    def keep(self, stage: str, shared: SavedModel, own: Tensors, counts: Tensors) -> None:
        """Store this client's own part of a finished stage."""
        write_tensors(self.folder / "personal" / f"{stage}.safetensors", own)
