"""Every form of data, by its name in `data.name`."""

import uuid
from collections.abc import Mapping
from typing import Any

from fl_debias.base.errors import UserError
from fl_debias.base.settings import Flat
from fl_debias.base.storage import Json
from fl_debias.data.forms.arrays import Arrays
from fl_debias.data.forms.base import Form
from fl_debias.data.forms.datasets import Datasets
from fl_debias.data.forms.images import ImageFolders, ImageList
from fl_debias.data.forms.table import TableForm
from fl_debias.data.forms.text import TextForm
from fl_debias.data.inputs.aggregates import same
from fl_debias.data.inputs.frozen import frozen_encoding
from fl_debias.data.inputs.joined import COLUMNS, MAIN, joined_encoding
from fl_debias.data.inputs.tabular import table_encoding
from fl_debias.data.settings import DataSettings

# Of those that claim a source, the last one gets it.
FORMS: dict[str, Form] = {
    "table": TableForm(),
    "text": TextForm(),
    "image-list": ImageList(),
    "image-folders": ImageFolders(),
    "datasets": Datasets(),
    "arrays": Arrays(),
}


def form_of(data: DataSettings) -> Form:
    """A benchmark has a reader of its own, and is otherwise treated as its texts or images are."""
    return FORMS.get(data.form) or FORMS["text" if data.name == "civilcomments" else "image-list"]


def source_of(data: DataSettings) -> Any:
    if data.path or ":" in data.name:  # with bise.data_path, data in memory has a path too
        return data.path
    if not data.in_memory:
        raise UserError(f"data.name={data.name} needs data.path.")
    return data.held("data")


def recognise(data: DataSettings, name: str | None) -> tuple[str, Flat]:
    """The preset to start from, and the settings that follow from the data."""
    found: Flat = {}
    if data.path and ":" not in data.name and not data.path.exists():
        raise UserError(f"There is no {data.path}. Set data.path to your file or folder.")
    if not data.path and ":" not in data.name:
        # The mark is unique, so that nothing cached for one object is taken for another's.
        found["data.in_memory"] = f"{type(data.held('data')).__name__} {uuid.uuid4().hex[:8]}"
        data = data.model_copy(update={"in_memory": found["data.in_memory"]})
    source = source_of(data)
    if ":" in data.name:
        name = data.name
    elif name is None:
        name = next(name for name in reversed(FORMS) if FORMS[name].claims(source, data))
    data = data.model_copy(update={"name": name})
    if data.form not in FORMS:
        raise UserError(f"data.name={name} does not suit the data that was passed as data=.")
    found |= {"data.name": name} | FORMS[data.form].recognise(source, data)
    return found.pop("preset"), found


def agree_inputs(descriptions: Mapping[str, Json], data: DataSettings) -> Json:
    """The one encoding, from what each client's inputs say of themselves."""
    kind = same(descriptions, "kind of input", lambda own: own["kind"])
    if kind == "joined":
        main, columns = (
            {c: d["parts"][n] for c, d in descriptions.items()} for n in (MAIN, COLUMNS)
        )
        return joined_encoding(
            {MAIN: agree_inputs(main, data), COLUMNS: table_encoding(columns, data)}
        )
    return (frozen_encoding if kind == "frozen" else form_of(data).agree)(descriptions, data)
