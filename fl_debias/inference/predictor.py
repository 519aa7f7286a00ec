"""A run's model together with its preprocessing."""

import csv
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bise_pruning.samples.indexed import Samples
from fl_debias.base.console import spreadsheet_text
from fl_debias.base.supplied import supplying
from fl_debias.data.dataset import Array
from fl_debias.folders.run import RunFolder
from fl_debias.inference.biases import bias_codes
from fl_debias.inference.sources import Reader
from fl_debias.inference.trained import load_model, pick_stage
from fl_debias.models.saved import SavedModel
from fl_debias.models.thresholded import ThresholdedModel, logits_from


@dataclass(frozen=True)
class Predictions:
    rows: Sequence[str]  # row numbers from 1, or image files
    classes: list[str]
    probabilities: Array  # [rows, classes]
    notes: Sequence[str] = ()  # on what looked wrong in the rows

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


class InputWarning(UserWarning):
    """The rows to predict are unlike the training data. `Predictions.notes` says the same."""


class Predictor:
    def __init__(
        self,
        run: str | PathLike[str],
        stage: str | None = None,
        client: str | None = None,
        *,
        model: nn.Module | None = None,
    ) -> None:
        """By default the chosen stage's shared model. A run made from a module needs it again."""
        folder = RunFolder.open(Path(run))
        with supplying(model=model):
            self.model = load_model(run, stage, client)
            self._schema = SavedModel.read(folder.models / pick_stage(folder, stage)).schema
            self._data = folder.config().data

    def predict(self, source: Any, biases: Any = None) -> Predictions:
        """`source` is a file in the training data's form, images, a DataFrame, an array, a tensor,
        or a list of rows as dicts.

        A thresholded model reads each row's bias value from its column, or from `biases`: a value
        for each row, or a dict of those by bias. Other stages take no notice of it.
        """
        reader = Reader(self._schema.encoding, self._data)
        inputs, rows = reader.read(source)
        names = [str(row + 1) for row in range(rows)] if isinstance(rows, int) else rows
        unlabelled = torch.zeros(len(names), dtype=torch.long)
        codes = unlabelled[:, None]
        if isinstance(self.model, ThresholdedModel):
            codes = bias_codes(reader.table, biases, len(names), self._schema, self._data)
        samples = Samples(inputs.encoder(self._schema.encoding), unlabelled, codes)
        with torch.no_grad():
            logits = logits_from(self.model, self.model.features(samples), codes)
        for note in reader.notes:
            warnings.warn(note.removeprefix("Warning: "), InputWarning, stacklevel=2)
        return Predictions(names, self._schema.labels, logits.softmax(1).numpy(), reader.notes)
