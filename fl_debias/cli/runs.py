"""The commands that make runs, and use them."""

import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fl_debias.base.console import plain_console, print_table
from fl_debias.base.errors import RunError, UserError

if TYPE_CHECKING:
    from fl_debias.config.model import Config
    from fl_debias.folders.run import RunFolder

app, console = typer.Typer(), plain_console()

Experiment = Annotated[
    list[str] | None, typer.Argument(metavar="[PRESET|FILE.yaml] [KEY=VALUE]...")
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Stage = Annotated[
    str | None, typer.Option(help="Such as global or pruned; by default the one that was chosen.")
]
Client = Annotated[str | None, typer.Option(help="This client's own model, not the shared one.")]
Out = Annotated[Path | None, typer.Option(help="By default, a new folder under runs/.")]
Trust = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MODULE:NAME", help="Code that the run names, and may import. Repeatable."
    ),
]


@app.command()
def run(words: Experiment = None, out: Out = None) -> None:
    """Train, debias, evaluate and report."""
    from fl_debias.commands import runs
    from fl_debias.folders.run import RunFolder
    from fl_debias.report.terminal import print_summary

    config = _config(words)
    out = out or RunFolder.new_path(config.preset or config.data.name)
    print_summary(console, runs.start(config, out, console))


@app.command()
def resume(path: Folder, words: Overrides = None, trust: Trust = None) -> None:
    """Continue a stopped run, or extend a finished one with rounds=N."""
    from fl_debias.commands import runs
    from fl_debias.config.layers import read_overrides
    from fl_debias.report.terminal import print_summary

    runs.resume(folder := _open(path, trust), read_overrides(words or []), console)
    print_summary(console, folder)


@app.command()
def prune(path: Folder, words: Overrides = None, trust: Trust = None) -> None:
    """Run BISE on a finished run's global model. Earlier results are kept."""
    from fl_debias.commands import runs
    from fl_debias.config.layers import read_overrides
    from fl_debias.report.terminal import print_summary

    runs.prune(folder := _open(path, trust), read_overrides(words or []), console)
    print_summary(console, folder)


@app.command()
def evaluate(
    source: Annotated[
        Path, typer.Argument(metavar="DIR|FILE", help="A run folder, or an exported model.")
    ],
    words: Overrides = None,
    stage: Stage = None,
    client: Client = None,
    trust: Trust = None,
    out: Out = None,
) -> None:
    """Score an existing model on every row of new data, or on real sites. Nothing is trained."""
    from fl_debias.commands import evaluation
    from fl_debias.config.layers import read_overrides
    from fl_debias.folders.run import Lent
    from fl_debias.report.terminal import print_summary

    overrides, lent = read_overrides(words or []), Lent(trust=trust or ())
    print_summary(console, evaluation.start(source, overrides, out, console, lent, stage, client))


@app.command()
def check(words: Experiment = None) -> None:
    """Validate settings and data, and show the clients and groups."""
    from fl_debias.preflight import survey, with_sites
    from fl_debias.report.survey import print_survey

    if (config := _config(words)).is_deployed:
        console.print(f"The settings are fine. Sites: {', '.join(with_sites(config).sites)}.")
        console.print("They check their data when a run starts, before round 1.")
    else:
        print_survey(console, survey(config))


@app.command()
def compare(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[PRESET|FILE.yaml] [KEY=A,B]...")
    ] = None,
    case: Annotated[
        list[str] | None, typer.Option(help="'KEY=VALUE ...': a row of its own. Repeatable.")
    ] = None,
    seeds: Annotated[str | None, typer.Option(help="Such as 0,1,2.")] = None,
    out: Out = None,
) -> None:
    """Run a grid of settings times seeds. Repeat the command with the same --out to resume."""
    from fl_debias.commands.compare import plan, run_grid
    from fl_debias.commands.report import compare_runs
    from fl_debias.folders.run import RunFolder

    cells = plan(*_split(words), case or [], seeds)
    out = out or RunFolder.new_path("compare")
    failures = run_grid(cells, out, console)
    compare_runs([RunFolder(cell.folder(out)) for cell in cells], out, console, failures)
    if failures:
        raise RunError(f"{len(failures)} of {len(cells)} runs failed: {'; '.join(failures)}.")


@app.command()
def report(
    paths: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Runs, or folders of runs.")
    ],
    out: Annotated[Path | None, typer.Option(help="Where to write the comparison.")] = None,
    trust: Trust = None,
) -> None:
    """Rebuild the reports of finished runs, and compare them."""
    from fl_debias.commands.report import rebuild

    rebuild(paths, out, console, trust or ())


@app.command()
def predict(
    path: Folder,
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A file like the training data's, or images.")
    ],
    stage: Stage = None,
    client: Client = None,
    out: Annotated[
        Path | None, typer.Option(help="A new CSV file; by default standard output.")
    ] = None,
    trust: Trust = None,
) -> None:
    """Write each row's predicted label and probabilities as CSV."""
    from fl_debias.base.storage import write_bytes
    from fl_debias.inference.predictor import InputWarning, Predictor

    if out and out.exists():
        raise UserError(f"{out} already exists. Choose another --out.")
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        predictor = Predictor(path, stage, client, trust=trust or ())
        predictions = predictor.predict(source)
    for note in filter(None, (*predictions.notes, predictor.rule)):
        plain_console(stderr=True).print(note)
    text = predictions.to_csv()
    if out:
        write_bytes(out, text.encode())
    else:
        sys.stdout.write(text)


@app.command()
def export(
    path: Folder,
    format_: Annotated[
        str | None, typer.Option("--format", help="torch (the default) or onnx.")
    ] = None,
    stage: Stage = None,
    client: Client = None,
    out: Annotated[
        Path | None, typer.Option(help="A .pt2 or .onnx file; by default in DIR/exports.")
    ] = None,
    trust: Trust = None,
) -> None:
    """Write a model for torch.export or ONNX Runtime, and check its outputs."""
    from fl_debias.inference.export import export as write

    written, error = write(_open(path, trust), out, format_, stage, client)
    console.print(f"Wrote {written}; its outputs are within {error:.0e} of the model's.")


@app.command()
def partition(
    words: Experiment = None,
    out: Annotated[Path, typer.Option(help="A new folder.")] = Path("partition"),
) -> None:
    """Write a simulation's clients out as one data folder for each site."""
    from fl_debias.commands.partition import write_partition

    folders = write_partition(_config(words), out)
    rows = [[name, str(folder)] for name, folder in folders.items()]
    print_table(console, [["site", "data folder"], *rows], numbers=False)
    console.print(f"On sites of these names, {out / 'experiment.yaml'} repeats the simulation.")


@app.command()
def presets() -> None:
    """List the presets."""
    from fl_debias.config.layers import presets as described

    print_table(
        console, [["preset", "what it runs"], *map(list, described().items())], numbers=False
    )


def _open(path: Path, trust: list[str] | None) -> "RunFolder":
    from fl_debias.folders.run import Lent, RunFolder

    return RunFolder.open(path, Lent(trust=trust or ()))


def _split(words: list[str] | None) -> tuple[str | None, list[str]]:
    if words and ("=" not in words[0] or Path(words[0]).is_file()):
        return words[0], words[1:]
    return None, words or []


def _config(words: list[str] | None) -> "Config":
    from fl_debias.config.layers import read_overrides
    from fl_debias.config.resolve import resolve

    experiment, overrides = _split(words)
    return resolve(experiment, read_overrides(overrides))
