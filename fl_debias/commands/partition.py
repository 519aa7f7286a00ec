"""`partition`: a simulation's clients as one data folder for each site.

A user's own rows keep their form, so that a rehearsal goes through the readers that real sites use.
"""

import csv
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.config.layers import Flat, nest
from fl_debias.config.model import Config
from fl_debias.config.resolve import to_flat
from fl_debias.data.dataset import Array, Column, Dataset, Shard, Split
from fl_debias.data.inputs.arrays import Numbers
from fl_debias.data.inputs.given import Given
from fl_debias.data.inputs.pixels import Pixels
from fl_debias.data.inputs.tabular import Tabular
from fl_debias.data.inputs.text import Texts
from fl_debias.data.own.forms import image_paths, source_table
from fl_debias.data.own.roles import band_edges
from fl_debias.data.partition.shift import Shifted
from fl_debias.data.settings import LISTED, OWN, DataSettings
from fl_debias.data.site import INPUTS_FILE, PARTITION_FILE, PIXELS_FILE
from fl_debias.data.tables.cells import MARKERS, MISSING, Cells, decimal_style
from fl_debias.data.tables.table import Table, header_key
from fl_debias.folders.run import RunFolder
from fl_debias.preflight import Survey, survey

_SPLIT = "fl_debias_split"
_SIMULATION_ONLY = (
    *(
        "clients",
        "workers",
        "gpu_share",
        "analysis",
        "quorum",
        "timeout",
        "coordinator",
        "sites",
        "partition.",
    ),
    *("data.path", "data.cache", "data.frost", "data.client", "data.share", "data.ignore"),
    *("data.encoding", "data.sheet", "data.in_memory", "data.group"),
)


def write_partition(config: Config, out: Path) -> dict[str, Path]:
    """Each client's folder. Beside them, experiment.yaml repeats the simulation on those."""
    if config.is_deployed:
        raise UserError("`partition` deals out a simulation's data: leave out the coordinator.")
    RunFolder.require_vacant(out)
    found, data = survey(config), config.data
    folders = {name: out / storage.file_name(name) for name in found.shards}
    for name, shard in found.shards.items():
        folders[name].mkdir(parents=True)
        _write_shard(shard, data, folders[name])
    document = {"format": storage.FORMAT} | nest(_experiment(found))
    text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
    storage.write_bytes(out / "experiment.yaml", text.encode())
    return folders


def _experiment(found: Survey) -> Flat:
    """What one site could not tell from its own rows is pinned."""
    data, encoding = found.config.data, found.schema.encoding
    effective = to_flat(found.config)
    flat = {k: v for k, v in effective.items() if not k.startswith(_SIMULATION_ONLY)}
    if data.form in OWN:
        flat["data.classes"] = found.schema.labels
    if data.name in LISTED:
        flat["data.split"], table = _SPLIT, source_table(data)
        edges = {name: band_edges(Cells(table, name, data)) for name in data.bias}
        flat["data.bands"] = [f"{name}:{edge!r}" for name in edges for edge in edges[name]]
        named = {str(data.label): found.schema.labels} | found.schema.biases
        kept = [f"{n}:{v}" for n, values in named.items() for v in values if v.lower() in MARKERS]
        flat["data.not_missing"] = [*data.not_missing, *kept]
        flat["data.decimal"] = "point"
    if data.name == "table":
        codes = [
            name for name in data.categorical if table.find(name) in map(table.find, data.bias)
        ]
        flat["data.numeric"] = list(encoding["numeric"])
        flat["data.categorical"] = [*encoding["categorical"], *codes]
    return {key: value for key, value in flat.items() if key in effective}


def _write_shard(shard: Shard, data: DataSettings, folder: Path) -> None:
    dataset, parts = shard.dataset, (shard.train, shard.validation, shard.test)
    rows, splits = np.concatenate(parts), np.repeat(list(Split), list(map(len, parts)))
    stored: storage.Json = {"data": data.name}
    if isinstance(shift := dataset.inputs, Shifted):  # the site applies it, as the simulation does
        how = shift.clients, shift.strength, shift.seed
        stored["shift"] = [shift.owners[rows].tolist(), rows.tolist(), *how]
        dataset = replace(dataset, inputs=shift.inputs)
    if data.name in LISTED:
        assert data.label is not None
        table = source_table(data)
        targets = {data.label: dataset.labels} | dataset.biases
        columns = {name: _cells(column, rows) for name, column in targets.items()}
        for name in data.bias:  # a site cuts its bands itself
            if band_edges(cells := Cells(table, name, data)):
                columns[name] = _written(cells.numbers(decimal_style([cells]), [])[rows])
        columns[_SPLIT] = [Split(split).name.lower() for split in splits]
        _write_listed(dataset, table, data, rows, columns, folder)
    else:
        stored |= {
            "labels": _coded(dataset.labels, rows),
            "biases": {name: _coded(column, rows) for name, column in dataset.biases.items()},
            "splits": splits.tolist(),
        }
        if isinstance(dataset.inputs, Texts):
            stored["texts"] = [dataset.inputs.texts[row] for row in rows]
        elif isinstance(dataset.inputs, Given):
            _write_given(dataset.inputs, rows, folder / INPUTS_FILE)
        else:
            assert isinstance(dataset.inputs, Pixels)
            _write_pixels(dataset.inputs, rows, folder / PIXELS_FILE)
    storage.write_json(folder / PARTITION_FILE, stored)


def _write_listed(
    dataset: Dataset,
    table: Table,
    data: DataSettings,
    rows: Array,
    columns: dict[str, list[str]],
    folder: Path,
) -> None:
    inputs = dataset.inputs
    if isinstance(inputs, Numbers):
        arrays = {name: np.array(column) for name, column in columns.items()}
        np.savez(folder / "data.npz", allow_pickle=False, x=inputs.values[rows], **arrays)
        return
    features = {}
    if data.image:
        (folder / "images").mkdir()
        paths = image_paths(table, data.image)
        features[data.image] = names = [f"images/{row}{paths[row].suffix}" for row in rows]
        for row, name in zip(rows, names, strict=True):
            shutil.copyfile(paths[row], folder / name)
    else:
        keys = (
            [*inputs.numeric, *inputs.categorical] if isinstance(inputs, Tabular) else [data.text]
        )
        for key in set(keys) - set(map(header_key, columns)):
            header = table.header(str(key))
            if isinstance(inputs, Tabular) and key in inputs.numeric:
                features[header] = _written(inputs.numeric[str(key)][rows])
            else:
                features[header] = table.columns[header].take(rows).to_pylist()
    _write_csv(folder / "metadata.csv", dict(sorted(features.items())) | columns)


def _write_csv(path: Path, columns: dict[str, list[str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        lines: list[Sequence[str]] = [list(columns), *zip(*columns.values(), strict=True)]
        csv.writer(file, lineterminator="\n").writerows(lines)


def _write_pixels(pixels: Pixels, rows: Array, path: Path) -> None:
    _, *shape = pixels.images.shape
    with path.open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(rows), *shape)}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(rows), 256):
            file.write(pixels.images[rows[start : start + 256]].tobytes())


def _write_given(inputs: Given, rows: Array, path: Path) -> None:
    first = inputs[0].numpy()
    stored = np.lib.format.open_memmap(path, "w+", first.dtype, (len(rows), *first.shape))
    for position, row in enumerate(rows.tolist()):
        stored[position] = inputs[row].numpy()
    stored.flush()


def _written(numbers: Array) -> list[str]:
    """With a decimal point, whatever the source had: a site's few cells might leave it open."""
    return ["" if np.isnan(v) else repr(v).removesuffix(".0") for v in numbers.tolist()]


def _cells(column: Column, rows: Array) -> list[str]:
    names = ["" if name == MISSING else name for name in column.names]
    return [names[code] for code in column.codes[rows]]


def _coded(column: Column, rows: Array) -> storage.Json:
    return {"names": column.names, "codes": column.codes[rows].tolist()}
