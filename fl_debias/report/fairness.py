"""The report's sections on groups: intervals, gaps, heat maps and group sizes."""

from collections.abc import Iterator

import numpy as np
import torch

from bise_pruning.samples.weights import TINY_GROUP, against_labels
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Schema
from fl_debias.debiasing.stages import GLOBAL, STAGES
from fl_debias.report import charts
from fl_debias.report.figures import Scorer, tables
from fl_debias.report.page import Section
from fl_debias.report.tables import ACCURACIES, GAPS, Rows, measure_name, percent
from fl_debias.scores.fairness import wilson

_MOST_GROUPS = 20
_MARKS = {"better": "▲ ", "worse": "▼ "}


def fairness_sections(stages: Json, results: dict[str, Json], scorer: Scorer) -> Iterator[Section]:
    if not all("intervals" in own for own in stages.values()):
        return
    schema = scorer.schema
    tests = {stage: torch.tensor(result["counts"]["test"]) for stage, result in results.items()}
    for position, (bias, values) in enumerate(schema.biases.items()):
        drawn = {}
        for stage, test in tests.items():
            hits, totals = (against_labels(table, position) for table in test)
            title = f"{STAGES[stage].title.capitalize()} model"
            drawn[title] = charts.heat_map(
                title, (hits / totals).numpy(), schema.task.code_names, values
            )
        text = (
            "Percent correct on test data. A model that leans on the shortcut is blue only "
            "where label and bias go together."
        )
        yield Section(f"Accuracy by label and {bias}", [text], charts=drawn)
    yield _measures(stages)
    yield _groups(tests, schema, scorer.repeats(tables(results[GLOBAL.name])).in_group)


def _with_interval(value: float, bounds: list[float]) -> str:
    return f"{percent(value)} ({100 * bounds[0]:.1f} to {100 * bounds[1]:.1f})"


def measure_rows(stages: Json) -> Rows:
    """Each measure with its interval, and what the paired test found."""
    rows = [["measure", *(STAGES[stage].title for stage in stages)]]
    gaps = [(key, bias) for bias in stages[GLOBAL.name]["gaps"] for key in GAPS]
    for key, bias in [*((key, None) for key in ACCURACIES), *gaps]:
        rows.append([measure_name({"measure": key, "bias": bias})])
        for own in stages.values():
            if bias is None:
                cell = _with_interval(own[key], own["intervals"][key])
            else:
                cell = _with_interval(*(own["gaps"][bias][key][k] for k in ("gap", "interval")))
            findings = {(c["measure"], c["bias"]): c["finding"] for c in own.get("changes", [])}
            rows[-1].append(_MARKS.get(findings.get((key, bias), ""), "") + cell)
    return rows


def _measures(stages: Json) -> Section:
    text = ["With 95% confidence intervals for the sampling of the test data."]
    if any(own.get("changes") for own in stages.values()):
        text[0] += (
            " A paired test on the same rows marks a gain over the global model with ▲, and a "
            "loss with ▼. It can see a change even where two intervals overlap."
        )
    if stages[GLOBAL.name]["gaps"]:
        text.append(
            "The demographic parity gap is the largest difference between bias values in how often "
            "a class is predicted. The equalised odds gap is the largest in its true or false "
            "positive rate. Smaller is fairer."
        )
    return Section("Fairness", text, table=measure_rows(stages))


def _groups(tests: dict[str, torch.Tensor], schema: Schema, repeats: float) -> Section:
    hits, totals = tests[GLOBAL.name].numpy()
    present = sorted(zip(*np.nonzero(totals), strict=True), key=lambda at: hits[at] / totals[at])
    rows = [["label", *schema.biases, "test samples", *(STAGES[stage].title for stage in tests)]]
    for at in present[:_MOST_GROUPS]:
        names = [
            own[code]
            for own, code in zip((schema.task.code_names, *schema.biases.values()), at, strict=True)
        ]
        scores = [(test.numpy()[0][at], test.numpy()[1][at]) for test in tests.values()]
        cells = [
            _with_interval(hit / size, list(map(float, wilson(hit, size, 1, repeats))))
            for hit, size in scores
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
