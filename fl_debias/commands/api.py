"""`fl_debias.run`, and the run that it returns."""

import html
import io
from collections.abc import Mapping
from contextlib import AbstractContextManager
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from rich.console import Console
from torch import nn

from fl_debias.base.console import plain_console
from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.base.supplied import supplying
from fl_debias.commands import runs
from fl_debias.config.layers import Flat, flatten
from fl_debias.config.resolve import resolve
from fl_debias.folders.run import RunFolder
from fl_debias.inference.export import export
from fl_debias.inference.predictor import Predictions, Predictor
from fl_debias.inference.trained import load_model
from fl_debias.models.split import SplitModel
from fl_debias.report.terminal import print_summary

Where = str | PathLike[str]


def run(
    experiment: Where | None = None,
    *,
    data: Any = None,
    model: nn.Module | str | None = None,
    settings: Mapping[str, Any] | None = None,
    out: Where | None = None,
    progress: bool = True,
) -> "Run":
    """Train, debias, evaluate and report.

    `experiment` is a preset or a YAML file. `data` is a path, a DataFrame, a Dataset, or a dict
    of Datasets by client. `model` is a name or a module, which is left as it is.

        result = fl_debias.run(data=frame, settings={"data.label": "outcome", "data.bias": "sex"})
        result.predict(new_rows).labels
    """
    if not isinstance(experiment, str | PathLike | None):
        raise UserError("The first argument is a preset or a YAML file. Pass data as data=.")
    if not isinstance(model, nn.Module | str | None):
        raise UserError(f"model= takes an nn.Module or a name, not {model!r}. Build it first.")
    given, named = _flat(settings), {}
    if isinstance(data, str | PathLike):
        named["data.path"], data = fspath(data), None
    if model is not None:
        named["model.name"] = model if isinstance(model, str) else "memory"
    if twice := named.keys() & given.keys():
        raise UserError(f"'{min(twice)}' is given twice: as an argument, and in the settings.")
    module = model if isinstance(model, nn.Module) else None
    if data is not None or module is not None:
        given = {"engine": "inline"} | given

    with supplying(data=data, model=module):
        config = resolve(None if experiment is None else fspath(experiment), given | named)
        path = Path(out or RunFolder.new_path(config.preset or config.data.name))
        console = _console(progress)
        print_summary(console, runs.start(config, path, console))
    return Run(path, data=data, model=module)


class Run:
    """A run folder. One that was made from objects in memory needs them again."""

    def __init__(self, path: Where, *, data: Any = None, model: nn.Module | None = None) -> None:
        self._folder, self._data, self._model = RunFolder.open(Path(path)), data, model
        self.path = self._folder.origin

    @property
    def summary(self) -> Json:
        return self._folder.summary()

    def model(self, stage: str | None = None, client: str | None = None) -> SplitModel:
        """The shared model, or the one that `client` uses."""
        return load_model(self.path, stage, client, model=self._model)

    def predict(
        self, rows: Any, stage: str | None = None, client: str | None = None, *, biases: Any = None
    ) -> Predictions:
        return Predictor(self.path, stage, client, model=self._model).predict(rows, biases)

    def export(self, out: Where, stage: str | None = None, client: str | None = None) -> Path:
        """Write an .onnx or .pt2 file."""
        with self._supplied():
            return export(self._folder, Path(out), None, stage, client)[0]

    def resume(self, settings: Mapping[str, Any] | None = None, *, progress: bool = True) -> "Run":
        """Continue it, or extend it with {"rounds": N}."""
        with self._supplied():
            runs.resume(self._folder, _flat(settings), _console(progress))
        return self

    def prune(self, settings: Mapping[str, Any] | None = None, *, progress: bool = True) -> "Run":
        """Run BISE again on its global model. Earlier results are kept."""
        with self._supplied():
            runs.prune(self._folder, _flat(settings), _console(progress))
        return self

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.summary['status']})"

    def _repr_html_(self) -> str | None:
        """In a frame, so that the report's styles stay out of the notebook."""
        if not self._folder.report_file.exists():
            return None
        page = html.escape(self._folder.report_file.read_text("utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:45rem;border:0"></iframe>'

    def _supplied(self) -> AbstractContextManager[None]:
        return supplying(data=self._data, model=self._model)


def _flat(settings: Mapping[str, Any] | None) -> Flat:
    if not isinstance(settings, Mapping | None):
        raise UserError('settings= takes a dict, such as {"rounds": 5}.')
    return dict(flatten(settings or {}))


def _console(shows: bool) -> Console:
    return plain_console(file=None if shows else io.StringIO())
