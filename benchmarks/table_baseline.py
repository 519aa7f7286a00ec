"""A table run's global model beside logistic regression on the pooled rows of the same split.

python benchmarks/table_baseline.py RUN
"""

import sys
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression

from fl_debias.data.sources import pooled
from fl_debias.folders.run import RunFolder
from fl_debias.preflight import survey


def compare(folder: RunFolder) -> None:
    found = survey(folder.config())
    data = pooled(list(found.shards.values())).encode(found.schema)
    train, test = (
        (s.fetch(torch.arange(len(s))).numpy(), s.labels.numpy()) for s in (data.train, data.test)
    )
    reference = LogisticRegression(max_iter=1000).fit(*train).score(*test)
    print(f"logistic regression: accuracy {reference:.1%}")
    for stage, scores in folder.summary()["stages"].items():
        overall, worst = scores["accuracy"], scores["worst_group_accuracy"]
        print(f"{stage}: accuracy {overall:.1%}, worst group {worst:.1%}")


if __name__ == "__main__":
    compare(RunFolder.open(Path(sys.argv[1])))
