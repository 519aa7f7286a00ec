"""A real site's own data, or the folder that `fl-debias partition` wrote for it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Array, Column, Dataset, RawInputs, Shard
from fl_debias.data.forms.datasets import INPUTS_FILE
from fl_debias.data.images.decoded import write_images
from fl_debias.data.inputs.frozen import frozen
from fl_debias.data.inputs.given import Given
from fl_debias.data.inputs.pixels import Pixels
from fl_debias.data.inputs.text import Texts
from fl_debias.data.partition.file import PARTITION_FILE
from fl_debias.data.partition.shift import Shifted
from fl_debias.data.settings import DataSettings, SiteDataSettings
from fl_debias.data.sources import read_dataset, single_shard
from fl_debias.data.tables.rules import SiteMapping

_PIXELS_FILE = "pixels.npy"


def read_site(
    data: DataSettings,
    path: Path,
    cache: Path,
    seed: int,
    name: str | None = None,
    mapping: SiteMapping = SiteMapping(),  # noqa: B008
) -> Shard:
    """`data` says how to read. Only the site says where, what its `name` is, and its `mapping`."""
    own = {"path": path, "cache": cache, "frost": None, "client": None, "in_memory": None}
    fields = data.model_dump() | own | {"site": name, "mapping": mapping}
    shard = _read(SiteDataSettings.model_validate(fields), path, seed)
    return shard.held_out() if name in data.holdout else shard


def _read(data: DataSettings, path: Path, seed: int) -> Shard:
    if not path.exists():
        raise UserError(f"There is no {path}.")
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
    dataset = _stored(stored, path, data) if "labels" in stored else read_dataset(data, seed)
    if shift := stored.get("shift"):
        owners, rows, *how = shift
        dataset = replace(
            dataset, inputs=Shifted(dataset.inputs, np.array(owners), np.array(rows), *how)
        )
    rows = np.flatnonzero(dataset.labels.codes >= 0)
    if data.all_test:
        return Shard(dataset, rows, rows[:0], rows)
    assert dataset.splits is not None
    return Shard.of(dataset, rows, dataset.splits)


def store_benchmark(dataset: Dataset, rows: Array, splits: Array, folder: Path) -> storage.Json:
    """Its images go into `folder`, and what is returned into the partition file."""

    def coded(column: Column) -> storage.Json:
        return {"names": column.names, "codes": column.codes[rows].tolist()}

    biases = {name: coded(column) for name, column in dataset.biases.items()}
    stored = {"labels": coded(dataset.labels), "biases": biases, "splits": splits.tolist()}
    if isinstance(inputs := dataset.inputs, Texts):
        return stored | {"texts": [inputs.texts[row] for row in rows]}
    assert isinstance(inputs, Pixels)
    write_images(inputs.images, rows, folder / _PIXELS_FILE)
    return stored


def _stored(stored: storage.Json, path: Path, data: DataSettings) -> Dataset:
    def column(fields: storage.Json) -> Column:
        return Column(fields["names"], np.array(fields["codes"]))

    inputs: RawInputs
    if "texts" in stored:
        inputs = Texts(stored["texts"], data.tokenizer, data.parsing.unicode_words)
    elif (path / INPUTS_FILE).exists():
        inputs = Given([np.load(path / INPUTS_FILE, mmap_mode="r", allow_pickle=False)[:, None]])
    else:
        inputs = Pixels(np.load(path / _PIXELS_FILE, mmap_mode="r", allow_pickle=False))
    biases = {name: column(fields) for name, fields in stored["biases"].items()}
    return Dataset(
        frozen(inputs, data), column(stored["labels"]), biases, np.array(stored["splits"])
    )
