"""The report's sections for two classes: AUC, sensitivity, specificity and calibration."""

from collections.abc import Iterator

from fl_debias.base.storage import Json
from fl_debias.debiasing.stages import GLOBAL, STAGES
from fl_debias.report import charts
from fl_debias.report.page import Section
from fl_debias.report.tables import CLASS_COLUMNS, Rows, class_cells, client_rows

_MOST_VALUES, _MOST_CLIENTS = 20, 50
_FEWEST_IN_A_POINT = 5


def class_sections(stages: Json, used: str, results: Json, labels: list[str]) -> Iterator[Section]:
    if len(labels) != 2:
        return
    if "by_bias" in stages[used]:
        text = (
            f"Sensitivity is the share of test rows labelled '{labels[1]}' that a model gets "
            f"right, and specificity that of those labelled '{labels[0]}'. AUC is the chance that "
            "it ranks one of the first above one of the second. Predicted is its mean probability "
            f"for '{labels[1]}', and observed is that label's share. The calibration error is the "
            "mean distance between those two, in ten bins of probability."
        )
        yield Section("Two classes, by group", [text], table=group_rows(stages, used))
    if drawn := _calibration(results):
        text = f"Where a model's probabilities for '{labels[1]}' hold, it follows the diagonal."
        yield Section("Calibration", [text], charts=drawn)
    clients = {name: own for name, own in results[used]["clients"].items() if "two_classes" in own}
    if clients:
        text = f"The {STAGES[used].title} stage: the shared model, and each client's own."
        text += f" The first {_MOST_CLIENTS} clients." * (len(clients) > _MOST_CLIENTS)
        rows = [["client", "model", *CLASS_COLUMNS]]
        for name, own in list(clients.items())[:_MOST_CLIENTS]:
            if name in results[used]["held_out"]:
                rows.append([f"{name} (held out)", *client_rows(own)[0]])
            else:
                rows += [[name, *cells] for cells in client_rows(own)]
        yield Section("Two classes, by client", [text], table=rows)


def group_rows(stages: Json, used: str) -> Rows:
    """The global model beside the one that is used."""
    shown = {STAGES[name].title: stages[name] for name in (GLOBAL.name, used)}
    rows = [["rows", "model", *CLASS_COLUMNS]]
    rows += [["all", title, *class_cells(own)] for title, own in shown.items()]
    for bias, values in stages[used]["by_bias"].items():
        sizes = {value: sum(own["rows_by_class"]) for value, own in values.items()}
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_VALUES]
        rows += [
            [f"{bias}: {value}", title, *class_cells(own["by_bias"][bias][value])]
            for value in values
            if value in largest and sizes[value]
            for title, own in shown.items()
        ]
    return rows


def _calibration(results: Json) -> dict[str, str]:
    lines = {}
    for stage, result in results.items():
        bins = zip(*result["ranking"]["chances"][0], strict=True) if "ranking" in result else ()
        if points := [
            (chance / n, seen / n) for n, seen, chance in bins if n >= _FEWEST_IN_A_POINT
        ]:
            lines[STAGES[stage].title] = [x for x, _ in points], [y for _, y in points]
    return {"Calibration": charts.calibration(lines)} if lines else {}
