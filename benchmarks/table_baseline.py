"""A table run's global model beside logistic regression on the pooled rows of the same split.

python benchmarks/table_baseline.py RUN
"""

import sys
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression

from fl_debias.data.sources import pooled
from fl_debias.preflight import survey
from fl_debias.rundir import RunFolder


def compare(folder: RunFolder) -> None:
    found = survey(folder.config())
    data = pooled(list(found.shards.values())).encode(found.schema)
    train, test = (
        (s.fetch(torch.arange(len(s))).numpy(), s.labels.numpy()) for s in (data.train, data.test)
    )
    print(
        f"logistic regression: accuracy {LogisticRegression(max_iter=1000).fit(*train).score(*test):.1%}"
    )
    for stage, scores in folder.summary()["stages"].items():
        print(
            f"{stage}: accuracy {scores['accuracy']:.1%}, worst group {scores['worst_group_accuracy']:.1%}"
        )


if __name__ == "__main__":
    compare(RunFolder.open(Path(sys.argv[1])))
