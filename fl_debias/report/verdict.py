"""A run's outcome in plain words: which model to use, what it gained and cost, and what is unsure.

Only a paired test may call a change better or worse.
"""

from collections.abc import Iterator

from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import GIVEN, GLOBAL, MOVED, PRUNED, STAGES, THRESHOLDED
from fl_debias.report.figures import FEWEST_JUDGED
from fl_debias.report.privacy import is_noisy, privacy_statement
from fl_debias.report.tables import (
    Summary,
    fitting_measure,
    listed,
    measure_of,
    percent,
    task_of,
    used_stage,
    with_interval,
)
from fl_debias.report.worth import SITE

_FINDINGS = {"better": "Better", "worse": "Worse", "unclear": "No clear change"}
_TRUSTED_ROWS = 30
_WORTH_SAYING, _GREAT_LOSS = 0.005, 0.1  # of AUC
_REASONS = {
    "earned": "This stage clearly beat the global model on validation data",
    "cross-fitted": "Validation data alone could not tell this stage from the global model",
    "none-earned": "No later stage was shown to beat the global model",
    "last-sound": (
        "The data cannot rank the stages, so the last one that did not break down is taken"
    ),
    "no-validation": "There is no validation data to choose by, so the last stage is taken",
    "as-recorded": "An earlier release made this choice",
}


def verdict(summary: Summary) -> list[str]:
    """Paragraphs. The first is the headline."""
    privacy = [privacy_statement(summary)] * ("privacy" in summary)
    return [*outcome(summary), *reasons(summary), *limits(summary), *privacy]


def outcome(summary: Summary) -> list[str]:
    paragraphs = [_headline(summary), " ".join(_quality(summary)), _own_models(summary)]
    if taken := summary.get("taken_as_bias"):
        paragraphs.append(f"The run found a shortcut, and took it as the bias: {taken}.")
    elif found := [own["attribute"] for own in summary["suspects"]]:
        paragraphs.append(f"The model may lean on a shortcut. The suspects are {listed(found, 5)}.")
    if held_out := _used(summary).get("held_out"):
        paragraphs.append(_held_out(summary, held_out))
    return list(filter(None, paragraphs))


def reasons(summary: Summary) -> list[str]:
    """Why this stage, and what it gained and cost."""
    if len(summary["stages"]) == 1:
        return []
    paragraphs = " ".join(_reason(summary)), *_on_test(summary), " ".join(_costs(summary))
    return list(filter(None, paragraphs))


def limits(summary: Summary) -> list[str]:
    return list(filter(None, map(" ".join, (_unused_biases(summary), _too_few(summary)))))


def _used(summary: Summary) -> Json:
    return summary["stages"][used_stage(summary)]


def _goal(summary: Summary) -> str:
    return task_of(summary).goals[summary.get("choice", {}).get("goal", "balanced")]


def _headline(summary: Summary) -> str:
    used, title = _used(summary), STAGES[used_stage(summary)].title
    if not summary["usable"]:
        return (
            f"Do not use the {title} model: the test data does not show that it beats a constant "
            "answer."
        )
    findings = {c["measure"]: c["finding"] for c in used.get("changes", [])}
    is_only_worse = "worse" in findings.values() and "better" not in findings.values()
    if findings.get(_goal(summary)) == "worse" or is_only_worse:
        return (
            f"The {title} model is the default, but the test data speaks against it. "
            "For the global one, pass --stage global."
        )
    # No bias alone is right in over half of every label's groups. A debiased model may be, and
    # yet rank worse where the shortcut holds.
    adds = used.get("intervals", {}).get("balanced_accuracy", [0])[0] > 0.5 and "changes" in used
    for name, own in summary["without_model"].items():
        is_beaten = any(used.get(key) is not None and own[key] >= used[key] for key in own)
        if is_beaten and not (adds and name != SITE):
            return f"Take care with the {title} model: {name} alone predicts the label as well."
    first = next(iter(summary["stages"].values()))
    if used["auc"] is not None and used["auc"] < (first["auc"] or 0) - _GREAT_LOSS:
        return (
            f"Use the {title} model only if the bias must not count: its AUC is {used['auc']:.3f}, "
            f"and the global model's {first['auc']:.3f}."
        )
    if "rows" not in used:
        return "Use each client's own model: this algorithm has no shared one."
    if used_stage(summary) == GIVEN.name:
        return "The given model beats a constant answer on this data."
    return f"Use the {title} model."


def _quality(summary: Summary) -> Iterator[str]:
    used, task = _used(summary), task_of(summary)
    if "rows" not in used:
        return
    key = next((k for k in ("auc", "r2") if used.get(k) is not None), None)
    mean = ", as means over the labels" * ("by_label" in used)
    yield f"On {used['rows']:,} test rows it has {_figures(summary, used, key)}{mean}."
    if worst := used.get("worst_label"):
        yield f"The worst label is '{worst['label']}', with {_figures(summary, worst, key)}."
    if "positive" in summary and used.get("sensitivity") is not None:
        yield (
            f"It finds {percent(used['sensitivity'])} of the {used['rows_by_class'][1]:,} rows "
            f"labelled '{summary['positive']}', and flags {percent(used['flagged'])} of all."
        )
    if alone := [
        f"{name} alone has {task.measures[k].title} {task.measures[k].show(value)}"
        for name, own in summary["without_model"].items()
        for k, value in own.items()
    ]:
        yield f"With no model at all, {listed(alone)}."


def _figures(summary: Summary, scores: Json, ranking: str | None = None) -> str:
    task, bounds = task_of(summary), scores.get("intervals", {}).get("auc")
    return listed(
        [
            f"{own.title} {with_interval(own, scores.get(key), bounds if key == 'auc' else None)}"
            for key in filter(None, (ranking, *task.goals.values()))
            for own in [task.measures[key]]
        ]
    )


def _own_models(summary: Summary) -> str:
    used, task, first = _used(summary), task_of(summary), next(iter(summary["stages"].values()))
    key, measure = fitting_measure(task, first["decision"])
    own = used.get("personalized", {}).get(key, used.get(f"personalized_{key}"))
    if own is None or used_stage(summary) == GIVEN.name:
        return ""
    others = {"training alone": used.get("alone", {}).get(key)}
    if key == "accuracy":
        others["always answering a client's commonest label"] = summary["commonest_label_accuracy"]
    beside = [f"{measure.show(own)} for {name}" for name, own in others.items() if own is not None]
    text = f"Clients' own models have {measure.title} {measure.show(own)}"
    return f"{text}, beside {listed(beside)}." if beside else f"{text}."


def _reason(summary: Summary) -> Iterator[str]:
    name, choice = used_stage(summary), summary.get("choice")
    if not choice:
        return
    measure, scores = task_of(summary).measures[_goal(summary)], choice.get("scores")
    if not scores or choice["rule"] == "last-sound":
        yield f"{_REASONS[choice['rule']]}."
        return
    figures = [f"{measure.show(own)} ({STAGES[k].title})" for k, own in scores.items()]
    yield f"{_REASONS[choice['rule']]}: {measure.title} there was {listed(figures)}."
    if more := choice.get("more"):
        before, after = map(measure.show, more)
        yield f"The training rows gave more evidence: {before} without debiasing, and {after} with."
    if name == GLOBAL.name and MOVED.name in summary["baselines"]:
        moved = summary["baselines"][MOVED.name][_goal(summary)]
        yield (
            f"With goal=balanced its threshold moves, and its {measure.title} is "
            f"{measure.show(moved)}."
        )
    if choice["rows"] < _TRUSTED_ROWS and not more:
        yield f"That data is worth only {_rows(choice['rows'])}, so the choice may be chance."


def _on_test(summary: Summary) -> Iterator[str]:
    used, first, task = _used(summary), summary["stages"][GLOBAL.name], task_of(summary)
    if used is first or "rows" not in used:
        return
    key = next((k for k in ("auc", "r2") if None not in (used.get(k), first.get(k))), None)
    ranking = ""
    if key:
        own = task.measures[key]
        ranking = f" {own.title} went from {own.show(first[key])} to {own.show(used[key])}."
    if not used.get("changes"):
        why = "carry noise" if is_noisy(summary) else "are not of the same rows"
        yield (
            f"The global model has {_figures(summary, first, key)}. The counts {why}, so no "
            "change is claimed."
        )
        return
    moved, measure = "", task.measures[_goal(summary)]
    if own_rule := summary["baselines"].get(MOVED.name):
        before, after = (measure.show(own[_goal(summary)]) for own in (first, own_rule))
        moved = (
            f"Moving its threshold alone takes the global model's {measure.title} from {before} "
            f"to {after}. "
        )
    rule = " and under the same kind of rule" * bool(used["decision"]["text"])
    yield f"{moved}From the global model to this one, on the same test rows{rule}:{ranking}"
    yield from _findings(summary, used["changes"])


def _findings(summary: Summary, changes: list[Json]) -> Iterator[str]:
    for finding, word in _FINDINGS.items():
        if found := [
            f"{own.title} from {own.show(c['before'])} to {own.show(c['after'])}"
            for c in changes
            if c["finding"] == finding
            for own in [measure_of(task_of(summary), c["measure"], c["bias"])]
        ]:
            yield f"{word}: {'; '.join(found)}."


def _costs(summary: Summary) -> Iterator[str]:
    stages, name, task = summary["stages"], used_stage(summary), task_of(summary)
    used, start = stages[name], stages[GLOBAL.name]
    if used["parameters"] < 0.99 * start["parameters"]:
        yield (
            f"It has {1 - used['parameters'] / start['parameters']:.0%} fewer parameters and needs "
            f"{1 - used['macs'] / start['macs']:.0%} less arithmetic."
        )
    if name == THRESHOLDED.name:
        yield (
            f"It needs each row's {listed(list(used.get('by_bias', ['bias'])))} when predicting, "
            "and draws its line by that, which the law may forbid."
        )
    elif name not in (GLOBAL.name, PRUNED.name) and PRUNED.name in stages:
        own = task.measures[key := task.goals["balanced"]]
        yield (
            f"Pruning alone, with no weight changed, gave {own.title} "
            f"{own.show(stages[PRUNED.name].get(key))}."
        )


def _unused_biases(summary: Summary) -> Iterator[str]:
    first = next(iter(summary["stages"].values()))
    for name, informed in summary["unused_biases"].items():
        yield f"As a bias, {name} is not among the inputs."
        if informed is not None and first["auc"] is not None:
            cost = informed - first["auc"]
            yield (
                f"That costs at least {cost:.2f} of AUC: with its groups alone added, the global "
                f"model's {first['auc']:.3f} would be {informed:.3f}."
                if cost >= _WORTH_SAYING
                else "Adding its groups would not raise the AUC."
            )
    if summary["unused_biases"] and GIVEN.name not in summary["stages"]:
        yield "data.bias_as_feature=true keeps a bias as an input."


def _too_few(summary: Summary) -> Iterator[str]:
    used = _used(summary)
    for change in used.get("changes", []):
        if (change["measure"], change["finding"]) == ("balanced_accuracy", "unclear"):
            yield (
                "The test data is too small to show a change in balanced accuracy of under "
                f"{100 * change['margin']:.1f} points."
            )
    if count := used.get("unjudged"):
        names = used["unjudged_groups"][:6] + [f"{count - 6:,} more"] * (count > 6)
        yield (
            f"These groups have under {FEWEST_JUDGED} test rows, and could not be judged: "
            f"{'; '.join(names)}."
        )
    bounds = used.get("intervals", {}).get("worst_group_accuracy")
    if bounds and used["smallest_group"] < _TRUSTED_ROWS:
        yield (
            f"The worst group is {used['worst_group']}. Some groups are small, so the worst "
            "accuracy "
            f"may lie anywhere from {bounds[0]:.0%} to {bounds[1]:.0%}."
        )


def _held_out(summary: Summary, used: Json) -> str:
    key = "auc" if used["auc"] is not None else None
    text = (
        f"At {listed([f'{name!r}' for name in used['clients']])}, held out of training "
        f"({_rows(used['rows'])}), the shared model has {_figures(summary, used, key)}."
    )
    if not used.get("changes"):
        return text
    clear = " ".join(_findings(summary, [c for c in used["changes"] if c["finding"] != "unclear"]))
    return f"{text} {clear or 'That is no clear change from the global model.'}"


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
