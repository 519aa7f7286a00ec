"""The report's sections on who is served how well: by attribute, label, class and client."""

from collections.abc import Iterator

import numpy as np

from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import GIVEN, STAGES
from fl_debias.report import charts
from fl_debias.report.fairness import measure_rows
from fl_debias.report.page import Section
from fl_debias.report.tables import MODELS, Rows, Summary, figure_rows, percent, task_of, used_stage
from fl_debias.scores.results import StageResult
from fl_debias.tasks.base import Task

_MOST_VALUES, _MOST_CLIENTS = 20, 50
_FEWEST_IN_A_POINT = 5
_DETAIL = "f1", "negative_predictive_value"
TERMS = (
    "Flagged is the share of rows that get the answer yes. Sensitivity is the share of the "
    "positive "
    "rows that are found, and specificity the share of the others that are cleared. PPV is how "
    "often a yes is right, and NPV how often a no is. F1 balances sensitivity and PPV."
)


def by_attribute(
    summary: Summary, shown: dict[str, Json], leaving: tuple[str, ...] = _DETAIL
) -> Rows:
    """For all rows, and each value of a bias or audit. `shown` has models' figures by title."""
    used = list(shown.values())[-1]
    lines = [(["all", title], own) for title, own in shown.items()]
    for kind in ("by_bias", "by_audit"):
        for name, values in used.get(kind, {}).items():
            largest = sorted(values, key=lambda value: -values[value]["rows"])[:_MOST_VALUES]
            is_new = kind == "by_bias" or name not in used["by_bias"]
            lines += [
                ([f"{name}: {value}", title], own[kind][name][value])
                for value in values
                if is_new and value in largest and values[value]["rows"]
                for title, own in shown.items()
                if kind in own
            ]
    rows = figure_rows(task_of(summary), ["rows", "model"], lines, leaving)
    return rows if len(shown) > 1 else [[row[0], *row[2:]] for row in rows]


def by_answer(summary: Summary, used: Json, leaving: tuple[str, ...] = ()) -> Rows:
    """For each label or class, if there are several."""
    each = used.get("by_label") or used.get("by_class", {})
    lines = [([name], own) for name, own in each.items()][: 5 * _MOST_VALUES]
    kind = "label" if "by_label" in used else "class"
    return figure_rows(task_of(summary), [kind], lines, leaving) if lines else []


def group_sections(
    summary: Summary, results: dict[str, StageResult], task: Task
) -> Iterator[Section]:
    stages, name = summary["stages"], used_stage(summary)
    used, compared = stages[name], dict.fromkeys((next(iter(stages)), name))
    if "rows" in used:
        shown = {STAGES[stage].title: stages[stage] for stage in compared}
        yield Section(
            "By group", [TERMS] * task.is_yes_or_no, table=by_attribute(summary, shown, ())
        )
    for label, own in used.get("by_label", {}).items():
        parts = {k: _of_label(used[k], label) for k in ("by_bias", "by_audit") if k in used}
        yield Section(f"The label '{label}'", table=by_attribute(summary, {"": own | parts}, ()))
    if "confusion" in used:
        counts = np.array(used["confusion"])
        chart = charts.confusion(counts, task.names)
        yield Section(
            "Confusion matrix",
            ["Test rows by label and answer."],
            charts={"Confusion matrix": chart},
        )
    if drawn := _calibration(results, name, task):
        text = "Where a model's probabilities are true risks, it follows the diagonal."
        yield Section("Calibration", [text], charts=drawn)
    yield from _held_out(summary)
    if clients := {k: own for k, own in results[name].clients.items() if own.get("models")}:
        text = f"The {STAGES[name].title} stage, on each client's test rows."
        text += f" The first {_MOST_CLIENTS} clients." * (len(clients) > _MOST_CLIENTS)
        lines = [
            ([client + " (held out)" * (client in results[name].held_out), MODELS[model]], figures)
            for client, own in list(clients.items())[:_MOST_CLIENTS]
            for model, figures in own["models"].items()
            if model == "shared" or not (client in results[name].held_out or name == GIVEN.name)
        ]
        yield Section(
            "By client", [text], table=figure_rows(type(task), ["client", "model"], lines, _DETAIL)
        )


def _of_label(attributes: Json, label: str) -> Json:
    return {
        name: {value: own["by_label"][label] for value, own in values.items()}
        for name, values in attributes.items()
    }


def _held_out(summary: Summary) -> Iterator[Section]:
    every, used = summary["stages"], used_stage(summary)
    stages = {name: own["held_out"] for name, own in every.items() if "held_out" in own}
    if len(stages) < len(every):
        return
    clients, rows = stages[used]["clients"], measure_rows(summary, stages)
    for name in clients if len(clients) > 1 and stages[used]["accuracy"] is not None else ():
        if any(scores := [own["clients"][name] for own in stages.values()]):
            rows.append([f"accuracy at {name}", *map(percent, scores)])
    text = (
        f"The shared model on {stages[used]['rows']:,} rows that took no part in training or in "
        "the choice of stage, and are in no other total. This shows how it may do at a new site."
    )
    title = f"Held out: {', '.join(clients)}"
    yield Section(title, [text], table=rows)
    yield Section(f"{title}, by group", table=by_attribute(summary, {"": stages[used]}))


def _calibration(results: dict[str, StageResult], used: str, task: Task) -> dict[str, str]:
    def curves(chances: Json) -> charts.Series:
        """All the questions of a set go into one curve."""
        found = {}
        for name, own in chances.items():
            rows, seen, risks = np.sum(own, 0)
            if (full := rows >= _FEWEST_IN_A_POINT).any():
                found[name] = list(risks[full] / rows[full]), list(seen[full] / rows[full])
        return found

    known = {
        k: r["chances"]
        for k, own in results.items()
        if (r := own.trained.ranking) and "chances" in r
    }
    drawn = {"By stage": curves({STAGES[name].title: own[0] for name, own in known.items()})}
    if used in known and task.is_yes_or_no and 1 < len(task.questions) <= 10:
        drawn["By label"] = curves(
            {k: [own] for k, own in zip(task.questions, known[used][0], strict=True)}
        )
    return {title: charts.calibration(title, lines) for title, lines in drawn.items() if lines}
