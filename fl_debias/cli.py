"""The command line. Commands import what they need, so that --help does not wait for torch."""

import signal
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fl_debias.base.console import plain_console, print_table
from fl_debias.base.errors import RunError, UserError
from fl_debias.commands.ahead import head_start

if TYPE_CHECKING:
    from fl_debias.config.model import Config

app = typer.Typer(
    help="Federated learning that removes client bias (DBE) and shortcuts (BISE).",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",  # without it, typer 0.20 prints "\[required]"
)
console = plain_console()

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
def resume(path: Folder, words: Overrides = None) -> None:
    """Continue a stopped run, or extend a finished one with rounds=N."""
    from fl_debias.commands import runs
    from fl_debias.config.layers import read_overrides
    from fl_debias.folders.run import RunFolder
    from fl_debias.report.terminal import print_summary

    runs.resume(folder := RunFolder.open(path), read_overrides(words or []), console)
    print_summary(console, folder)


@app.command()
def prune(path: Folder, words: Overrides = None) -> None:
    """Run BISE on a finished run's global model. Earlier results are kept."""
    from fl_debias.commands import runs
    from fl_debias.config.layers import read_overrides
    from fl_debias.folders.run import RunFolder
    from fl_debias.report.terminal import print_summary

    runs.prune(folder := RunFolder.open(path), read_overrides(words or []), console)
    print_summary(console, folder)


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
) -> None:
    """Rebuild the reports of finished runs, and compare them."""
    from fl_debias.commands.report import rebuild

    rebuild(paths, out, console)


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
) -> None:
    """Write each row's predicted label and probabilities as CSV."""
    from fl_debias.base.storage import write_bytes
    from fl_debias.inference.predictor import InputWarning, Predictor

    if out and out.exists():
        raise UserError(f"{out} already exists. Choose another --out.")
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        predictions = Predictor(path, stage, client).predict(source)
    for note in predictions.notes:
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
) -> None:
    """Write a model for torch.export or ONNX Runtime, and check its outputs."""
    from fl_debias.folders.run import RunFolder
    from fl_debias.inference.export import export as write

    written, error = write(RunFolder.open(path), out, format_, stage, client)
    console.print(f"Wrote {written}; its logits are within {error:.0e} of the model's.")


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
def deploy(
    host: Annotated[
        str, typer.Argument(metavar="HOST[:PORT]", help="Where sites reach the coordinator.")
    ],
    sites: Annotated[
        list[str],
        typer.Argument(metavar="SITE[=KEY.pub]...", help="Without a public key, one is made."),
    ],
    out: Annotated[Path, typer.Option(help="A new folder, or one to add sites to.")] = Path(
        "federation"
    ),
    control_port: Annotated[
        int | None, typer.Option(help="The SuperLink's, on loopback; by default PORT + 1.")
    ] = None,
    private: Annotated[
        bool, typer.Option("--private", help="Sites run only installed code, under secure sums.")
    ] = False,
) -> None:
    """Write a coordinator's folder, and one for each site."""
    from fl_debias.deployment.generate import deploy as write

    rows = [
        [name, str(site.path), "in the folder" if site.key.exists() else "the site's own"]
        for name, site in write(host, sites, out, control_port, private).items()
    ]
    print_table(console, [["site", "folder", "private key"], *rows], numbers=False)
    console.print(f"The coordinator's folder is {(out / 'coordinator').resolve()}.")
    console.print("Move each folder to its machine, and run `fl-debias serve FOLDER` there.")


@app.command()
def keygen(path: Annotated[Path, typer.Argument(metavar="DIR", help="The site's folder.")]) -> None:
    """Make a site's own key, so that only the public half leaves the site."""
    from fl_debias.deployment.generate import make_site_key
    from fl_debias.folders.deployment import SiteFolder

    make_site_key(site := SiteFolder(path))
    console.print(f"Hand {site.public_key} to the coordinator. {site.key} stays here.")


@app.command()
def serve(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="A folder from `deploy`.")],
) -> None:
    """Run a coordinator or a site, and restart it whenever it stops."""
    from fl_debias.commands.apps import EXECUTOR
    from fl_debias.deployment.serve import serve as keep_running

    keep_running(path, EXECUTOR, console)


@app.command()
def presets() -> None:
    """List the presets."""
    from fl_debias.config.layers import presets as described

    print_table(
        console, [["preset", "what it runs"], *map(list, described().items())], numbers=False
    )


def _split(words: list[str] | None) -> tuple[str | None, list[str]]:
    if words and ("=" not in words[0] or Path(words[0]).is_file()):
        return words[0], words[1:]
    return None, words or []


def _config(words: list[str] | None) -> "Config":
    from fl_debias.config.layers import read_overrides
    from fl_debias.config.resolve import resolve

    experiment, overrides = _split(words)
    return resolve(experiment, read_overrides(overrides))


def main() -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(stop, signal.default_int_handler)
    try:
        with head_start(sys.argv[1:]):
            app()
    except (UserError, RunError, OSError) as error:
        plain_console(stderr=True).print(f"Error: {error}")
        sys.exit(2 if isinstance(error, UserError) else 1)
