"""A client's columns as `partition` saves them, and the settings that go with them."""

import numpy as np

from fl_debias.base.settings import Flat
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Column, Dataset, Schema, Split
from fl_debias.data.inputs.joined import COLUMNS
from fl_debias.data.own.known import as_trained
from fl_debias.data.own.roles import band_edges, even_edges
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import MARKERS, MISSING, Cells, decimal_style
from fl_debias.data.tables.numbers import Decimal
from fl_debias.data.tables.table import Table

_SPLIT, _GROUP = "fl_debias_split", "fl_debias_group"


def written_columns(
    dataset: Dataset, encoding: Json, data: DataSettings, rows: Array, splits: Array
) -> dict[str, list[str]]:
    table = dataset.table
    assert table is not None
    features = _features(encoding)
    style = _style(table, features, data)

    def numbers(values: Array) -> list[str]:
        texts = ["" if np.isnan(v) else repr(v).removesuffix(".0") for v in values[rows].tolist()]
        return [text.replace(".", ",") for text in texts] if style == "comma" else texts

    def names(column: Column) -> list[str]:
        spelled = ["" if name == MISSING else name for name in column.names]
        return [spelled[code] for code in column.codes[rows]]

    columns = {}
    for header in map(
        table.header, [*features["numeric"], *features["categorical"], *data.columns * data.as_held]
    ):
        cells = table.columns[header].take(rows).to_pylist()
        has_point = header in table.typed and style == "comma"
        columns[header] = [cell.replace(".", ",") for cell in cells] if has_point else cells
    for name, column in (dataset.audits | dataset.biases).items():
        cells = Cells(table, name, data)
        own = numbers(cells.numbers(decimal_style([cells]), [])) if _edges(cells) else names(column)
        columns.setdefault(cells.header, own)
    if targets := dataset.targets:
        columns |= dict(zip(targets.names, map(numbers, targets.values.T), strict=True))
    else:
        columns[_label(dataset, data)] = names(dataset.labels)
    if dataset.groups is not None:
        columns[_GROUP] = [f"g{group}" for group in dataset.groups[rows]]
    return columns | {_SPLIT: [Split(split).name.lower() for split in splits]}


def pinned_columns(dataset: Dataset, schema: Schema, data: DataSettings) -> Flat:
    table = dataset.table
    assert table is not None
    features, label = _features(schema.encoding), _label(dataset, data)
    attributes = {name: Cells(table, name, data) for name in schema.biases | schema.audits}
    named = schema.biases | schema.audits | ({} if dataset.targets else {label: schema.labels})
    kept = [f"{n}:{v}" for n, values in named.items() for v in values if v.lower() in MARKERS]
    written = {*map(table.find, [*features["numeric"], *features["categorical"], *named]), ""}
    trained = as_trained(data, features)

    def of_written(entries: list[str]) -> list[str]:
        return [e for e in entries if ":" not in e or table.find(e.rpartition(":")[0]) in written]

    codes = [name for name in data.categorical if table.find(name) in map(table.find, attributes)]
    pinned = {
        "data.label": label,
        "data.task": schema.target["kind"],
        "data.classes": [] if dataset.targets else schema.labels,
        "data.split": _SPLIT,
        "data.group": "none" if dataset.groups is None else _GROUP,
        "data.bands": [
            f"{name}:{e!r}" for name, cells in attributes.items() for e in _edges(cells)
        ],
        "data.missing": of_written(trained.missing),
        "data.not_missing": of_written(data.not_missing) + kept,
        "data.units": of_written(trained.units),
        "data.decimal": _style(table, features, data),
        "data.numeric": list(features["numeric"]),
        "data.categorical": [*features["categorical"], *codes],
        "data.features": [*features["numeric"], *features["categorical"]],
    }
    return {key: value for key, value in pinned.items() if value or getattr(data, key[5:])}


def _label(dataset: Dataset, data: DataSettings) -> str:
    return ",".join(dataset.targets.names) if dataset.targets else data.label or "label"


def _features(encoding: Json) -> Json:
    own = encoding["parts"][COLUMNS] if "parts" in encoding else encoding
    return {"numeric": {}, "categorical": {}} | own


def _style(table: Table, features: Json, data: DataSettings) -> Decimal:
    """Pinned, since a site's few cells might leave it open."""
    return decimal_style([Cells(table, name, data) for name in features["numeric"]])


def _edges(cells: Cells) -> list[float]:
    is_audit = cells.header not in map(cells.table.find, cells.data.bias)
    return band_edges(cells) or (
        even_edges(cells, np.ones(len(cells.codes), bool)) if is_audit else []
    )
