"""A real site's own data, or the folder that `fl-debias partition` wrote for it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Column, Dataset, RawInputs, Shard
from fl_debias.data.inputs.given import Given
from fl_debias.data.inputs.pixels import Pixels
from fl_debias.data.inputs.text import Texts
from fl_debias.data.own.forms import source_table
from fl_debias.data.own.recognise import split_column
from fl_debias.data.partition.shift import Shifted
from fl_debias.data.settings import LISTED, DataSettings, SiteDataSettings
from fl_debias.data.sources import read_dataset, single_shard

PARTITION_FILE = "partition.json"
PIXELS_FILE = "pixels.npy"
INPUTS_FILE = "inputs.npy"


def read_site(
    data: DataSettings, path: Path, cache: Path, seed: int, name: str | None = None
) -> Shard:
    """`data` says how to read. Only the site says where, and what its `name` is."""
    own = {"path": path, "cache": cache, "frost": None, "client": None, "in_memory": None}
    shard = _read(
        SiteDataSettings.model_validate(data.model_dump() | own | {"site": name}), path, seed
    )
    return shard.held_out() if name in data.holdout else shard


def _read(data: DataSettings, path: Path, seed: int) -> Shard:
    if not path.exists():
        raise UserError(f"There is no {path}.")
    if data.name in LISTED and data.label and not data.split:
        data = data.model_copy(update={"split": split_column(source_table(data), data.label)})
    if not (path / PARTITION_FILE).is_file():
        if data.name == "digits":
            raise UserError(f"{path} was not written by `fl-debias partition`, as digits must be.")
        if data.own_client in data.holdout:  # it needs no training rows
            dataset = read_dataset(data, seed)
            rows = np.flatnonzero(dataset.labels.codes >= 0)
            return Shard(dataset, rows[:0], rows[:0], rows)
        return single_shard(data, seed)

    # These splits are final: a client that was dealt no test rows holds none out.
    stored = storage.read_json(path / PARTITION_FILE)
    if stored["data"] != data.name:
        raise UserError(f"{path} holds {stored['data']}, but the run's data.name is {data.name}.")
    dataset = read_dataset(data, seed) if data.name in LISTED else _stored(stored, path, data)
    if shift := stored.get("shift"):
        owners, rows, *how = shift
        dataset = replace(
            dataset, inputs=Shifted(dataset.inputs, np.array(owners), np.array(rows), *how)
        )
    assert dataset.splits is not None
    return Shard.of(dataset, np.flatnonzero(dataset.labels.codes >= 0), dataset.splits)


def _stored(stored: storage.Json, path: Path, data: DataSettings) -> Dataset:
    def column(fields: storage.Json) -> Column:
        return Column(fields["names"], np.array(fields["codes"]))

    inputs: RawInputs
    if "texts" in stored:
        inputs = Texts(stored["texts"], data.tokenizer, data.rules)
    elif data.form == "datasets":
        inputs = Given([np.load(path / INPUTS_FILE, mmap_mode="r", allow_pickle=False)[:, None]])
    else:
        inputs = Pixels(np.load(path / PIXELS_FILE, mmap_mode="r", allow_pickle=False))
    biases = {name: column(fields) for name, fields in stored["biases"].items()}
    return Dataset(inputs, column(stored["labels"]), biases, np.array(stored["splits"]))
