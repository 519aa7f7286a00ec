"""The report's sections on the groups of label and bias: intervals, gaps, heat maps and sizes."""

from collections.abc import Iterator

from bise_pruning.samples.weights import TINY_GROUP, against_labels
from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import MOVED, STAGES
from fl_debias.report import charts
from fl_debias.report.figures import Scorer
from fl_debias.report.page import Section
from fl_debias.report.tables import GAPS, Rows, Summary, measure_of, task_of, with_interval
from fl_debias.scores.counts import named_sums
from fl_debias.scores.fairness import wilson
from fl_debias.scores.results import StageResult

_MOST_GROUPS = 20
_MARKS = {"better": "▲ ", "worse": "▼ "}


def fairness_sections(
    summary: Summary, results: dict[str, StageResult], scorer: Scorer
) -> Iterator[Section]:
    stages, schema = summary["stages"], scorer.schema
    if not all("rows" in own for own in stages.values()):
        return
    for position, (bias, values) in enumerate(
        schema.biases.items() if schema.task.questions else ()
    ):
        drawn = {}
        for stage in stages:
            hits, totals = (
                against_labels(table, position) for table in results[stage].trained.counts["test"]
            )
            title = f"{STAGES[stage].title.capitalize()} model"
            drawn[title] = charts.heat_map(
                title, (hits / totals).numpy(), schema.task.code_names, values
            )
        text = (
            "Percent correct on test data. A model that leans on the shortcut is blue only "
            "where label and bias go together."
        )
        yield Section(f"Accuracy by label and {bias}", [text], charts=drawn)
    yield _measures(summary)
    yield _groups({stage: results[stage] for stage in stages}, scorer)


def measure_rows(summary: Summary, stages: Json) -> Rows:
    """Each measure with its interval, and what the paired test found."""
    task, first = task_of(summary), next(iter(stages.values()))
    keys = [key for key in ("auc", "r2", *task.goals.values()) if first.get(key) is not None]
    rows = [["measure", *(STAGES[stage].title for stage in stages)]]
    for key, bias in [*((k, None) for k in keys), *((k, b) for b in first["gaps"] for k in GAPS)]:
        rows.append([(measure := measure_of(task, key, bias)).title])
        for own in stages.values():
            gap = (
                own["gaps"][bias][key]
                if bias
                else {"gap": own[key], "interval": own["intervals"].get(key)}
            )
            findings = {(c["measure"], c["bias"]): c["finding"] for c in own.get("changes", [])}
            mark = _MARKS.get(findings.get((key, bias), ""), "")
            rows[-1].append(mark + with_interval(measure, gap["gap"], gap["interval"]))
    return rows


def _measures(summary: Summary) -> Section:
    first, *later = summary["stages"].items()
    moved = [own for own in summary["baselines"].items() if own[0] == MOVED.name]
    brackets = " In brackets are 95% confidence intervals, for the sampling of its rows."
    text = ["On test data." + brackets * bool(first[1]["intervals"])]
    if any(own.get("changes") for _, own in later):
        text[0] += (
            " A paired test on the same rows marks a gain over the global model under the same "
            "kind "
            "of rule with ▲, and a loss with ▼. It can see a change even where two intervals "
            "overlap."
        )
    if first[1]["gaps"]:
        text.append(
            "The demographic parity gap is the largest difference between bias values in how often "
            "a class is predicted. The equalised odds gap is the largest in its true or false "
            "positive rate. Smaller is fairer."
        )
    return Section("Fairness", text, table=measure_rows(summary, dict([first, *moved, *later])))


def _groups(results: dict[str, StageResult], scorer: Scorer) -> Section:
    schema, task, counts = (
        scorer.schema,
        scorer.schema.task,
        [r.trained.counts for r in results.values()],
    )
    sums, repeats = [named_sums(task, own, "test") for own in counts], scorer.repeats(counts[0])
    means = [task.summed_merits(own)[0] / own["rows"] for own in sums]
    totals, measure = sums[0]["rows"], task.measures[task.goals["accuracy"]]
    present = sorted(map(tuple, totals.nonzero().tolist()), key=lambda at: float(means[0][at]))
    rows = [["label", *schema.biases, "test rows", *(STAGES[stage].title for stage in results)]]
    for at in present[:_MOST_GROUPS]:
        names = zip((task.code_names, *schema.biases.values()), at, strict=True)
        rows.append([*(own[code] for own, code in names), f"{int(totals[at]):,}"])
        for own, mean in zip(sums, means, strict=True):
            bounds = wilson(own["hits"][at].numpy(), own["rows"][at].numpy(), 1, repeats.in_group)
            ends = map(float, bounds) if task.questions else None
            rows[-1].append(with_interval(measure, task.from_merit(float(mean[at])), ends))
    text = f"Each group's {measure.title.removeprefix('overall ')}."
    if len(present) > _MOST_GROUPS:
        text += (
            f" These are the {_MOST_GROUPS} of {len(present):,} that the first model serves worst."
        )
    tiny = int(((totals > 0) & (totals < TINY_GROUP)).sum())
    warning = f"Groups with under {TINY_GROUP} test rows, whose figures are rough: {tiny:,}."
    return Section("Groups", [text], [warning] if tiny else [], table=rows)
