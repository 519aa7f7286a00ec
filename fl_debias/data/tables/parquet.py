"""A Parquet file, as the same table of text that its CSV would give."""

from pathlib import Path

from fl_debias.base.errors import UserError
from fl_debias.data.tables.delimited import MAX_COLUMNS, MAX_ROWS, Table


def read_parquet(path: Path) -> Table:
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(path)
        if not 0 < file.metadata.num_rows <= MAX_ROWS or file.metadata.num_columns > MAX_COLUMNS:
            raise UserError(
                f"{path} must have 1 to {MAX_ROWS:,} rows, and {MAX_COLUMNS:,} columns at most."
            )
        content = file.read()
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    columns = {
        name.strip(): ["" if value is None else str(value).strip() for value in column.to_pylist()]
        for name, column in zip(content.column_names, content.columns, strict=True)
        if not name.startswith("__index_level_")
    }
    return Table(path, dict(columns), range(1, content.num_rows + 1), unit="row")
