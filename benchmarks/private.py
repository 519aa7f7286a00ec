"""The exact figures of simulated runs under privacy.epsilon, beside the noised ones they report.

python benchmarks/private.py RUN...

This reads the clients' data, which only a simulation allows, and no epsilon covers what it prints.
"""

import sys
from pathlib import Path

import torch

from fl_debias import load_model
from fl_debias.data.sources import pooled
from fl_debias.folders.run import RunFolder
from fl_debias.models.saved import SavedModel
from fl_debias.models.thresholded import logits_from
from fl_debias.preflight import shards_of
from fl_debias.scores.counts import count_hits, group_accuracies


@torch.no_grad()
def exact(folder: RunFolder, stage: str, split: str) -> dict[str, float | None]:
    schema, model = SavedModel.read(folder.models / stage).schema, load_model(folder.path, stage)
    rows = getattr(pooled(list(shards_of(folder.config()).values())).encode(schema), split)
    answers = logits_from(model, model.features(rows), rows.biases).argmax(1)
    return group_accuracies(count_hits(answers, rows, schema.group_shape))


if __name__ == "__main__":
    for folder in (RunFolder.open(Path(path)) for path in sys.argv[1:]):
        summary = folder.summary()
        print(folder.path.name, summary["privacy"], "chosen:", summary["chosen"])
        for stage, reported in summary["stages"].items():
            figures = exact(folder, stage, "test").items()
            print(f"  {stage}:", *(f"{k} {v:.1%} (reported {reported[k]:.1%})" for k, v in figures))
