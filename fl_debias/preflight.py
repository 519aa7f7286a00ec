"""Everything that can be found wrong before training, found in seconds."""

import csv
import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from bise_pruning.analysis import find_structure
from bise_pruning.errors import BiseError
from bise_pruning.samples import Samples
from bise_pruning.weights import GroupWeights, count_groups
from fl_debias import storage
from fl_debias.config.model import Config
from fl_debias.console import spreadsheet_text
from fl_debias.data.agreement import agree
from fl_debias.data.dataset import ClientData, Schema, Shard
from fl_debias.data.settings import LISTED
from fl_debias.data.sources import pooled, simulate, single_shard
from fl_debias.errors import UserError
from fl_debias.imports import import_extra
from fl_debias.models.build import build_model, example_inputs
from fl_debias.models.split import SplitModel
from fl_debias.rundir import RunFolder


@dataclass(frozen=True)
class Survey:
    config: Config  # with `clients` settled
    schema: Schema
    shards: Mapping[str, Shard]
    counts: dict[str, Tensor]  # each client's training rows by group
    notes: list[str]

    def create_folder(self, out: Path) -> RunFolder:
        folder = RunFolder.create(out, self.config)
        storage.write_json(folder.notes_file, {"notes": self.notes})
        if self.config.data.name in LISTED:
            storage.write_bytes(folder.splits_file, self._splits_csv().encode())
        return folder

    def _splits_csv(self) -> str:
        """Where each row of the user's file went. Rows count from 1, as in `predict`'s output."""
        rows = [
            (row + 1, spreadsheet_text(name), split)
            for name, shard in self.shards.items()
            for split in ("train", "validation", "test")
            for row in getattr(shard, split).tolist()
        ]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([("row", "client", "split"), *sorted(rows)])
        return text.getvalue()


def survey(config: Config) -> Survey:
    shards = simulate(config.data, config.partition, config.clients, config.seed)
    config = config.model_copy(update={"clients": len(shards)})
    if config.late_clients >= len(shards):
        raise UserError(f"late_clients={config.late_clients} leaves no client to train.")
    if config.device == "cuda" and not torch.cuda.is_available():
        raise UserError("device=cuda, but PyTorch finds no GPU.")
    if not any(len(shard.test) for shard in shards.values()):
        raise UserError("The data is too small to hold out a test set.")
    if config.tensorboard:
        import_extra("tensorboard", "tensorboard")
    schema = agree({name: shard.describe() for name, shard in shards.items()}, config.data)
    counts = {
        name: group_counts(shard.encode(schema).train, schema) for name, shard in shards.items()
    }
    model = build_model(config.model, schema, config.seed)

    notes = list(next(iter(shards.values())).dataset.notes)
    if config.debiases:
        members = list(shards)[: len(shards) - config.late_clients]
        total = torch.stack([counts[name] for name in members]).sum(0)
        validation = sum(len(shards[name].validation) for name in members)
        if config.bise.data_path:
            held = operator_data(config, schema)
            total, validation = group_counts(held.train, schema), len(held.validation)
        require_prunable(config, schema, model, total, validation)
    elif config.data.has_bias_labels and not config.algorithm.kind.has_global_model:
        notes.append(f"{config.algorithm.name} has no global model to prune, so BISE will not run.")
    return Survey(config, schema, shards, counts, notes)


def group_counts(samples: Samples, schema: Schema) -> Tensor:
    return count_groups(samples.labels, samples.biases, schema.group_shape)


def require_prunable(
    config: Config, schema: Schema, model: SplitModel, counts: Tensor, validation_rows: int
) -> None:
    if config.bise.select == "best" and validation_rows == 0:
        raise UserError("bise.select=best needs validation data: raise data.validation.")
    try:
        find_structure(model, example_inputs(schema), "head")
        if not config.infers_bias:
            GroupWeights.from_counts(counts, config.bise.weighting)
    except BiseError as error:
        raise UserError(f"{error} To train without BISE, set bise.enabled=false.") from error


def operator_data(config: Config, schema: Schema) -> ClientData:
    """What central BISE works on: the operator's own data, or a simulation's clients pooled."""
    if config.bise.data_path is None:
        shards = list(simulate(config.data, config.partition, config.clients, config.seed).values())
        return pooled(shards[: len(shards) - config.late_clients]).encode(schema)
    shard = single_shard(
        config.data.model_copy(update={"path": config.bise.data_path}), config.seed
    )
    own = agree({"operator": shard.describe()}, config.data)
    strangers = set(own.labels) - set(schema.labels)
    for name, values in own.biases.items():
        strangers |= set(values) - set(schema.biases.get(name, ()))
    if strangers:
        raise UserError(
            f"bise.data_path has values that the clients lack: {sorted(strangers)[:5]}."
        )
    if own.encoding["kind"] == "image" and own.encoding["shape"] != schema.encoding["shape"]:
        raise UserError(
            f"bise.data_path has images of shape {own.encoding['shape']}, unlike the clients."
        )
    return shard.encode(schema)
