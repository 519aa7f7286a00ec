"""Everything that can be found wrong before training, found in seconds."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bise_pruning.errors import BiseError
from bise_pruning.graph.analysis import find_structure
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.targets import Classes
from bise_pruning.samples.weights import GroupWeights, count_groups
from bise_pruning.search.budget import Budget
from fl_debias.algorithms.base import ServerPlugin
from fl_debias.algorithms.registry import server_plugins
from fl_debias.base import storage
from fl_debias.base.console import spreadsheet_text
from fl_debias.base.devices import gpu_memories
from fl_debias.base.errors import UserError
from fl_debias.base.imports import import_extra
from fl_debias.base.settings import did_you_mean
from fl_debias.config.model import Config
from fl_debias.config.pretrained import cuts_backbone
from fl_debias.data.agreement import agree
from fl_debias.data.dataset import Schema, Shard, natural_order
from fl_debias.data.forms.registry import FORMS
from fl_debias.data.inputs.augment import augmented
from fl_debias.data.sources import pooled, require_holdout, simulate, single_shard
from fl_debias.folders.deployment import CoordinatorFolder
from fl_debias.folders.run import RunFolder
from fl_debias.models.build import build_model, example_inputs
from fl_debias.models.opened import opened
from fl_debias.models.rehearsal import ROWS, lent_randomness, rehearse
from fl_debias.models.split import SplitModel
from fl_debias.privacy_checks import require_small_delta, require_trainable
from fl_debias.protocol.privacy import FEWEST, require_crowds
from fl_debias.scores.offsets import require_thresholdable
from fl_debias.scores.positive import require_findable
from fl_debias.startup.schema import simulated_schema

_read: dict[str, Mapping[str, Shard]] = {}


@dataclass(frozen=True)
class Survey:
    config: Config  # with `clients` settled
    schema: Schema
    shards: Mapping[str, Shard]
    counts: dict[str, Tensor]  # each client's training rows by group
    notes: list[str]

    def create_folder(self, out: Path) -> RunFolder:
        folder = RunFolder.create(out, self.config)
        if not self.config.privacy.is_private:  # they quote the data, and the report shows them
            storage.write_json(folder.notes_file, {"notes": self.notes})
        if self.config.data.form in FORMS and self.config.data.form != "image-folders":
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


def shards_of(config: Config) -> Mapping[str, Shard]:
    """Each simulated client's rows. A process reads them once, until `forget_data`."""
    key = config.model_dump_json(include={"data", "partition", "seed"})
    if key not in _read or config.clients not in (None, len(_read[key])):
        forget_data()
        _read[key] = simulate(config.data, config.partition, config.clients, config.seed)
    return _read[key]


def forget_data() -> None:
    _read.clear()


def survey(config: Config) -> Survey:
    forget_data()  # the files may have changed since this process last saw them
    shards = shards_of(config)
    config = config.model_copy(update={"clients": len(shards)})
    needs_gpu = config.device == "cuda" or config.train.kernels == "cuda-graphs"
    may_have_gpu = needs_gpu and ("RAY_ADDRESS" in os.environ or gpu_memories())
    if config.device == "cuda" and not may_have_gpu:
        raise UserError("device=cuda, but PyTorch finds no GPU that it can use.")
    if config.train.kernels == "cuda-graphs" and (config.device == "cpu" or not may_have_gpu):
        raise UserError("train.kernels=cuda-graphs needs a GPU.")
    schema = simulated_schema(shards, config)
    train = {name: shard.encode(schema).train for name, shard in shards.items()}
    counts = {name: group_counts(samples, schema) for name, samples in train.items()}
    sizes = {k: [len(own.train), len(own.validation), len(own.test)] for k, own in shards.items()}
    members = roles(sizes, config.late_clients).members
    require_runnable(config, schema, sizes, torch.stack([counts[name] for name in members]).sum(0))

    notes = list(next(iter(shards.values())).dataset.notes)
    notes += rehearse_own_code(config, schema, train[members[0]])
    if config.data.has_bias_labels and not config.algorithm.kind.has_global_model:
        notes.append(f"{config.algorithm.name} has no global model to prune, so BISE will not run.")
    return Survey(config, schema, shards, counts, notes)


class Roles(NamedTuple):
    members: list[str]  # they train
    late: list[str]
    held_out: list[str]


def roles(sizes: Mapping[str, Sequence[int]], late: int) -> Roles:
    """From each client's training, validation and test rows. A held-out one has only the last."""
    others = [name for name in sizes if sizes[name][0]]
    if late >= len(others):
        raise UserError(f"late_clients={late} and data.holdout leave no client to train.")
    first_late = len(others) - late
    return Roles(others[:first_late], others[first_late:], [n for n in sizes if not sizes[n][0]])


def with_sites(config: Config) -> Config:
    """With `sites` settled. Their data is checked when the run starts, before round 1."""
    sites = list(dict.fromkeys(config.sites))
    if config.coordinator:
        registered = natural_order(CoordinatorFolder.open(config.coordinator).sites())
        for site in sites:
            if site not in registered:
                raise UserError(f"No site '{site}' is registered. {did_you_mean(site, registered)}")
        sites = sites or registered
    require_holdout(config.data.holdout, sites)
    if config.clients not in (None, len(sites)):
        raise UserError(f"clients={config.clients}, but there are {len(sites)} sites.")
    if config.late_clients >= len(sites):
        raise UserError(f"With {len(sites)} sites, and {config.late_clients} late, none can train.")
    if config.privacy.secure:
        if len(sites) < FEWEST:
            raise UserError(
                f"Secure sums need three sites, and the run has {len(sites)}. Pass "
                "privacy.secure=false; each site must allow that with `secure = false` under "
                "[policy] in its node.toml."
            )
        held_out = len(config.data.holdout)
        require_crowds(len(sites), held_out, config.late_clients, config.participation)
    return config.model_copy(update={"sites": sites, "clients": len(sites)})


def require_runnable(
    config: Config, schema: Schema, sizes: Mapping[str, Sequence[int]], counts: Tensor
) -> None:
    """`counts` are the training rows by group, of all the clients that train."""
    if not any(train and test for train, _, test in sizes.values()):
        raise UserError("The data is too small to hold out a test set.")
    if config.tensorboard:
        import_extra("tensorboard", "tensorboard")
    if config.algorithm.kind.needs_classes and not isinstance(schema.task, Classes):
        raise UserError(
            f"algorithm.name={config.algorithm.name} needs one class for each row, and the target "
            f"is of the kind '{schema.target['kind']}'. Choose another algorithm."
        )
    if config.thresholds:
        require_thresholdable(schema)
    if config.decision.sensitivity:
        require_findable(schema.task, counts, bool(config.data.classes))
    schema = trained_schema(config, schema)
    model = build_model(config.model, schema, config.seed)
    if config.privacy.secure:
        _require_summable(config, sizes, model)
    if config.privacy.is_private:
        require_small_delta(config.privacy.delta, sum(map(sum, sizes.values())))
        require_trainable(config, schema, model)
    if config.debiases:
        validation = sum(sizes[name][1] for name in roles(sizes, config.late_clients).members)
        if config.bise.data_path:
            held = operator_shard(config, schema).encode(schema)
            counts, validation = group_counts(held.train, schema), len(held.validation)
        elif config.privacy.is_private and config.is_deployed:  # noise may hide the shortcut
            counts = torch.arange(1, counts.numel() + 1).view(counts.shape)
        require_prunable(config, schema, model, counts, validation)


def trained_schema(config: Config, schema: Schema) -> Schema:
    """That of the largest model through which the run's gradients pass."""
    return opened(schema) if config.model.unfreeze or cuts_backbone(config) else schema


def rehearse_own_code(config: Config, schema: Schema, samples: Samples | None = None) -> list[str]:
    """A user's model and augmentations, on `samples`, or on made-up inputs without them."""
    if samples is None:
        inputs = example_inputs(schema).abs()
        labels = torch.arange(len(inputs)) % schema.task.outputs
        if not isinstance(schema.task, Classes):
            labels = schema.task.encode(torch.ones(len(inputs), schema.task.outputs))
        samples = Samples(inputs.__getitem__, labels, torch.empty(len(labels), 0))
    rows = torch.arange(min(len(samples), ROWS))
    with lent_randomness():
        for kind in config.train.augment, config.bise.augment, config.bise.finetune.augment:
            if kind != "none" or config.data.backbone is None:  # features are computed later
                augmented(samples, kind).fetch(rows)
    if not config.model.is_users:
        return []
    model, batch = build_model(config.model, schema, config.seed), samples.fetch(rows)
    return rehearse(model, config.model, schema, batch, samples.labels[rows], config.debiases)


def _require_summable(
    config: Config, sizes: Mapping[str, Sequence[int]], model: SplitModel
) -> None:
    _, late, held_out = roles(sizes, config.late_clients)
    require_crowds(len(sizes), len(held_out), len(late), config.participation)
    for name, plugin in server_plugins(config.algorithm.build(), config.dbe, model).items():
        if type(plugin).collect is not ServerPlugin.collect:
            raise UserError(
                f"The server plug-in '{name}' overrides `collect` to read single updates, which "
                "privacy.secure hides. Let it override `next_state`, which gets their mean."
            )


def group_counts(samples: Samples, schema: Schema) -> Tensor:
    return count_groups(samples.codes, samples.biases, schema.group_shape)


def require_prunable(
    config: Config, schema: Schema, model: SplitModel, counts: Tensor, validation_rows: int
) -> None:
    if config.bise.select == "best" and validation_rows == 0:
        raise UserError("bise.select=best needs validation data: raise data.validation.")
    try:
        structure = find_structure(model, example_inputs(schema), "head")
        Budget(structure, config.bise).require_reachable()
        if not (config.infers_bias or schema.by_site):
            GroupWeights.from_counts(counts, config.bise.weighting, schema.task)
    except BiseError as error:
        raise UserError(f"{error} To train without BISE, set bise.enabled=false.") from error


def operator_shard(config: Config, schema: Schema) -> Shard:
    """What central BISE works on: the operator's own data, or a simulation's clients pooled."""
    if config.bise.data_path is None:
        shards = shards_of(config)
        members = roles({n: [len(s.train)] for n, s in shards.items()}, config.late_clients).members
        return pooled([shards[name] for name in members])
    # The clients do the testing, so the operator holds out no rows for it.
    data = config.data.model_copy(update={"path": config.bise.data_path, "test": 0})
    shard = single_shard(data, config.seed)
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
    return shard
