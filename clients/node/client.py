"""A client, and the data and models that it keeps in memory between messages."""

import copy
import hashlib
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import safetensors.torch
from torch import Tensor

from bise_pruning.graph.gates import GatedModel
from bise_pruning.graph.structure import Plan
from bise_pruning.graph.surgery import cut
from clients.node.identity import Identity
from clients.node.store import Store
from fl_debias.base import seeds
from fl_debias.base.devices import pick_device
from fl_debias.base.storage import Json, file_name, write_tensors
from fl_debias.base.tensors import Tensors
from fl_debias.config.model import Config
from fl_debias.data.dataset import Array, ClientData, Schema, Shard
from fl_debias.data.inputs.resident import resident, resident_bytes
from fl_debias.models.build import build_model
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel
from fl_debias.privacy_checks import require_rows_apart
from fl_debias.protocol.envelopes import Briefing
from fl_debias.protocol.privacy import FEWEST
from fl_debias.protocol.private.account import Account
from fl_debias.startup.rows import encoded, usable


class Run:
    """What the clients of one run have in common."""

    def __init__(self, briefing: Briefing, state_root: Path) -> None:
        self.briefing, self.state_root = briefing, state_root
        self.config = Config.model_validate(briefing.config)
        self.device = pick_device(self.config.device)
        self.gated: dict[str, GatedModel] = {}  # the search's frozen model, by its digest
        self._is_rehearsed = False

    @cached_property
    def schema(self) -> Schema:
        assert self.briefing.agreed is not None
        return Schema(**self.briefing.agreed)

    @cached_property
    def skeleton(self) -> SplitModel:
        """The architecture. Each message overwrites all its weights."""
        model = build_model(self.config.model, self.schema, self.config.seed, with_weights=False)
        return model.placed(self.device)

    def require_rows_apart(self) -> None:
        if self.config.model.is_users and not self._is_rehearsed:
            require_rows_apart(self.skeleton.eval(), self.schema)
            self._is_rehearsed = True


class Client:
    fewest = FEWEST  # clients in a secure sum that it joins
    is_real = False  # then what it promises must outlast a crash of its machine
    _whole: "Client | None" = None
    _part: "Client | None" = None

    def __init__(self, run: Run, name: str, shard: Shard) -> None:
        self.run, self.config, self.name, self.shard = run, run.config, name, shard
        if run.briefing.agreed:
            self.shard = usable(shard, run.schema, self.config.privacy.is_private, self.config.seed)
        self.folder = run.state_root / file_name(name)
        self.store = Store(self.folder)
        self._features: dict[str, list[Tensor]] = {}  # by the digest of a model

    @cached_property
    def data(self) -> ClientData:
        schema, device = self.run.schema, self.run.device
        data = encoded(self.shard, schema, self.name)
        if device.type == "cpu" or not resident_bytes(len(self.shard.dataset), schema):
            return data
        train, validation, test = (
            resident(s, device) for s in (data.train, data.validation, data.test)
        )
        return ClientData(train, validation, test, data.audits)

    def model_of(self, state: Tensors, plan: Plan | None = None) -> SplitModel:
        """A model of its own, with what `plan` names cut out."""
        model = cut(self.run.skeleton, plan or {}).placed(self.run.device)
        model.load_state_dict(state)
        return model

    def features_under(self, state: Tensors, plan: Plan | None = None) -> list[Tensor]:
        """Of the training and the validation rows. Those of the last two models are kept."""
        digest = hashlib.sha256(safetensors.torch.save(state)).hexdigest()
        if digest not in self._features:
            model, splits = self.model_of(state, plan), (self.data.train, self.data.validation)
            self._features = dict([*self._features.items()][-1:])
            self._features[digest] = [model.features(own).cpu() for own in splits]
        return self._features[digest]

    @property
    def whole(self) -> "Client":
        """With all its rows. What is stored for each row is computed on this one."""
        return self._whole or self

    def among_whole(self, split: str) -> Array:
        """The places of its rows among those of `whole`, in "train", "validation" or "test"."""
        return np.isin(getattr(self.whole.shard, split), getattr(self.shard, split)).nonzero()[0]

    def with_only(self, shard: Shard) -> "Client":
        """For a secure sum from which it withholds rows."""
        part, splits = self._part, ("train", "validation", "test")
        if not part or not all(np.array_equal(vars(part.shard)[s], vars(shard)[s]) for s in splits):
            self._part = part = copy.copy(self)
            vars(part).pop("data", None)
            part.shard, part._features, part._whole, part._part = shard, {}, self, None
        return part

    @property
    def identity(self) -> Identity | None:
        """Simulated clients have nobody to prove themselves to."""
        return None

    @property
    def account_file(self) -> Path:
        """Of what it has released under differential privacy, in this run."""
        return self.folder / "account.json"

    def require_affordable(self, account: Account) -> None:
        """Only a real site has a budget that spans runs."""

    def seeded(self, *context: str | int) -> AbstractContextManager[None]:
        return seeds.seeded(self.config.seed, self.name, *context)

    def keep(self, stage: str, shared: SavedModel, own: Tensors, result: Json) -> None:
        """Store this client's own part of a finished stage."""
        path = self.folder / "personal" / f"{stage}.safetensors"
        write_tensors(path, own, {"decision": result.get("decision", {})}, may_wait=True)

    def use_by_default(self, stage: str) -> None:
        """A simulated client's models are opened through the server's folder, which knows."""


class Node(Protocol):
    def client(self, briefing: Briefing, name: str, has_begun: bool) -> Client:
        """`has_begun` once the run depends on the client's data staying as it is."""
