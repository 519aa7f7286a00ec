"""The linear head from sums, against scikit-learn on the pooled rows."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch.nn import functional

from bise_pruning.samples.targets import CLASSES
from fl_debias import Run
from fl_debias.algorithms.head import Fit, Rows
from fl_debias.preflight import shards_of, survey
from strategies.phases import head
from tests.support.runs import run, weights

LINEAR = "model.name=linear", "rounds=24", "analysis=false", "suspects=false"
SKEWED = "clients=5", "partition.kind=dirichlet", "partition.alpha=0.1"


def vectors(kind, rows=900, size=12):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, size)) @ (np.eye(size) + 0.4 * rng.normal(size=(size, size))) + 3
    scores = (x - 3) @ rng.normal(size=(size, 4)) / 3 + rng.logistic(size=(rows, 4))
    y = {"classes": scores.argmax(1), "labels": scores > 0, "number": 40 + 9 * scores[:, 0]}[kind]
    np.savez("rows.npz", x=x.astype(np.float32), y=y)
    return "data.path=rows.npz"


def pooled_features(folder):
    config, state = folder.config(), weights(folder)
    parts = [own.encode(survey(config).schema).train for own in shards_of(config).values()]
    inputs = torch.cat([own.fetch(torch.arange(len(own))) for own in parts])
    features = inputs @ state["extractor.1.weight"].T + state["extractor.1.bias"]
    return features.double().numpy(), torch.cat([own.labels for own in parts]).numpy()


def oracle(kind, features, labels, ridge):
    if kind == "number":
        return Ridge(alpha=ridge).fit(features, labels).coef_[None]
    model = LogisticRegression(C=1 / ridge, tol=1e-9, max_iter=2000)
    targets = labels.T if kind == "labels" else [labels]
    return np.concatenate([model.fit(features, own).coef_ for own in targets])


@pytest.mark.parametrize(
    ("kind", "secure"), [("classes", False), ("classes", True), ("labels", False), ("number", True)]
)
def test_it_is_the_pooled_fit_however_skewed_the_clients(kind, secure, monkeypatch):
    monkeypatch.setattr(head, "RIDGES", torch.tensor([4.0], dtype=torch.float64))
    settings = vectors(kind), *LINEAR, *SKEWED, f"privacy.secure={secure}"
    folder = run(Path("run"), *settings, preset=None)
    features, labels = pooled_features(folder)
    np.testing.assert_allclose(features.mean(0), 0, atol=1e-4)
    np.testing.assert_allclose(features.var(0).mean(), 1, atol=1e-4)
    expected = oracle(kind, features, labels, 4.0)
    np.testing.assert_allclose(weights(folder)["head.weight"], expected, atol=2e-3)
    assert folder.rounds_done() <= 12


@pytest.mark.parametrize(("signal", "is_strong"), [(0, True), (30, False)])
def test_validation_chooses_the_ridge(signal, is_strong):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 40))
    np.savez("rows.npz", x=x, y=(signal * x[:, 0] + rng.logistic(size=800) > 0).astype(int))
    folder = run(Path("run"), "data.path=rows.npz", *LINEAR, preset=None)
    ridge = [row["ridge"] for row in folder.metrics() if row.get("ridge")][-1]
    assert ridge >= 1024 if is_strong else ridge <= 1


def test_a_clients_own_head_gains_where_it_differs_and_loses_little_where_it_does_not():
    rng = np.random.default_rng(0)
    site = np.repeat(["large", "odd", "small"], [2500, 900, 460])
    x = rng.normal(size=(len(site), 30))
    y = np.where(site == "odd", x[:, 0] - x[:, 1], x[:, 0] + x[:, 1]) > 0
    split = np.where(np.arange(len(site))[::-1] < 400, "test", "train")
    split[2500:2800] = "test"
    np.savez("rows.npz", x=x, y=y, client=site, split=split)
    folder = run(Path("run"), "data.path=rows.npz", *LINEAR, preset=None)

    def accuracy(name, client):
        rows = (site == name) & (split == "test")
        return np.mean(Run(folder.path).predict(x[rows], client=client).labels == y[rows])

    assert accuracy("odd", "odd") > 0.9 > 0.75 > accuracy("odd", None)
    assert accuracy("small", "small") >= accuracy("small", None) - 0.025
    scores = folder.summary()["stages"]["global"]
    assert scores["personalized_accuracy"] > scores["alone_accuracy"] + 0.02


def test_under_an_epsilon_only_the_head_is_trained():
    private = "privacy.epsilon=8", "privacy.steps=10", "privacy.sampling=0.5", "rounds=2"
    folder = run(Path("run"), vectors("classes", 3000), "model.name=linear", *private, preset=None)
    turn = weights(folder)["extractor.1.weight"]
    assert torch.equal(turn, turn.diag().diag())
    assert folder.summary()["stages"]["global"]["accuracy"] > 0.45


def test_the_surprise_is_the_marginal_likelihood():
    rng, ridges = np.random.default_rng(0), torch.tensor([0.25, 4, 64], dtype=torch.float64)
    x = torch.tensor(rng.normal(size=(400, 1)))
    y = (x[:, 0] + torch.tensor(rng.logistic(size=400)) > 0).long()
    rows = Rows(x, y, CLASSES, torch.ones(400, 1), torch.zeros(400, 2))
    fit = Fit(Fit.start(ridges, 2, 1), ridges, intercept=1e9)
    for _ in range(20):
        fit.advance(rows.sums(fit.trial), 400)

    slopes = torch.linspace(-3, 3, 6001, dtype=torch.float64)  # of the log-odds
    likelihood = functional.logsigmoid((2 * y[:, None] - 1) * x * slopes).sum(0)
    prior = torch.distributions.Normal(0, (2 / ridges[:, None]).sqrt()).log_prob(slopes)
    exact = -(likelihood + prior).logsumexp(1) - np.log(0.001)
    np.testing.assert_allclose(fit.surprise(free=0.5), exact, atol=0.02)


def test_without_validation_rows_the_ridge_still_suits_the_data():
    rng = np.random.default_rng(0)
    np.savez("rows.npz", x=rng.normal(size=(800, 40)), y=rng.integers(0, 2, 800))
    folder = run(Path("run"), "data.path=rows.npz", "data.validation=0", *LINEAR, preset=None)
    assert [row["ridge"] for row in folder.metrics() if row.get("ridge")][-1] >= 1024


def test_with_more_features_than_rows_the_risks_and_the_rule_hold_on_new_rows():
    rng = np.random.default_rng(3)  # its validation rows do not show the overfitting
    x = rng.normal(size=(2300, 400)) / np.arange(1, 401) ** 0.3
    y = (x[:, :40].sum(1) + rng.logistic(size=2300) > 0).astype(int)
    np.savez("rows.npz", x=x, y=y, split=np.where(np.arange(2300) < 300, "train", "test"))
    settings = "data.path=rows.npz", "decision.sensitivity=0.9", "clients=2"
    scores = run(Path("run"), *settings, *LINEAR, preset=None).summary()["stages"]["global"]
    assert 0.75 < scores["sensitivity"] < 0.97
    assert 0.75 < scores["personalized"]["sensitivity"] < 0.97
    assert scores["calibration_error"] < 0.07
