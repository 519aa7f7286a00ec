"""A run's warnings: who was absent, where a model fails outright, and what beat it."""

import math
from collections import defaultdict
from collections.abc import Iterator

from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import GLOBAL, STAGES
from fl_debias.folders.run import RunFolder
from fl_debias.report.figures import HELD_OUT, Scorer, tables
from fl_debias.report.tables import listed, used_stage
from fl_debias.scores.binary import is_missed
from fl_debias.scores.paired import LEVEL

_MOST_OF_A_KIND = 3
_MISCALIBRATED = 0.1  # between the mean predicted chance and the share observed
_CLASSES = "negative", "positive"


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


def on_models(summary: Json, results: Json, scorer: Scorer) -> list[str]:
    used, labels = used_stage(summary), scorer.schema.task.code_names
    stored = {name: results[name] for name in summary["stages"]}
    warnings = []
    if "by_bias" in summary["stages"][used]:
        own, title = summary["stages"][used], STAGES[used].title
        for place, scores in (("", own), (" at the held-out clients", own.get("held_out", {}))):
            warnings += _few(list(_missed_groups(scores, title, place, labels)))
            warnings += _miscalibrated(scores, title, place, labels[1])
        is_named = any(stored[used]["clients"].values())
        warnings += missed_at_clients(stored, used, labels) if is_named else []
        warnings += [] if is_named else _missed_somewhere(stored[used], title, labels)
    return [*warnings, *_beaten(summary, results, scorer)]


def missed_at_clients(results: Json, used: str, labels: list[str]) -> list[str]:
    """Of each stage's own models, and of the shared model that is used."""
    found: dict[tuple[str, str, int, int, int], list[str]] = defaultdict(list)
    for stage in sorted(results, key=lambda name: name != used):
        for client, own in results[stage].get("clients", {}).items():
            is_shared_only = client in results[stage].get("held_out", [])
            for model, figures in own.get("two_classes", {}).items():
                if stage != used if model == "test" else is_shared_only:
                    continue
                for label, (hits, rows) in enumerate(figures[side] for side in _CLASSES):
                    if is_missed(hits, rows):
                        found[client, model, label, hits, rows].append(STAGES[stage].title)
    return _few(
        [
            f"At '{client}', {'the shared' if model == 'test' else 'its own'} model "
            f"({listed(stages)}) {_calls(hits, rows, labels, label)}."
            for (client, model, label, hits, rows), stages in found.items()
        ]
    )


def _calls(hits: int, rows: int, labels: list[str], label: int) -> str:
    many = f"{rows - hits:,} of the" if hits else "all"
    return f"answers '{labels[1 - label]}' for {many} {rows:,} test rows labelled '{labels[label]}'"


def _few(warnings: list[str]) -> list[str]:
    shown, more = warnings[:_MOST_OF_A_KIND], len(warnings) - _MOST_OF_A_KIND
    return [*shown[:-1], f"{shown[-1]} Failures like it: {more:,} more."] if more > 0 else shown


def _missed_somewhere(result: Json, title: str, labels: list[str]) -> Iterator[str]:
    """Under secure sums, only how many clients it happened to."""
    counts = [own["missed"] for part in ("", HELD_OUT) if "missed" in (own := tables(result, part))]
    for at, model in enumerate(("own", "shared")):
        for label, name in enumerate(labels):
            if clients := sum(int(own[at, label]) for own in counts):
                yield (
                    f"At {clients:,} of the clients, the {model} model ({title}) gets hardly any "
                    f"test row labelled '{name}' right. Each site's own report says if it is one."
                )


def _missed_groups(scores: Json, title: str, place: str, labels: list[str]) -> Iterator[str]:
    groups = {
        f" with {bias} '{value}'": own
        for bias, values in scores.get("by_bias", {}).items()
        for value, own in values.items()
    }
    for label, rate in enumerate(("specificity", "sensitivity") if "by_bias" in scores else ()):
        for which, own in ({"": scores} | groups).items():
            rows = own["rows_by_class"][label]
            if is_missed(hits := round((own[rate] or 0) * rows), rows):
                yield f"The {title} model {_calls(hits, rows, labels, label)}{which}{place}."
                if own is scores:
                    break


def _miscalibrated(scores: Json, title: str, place: str, positive: str) -> Iterator[str]:
    if (predicted := scores.get("predicted_rate")) is not None:
        observed, by_chance = scores["observed_rate"], 1 / math.sqrt(scores["rows"])
        if abs(predicted - observed) > max(_MISCALIBRATED, by_chance):
            yield (
                f"Do not read the {title} model's probabilities as risks{place}: it gives "
                f"'{positive}' {predicted:.0%} on average, and {observed:.0%} of the rows have it."
            )


def _beaten(summary: Json, results: Json, scorer: Scorer) -> Iterator[str]:
    stages = [name for name in summary["stages"] if name != GLOBAL.name]
    for name, baseline in summary["baselines"].items():
        level = LEVEL / len(stages) / len(summary["baselines"])
        beaten = [
            f"the {STAGES[stage].title} model ({change['before']:.1%})"
            for stage in stages
            for change in scorer.changes(results, stage, name, level=level)
            if (change["measure"], change["finding"]) == ("balanced_accuracy", "better")
        ]
        if beaten:
            yield (
                f"A baseline wins: {STAGES[name].title} reaches {baseline['balanced_accuracy']:.1%}"
                f" balanced accuracy, more than {listed(beaten)}."
            )
