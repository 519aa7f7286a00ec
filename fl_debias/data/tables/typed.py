"""Parquet files, DataFrames and rows of Python values, as the text that their CSV would hold."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from fl_debias.base.errors import UserError
from fl_debias.data.tables.rules import Rules
from fl_debias.data.tables.table import TEXT, Table, require_size, tidied, to_numpy

_TODAY = Rules()


def read_columnar(path: Path, rules: Rules) -> Table:
    """Parquet, or Arrow's own file."""
    from pyarrow import feather, parquet

    try:
        if path.suffix.lower() in (".feather", ".arrow"):
            return _from_arrow(path, feather.read_table(path), rules)
        file = parquet.ParquetFile(path)
        require_size(path, file.metadata.num_rows, file.metadata.num_columns)
        return _from_arrow(path, file.read(), rules)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _from_arrow(path: Path, content: pa.Table, rules: Rules) -> Table:
    columns = zip(content.column_names, content.columns, strict=True)
    kept = [(name, cells) for name, cells in columns if not name.startswith("__index_level_")]
    if not rules.arrow_text:
        kept = [(name, [text_of(value) for value in cells.to_pylist()]) for name, cells in kept]
    return from_columns(path, kept, content.num_rows, rules)


def is_frame(source: object) -> bool:
    """Of pandas, polars or Arrow. The class is asked, since a lazy frame works when touched."""
    kind = type(source)
    ways = "iloc", "__arrow_c_stream__", "collect"
    return hasattr(kind, "columns") and any(hasattr(kind, way) for way in ways)


def from_frame(frame: Any, rules: Rules = _TODAY) -> Table:
    """An index with a name counts as a column, as it does in a file."""
    path = Path("the DataFrame")
    if not hasattr(type(frame), "iloc"):
        content = pa.table(frame.collect() if hasattr(frame, "collect") else frame)
        return _from_arrow(path, content, rules)
    if levels := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(levels)
    columns = [(str(name), series) for name, series in frame.items()]
    return from_columns(path, columns, len(frame), rules)


def from_rows(rows: Sequence[Mapping[str, Any]]) -> Table:
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [(str(name), [row.get(name) for row in rows]) for name in names]
    return from_columns(Path("the input"), columns, len(rows))


def from_columns(
    path: Path, columns: Sequence[tuple[str, Any]], rows: int, rules: Rules = _TODAY
) -> Table:
    require_size(path, rows, len(columns))
    read = [(name, *_texts(cells, rules)) for name, cells in columns]
    table = Table.of(
        path, ((name, tidied(texts)) for name, texts, _ in read), range(1, rows + 1), "row"
    )
    kinds = {header: kind for header, (_, _, kind) in zip(table.columns, read, strict=True)}
    typed = (h for h, kind in kinds.items() if types.is_floating(kind) or types.is_decimal(kind))
    worded = (header for header, kind in kinds.items() if "string" in str(kind))
    return replace(table, typed=frozenset(typed), worded=frozenset(worded))


def text_of(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def _texts(cells: Iterable[Any], rules: Rules) -> tuple[pa.Array, pa.DataType]:
    """A column's text, and the type that it had."""
    try:
        array = cells if isinstance(cells, pa.ChunkedArray) else pa.array(cells, from_pandas=True)
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        if types.is_dictionary(array.type):
            texts, kind = _texts(pa.chunked_array([array.dictionary]), rules)
            return texts.take(array.indices).fill_null(""), kind
        if isinstance(array.type, pa.BaseExtensionType):  # a period, an interval, a UUID
            raise TypeError
        if types.is_duration(array.type) and rules.measures:
            days = to_numpy(array) / np.timedelta64(1, "D")
            return pa.array(["" if np.isnan(n) else f"{n} days" for n in days], TEXT), pa.float64()
        texts = array.cast(TEXT)
        if types.is_boolean(array.type):
            texts = compute.utf8_capitalize(texts)
        return texts.fill_null(""), array.type
    except (pa.ArrowException, TypeError, OverflowError):  # mixed, nested, or bytes of no text
        values = cells.to_pylist() if isinstance(cells, pa.ChunkedArray) else list(cells)
        has_fractions = any(isinstance(value, float) and value % 1 > 0 for value in values)
        texts = pa.array([text_of(value) for value in values], TEXT)
        return texts, pa.float64() if has_fractions else pa.null()
