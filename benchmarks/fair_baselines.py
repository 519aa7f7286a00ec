"""Runs on a table with two labels beside fairlearn, on the pooled rows of the same splits.

python benchmarks/fair_baselines.py RUN [RUN ...]
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from fairlearn.postprocessing import ThresholdOptimizer
from fairlearn.reductions import EqualizedOdds, ExponentiatedGradient
from sklearn.linear_model import LogisticRegression

from fl_debias.data.sources import pooled
from fl_debias.folders.run import RunFolder
from fl_debias.preflight import survey
from fl_debias.scores.counts import count_hits, group_accuracies

FIGURES = ("accuracy", "balanced_accuracy", "worst_group_accuracy")


def scores(folder: RunFolder) -> Iterator[tuple[str, dict[str, float | None]]]:
    found, seed = survey(folder.config()), folder.config().seed
    data = pooled(list(found.shards.values())).encode(found.schema)
    (x, bias), (test_x, test_bias) = (  # ThresholdOptimizer fails on float32
        (s.fetch(torch.arange(len(s))).double().numpy(), s.biases.numpy())
        for s in (data.train, data.test)
    )
    y, plain = data.train.labels.numpy(), LogisticRegression(max_iter=1000)
    answers = {"logistic regression": plain.fit(x, y).predict(test_x)}

    # Equalised odds leaves one label's errors free to exceed the other's. So each method is also
    # given equally common labels, which is what serves the worst group.
    by_label = [np.flatnonzero(y == label) for label in (0, 1)]
    even = np.concatenate([np.resize(rows, max(map(len, by_label))) for rows in by_label])
    for name, rows in (("", np.arange(len(y))), (", labels balanced", even)):
        reduction = ExponentiatedGradient(plain, EqualizedOdds())
        reduction.fit(x[rows], y[rows], sensitive_features=bias[rows])
        answers[f"ExponentiatedGradient{name}"] = reduction.predict(test_x, random_state=seed)
        objective = "balanced_accuracy_score" if name else "accuracy_score"
        thresholds = ThresholdOptimizer(
            estimator=plain, constraints="equalized_odds", objective=objective, prefit=True
        ).fit(x, y, sensitive_features=bias)
        answers[f"ThresholdOptimizer{name}"] = thresholds.predict(
            test_x, sensitive_features=test_bias, random_state=seed
        )

    for name, answer in answers.items():
        hits = count_hits(torch.as_tensor(answer), data.test, found.schema.group_shape)
        yield name, group_accuracies(hits)
    yield from folder.summary()["stages"].items()


if __name__ == "__main__":
    table = defaultdict(list)
    for path in sys.argv[1:]:
        for method, figures in scores(RunFolder.open(Path(path))):
            table[method].append([figures[name] for name in FIGURES])
    print("| method | accuracy | balanced | worst group |\n| --- | --- | --- | --- |")
    for method, runs in table.items():
        print("|", method, *(f"| {100 * mean:.1f}" for mean in np.mean(runs, axis=0)), "|")
