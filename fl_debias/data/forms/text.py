"""A table with prose. Its other columns are features too."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, RawInputs
from fl_debias.data.forms.base import FILES, ROLES, Columns, Form, Rows
from fl_debias.data.forms.table import is_table, table_of, write_list
from fl_debias.data.inputs.text import Texts, text_encoding, words
from fl_debias.data.own.features import text_columns
from fl_debias.data.own.known import on_blank
from fl_debias.data.own.listing import free_headers
from fl_debias.data.partition.repeats import unless_common
from fl_debias.data.settings import DataSettings
from fl_debias.data.tables import typed
from fl_debias.data.tables.table import Table

WRITTEN = "fl_debias_text"
_LONG = 40  # characters; a shorter text may recur by chance


class TextForm(Form):
    preset = "own-text"
    settings = f"{ROLES} {FILES} text tokenizer max_tokens"

    def claims(self, source: Any, data: DataSettings) -> bool:
        return is_table(source) and bool(data.text or _prose(table_of(source, data), data))

    def open(self, source: Any, data: DataSettings, encoding: Json | None = None) -> Rows:
        if data.as_held:
            raise UserError("A model that is taken as it is needs its own tokens: give a Dataset.")
        if encoding and not data.text:
            data = data.model_copy(update={"text": "comment_text"})  # as in CivilComments
        named = (data.text or "").split(",")
        if encoding is None or isinstance(source, Path) or is_table(source):
            table = table_of(source, data, named if encoding else None)
        elif all(isinstance(text, str) for text in source):
            empty = dict.fromkeys(named, "")
            table = typed.from_rows([empty | {named[0]: text} for text in source])
        else:
            raise UserError("This model reads texts: give a list of strings, or a table.")
        if not (column := data.text or _prose(table, data)):
            raise UserError("Set data.text to the column that holds each row's text.")
        parts = [
            table[header] for header in ([column] if table.find(column) else column.split(","))
        ]
        texts = ["\n".join(filter(None, cells)) for cells in zip(*parts, strict=True)]

        def inputs(table: Table, notes: list[str]) -> RawInputs:
            is_unicode, empty = data.parsing.unicode_words, np.array([not text for text in texts])
            if encoding is None:
                notes += [f"{empty.sum():,} texts are empty; they are kept."] * bool(empty.any())
            elif known := set(encoding.get("vocabulary", ())):
                blank = np.array([not words(text, is_unicode) & known for text in texts])
                notes += on_blank(table, blank, "are blank or hold only unseen words")
            else:
                notes += on_blank(table, empty, "are blank")
            return Texts(texts, data.tokenizer, is_unicode)

        return Rows(
            table,
            inputs,
            {"text": column},
            lambda: {"data.text": column},
            copies=lambda _: unless_common(
                [text if len(text) >= _LONG else None for text in texts]
            ),
        )

    def beside(self, table: Table, data: DataSettings) -> list[str]:
        return free_headers(table, data) if data.parsing.every_column else []

    def agree(self, descriptions: Mapping[str, Json], data: DataSettings) -> Json:
        return text_encoding(descriptions, data)

    def write(self, inputs: Any, rows: Array, columns: Columns, folder: Path) -> None:
        write_list({WRITTEN: [inputs.texts[row] for row in rows]} | columns, folder)

    def pinned(self, data: DataSettings) -> dict[str, Any]:
        return {"data.text": WRITTEN}


def _prose(table: Table, data: DataSettings) -> str:
    return ",".join(text_columns(table, free_headers(table, data)))
