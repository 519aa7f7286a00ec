"""A run's figures as rows of text, for the terminal and the report alike."""

from collections.abc import Iterable, Sequence
from typing import NotRequired, TypedDict

from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import STAGES
from fl_debias.tasks.base import OF_RISKS, Measure, Task
from fl_debias.tasks.table import TASKS

Rows = list[list[str]]  # the first is the header

GAPS = {"demographic_parity": "demographic parity", "equalized_odds": "equalised odds"}
MODELS = {"shared": "shared", "own": "own", "alone": "trained alone"}
_SHORT = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "worst_group_accuracy": "worst group",
    "mae": "MAE",
    "mean_error": "signed error",
}
_OF_OTHERS = {
    "pattern": "by pattern",
    "personalized": "personalised",
    "alone": "alone",
    "late_client": "late clients",
    "held_out": "held out",
}


class Summary(TypedDict):
    """summary.json. A stage's figures are those of its task, and docs/report.md lists them."""

    status: str
    error: str | None
    task: str
    rounds: int
    seconds_per_round: float
    bytes_sent: int
    commonest_label_accuracy: float | None
    mdl_bits: float | None
    stages: dict[str, Json]
    baselines: dict[str, Json]
    usable: bool
    without_model: dict[str, dict[str, float]]  # what a bias, or the site, scores alone
    unused_biases: dict[str, float | None]  # that are no inputs, with the AUC if they were
    suspects: list[Json]
    warnings: list[str]
    positive: NotRequired[str]  # of two classes
    chosen: NotRequired[str]
    choice: NotRequired[Json]
    taken_as_bias: NotRequired[str]
    privacy: NotRequired[Json]


def used_stage(summary: Summary) -> str:
    """The chosen one; until there is one, the first."""
    return summary.get("chosen") or next(iter(summary["stages"]))


def task_of(summary: Summary) -> type[Task]:
    return TASKS[summary["task"]]


def columns_of(encoding: Json) -> list[str]:
    """Those of a table that are among the inputs."""
    return [*encoding.get("numeric", ()), *encoding.get("categorical", ())]


def listed(names: Sequence[str], most: int = 12) -> str:
    names = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most else names
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def measure_of(task: type[Task], key: str, bias: str | None = None) -> Measure:
    return Measure(f"{GAPS[key]} gap by {bias}") if bias else task.measures[key]


def fitting_measure(task: type[Task], decision: Json) -> tuple[str, Measure]:
    """For own models. Overall accuracy would wrong a rule that is meant to find a rare class."""
    if decision.get("rule", "model") in ("model", "likeliest", "accuracy"):
        return task.goals["accuracy"], task.measures[task.goals["accuracy"]]
    return task.goals["balanced"], Measure("mean accuracy by class")


def percent(fraction: float | None) -> str:
    return Measure("").show(fraction)


def with_interval(measure: Measure, value: float | None, bounds: Iterable[float] | None) -> str:
    ends = " to ".join(measure.show(end).rstrip("%") for end in bounds or ())
    return measure.show(value) + f" ({ends})" * bool(ends)


def scaled(value: float | None, unit: str = "") -> str:
    """Three digits and a prefix, as in 1.25M."""
    if value is None:
        return "-"
    for prefix in ("", "k", "M", "G"):
        if value < 999.5 or prefix == "G":
            break
        value /= 1000
    return f"{value:.3g}{prefix}{unit}"


def results_table(summary: Summary) -> Rows:
    stages, task = summary["stages"], task_of(summary)
    first, plain = next(iter(stages.values())), task.goals["accuracy"]
    columns = {
        key: own._replace(title=_SHORT.get(key, own.title))
        for key, own in task.measures.items()
        if key not in OF_RISKS or (key == "auc" and first[key] is not None)
    }
    for whose, title in _OF_OTHERS.items():
        if first.get(key := f"{whose}_{plain}") is not None:
            columns[key] = task.measures[plain]._replace(title=title)
    rows = [["model", *(own.title for own in columns.values()), "parameters", "MACs"]]
    for name, scores in (stages | summary["baselines"]).items():
        # Baselines are not personalised, so those columns would not compare like with like.
        blank = () if name in stages else ("personalized", "late_client")
        figures = [
            own.show(None if k.startswith(blank) else scores.get(k)) for k, own in columns.items()
        ]
        title = STAGES[name].title + " (chosen)" * (
            name == summary.get("chosen") and len(stages) > 1
        )
        rows.append([title, *figures, scaled(scores["parameters"]), scaled(scores["macs"])])
    return rows


def figure_rows(
    task: type[Task],
    header: list[str],
    lines: Sequence[tuple[list[str], Json]],
    leaving: Sequence[str] = (),
) -> Rows:
    """A row for each line's names and figures, with the task's measures that any of them has."""
    shown = {"rows": Measure("test rows", "{:,}")} | task.measures
    left = {task.goals["worst-group"], *leaving}
    shown = {
        k: m
        for k, m in shown.items()
        if k not in left and any(own.get(k) is not None for _, own in lines)
    }
    rows = [[*header, *(_SHORT.get(key, own.title) for key, own in shown.items())]]
    for names, own in lines:
        rows.append([*names, *(measure.show(own.get(key)) for key, measure in shown.items())])
    return rows
