"""A run's outcome in plain words: which model to use, what it gained and cost, and what is unsure.

Only a paired test may call a change better or worse.
"""

from collections.abc import Iterator

from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import GLOBAL, PRUNED, STAGES, THRESHOLDED
from fl_debias.report.privacy import is_noisy, privacy_statement
from fl_debias.report.tables import ACCURACIES, listed, measure_name, percent, used_stage
from fl_debias.scores.choice import MEASURES, TRUSTED_ROWS

_FINDINGS = {"better": "Better", "worse": "Worse", "unclear": "No clear change"}
_LAST_BECAUSE = {
    "no-validation": "There is no validation data to choose by",
    "no-bias-labels": "Without bias labels, validation data cannot show what a shortcut costs",
    None: "This run recorded no choice",
}


def verdict(summary: Json) -> list[str]:
    """Paragraphs. The first is the headline."""
    stages, name = summary["stages"], used_stage(summary)
    used = stages[name]
    if len(stages) == 1:
        paragraphs = [_trained_only(summary)]
    else:
        paragraphs = [_headline(summary), _reason(summary), *_on_test(summary)]
        paragraphs += [" ".join(_costs(stages, name)), " ".join(_limits(summary))]
    if "held_out" in used:
        paragraphs.append(_held_out(used["held_out"], _changes(summary, True)))
    if "privacy" in summary:
        paragraphs.append(privacy_statement(summary))
    return list(filter(None, paragraphs))


def _trained_only(summary: Json) -> str:
    own, floor = summary["stages"][GLOBAL.name], summary["commonest_label_accuracy"]
    shared = f", and the global model {percent(own['accuracy'])}" * (own["accuracy"] is not None)
    if own["personalized_accuracy"] is None:
        return f"The global model gets {percent(own['accuracy'])} of the test data right."
    return (
        f"Clients' own models get {percent(own['personalized_accuracy'])} of their test data "
        f"right{shared}. Always answering a client's commonest label gets {percent(floor)}."
    )


def _goal(summary: Json) -> str:
    return MEASURES[summary.get("choice", {}).get("goal", "balanced")]


def _changes(summary: Json, is_held_out: bool = False) -> list[Json]:
    used = summary["stages"][used_stage(summary)]
    return (
        [] if is_noisy(summary) else (used["held_out"] if is_held_out else used).get("changes", [])
    )


def _headline(summary: Json) -> str:
    title = STAGES[used_stage(summary)].title
    if any((c["measure"], c["finding"]) == (_goal(summary), "worse") for c in _changes(summary)):
        return (
            f"The {title} model is the default, but the test data speaks against it. "
            "For the global one, pass --stage global."
        )
    return f"Use the {title} model."


def _reason(summary: Json) -> str:
    name, choice = used_stage(summary), summary.get("choice", {})
    rule, measure = choice.get("rule"), ACCURACIES[_goal(summary)]
    if rule in _LAST_BECAUSE:
        return f"{_LAST_BECAUSE[rule]}, so the last stage is taken."
    if rule == "noise":
        return (
            "It is the last stage that the noised validation counts do not clearly speak against."
        )
    if rule == "last-sound":
        return (
            f"The validation data is too small to rank the stages ({_rows(choice['rows'])} against "
            "the shortcut), so the last one that did not break down is taken."
        )
    scores = choice["scores"]
    rival = max(list(scores)[1:], key=scores.get) if name == GLOBAL.name else GLOBAL.name
    reason = (
        f"No stage has a higher {measure} on validation data: {percent(scores[name])}, beside "
        f"the {STAGES[rival].title} model's {percent(scores[rival])}."
    )
    if choice["rows"] < TRUSTED_ROWS:
        what = "That data" if choice["goal"] == "accuracy" else "The smallest group there"
        reason += f" {what} has {_rows(choice['rows'])}, so the choice may be chance."
    return reason


def _on_test(summary: Json) -> Iterator[str]:
    name = used_stage(summary)
    used, start = summary["stages"][name], summary["stages"][GLOBAL.name]
    if used["accuracy"] is None:
        return
    if changes := _changes(summary):
        yield f"From the global model to this one, on the same {used['rows']:,} test rows:"
        yield from _findings(changes)
        return
    yield f"On the test data it has {_figures(used)}."
    if name != GLOBAL.name:
        why = "carry noise" if is_noisy(summary) else "are not of the same rows"
        yield f"The global model has {_figures(start)}. The counts {why}, so no change is claimed."


def _findings(changes: list[Json]) -> Iterator[str]:
    for finding, word in _FINDINGS.items():
        if found := [
            f"{measure_name(c)} from {percent(c['before'])} to {percent(c['after'])}"
            for c in changes
            if c["finding"] == finding
        ]:
            yield f"{word}: {'; '.join(found)}."


def _figures(scores: Json) -> str:
    return listed([f"{percent(scores[key])} {name}" for key, name in ACCURACIES.items()])


def _costs(stages: Json, name: str) -> Iterator[str]:
    used, start = stages[name], stages[GLOBAL.name]
    if used["parameters"] < start["parameters"]:
        yield (
            f"It has {1 - used['parameters'] / start['parameters']:.0%} fewer parameters and needs "
            f"{1 - used['macs'] / start['macs']:.0%} less arithmetic."
        )
    if name == THRESHOLDED.name:
        yield (
            f"It needs each row's {listed(list(used.get('by_bias', ['bias'])))} when predicting, "
            "and draws its line by that, which the law may forbid."
        )
    elif name not in (GLOBAL.name, PRUNED.name):
        alone = percent(stages[PRUNED.name]["balanced_accuracy"])
        yield f"Pruning alone, with no weight changed, gave {alone} balanced accuracy."


def _limits(summary: Json) -> Iterator[str]:
    used = summary["stages"][used_stage(summary)]
    for change in _changes(summary):
        if (change["measure"], change["finding"]) == ("balanced_accuracy", "unclear"):
            yield (
                "The test data is too small to show a change in balanced accuracy of under "
                f"{100 * change['margin']:.1f} points."
            )
    if used.get("smallest_group", TRUSTED_ROWS) < TRUSTED_ROWS:
        low, high = used["intervals"]["worst_group_accuracy"]
        yield (
            f"The smallest test group has {_rows(used['smallest_group'])}, and the worst group's "
            f"accuracy may lie anywhere from {low:.0%} to {high:.0%}."
        )


def _held_out(used: Json, changes: list[Json]) -> str:
    text = (
        f"At {listed([f'{name!r}' for name in used['clients']])}, held out of training "
        f"({_rows(used['rows'])}), the shared model has {_figures(used)}."
    )
    if not changes:
        return text
    clear = " ".join(_findings([c for c in changes if c["finding"] != "unclear"]))
    return f"{text} {clear or 'That is no clear change from the global model.'}"


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
