"""Use the models of a finished run."""

import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.weights import GroupWeights, count_groups
from fl_debias.algorithms.calibration import CalibrationSettings, calibrate
from fl_debias.base import seeds, storage
from fl_debias.base.errors import UserError
from fl_debias.base.settings import did_you_mean
from fl_debias.base.supplied import supplying
from fl_debias.base.tensors import section
from fl_debias.data.dataset import Column
from fl_debias.debiasing.stages import stored_stages
from fl_debias.folders.run import RunFolder
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel, split


def load_model(
    run: str | PathLike[str],
    stage: str | None = None,
    client: str | None = None,
    *,
    model: nn.Module | None = None,
) -> SplitModel:
    """A run's model, in eval mode: shared, or as `client` uses it. By default the chosen stage.

    A run that was made from a module in memory needs one of the same architecture as `model`.
    """
    with supplying(model=model):
        return _load(RunFolder.open(Path(run)), stage, client)


def _load(folder: RunFolder, stage: str | None, client: str | None) -> SplitModel:
    stage = pick_stage(folder, stage)
    saved = SavedModel.read(folder.models / stage)
    if client is None:
        if not folder.config().algorithm.kind.has_global_model:
            raise UserError(f"{folder.config().algorithm.name} has no global model: name a client.")
        return saved.build()

    clients = storage.read_json(folder.roster_file)["sizes"]
    if str(client) not in clients:
        raise UserError(f"The run has no client '{client}'. {did_you_mean(str(client), clients)}")
    own, _ = storage.read_tensors(
        folder.clients / storage.file_name(str(client)) / "personal" / f"{stage}.safetensors"
    )
    model = replace(saved, weights=saved.weights | section("model", own)).build()
    model.absorb(own["offset"])
    return model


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
    return stage or (chosen if chosen in finished else finished[-1])
