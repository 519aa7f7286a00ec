"""The report's first page, for a reader who is no engineer. It is also the model card."""

import datetime
import hashlib
import platform
from collections.abc import Iterator
from importlib.metadata import version

from fl_debias.base import storage
from fl_debias.base.storage import Json
from fl_debias.data.settings import BENCHMARKS
from fl_debias.debiasing.stages import STAGES
from fl_debias.folders.run import RunFolder
from fl_debias.report.figures import Scorer
from fl_debias.report.groups import TERMS, by_answer, by_attribute
from fl_debias.report.page import Section, checksum
from fl_debias.report.privacy import is_noisy, privacy_statement
from fl_debias.report.tables import (
    Rows,
    Summary,
    columns_of,
    listed,
    percent,
    task_of,
    used_stage,
    with_interval,
)
from fl_debias.report.verdict import limits, outcome, reasons

_MEANINGS = {
    "auc": "how often a positive row is ranked above a negative one; 0.5 is chance, and 1 perfect",
    "mae": "how far a prediction is from the truth, on average",
    "r2": "the share of the variation that is explained; 0 is no better than the mean",
    "mean_error": "above 0, the model predicts too much; below, too little",
    "balanced_mae": "the mean error of the groups, with each counted alike",
    "worst_group_mae": "the error in the group that is served worst",
    "sensitivity": "the share of the positive rows that are found",
    "specificity": "the share of the other rows that are cleared",
    "positive_predictive_value": "how often the answer yes is right",
    "negative_predictive_value": "how often the answer no is right",
    "f1": "a balance of how many of a class are found, and how often that answer is right",
    "accuracy": "the share of all answers that are right",
    "balanced_accuracy": "the mean accuracy of the groups, with each counted alike",
    "worst_group_accuracy": "the accuracy in the group that is served worst",
    "calibration_error": "how far the predicted risks lie from the rates observed",
}
_DETAIL = "f1", "negative_predictive_value", "accuracy", "balanced_accuracy", "specificity"
_WARNING = "Warning: "
_GENERAL_LIMIT = (
    "The figures hold for rows like these, from these sites. They say nothing of other people, "
    "devices or times, nor that acting on the model's answers does good."
)


def front_page(folder: RunFolder, summary: Summary, scorer: Scorer) -> Iterator[Section]:
    used, task, (headline, *paragraphs) = (
        summary["stages"][used_stage(summary)],
        scorer.schema.task,
        outcome(summary),
    )
    yield Section("Verdict", paragraphs, summary["warnings"], lead=headline)
    yield Section("The model and its data", table=_facts(folder, summary, scorer), prose=True)
    if "rows" in used:
        group = " and ".join(
            [
                "a label" if task.questions else "a band of the number",
                *(f"a value of {k}" for k in scorer.schema.biases),
            ]
        )
        brackets = ", with 95% confidence intervals in brackets" * bool(used["intervals"])
        text = (
            f"Measured on {used['rows']:,} test rows{brackets}. "
            f"A group is the rows that share {group}."
        )
        text += " The site is a bias too, but its groups stay at the sites." * scorer.schema.by_site
        text += " Each figure is the mean over the labels." * ("by_label" in used)
        yield Section("How well it does", [text], table=_measures(summary, used), prose=True)
        detail = _DETAIL if task.is_yes_or_no else ()
        if rows := by_answer(summary, used, detail):
            yield Section(f"For each {rows[0][0]}", table=rows)
        if used["by_bias"] or "by_audit" in used:
            terms = [TERMS.partition(" F1")[0]] * task.is_yes_or_no
            yield Section("For whom", terms, table=by_attribute(summary, {"": used}, detail))
    if why := reasons(summary):
        yield Section("Why this model", why)
    yield from _suspects(summary["suspects"])
    yield Section("Limits", [*limits(summary), _GENERAL_LIMIT], _data_warnings(folder))
    simulated = "The clients were simulated on one machine, which held all the data."
    left = "No row left a site. Each sent changes to the model, and sums and counts over its rows."
    yield Section(
        "What left the sites",
        [left if folder.config().is_deployed else simulated, privacy_statement(summary)],
    )


def _measures(summary: Summary, used: Json) -> Rows:
    rows, measures = [["measure", "value", "meaning"]], task_of(summary).measures
    for key in (
        *_MEANINGS,
        *(key for key in measures if key not in _MEANINGS and "_rate" not in key),
    ):
        if key in measures and used.get(key) is not None and key != "flagged":
            value = with_interval(measures[key], used[key], used["intervals"].get(key))
            rows.append([measures[key].title, value, _MEANINGS.get(key, "")])
    return rows


def _facts(folder: RunFolder, summary: Summary, scorer: Scorer) -> Rows:
    config, roster, name = (
        folder.config(),
        storage.read_json(folder.roster_file),
        used_stage(summary),
    )
    schema, sizes = scorer.schema, roster["sizes"]
    train, validation, test = (sum(own) for own in zip(*sizes.values(), strict=True))
    rows = f"{train:,} rows for training, {validation:,} for validation and {test:,} for testing"
    rows = f"{test:,} rows, all for testing" if config.data.all_test else rows
    counts = scorer.training.reshape(len(scorer.training), -1).sum(1)
    shares = [float(n / own.sum()) for own in schema.task.tables(counts) for n in own]
    labels = [
        f"'{k}' ({percent(own)})" for k, own in zip(schema.task.code_names, shares, strict=True)
    ]
    weights = folder.models / f"{name}.safetensors"
    made = datetime.datetime.fromtimestamp(weights.stat().st_mtime, datetime.UTC)
    column = f"{config.data.label}, as " * bool(config.data.label and schema.task.reads == "names")
    facts = {
        "It predicts": column + schema.task.purpose,
        "Its answer": summary["stages"][name]["decision"]["text"],
        "Its inputs": _inputs(schema.encoding),
        "Data": config.data.name
        if config.data.name in BENCHMARKS
        else config.data.path and config.data.path.name,
        "Cohort": "about " * is_noisy(summary)
        + f"{rows}, at {len(sizes):,} clients: {listed(list(sizes))}",
        "Labels": listed(labels, 30),
        "Counted as positive": "positive" in summary
        and f"'{summary['positive']}', the last of data.classes",
        "Debiased on": listed([*schema.biases, *["the site"] * schema.by_site])
        * (name != next(iter(summary["stages"]))),
        "Stage": STAGES[name].title,
        "Made": f"{made:%Y-%m-%d %H:%M} UTC, with seed {config.seed}",
        "Reported by": (
            f"fl-debias {version('fl-debias')}, PyTorch {version('torch')}, Python "
            f"{platform.python_version()}"
        ),
        "Data file's SHA-256": checksum(config.data.path, folder.roster_file),
        "Weights' SHA-256": hashlib.sha256(weights.read_bytes()).hexdigest(),
    }
    return [["", ""], *([key, str(own)] for key, own in facts.items() if own)]


def _data_warnings(folder: RunFolder) -> list[str]:
    return [own.removeprefix(_WARNING) for own in folder.notes() if own.startswith(_WARNING)][:5]


def _inputs(encoding: Json) -> str:
    if backbone := encoding.get("backbone"):
        kind = "texts" if backbone["reads_texts"] else "images"
        return f"{kind}, read by {backbone['name']} (checksum {backbone['checksum'][:16]})"
    if parts := encoding.get("parts"):
        return "; ".join(map(_inputs, parts.values()))
    if columns := columns_of(encoding):
        return f"the columns {listed(columns, 60)}"
    return f"{encoding['kind']}, as {' x '.join(map(str, encoding['shape']))} numbers"


def _suspects(suspects: list[Json]) -> Iterator[Section]:
    if not suspects:
        return
    text = (
        "Each of these says something about the label, and the model does better on some of its "
        "values than on others. That may be a shortcut, or a true cause: only you can tell. To "
        "debias on one, repeat the command with its settings added."
    )
    rows = [["suspect", "served worst", "settings"]]
    for own in suspects:
        worst = [
            f"'{g['label']}' with '{g['value']}': {percent(g['right'])} of {g['rows']:,} right"
            for g in own.get("worst", [])
        ]
        rows.append([own["attribute"], "; ".join(worst), own.get("settings", "")])
    yield Section("Possible shortcuts", [text], table=rows, prose=True)
