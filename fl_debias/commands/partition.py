"""`partition`: a simulation's clients as one data folder for each site.

A user's own rows keep their form, so that a rehearsal goes through the readers that real sites use.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.config.layers import Flat, nest
from fl_debias.config.model import Config, is_state
from fl_debias.config.resolve import to_flat
from fl_debias.data.dataset import Shard, Split
from fl_debias.data.forms.registry import form_of
from fl_debias.data.inputs.frozen import Frozen
from fl_debias.data.inputs.joined import main_inputs
from fl_debias.data.partition.file import PARTITION_FILE
from fl_debias.data.partition.shift import Shifted
from fl_debias.data.partition.written import pinned_columns, written_columns
from fl_debias.data.settings import DataSettings
from fl_debias.data.site import store_benchmark
from fl_debias.folders.run import RunFolder
from fl_debias.preflight import Survey, survey

_SIMULATION_ONLY = (
    *("clients", "workers", "gpu_share", "analysis", "quorum", "timeout", "coordinator", "sites"),
    *("partition.", "data.path", "data.cache", "data.frost", "data.client", "data.share"),
    *("data.ignore", "data.encoding", "data.sheet", "data.in_memory", "data.recode"),
)


def write_partition(config: Config, out: Path) -> dict[str, Path]:
    """Each client's folder. Beside them, experiment.yaml repeats the simulation on those."""
    if config.is_deployed:
        raise UserError("`partition` deals out a simulation's data: leave out the coordinator.")
    RunFolder.require_vacant(out)
    found = survey(config)
    storage.make_private_folder(out)
    experiment = _experiment(found)
    folders = {name: out / storage.file_name(name) for name in found.shards}
    for name, shard in found.shards.items():
        folders[name].mkdir()
        stored = _write_shard(shard, config.data, found.schema.encoding, folders[name])
        storage.write_json(
            folders[name] / PARTITION_FILE, {"data": experiment["data.name"]} | stored
        )
    state = {key: experiment.pop(key) for key in list(filter(is_state, experiment))}
    document = {"format": storage.FORMAT} | nest(experiment) | {"state": state}
    text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
    storage.write_bytes(out / "experiment.yaml", text.encode())
    return folders


def _experiment(found: Survey) -> Flat:
    """What one site could not tell from its own rows is pinned."""
    data, dataset = found.config.data, next(iter(found.shards.values())).dataset
    flat = {k: v for k, v in to_flat(found.config).items() if not k.startswith(_SIMULATION_ONLY)}
    if not flat.get("privacy.secure"):  # real sites have a default of their own
        flat.pop("privacy.secure", None)
    if dataset.table is None:
        return flat
    return flat | pinned_columns(dataset, found.schema, data) | form_of(data).pinned(data)


def _write_shard(
    shard: Shard, data: DataSettings, encoding: storage.Json, folder: Path
) -> storage.Json:
    dataset, parts = shard.dataset, (shard.train, shard.validation, shard.test)
    rows, splits = np.concatenate(parts), np.repeat(list(Split), list(map(len, parts)))
    stored, inputs = storage.Json(), dataset.inputs
    if isinstance(inputs, Shifted):  # the site applies it, as the simulation does
        how = inputs.clients, inputs.strength, inputs.seed
        stored["shift"] = [inputs.owners[rows].tolist(), rows.tolist(), *how]
        inputs = inputs.inputs
    if isinstance(inputs := main_inputs(inputs), Frozen):
        inputs = inputs.inputs
    if dataset.table is None:
        return stored | store_benchmark(replace(dataset, inputs=inputs), rows, splits, folder)
    form_of(data).write(
        inputs, rows, written_columns(dataset, encoding, data, rows, splits), folder
    )
    return stored
