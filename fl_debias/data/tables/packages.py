"""Files of SPSS, Stata and SAS, with their value labels and declared missing values."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from fl_debias.base.errors import UserError
from fl_debias.base.imports import import_extra
from fl_debias.data.tables.missing import CODES, UNKNOWN
from fl_debias.data.tables.table import TEXT, Table, matching, require_size
from fl_debias.data.tables.typed import from_columns

READERS = {".sav": "read_sav", ".zsav": "read_sav", ".por": "read_por", ".dta": "read_dta"}
READERS |= {".sas7bdat": "read_sas7bdat", ".xpt": "read_xport"}


def read_package(path: Path, encoding: str | None) -> Table:
    library, suffix = import_extra("pyreadstat", "medical"), path.suffix.lower()
    read, options = getattr(library, READERS[suffix]), dict[str, Any](output_format="dict")
    if encoding and suffix != ".por":
        options["encoding"] = encoding.split(",")[0]
    try:
        _, about = read(str(path), metadataonly=True, **options)
        require_size(path, about.number_rows or 1, about.number_columns)
        content, about = read(str(path), **options)  # a declared missing value comes as none
        labels = about.variable_value_labels
        if suffix == ".sas7bdat":  # SAS keeps its value labels in a catalogue beside the data
            beside = path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")
            for catalogue in [file for file in beside if file.exists()][:1]:
                formats = library.read_sas7bcat(str(catalogue), **options)[1].value_labels
                labels = {name: formats.get(key) for name, key in about.variable_to_label.items()}
    except (library.ReadstatError, library.PyreadstatError, ValueError, OverflowError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error

    columns = []
    for name, cells in content.items():
        cells = [None if cell != cell else cell for cell in cells]
        if named := labels.get(name):
            cells = _labelled(cells, named)
        elif str(about.original_variable_types[name]).startswith("PCT"):  # SPSS stores 25% as 25
            cells = [None if cell is None else cell / 100 for cell in cells]
        elif about.readstat_variable_types[name] == "float":
            cells = pa.chunked_array([cells], pa.float32())
        columns.append((name, cells))
    return from_columns(path, columns, len(columns[0][1]) if columns else 0)


def _labelled(cells: list[Any], labels: dict[Any, str]) -> list[Any]:
    """Where only some values have a label, as the ends of a scale do, the column is a number."""
    bare = (
        set(cells) - labels.keys() - {None, "", *(code for code in CODES if code not in (0, 7, 8))}
    )
    if bare and not isinstance(min(bare), str):
        texts = pa.array(labels.values(), TEXT)
        gone = {code for code, gap in zip(labels, matching(texts, UNKNOWN), strict=True) if gap}
        return [None if cell in gone else cell for cell in cells]
    return [labels.get(cell, cell) for cell in cells]
