"""Use the models of a finished run."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.weights import GroupWeights, count_groups
from fl_debias.algorithms.calibration import CalibrationSettings, calibrate
from fl_debias.base import seeds, storage
from fl_debias.base.errors import UserError
from fl_debias.base.settings import did_you_mean, nest
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors, section, snapshot
from fl_debias.data.backbones.backbone import OPENED, Backbone
from fl_debias.data.dataset import Column
from fl_debias.data.own.labels import as_given
from fl_debias.data.settings import DataSettings
from fl_debias.debiasing.stages import stored_stages
from fl_debias.folders.run import Lent, RunFolder
from fl_debias.models.build import example_inputs
from fl_debias.models.decision import Decision
from fl_debias.models.saved import SavedModel, checking
from fl_debias.models.split import SplitModel, split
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


def personalize(
    model: nn.Module, inputs: Tensor, labels: Tensor, biases: ArrayLike | None = None
) -> SplitModel:
    """A shared model's copy for a client that joins after training: only its offset is fitted.

    Give a debiased model `biases`, a value or a row of values for each input. The fit then
    balances them within each label; otherwise it can bring the shortcut back.
    """
    if len(inputs) != len(labels) or len(labels) == 0:
        raise UserError(f"There are {len(inputs)} inputs and {len(labels)} labels.")
    if isinstance(model, SplitModel):
        model = copy.deepcopy(model)
    else:
        model = split(model, inputs[:2].to(next(model.parameters(), inputs).device))
    if labels.min() < 0 or labels.max() >= (classes := model.head.out_features):
        raise UserError(f"Labels must be from 0 to {model.head.out_features - 1}.")
    labels = labels.cpu()
    balance = None if biases is None else _balance(labels, biases, classes)
    samples = Samples(inputs.__getitem__, labels, torch.empty(len(labels), 0))
    start = torch.zeros(model.head.in_features, device=model.device)
    with seeds.seeded(0, "personalize"), torch.enable_grad():
        model.absorb(calibrate(model, samples, start, CalibrationSettings(), balance))
    return model


def _balance(labels: Tensor, biases: ArrayLike, classes: int) -> Tensor:
    values = np.atleast_1d(np.asarray(biases.cpu() if isinstance(biases, Tensor) else biases))
    if len(values) != len(labels):
        raise UserError(f"There are {len(labels)} labels and {len(values)} bias values.")
    groups = Column.of(values.tolist())  # each combination of several biases is a value
    codes = torch.from_numpy(groups.codes)[:, None]
    counts = count_groups(labels, codes, (classes, len(groups.names)))
    return GroupWeights.of_any(counts).of(labels, codes)


def pick_stage(folder: RunFolder, stage: str | None) -> str:
    finished = [name for name in stored_stages() if folder.result(name)]
    if not finished:
        raise UserError(f"{folder.path} has no model yet. Finish it with `fl-debias resume`.")
    if stage is not None and stage not in finished:
        raise UserError(f"The run has no stage '{stage}'; it has {', '.join(finished)}.")
    chosen = folder.summary().get("chosen")
    return stage or (chosen if chosen in finished else finished[0])
