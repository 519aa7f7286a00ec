"""A run's model together with its preprocessing."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bise_pruning.samples import Samples
from fl_debias.base.console import spreadsheet_text
from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Array, RawInputs
from fl_debias.data.inputs.arrays import read_npz
from fl_debias.data.inputs.images import SUFFIXES, image_files, images_in
from fl_debias.data.inputs.tabular import Tabular
from fl_debias.data.inputs.text import Texts
from fl_debias.data.own.forms import listed_images, read_table
from fl_debias.data.tables.delimited import Table
from fl_debias.folders.run import RunFolder
from fl_debias.inference.trained import load_model, pick_stage
from fl_debias.models.saved import SavedModel

Source = str | PathLike[str] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Predictions:
    rows: Sequence[str]  # row numbers from 1, or image files
    classes: list[str]
    probabilities: Array  # [rows, classes]

    @property
    def labels(self) -> list[str]:
        return [self.classes[code] for code in self.probabilities.argmax(axis=1)]

    def to_csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["row", "prediction", *(f"p_{name}" for name in self.classes)])
        for row, label, chances in zip(self.rows, self.labels, self.probabilities, strict=True):
            writer.writerow(
                [spreadsheet_text(row), spreadsheet_text(label), *(f"{p:.6f}" for p in chances)]
            )
        return text.getvalue()


class Predictor:
    def __init__(
        self, run: str | PathLike[str], stage: str | None = None, client: str | None = None
    ) -> None:
        """By default the last stage's shared model."""
        folder = RunFolder.open(Path(run))
        self.model = load_model(run, stage, client)
        self._schema = SavedModel.read(folder.models / pick_stage(folder, stage)).schema
        self._data = folder.config().data

    @torch.no_grad()
    def predict(self, source: Source) -> Predictions:
        """`source` is a file in the training data's form, images, or a list of rows as dicts."""
        inputs, rows = self._read(source)
        unlabelled = torch.zeros(len(rows), dtype=torch.long)
        samples = Samples(inputs.encoder(self._schema.encoding), unlabelled, unlabelled[:, None])
        logits = self.model.head(self.model.features(samples))
        return Predictions(rows, self._schema.labels, logits.softmax(1).numpy())

    def _read(self, source: Source) -> tuple[RawInputs, Sequence[str]]:
        encoding, data = self._schema.encoding, self._data
        if not isinstance(source, str | PathLike):
            return self._from_table(_table_of(source))
        path = Path(source).expanduser().resolve()
        if data.name == "arrays":
            numbers, table = read_npz(path)
            if (shape := list(numbers.values.shape[1:])) != encoding["shape"]:
                raise UserError(f"{path} has inputs of shape {shape}, not {encoding['shape']}.")
            return numbers, _numbered(table)
        if encoding["kind"] == "image" and (path.is_dir() or path.suffix.lower() in SUFFIXES):
            files = images_in(path) if path.is_dir() else [path]
            if not files:
                raise UserError(f"{path} holds no images.")
            root = path if path.is_dir() else path.parent
            return image_files(files, encoding["shape"][1], None), [
                str(f.relative_to(root)) for f in files
            ]
        expected = [*encoding.get("numeric", ()), *encoding.get("categorical", ())]
        return self._from_table(read_table(path, data, expected or [data.text or data.image or ""]))

    def _from_table(self, table: Table) -> tuple[RawInputs, Sequence[str]]:
        encoding, data = self._schema.encoding, self._data
        inputs: RawInputs
        if encoding["kind"] == "table":
            inputs = Tabular.of(
                table, list(encoding["numeric"]), list(encoding["categorical"]), data.decimal
            )
        elif encoding["kind"] == "text":
            inputs = Texts(table[data.text or "comment_text"], data.tokenizer)
        else:
            inputs = listed_images(table, data.image or "image", encoding["shape"][1], None)
        return inputs, _numbered(table)


def _numbered(table: Table) -> list[str]:
    return [str(row) for row in np.arange(len(table)) + 1]


def _table_of(rows: Sequence[Mapping[str, Any]]) -> Table:
    if len(rows) == 0:
        raise UserError("There are no rows to predict.")
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {
        name: ["" if row.get(name) is None else str(row[name]).strip() for row in rows]
        for name in names
    }
    return Table(Path("the input"), dict(columns), range(1, len(rows) + 1), unit="row")
