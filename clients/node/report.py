"""A site's own figures, as a page in its own folder. Under secure sums nobody else has them."""

from fl_debias.data.dataset import Schema
from fl_debias.debiasing.stages import STAGES
from fl_debias.folders.run import RunFolder
from fl_debias.report.cautions import missed_at_clients
from fl_debias.report.figures import tables
from fl_debias.report.page import Section, write_page
from fl_debias.report.tables import CLASS_COLUMNS, client_rows, percent
from fl_debias.scores.counts import accuracy, group_accuracies


def write_own_report(home: RunFolder, name: str, schema: Schema) -> None:
    rows = [["stage", "test rows", "accuracy", "balanced", "worst group", "own model"]]
    results = {stage: result for stage in STAGES if (result := home.result(stage))}
    for stage, result in results.items():
        counts = tables(result)
        shared = group_accuracies(counts.get("test"))
        scores = *shared.values(), accuracy(counts["personal"])
        rows.append([STAGES[stage].title, f"{int(counts['personal'][1]):,}", *map(percent, scores)])
    group = " and ".join(["a label", *(f"a value of {bias}" for bias in schema.biases)])
    text = (
        "These figures are of this site's test data alone. The first three are of the shared "
        f"model, and the last is of this site's own. A group is the rows that share {group}. "
        "Balanced accuracy is the mean over the groups that this site has."
    )
    used = home.summary().get("chosen") or list(results)[-1]
    text += f" By default, `predict` and `export` use the {STAGES[used].title} stage."
    warnings = missed_at_clients(results, used, schema.labels)
    sections = [Section("Results", [text], warnings, table=rows)]
    if classes := [
        [STAGES[stage].title, *cells]
        for stage, result in results.items()
        for own in result.get("clients", {}).values()
        for cells in client_rows(own)
    ]:
        text = f"Sensitivity, predicted and observed are of the label '{schema.labels[1]}'."
        header = ["stage", "model", *CLASS_COLUMNS]
        sections.append(Section("Two classes", [text], table=[header, *classes]))
    write_page(home.report_file, f"fl-debias: {home.path.name}", f"Site {name}", sections)
