"""Use the models of a finished run."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.base.settings import did_you_mean, nest
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors, section, snapshot
from fl_debias.data.backbones.backbone import OPENED, Backbone
from fl_debias.data.own.labels import as_given
from fl_debias.data.settings import DataSettings
from fl_debias.debiasing.stages import stored_stages
from fl_debias.folders.run import Lent, RunFolder
from fl_debias.models.build import example_inputs
from fl_debias.models.decision import Decision
from fl_debias.models.saved import SavedModel, checking
from fl_debias.models.split import SplitModel
from fl_debias.models.thresholded import logits_from
from fl_debias.models.units import to_users_unit

_ENCODED_BY = "_encoded_by"


@dataclass(frozen=True)
class Trained:
    """All that it takes to get from a user's rows to answers."""

    saved: SavedModel
    network: SplitModel  # for a number, in standard units
    data: DataSettings  # how its inputs are read

    @classmethod
    def of(cls, folder: RunFolder, stage: str | None, client: str | None) -> "Trained":
        with checking(folder.origin):
            stage = pick_stage(folder, stage)
            saved, settings = folder.saved(stage), folder.settings()
            data = DataSettings.model_validate(nest(settings)["data"])
            if client is None:
                if not saved.is_shared:
                    name = settings["algorithm.name"]
                    raise UserError(f"{name} has no global model: name a client.")
                return cls(saved, saved.build(), data).checked()
            own, fields = _own_part(folder, stage, str(client))
            network = replace(saved, weights=saved.weights | section("model", own)).build()
            network.absorb(own["offset"])
            decision = fields.get("decision") or saved.decision
            saved = replace(saved, weights=snapshot(network), decision=decision, is_shared=True)
            return cls(saved, network, data).checked()

    @cached_property
    def decision(self) -> Decision:
        return Decision(self.saved.schema, self.saved.decision)

    @property
    def classes(self) -> list[Any]:
        """Or the labels' names; as the user gave them."""
        schema = self.saved.schema
        if schema.task.reads == "names":
            return as_given(schema.labels, schema.target.get("type", "str"))
        return schema.task.questions

    @torch.no_grad()
    def probe(self) -> Tensor:
        """What it gives for a few made-up rows."""
        biases = torch.zeros(2, len(self.saved.schema.biases), dtype=torch.long)
        features = self.network.extractor(example_inputs(self.saved.schema, 2))
        return self.decision(logits_from(self.network, features, biases), biases)[0]

    def checked(self) -> "Trained":
        if any(weight.isnan().any() for weight in self.saved.weights.values()):
            raise ValueError("its weights hold NaN")
        outputs = torch.zeros(1, self.saved.schema.task.outputs)
        if not self.decision(outputs)[0].isfinite().all():
            raise ValueError("its calibration holds NaN")
        return self


def load_model(
    run: str | PathLike[str],
    stage: str | None = None,
    client: str | None = None,
    *,
    model: nn.Module | str | None = None,
    trust: Collection[str] = (),
) -> SplitModel:
    """A run's model, in eval mode: shared, or as `client` uses it. By default the chosen stage.

    It returns logits, or a number in the user's unit. A run that was made from a module in memory
    needs one of the same architecture as `model`. One that names code needs that name in `trust`.
    """
    folder = RunFolder.open(Path(run), Lent.of(None, model, trust))
    trained = Trained.of(folder, stage, client)
    network, encoding = trained.network, trained.saved.schema.encoding
    to_users_unit(network, trained.saved.schema.task)
    if "backbone" in encoding and OPENED not in encoding:
        network.extractor = nn.Sequential(Backbone.of(encoding).network(), network.extractor)
    elif not encoding.get("given"):
        vars(network)[_ENCODED_BY] = str(folder.origin)
    return network.eval()


def encoding_run(model: nn.Module | None) -> str | None:
    """The run that prepares this model's inputs, if `load_model` gave it."""
    return getattr(model, _ENCODED_BY, None)


def _own_part(folder: RunFolder, stage: str, client: str) -> tuple[Tensors, Json]:
    clients = storage.read_json(folder.roster_file)["sizes"]
    if client not in clients:
        raise UserError(f"The run has no client '{client}'. {did_you_mean(client, clients)}")
    file = folder.clients / storage.file_name(client) / "personal" / f"{stage}.safetensors"
    if not file.exists():
        raise UserError(
            f"{folder.origin} holds no model of '{client}'. A real site's own model stays there, "
            "in the run folder under its state folder."
        )
    return storage.read_tensors(file)


def pick_stage(folder: RunFolder, stage: str | None) -> str:
    finished = [name for name in stored_stages() if folder.result(name)]
    if not finished:
        raise UserError(f"{folder.path} has no model yet. Finish it with `fl-debias resume`.")
    if stage is not None and stage not in finished:
        raise UserError(f"The run has no stage '{stage}'; it has {', '.join(finished)}.")
    chosen = folder.summary().get("chosen")
    return stage or (chosen if chosen in finished else finished[0])
