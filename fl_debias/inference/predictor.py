"""A run's model together with its preprocessing."""

import csv
import io
import tempfile
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bise_pruning.samples.indexed import Samples
from fl_debias.base.console import spreadsheet_text
from fl_debias.base.devices import pick_device
from fl_debias.data.backbones.backbone import OPENED
from fl_debias.data.dataset import Array
from fl_debias.data.inputs.frozen import compute_features
from fl_debias.folders.run import Lent, RunFolder
from fl_debias.inference.biases import bias_codes
from fl_debias.inference.sources import Reader
from fl_debias.inference.trained import Trained
from fl_debias.models.thresholded import ThresholdedModel, logits_from


@dataclass(frozen=True)
class Predictions:
    rows: Sequence[str]  # row numbers from 1, or image files
    classes: list[Any]  # or the names of several labels; none for a number
    probabilities: Array  # [rows, classes], calibrated
    # For each row the decision rule's answer: a class, a list with one for each label, or a number.
    labels: list[Any]
    notes: Sequence[str] = ()  # on what looked wrong in the rows

    def to_csv(self) -> str:
        text, has_several = io.StringIO(), isinstance(self.labels[0], list)
        writer = csv.writer(text, lineterminator="\n")
        answers = map(spreadsheet_text, self.classes) if has_several else ["prediction"]
        writer.writerow(["row", *answers, *(f"p_{name}" for name in self.classes)])
        for row, label, chances in zip(self.rows, self.labels, self.probabilities, strict=True):
            cells = map(_cell, [row, *(label if has_several else [label])])
            writer.writerow([*cells, *(f"{p:.6f}" for p in chances)])
        return text.getvalue()


def _cell(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else spreadsheet_text(str(value))


class InputWarning(UserWarning):
    """The rows to predict are unlike the training data. `Predictions.notes` says the same."""


class Predictor:
    def __init__(
        self,
        run: str | PathLike[str],
        stage: str | None = None,
        client: str | None = None,
        *,
        model: nn.Module | str | None = None,
        trust: Collection[str] = (),
    ) -> None:
        """By default the chosen stage's shared model. The keywords are those of `load_model`."""
        folder = RunFolder.open(Path(run), Lent.of(None, model, trust))
        self._trained = Trained.of(folder, stage, client)
        self.model, self.rule = self._trained.network, self._trained.decision.describe()

    def predict(self, source: Any, biases: Any = None) -> Predictions:
        """`source` is a file in the training data's form, images, a DataFrame, an array, a tensor,
        or a list of rows as dicts.

        A thresholded model reads each row's bias value from its column, or from `biases`: a value
        for each row, or a dict of those by bias. Other stages take no notice of it.
        """
        trained, schema = self._trained, self._trained.saved.schema
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():  # no features stay behind
            reader = Reader(
                schema.encoding, trained.data.model_copy(update={"cache": Path(scratch)})
            )
            inputs, names = reader.read(source)
            unlabelled = torch.zeros(len(names), dtype=torch.long)
            codes = unlabelled[:, None]
            if isinstance(self.model, ThresholdedModel):
                codes = bias_codes(reader.table, biases, len(names), schema, trained.data)
            if OPENED not in schema.encoding:
                device = pick_device("auto")
                compute_features(inputs.inputs, schema.encoding, inputs.rows.tolist(), device)
            samples = Samples(inputs.encoder(schema.encoding), unlabelled, codes)
            logits = logits_from(self.model, self.model.features(samples), codes)
            values, answers = trained.decision(logits, codes)
        for note in reader.notes:
            warnings.warn(note.removeprefix("Warning: "), InputWarning, stacklevel=2)
        classes = trained.classes
        if schema.task.reads == "names":
            labels = [classes[code] for code in answers.tolist()]
        elif answers.dtype == torch.bool and schema.target.get("type") != "bool":
            labels = answers.long().tolist()
        else:
            labels = answers.tolist()
        return Predictions(names, classes, values[:, : len(classes)].numpy(), labels, reader.notes)
