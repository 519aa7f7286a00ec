"""Rewrite a table by its site's mapping, or by `data.recode`, which stands in for several."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyarrow import compute

from fl_debias.base.errors import UserError
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.cells import Cells, category_key, decimal_style
from fl_debias.data.tables.measures import has_unit
from fl_debias.data.tables.rules import SiteMapping
from fl_debias.data.tables.table import TEXT, Mask, Table, header_key


def mapped(table: Table, data: DataSettings) -> Table:
    """A column that the table lacks is passed over: rows to predict have no label."""
    mappings = data.mappings
    table = _renamed(table, mappings.get("", SiteMapping()))
    table = _with_units(table) if data.parsing.measures else table
    for client, mapping in mappings.items():
        rows = _rows_of(client, table, data) if client else np.ones(len(table), bool)
        for name, codes in mapping.codes.items():
            if table.find(name):
                table = _recoded(Cells(table, name, data), codes, rows)
        for name, factor in mapping.units.items():
            if table.find(name):
                table = _scaled(table, name, data, factor, rows)
    return table


def _rows_of(client: str, table: Table, data: DataSettings) -> Mask:
    if not (data.client and table.find(data.client)):
        raise UserError(
            f"data.recode rewrites the rows of '{client}', so {table.path} needs the column "
            f"that data.client names{f', {data.client}' if data.client else ''}."
        )
    cells = Cells(table, data.client, data)
    return (np.array(cells.keys(np.zeros_like(cells.missing))) == category_key(client))[cells.codes]


def _renamed(table: Table, mapping: SiteMapping) -> Table:
    new = {old: name for own, name in mapping.columns.items() if (old := table.find(own))}
    if not new:
        return table
    headers = [new.get(header, header) for header in table.columns]
    keys = list(map(header_key, headers))
    for name in new.values():
        if keys.count(header_key(name)) > 1:
            raise UserError(f"The mapping gives {table.path} a second column named '{name}'.")
    return replace(
        table,
        columns=dict(zip(headers, table.columns.values(), strict=True)),
        typed=frozenset(new.get(header, header) for header in table.typed),
        worded=frozenset(new.get(header, header) for header in table.worded),
    )


def _recoded(cells: Cells, codes: dict[str, str | int | float], rows: Mask) -> Table:
    new = {category_key(old): str(value) for old, value in codes.items()}
    texts = pa.array([new.get(category_key(text), text) for text in cells.values.to_pylist()], TEXT)
    old = cells.table.columns[cells.header]
    return _with(cells.table, cells.header, compute.if_else(rows, texts.take(cells.codes), old))


def _scaled(
    table: Table, name: str, data: DataSettings, by: float | list[float], rows: Mask
) -> Table:
    """Each part is read by itself, so that its codes for missing are found and not multiplied."""
    (factor, offset), values = by if isinstance(by, list) else (by, 0), np.empty(len(table))
    style = decimal_style([Cells(table, name, data)])
    for part in filter(np.any, (rows, ~rows)):
        cells = Cells(replace(table, used=part), name, data)
        values[part] = cells.numbers(style, [])[part]
    values[rows] = values[rows] * factor + offset
    header, texts = table.header(name), pa.array(values, from_pandas=True).cast(TEXT).fill_null("")
    return replace(_with(table, header, texts), typed=table.typed | {header})


def _with_units(table: Table) -> Table:
    """A column such as weight_unit gives each weight its unit."""
    for header, units in table.columns.items():
        named = re.fullmatch(r"(.+?)_?(units?|uom)", header_key(header))
        if named and (measure := table.find(named[1])):
            cells, space = table.columns[measure], pa.scalar(" ", TEXT)
            joined = compute.binary_join_element_wise(cells, units, space)
            table = _with(table, measure, compute.if_else(has_unit(joined), joined, cells))
    return table


def _with(table: Table, header: str, cells: pa.Array) -> Table:
    return replace(table, columns=table.columns | {header: cells}, worded=table.worded - {header})
