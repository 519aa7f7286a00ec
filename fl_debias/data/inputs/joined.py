"""A text or an image together with a table's columns."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Fetch, RawInputs

MAIN, COLUMNS = "main", "columns"


@dataclass(frozen=True)
class Joined:
    parts: dict[str, RawInputs]  # MAIN and COLUMNS

    def content(self, row: int) -> bytes:
        return b"".join(part.content(row) for part in self.parts.values())

    def describe(self, rows: Array) -> Json:
        return {"kind": "joined", "parts": {n: p.describe(rows) for n, p in self.parts.items()}}

    def encoder(self, encoding: Json) -> Fetch:
        main, columns = (self.parts[n].encoder(encoding["parts"][n]) for n in (MAIN, COLUMNS))

        def fetch(rows: Tensor) -> Tensor:
            batch, cells = main(rows), columns(rows)
            if batch.ndim == 4:  # beside pixels, each column is a plain channel
                cells = cells[:, :, None, None].expand(-1, -1, *batch.shape[2:])
            return torch.cat([batch, cells], 1)

        return fetch


def joined_encoding(parts: Mapping[str, Json]) -> Json:
    if "tokenizer" in parts[MAIN]:
        raise UserError(
            "A transformer that is trained whole reads texts alone. List the other columns in "
            "data.ignore, or leave out model.name to learn from both."
        )
    (own, *plane), (width,) = parts[MAIN]["shape"], parts[COLUMNS]["shape"]
    kind = "image" if plane else "vector"
    return {"kind": kind, "shape": [own + width, *plane], "parts": dict(parts)}


def main_inputs(inputs: RawInputs) -> RawInputs:
    return inputs.parts[MAIN] if isinstance(inputs, Joined) else inputs


def main_encoding(encoding: Json) -> Json:
    return encoding["parts"][MAIN] if "parts" in encoding else encoding
