"""A site's own figures, as a page in its own folder. Under secure sums nobody else has them."""

import torch

from fl_debias.data.dataset import Schema
from fl_debias.debiasing.stages import STAGES
from fl_debias.folders.run import RunFolder
from fl_debias.report.page import Section, write_page
from fl_debias.scores.counts import accuracy, group_accuracies


def write_own_report(home: RunFolder, name: str, schema: Schema) -> None:
    rows = [["stage", "test rows", "accuracy", "balanced", "worst group", "own model"]]
    for stage in STAGES.values():
        if result := home.result(stage.name):
            counts = {key: torch.tensor(table) for key, table in result["counts"].items()}
            shared = group_accuracies(counts.get("test"))
            keys = "accuracy", "balanced_accuracy", "worst_group_accuracy"
            scores = *(shared[key] for key in keys), accuracy(counts["personal"])
            shown = ["-" if score is None else f"{score:.1%}" for score in scores]
            rows.append([stage.title, f"{int(counts['personal'][1]):,}", *shown])
    group = " and ".join(["a label", *(f"a value of {bias}" for bias in schema.biases)])
    text = (
        "These figures are of this site's test data alone. The first three are of the shared "
        f"model, and the last is of this site's own. A group is the rows that share {group}. "
        "Balanced accuracy is the mean over the groups that this site has."
    )
    sections = [Section("Results", [text], table=rows)]
    write_page(home.report_file, f"fl-debias: {home.path.name}", f"Site {name}", sections)
