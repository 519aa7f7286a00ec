"""A site's own figures, as a page in its own folder. Under secure sums nobody else has them."""

from collections.abc import Iterator
from pathlib import Path

from fl_debias.base import storage
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Schema
from fl_debias.debiasing.stages import GIVEN, STAGES
from fl_debias.folders.run import RunFolder
from fl_debias.report.cautions import missed_at_clients
from fl_debias.report.page import Section, checksum, write_page
from fl_debias.report.tables import MODELS, figure_rows, fitting_measure, listed
from fl_debias.scores.results import StageResult
from fl_debias.tasks.base import Task

_EXAMPLES = 8


def write_own_report(home: RunFolder, name: str, schema: Schema, data: Path | None = None) -> None:
    results = {k: StageResult.of(stored) for k in STAGES if (stored := home.result(k))}
    task, used = schema.task, home.summary().get("chosen") or next(iter(results))
    models = {stage: own.clients[name].get("models", {}) for stage, own in results.items()}
    lines = [
        ([STAGES[stage].title, MODELS[model]], figures)
        for stage, own in models.items()
        for model, figures in own.items()
        if stage != GIVEN.name or model == "shared"
    ]
    text = [
        f"These figures are of this site's {results[used].clients[name]['personal'][1]:,} test "
        "rows "
        "alone. The shared model is the same for every site, and the own model is adapted to this "
        f"one. By default, `predict` and `export` use the {STAGES[used].title} stage.",
        *_worth_it(models[used], task, results[used].decision),
    ]
    warnings, table = (
        missed_at_clients(results, used, task),
        figure_rows(type(task), ["stage", "model"], lines),
    )
    sections = [Section("Results", text, warnings, table=table)]
    if found := checksum(data, home.roster_file):
        text.append(f"The data file's SHA-256 is {found}.")
    if notes := home.notes():
        sections.append(Section("Notes on this site's data", notes))
    if (path := home.clients / storage.file_name(name) / "clusters.json").exists():
        text = [
            "The run looked for shortcuts among clusters of similar rows. These are this site's "
            "most typical ones, counted from 1. None of them left the site."
        ]
        rows = [
            [k, listed([str(row + 1) for row in own[:_EXAMPLES]])]
            for k, own in storage.read_json(path).items()
        ]
        sections.append(Section("Clusters", text, table=[["cluster", "rows"], *rows], prose=True))
    write_page(home.report_file, f"fl-debias: {home.path.name}", f"Site {name}", sections)


def _worth_it(models: Json, task: Task, decision: Json) -> Iterator[str]:
    key, measure = fitting_measure(type(task), decision)
    if "alone" in models:
        shared, own, alone = (measure.show(models[name][key]) for name in MODELS)
        yield (
            "Is this federation worth it for us? Trained on this site's rows alone, the "
            f"{measure.title} "
            f"is {alone}. The shared model has {shared}, and this site's own has {own}."
        )
