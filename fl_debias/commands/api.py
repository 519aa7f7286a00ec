"""`fl_debias.run`, and the run that it returns."""

import html
import io
from collections.abc import Collection, Mapping
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from rich.console import Console
from torch import nn

from fl_debias.base.console import plain_console
from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.commands import evaluation, runs
from fl_debias.config.code import named_code
from fl_debias.config.layers import Flat, flatten
from fl_debias.config.resolve import resolve
from fl_debias.folders.run import Lent, RunFolder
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
    overrides, lent = _arguments(data, model, settings)
    config = resolve(None if experiment is None else fspath(experiment), overrides, lent.data)
    config = lent.attached(config)
    path = Path(out or RunFolder.new_path(config.preset or config.data.name))
    console = _console(progress)
    return _finished(runs.start(config, path, console), console)


def evaluate(
    model_or_run: "Run | Where | nn.Module",
    *,
    data: Any = None,
    settings: Mapping[str, Any] | None = None,
    out: Where | None = None,
    stage: str | None = None,
    client: str | None = None,
    model: nn.Module | str | None = None,
    trust: Collection[str] = (),
    progress: bool = True,
) -> "Run":
    """Score a run, an exported file or a module on every row of `data`, or on real sites.

    Nothing is trained or changed. The result is a run with the stage `given`.

        audit = fl_debias.evaluate(result, data=new_rows, settings={"data.audit": "age"})
    """
    overrides, given = _arguments(data, None, settings)
    lent, source = Lent.of(given.data, model, trust), None
    if isinstance(model_or_run, Run):
        own = model_or_run._folder.lent
        model = own.model if model is None else model
        lent = Lent.of(given.data, model, [*(own.trust or ()), *(lent.trust or ())])
    if isinstance(model_or_run, nn.Module):
        lent = replace(lent, model=model_or_run)
    elif isinstance(model_or_run, str | PathLike):
        source = Path(model_or_run)
    else:
        raise UserError(f"Give a run, an exported file or an nn.Module, not {model_or_run!r:.60}.")
    console, path = _console(progress), Path(out) if out else None
    return _finished(
        evaluation.start(source, overrides, path, console, lent, stage, client), console
    )


class Run:
    """A run folder. One that was made from objects in memory needs them again, and one that
    names code needs those names in `trust`."""

    def __init__(
        self,
        path: Where,
        *,
        data: Any = None,
        model: nn.Module | str | None = None,
        trust: Collection[str] = (),
    ) -> None:
        self._folder = RunFolder.open(Path(path), Lent.of(data, model, trust))
        self._lent: dict[str, Any] = {
            "model": self._folder.lent.model,
            "trust": self._folder.lent.trust,
        }
        self.path = self._folder.origin

    @property
    def summary(self) -> Json:
        return self._folder.summary()

    def model(self, stage: str | None = None, client: str | None = None) -> SplitModel:
        """The shared model, or the one that `client` uses."""
        return load_model(self.path, stage, client, **self._lent)

    def predict(
        self, rows: Any, stage: str | None = None, client: str | None = None, *, biases: Any = None
    ) -> Predictions:
        return Predictor(self.path, stage, client, **self._lent).predict(rows, biases)

    def export(self, out: Where, stage: str | None = None, client: str | None = None) -> Path:
        """Write an .onnx or .pt2 file."""
        return export(self._folder, Path(out), None, stage, client)[0]

    def resume(self, settings: Mapping[str, Any] | None = None, *, progress: bool = True) -> "Run":
        """Continue it, or extend it with {"rounds": N}."""
        runs.resume(self._folder, _flat(settings), _console(progress))
        return self

    def prune(self, settings: Mapping[str, Any] | None = None, *, progress: bool = True) -> "Run":
        """Run BISE again on its global model. Earlier results are kept."""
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


def _arguments(data: Any, model: Any, settings: Mapping[str, Any] | None) -> tuple[Flat, Lent]:
    """What can be said in settings, and what cannot."""
    if not isinstance(model, nn.Module | str | None):
        raise UserError(f"model= takes an nn.Module or a name, not {model!r}. Build it first.")
    given, named = _flat(settings), {}
    if isinstance(data, str | PathLike):
        named["data.path"], data = fspath(data), None
    if model is not None:
        named["model.name"] = model if isinstance(model, str) else "memory"
    if twice := named.keys() & given.keys():
        raise UserError(f"'{min(twice)}' is given twice: as an argument, and in the settings.")
    lent = Lent.of(data, model, ())
    if lent.data is not None or lent.model is not None:
        given = {"engine": "inline"} | given
    return given | named, lent


def _finished(folder: RunFolder, console: Console) -> Run:
    print_summary(console, folder)
    trust = list(named_code(folder.settings()).values())
    return Run(folder.path, data=folder.lent.data, model=folder.lent.model, trust=trust)


def _flat(settings: Mapping[str, Any] | None) -> Flat:
    if not isinstance(settings, Mapping | None):
        raise UserError('settings= takes a dict, such as {"rounds": 5}.')
    return dict(flatten(settings or {}))


def _console(shows: bool) -> Console:
    return plain_console(file=None if shows else io.StringIO())
