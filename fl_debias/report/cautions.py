"""A run's warnings: who was absent, where a model fails outright, and what beat it."""

import math
from collections import defaultdict
from collections.abc import Iterator

from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import GIVEN, MOVED, STAGES
from fl_debias.folders.run import RunFolder
from fl_debias.report.figures import Scorer
from fl_debias.report.tables import Summary, listed, used_stage
from fl_debias.scores.binary import is_missed
from fl_debias.scores.paired import LEVEL
from fl_debias.scores.results import StageResult
from fl_debias.tasks.base import Task

_MOST_OF_A_KIND = 3
_MISCALIBRATED = 0.1  # between the mean predicted chance and the share observed
_RATES = "specificity", "sensitivity"


def on_absences(folder: RunFolder, choice: Json | None) -> list[str]:
    warnings = [
        f"Client '{client}' was left out of {absence['count']} of the exchanges, last "
        f"because {absence['cause']}"
        for client, absence in folder.absences().items()
    ]
    warnings += [
        f"The {STAGES[stage].title} model has not reached {', '.join(clients)}, and its "
        "figures lack their test data. `fl-debias resume` delivers it."
        for stage, clients in folder.undelivered().items()
    ]
    if choice and choice["untold"]:
        warnings.append(
            f"The choice of stage has not reached {', '.join(choice['untold'])}. There, pass "
            f"--stage {choice['stage']} to `predict` and `export`."
        )
    return warnings


def on_models(summary: Summary, results: dict[str, StageResult], scorer: Scorer) -> list[str]:
    used, task, warnings = used_stage(summary), scorer.schema.task, []
    own, title = summary["stages"][used], STAGES[used].title
    for place, scores in (("", own), (" at the held-out clients", own.get("held_out", {}))):
        warnings += _few(list(_missed_groups(scores, task, title, place)))
        warnings += _few(list(_miscalibrated(scores, task, title, place)))
    stored = {name: results[name] for name in summary["stages"]}
    if any(stored[used].clients.values()):
        warnings += missed_at_clients(stored, used, task)
    elif task.is_yes_or_no:
        warnings += _few(list(_missed_somewhere(stored[used], title, task.code_names)))
    return [*warnings, *_beaten(summary, results, scorer)]


def missed_at_clients(results: dict[str, StageResult], used: str, task: Task) -> list[str]:
    """Of each stage's own models, and of the shared model that is used."""
    found: dict[tuple[str, str, int, int, int], list[str]] = defaultdict(list)
    for stage in sorted(results, key=lambda name: name != used) if task.is_yes_or_no else ():
        for client, own in results[stage].clients.items():
            is_shared_only = client in results[stage].held_out or stage == GIVEN.name
            for model, by_code in own.get("by_code", {}).items():
                if stage != used if model == "shared" else is_shared_only or model != "own":
                    continue
                for code, (hits, rows) in enumerate(zip(*by_code, strict=True)):
                    if is_missed(hits, rows):
                        found[client, model, code, hits, rows].append(STAGES[stage].title)
    return _few(
        [
            f"At '{client}', {'the shared' if model == 'shared' else 'its own'} model "
            f"({listed(stages)}) {_calls(hits, rows, task.code_names, code)}."
            for (client, model, code, hits, rows), stages in found.items()
        ]
    )


def _calls(hits: int, rows: int, names: list[str], code: int) -> str:
    many = f"{rows - hits:,} of the" if hits else "all"
    return f"answers '{names[code ^ 1]}' for {many} {rows:,} test rows labelled '{names[code]}'"


def _few(warnings: list[str]) -> list[str]:
    shown, more = warnings[:_MOST_OF_A_KIND], len(warnings) - _MOST_OF_A_KIND
    return [*shown[:-1], f"{shown[-1]} Failures like it: {more:,} more."] if more > 0 else shown


def _missed_somewhere(result: StageResult, title: str, names: list[str]) -> Iterator[str]:
    """Under secure sums, only how many clients it happened to."""
    counts = [
        own.counts["missed"] for own in (result.trained, result.apart) if "missed" in own.counts
    ]
    for at, model in enumerate(("own", "shared")):
        for code, name in enumerate(names):
            if clients := sum(int(own[at, code]) for own in counts):
                yield (
                    f"At {clients:,} of the clients, the {model} model ({title}) gets hardly any "
                    f"test row labelled '{name}' right. Each site's own report says if it is one."
                )


def _missed_groups(scores: Json, task: Task, title: str, place: str) -> Iterator[str]:
    for name, own in scores.get("by_class", {}).items():
        if is_missed(hits := round((own["sensitivity"] or 0) * own["rows"]), own["rows"]):
            found = f"only {hits:,}" if hits else "none"
            yield (
                f"The {title} model finds {found} of the {own['rows']:,} test rows labelled "
                f"'{name}'{place}."
            )
    groups = {
        f" with {attribute} '{value}'": own
        for attribute, values in (scores.get("by_bias", {}) | scores.get("by_audit", {})).items()
        for value, own in values.items()
    }
    for code in range(len(task.code_names)) if task.is_yes_or_no and "rows" in scores else ():
        for which, every in ({"": scores} | groups).items():
            own = _by_question(every, task)[task.questions[code // 2]]
            rows, rate = own["rows_by_class"][code % 2], own[_RATES[code % 2]]
            if is_missed(hits := round((rate or 0) * rows), rows):
                yield (
                    f"The {title} model {_calls(hits, rows, task.code_names, code)}{which}{place}."
                )
                if every is scores:
                    break


def _by_question(scores: Json, task: Task) -> Json:
    return dict(scores.get("by_label") or dict.fromkeys(task.questions, scores))


def _miscalibrated(scores: Json, task: Task, title: str, place: str) -> Iterator[str]:
    for name, own in _by_question(scores, task).items():
        if (predicted := own.get("predicted_rate")) is not None:
            observed, by_chance = own["observed_rate"], 1 / math.sqrt(sum(own["rows_by_class"]))
            if abs(predicted - observed) > max(_MISCALIBRATED, by_chance):
                yield (
                    f"Do not read the {title} model's probabilities as risks{place}: it gives "
                    f"'{name}' {predicted:.0%} on average, and {observed:.0%} of the rows have it."
                )


def _beaten(summary: Summary, results: dict[str, StageResult], scorer: Scorer) -> Iterator[str]:
    stages, task = list(summary["stages"])[1:], scorer.schema.task
    baselines = {k: own for k, own in summary["baselines"].items() if k != MOVED.name}
    measure = task.measures[key := task.goals["balanced"]]
    for name, baseline in baselines.items():
        level = LEVEL / max(1, len(stages)) / len(baselines)
        beaten = [
            f"the {STAGES[stage].title} model ({measure.show(change['before'])})"
            for stage in stages
            for change in scorer.changes(
                stage, results[stage].trained, results[name].trained, level
            )
            if (change["measure"], change["finding"]) == (key, "better")
        ]
        if beaten:
            yield (
                f"A baseline wins: {STAGES[name].title} reaches {measure.title} "
                f"{measure.show(baseline[key])}, better than {listed(beaten)}."
            )
