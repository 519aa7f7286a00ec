"""Reports and comparisons from run folders that already exist."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from rich.console import Console

from fl_debias.base.console import print_table
from fl_debias.base.errors import UserError
from fl_debias.folders.run import Lent, RunFolder
from fl_debias.report.comparison import Comparison
from fl_debias.report.run import write_report
from fl_debias.report.summary import summarise
from fl_debias.report.terminal import print_summary


def rebuild(
    paths: Sequence[Path], out: Path | None, console: Console, trust: Collection[str] = ()
) -> None:
    runs = list({run.path: run for path in paths for run in _runs_in(path, trust)}.values())
    unfinished = {
        run.path.name: run.summary().get("error") or "it is not finished."
        for run in runs
        if not _is_complete(run)
    }
    for name, cause in unfinished.items():
        console.print(f"{name} is left out: {cause}")
    if not any(map(_is_complete, runs)):
        raise UserError("No run there is finished. Use `fl-debias resume` first.")
    for run in filter(_is_complete, runs):
        run.require_writable()
        write_report(run, summarise(run, "completed"))
    if len(runs) == 1 and out is None:
        print_summary(console, runs[0])
    else:
        default = paths[0] if len(paths) == 1 else RunFolder.new_path("report")
        compare_runs(runs, out or default, console, unfinished)


def compare_runs(
    runs: Sequence[RunFolder], out: Path, console: Console, failures: Mapping[str, str]
) -> None:
    if complete := list(filter(_is_complete, runs)):
        comparison = Comparison(complete)
        comparison.write(out, failures)
        print_table(console, comparison.table())
        console.print(f"Comparison: {out / 'comparison.html'} and {out / 'comparison.csv'}")


def _is_complete(run: RunFolder) -> bool:
    return bool(run.summary()["status"] == "completed")


def _runs_in(path: Path, trust: Collection[str]) -> list[RunFolder]:
    for pattern in ("config.yaml", "*/config.yaml", "*/*/config.yaml"):
        if found := sorted(path.glob(pattern)):
            return [RunFolder.open(file.parent, Lent(trust=trust)) for file in found]
    raise UserError(f"{path} holds no run.")
