"""Parquet files, DataFrames and rows of Python values, as the text that their CSV would hold."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import compute, types

from fl_debias.base.errors import UserError
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables.table import TEXT, Table, require_size, tidied


def read_parquet(path: Path, data: DataSettings) -> Table:
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(path)
        require_size(path, file.metadata.num_rows, file.metadata.num_columns)
        content = file.read()
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    columns = zip(content.column_names, content.columns, strict=True)
    kept = [(name, cells) for name, cells in columns if not name.startswith("__index_level_")]
    if data.rules == 1:
        kept = [(name, [text_of(value) for value in cells.to_pylist()]) for name, cells in kept]
    return from_columns(path, kept, content.num_rows)


def is_frame(source: object) -> bool:
    return hasattr(source, "iloc") and hasattr(source, "columns")


def from_frame(frame: Any) -> Table:
    """A pandas DataFrame. An index with a name counts as a column, as it does in a file."""
    if levels := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(levels)
    columns = [(str(name), series) for name, series in frame.items()]
    return from_columns(Path("the DataFrame"), columns, len(frame))


def from_rows(rows: Sequence[Mapping[str, Any]]) -> Table:
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [(str(name), [row.get(name) for row in rows]) for name in names]
    return from_columns(Path("the input"), columns, len(rows))


def from_columns(path: Path, columns: Sequence[tuple[str, Any]], rows: int) -> Table:
    require_size(path, rows, len(columns))
    read = [(name, *_texts(cells)) for name, cells in columns]
    table = Table.of(
        path, ((name, tidied(texts)) for name, texts, _ in read), range(1, rows + 1), "row"
    )
    typed = (header for header, column in zip(table.columns, read, strict=True) if column[2])
    return replace(table, typed=frozenset(typed))


def text_of(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def _texts(cells: Iterable[Any]) -> tuple[pa.Array, bool]:
    """A column's text, and whether it held fractions as numbers."""
    try:
        array = cells if isinstance(cells, pa.ChunkedArray) else pa.array(cells, from_pandas=True)
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        array = array.dictionary_decode() if types.is_dictionary(array.type) else array
        if isinstance(array.type, pa.BaseExtensionType):  # a period, an interval, a UUID
            raise TypeError
        texts = array.cast(TEXT)
        if types.is_boolean(array.type):
            texts = compute.utf8_capitalize(texts)
        return texts.fill_null(""), types.is_floating(array.type) or types.is_decimal(array.type)
    except (pa.ArrowException, TypeError, OverflowError):  # mixed, nested, or bytes of no text
        values = cells.to_pylist() if isinstance(cells, pa.ChunkedArray) else list(cells)
        has_fractions = any(isinstance(value, float) and value % 1 > 0 for value in values)
        return pa.array([text_of(value) for value in values], TEXT), has_fractions
