"""The report's sections on groups: intervals, gaps, heat maps and group sizes."""

from collections.abc import Iterator

import numpy as np
import torch

from bise_pruning.weights import TINY_GROUP, against_labels
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Schema
from fl_debias.debiasing.stages import GLOBAL, STAGES
from fl_debias.report import charts
from fl_debias.report.page import Section
from fl_debias.report.tables import GAPS, percent
from fl_debias.scores.fairness import wilson

_MOST_GROUPS = 20


def fairness_sections(stages: Json, results: dict[str, Json], schema: Schema) -> Iterator[Section]:
    if "intervals" not in stages[GLOBAL.name]:
        return
    tests = {stage: torch.tensor(result["counts"]["test"]) for stage, result in results.items()}
    for position, (bias, values) in enumerate(schema.biases.items()):
        drawn = {}
        for stage, test in tests.items():
            hits, totals = (against_labels(table, position) for table in test)
            title = f"{STAGES[stage].title.capitalize()} model"
            drawn[title] = charts.heat_map(title, (hits / totals).numpy(), schema.labels, values)
        text = (
            "Percent correct on test data. A model that leans on the shortcut is blue only "
            "where label and bias go together."
        )
        yield Section(f"Accuracy by label and {bias}", [text], charts=drawn)
    yield _measures(stages)
    yield _groups(tests, schema)
    if "held_out" in stages[GLOBAL.name]:
        yield _held_out({stage: own["held_out"] for stage, own in stages.items()})


def _with_interval(value: float, bounds: list[float]) -> str:
    return f"{percent(value)} ({100 * bounds[0]:.1f} to {100 * bounds[1]:.1f})"


def _accuracies(stages: Json) -> list[list[str]]:
    rows = [["measure", *(STAGES[stage].title for stage in stages)]]
    for key in stages[GLOBAL.name]["intervals"]:
        cells = (_with_interval(own[key], own["intervals"][key]) for own in stages.values())
        rows.append([key.replace("_", " "), *cells])
    return rows


def _measures(stages: Json) -> Section:
    rows = _accuracies(stages)
    for bias in stages[GLOBAL.name]["gaps"]:
        for key, name in GAPS.items():
            found = (own["gaps"][bias][key] for own in stages.values())
            rows.append(
                [f"{name} gap by {bias}", *(_with_interval(g["gap"], g["interval"]) for g in found)]
            )
    text = ["With 95% confidence intervals for the sampling of the test data."]
    if stages[GLOBAL.name]["gaps"]:
        text.append(
            "The demographic parity gap is the largest difference between bias values in how often "
            "a class is predicted. The equalised odds gap is the largest in its true or false "
            "positive rate. Smaller is fairer."
        )
    return Section("Fairness", text, table=rows)


def _held_out(stages: Json) -> Section:
    first, rows = stages[GLOBAL.name], _accuracies(stages)
    for name in first["clients"] if len(first["clients"]) > 1 else ():
        rows.append(
            [f"accuracy at {name}", *(percent(s["clients"][name]) for s in stages.values())]
        )
    text = (
        f"The shared model on {first['rows']:,} rows that took no part in training, and are in no "
        "other figure. This shows how it may do at a new site."
    )
    return Section(f"Held out: {', '.join(first['clients'])}", [text], table=rows)


def _groups(tests: dict[str, torch.Tensor], schema: Schema) -> Section:
    hits, totals = tests[GLOBAL.name].numpy()
    present = sorted(zip(*np.nonzero(totals), strict=True), key=lambda at: hits[at] / totals[at])
    rows = [["label", *schema.biases, "test samples", *(STAGES[stage].title for stage in tests)]]
    for at in present[:_MOST_GROUPS]:
        names = [
            own[code]
            for own, code in zip((schema.labels, *schema.biases.values()), at, strict=True)
        ]
        scores = [(test.numpy()[0][at], test.numpy()[1][at]) for test in tests.values()]
        cells = [
            _with_interval(hit / size, list(map(float, wilson(hit, size)))) for hit, size in scores
        ]
        rows.append([*names, f"{totals[at]:,}", *cells])
    shown = f"The {_MOST_GROUPS} of {len(present):,} groups that the global model serves worst."
    tiny = sum(totals[at] < TINY_GROUP for at in present)
    warning = f"{tiny:,} groups have under {TINY_GROUP} test samples, so their figures are rough."
    return Section(
        "Groups",
        [shown] if len(present) > _MOST_GROUPS else [],
        [warning] if tiny else [],
        table=rows,
    )
