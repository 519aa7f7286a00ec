"""Shortcuts that nobody named: columns, clusters and the site."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import mutual_info_score

from bise_pruning.samples.targets import CLASSES
from fl_debias.debiasing.suspects import of_attribute
from fl_debias.folders.checkpoints import Checkpoints
from tests.support.runs import run

FAST = "model.name=linear", "rounds=12", "analysis=false"
SHORT = "bise.steps=4", "bise.lr=0.3", "bise.baselines=[]"


def found(*settings, data="rows.csv", out="run"):
    label = ["data.label=y"] * data.endswith("csv")
    return run(Path(out), f"data.path={data}", *label, *settings, preset=None).summary()


def table(seed, agreement=0.0, rate=0.5, rows=600):
    """Nine columns of noise or of faint signal, and a scanner that may give the label away."""
    rng = np.random.default_rng(seed)
    y = rng.random(rows) < rate
    frame = pd.DataFrame(rng.normal(size=(rows, 9)), columns=list("abcdefghi"))
    frame[["a", "b"]] += 0.7 * bool(agreement) * y[:, None]
    scanner = np.where(rng.random(rows) < agreement, y, rng.random(rows) < 0.5)
    frame.assign(scanner=np.where(scanner, "new", "old"), y=y.astype(int)).to_csv(
        "rows.csv", index=False
    )


def sites(home_share, signature):
    """Each of four classes is mostly at one site in training, and evenly spread in the test."""
    rng = np.random.default_rng(0)
    is_test, y = np.arange(2400) >= 1600, rng.integers(4, size=2400)
    site = np.where(~is_test & (rng.random(2400) < home_share), y, rng.integers(4, size=2400))
    x = np.hstack([1.8 * np.eye(4)[y], signature * np.eye(4)[site]]) + rng.normal(size=(2400, 8))
    split = np.where(is_test, "test", "train")
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y, site=[f"s{n}" for n in site], split=split)
    frame.to_csv("rows.csv", index=False)
    return {
        "x_train": x[~is_test],
        "y_train": y[~is_test],
        "x_test": x[is_test],
        "y_test": y[is_test],
    }


def test_the_two_tests_are_scipys():
    rng = np.random.default_rng(1)
    values = rng.integers(3, size=300)
    labels = (rng.random(300) < 0.3 + 0.1 * values).astype(int)

    def finding(scores):
        sums = torch.zeros(5, 2, 3, dtype=torch.float64)
        for power in range(3):
            np.add.at(sums[power].numpy(), (labels, values), scores**power)
        return of_attribute(sums, CLASSES), sums[0].numpy()

    clear, rows = finding(values + 0.01 * rng.normal(size=300))
    assert clear.p == pytest.approx(stats.chi2_contingency(rows, lambda_="log-likelihood").pvalue)
    entropy = stats.entropy(rows.sum(1))
    assert clear.strength == pytest.approx(mutual_info_score(labels, values) / entropy)
    scores = rng.normal(size=300)
    left = [
        (scores - pd.Series(scores).groupby(by).transform("mean")).pow(2).sum()
        for by in (labels, labels * 3 + values)
    ]
    ratio = (left[0] - left[1]) / 4 / (left[1] / 294)
    assert finding(scores)[0].p == pytest.approx(stats.f.sf(ratio, 4, 294))


@pytest.mark.parametrize("seed", range(2))
def test_noise_has_no_suspect_and_a_planted_column_comes_first(seed):
    table(seed)
    assert found("analysis=false", "rounds=6", out="noise")["suspects"] == []
    table(seed, agreement=0.7)
    first = found("analysis=false", "rounds=6", f"privacy.secure={seed == 0}")["suspects"][0]
    assert (first["attribute"], first["settings"]) == ("scanner", "data.bias=scanner")
    worst = {(own["label"], own["value"]) for own in first["worst"][:2]}
    assert worst == {("0", "new"), ("1", "old")}


def test_a_persons_visits_count_once():
    table(0, rows=60)
    pd.read_csv("rows.csv").rename_axis("person").loc[np.arange(60).repeat(20)].to_csv("rows.csv")
    assert found(*FAST, "data.group=person", "clients=2")["suspects"] == []


def test_a_rare_outcome_is_debiased_on_what_was_found():
    table(0, agreement=0.7, rate=0.06, rows=2500)
    summary = found("analysis=false", "rounds=4", "bise.enabled=true", *SHORT)
    assert summary["suspects"][0]["attribute"] == "scanner"
    assert "finetuned" in summary["stages"]


@pytest.mark.parametrize("extra", [[], ["privacy.secure=true", "data.bias=site"]])
def test_a_site_that_gives_the_label_away_is_taken_as_the_bias(extra):
    sites(home_share=0.9, signature=3)
    summary = found(*FAST, *SHORT, "data.client=site", *extra)
    stages = summary["stages"]
    assert stages[summary["chosen"]]["accuracy"] > stages["global"]["accuracy"] + 0.1
    chosen = stages[summary["chosen"]]  # the sites' own models must not bring the shortcut back
    assert chosen["personalized_accuracy"] > chosen["accuracy"] - 0.015
    counts = pd.read_json("run/federation.json", typ="series")["counts"]
    assert np.shape(counts) == (4,)
    assert extra or summary["suspects"][0]["kind"] == "site"


@pytest.mark.parametrize(("home_share", "signature"), [(0.9, 0), (0, 3)])
def test_a_site_that_is_no_shortcut_is_left_alone(home_share, signature):
    sites(home_share, signature)
    summary = found(*FAST, "data.client=site")
    assert list(summary["stages"]) == ["global"]
    assert "site" not in [own["kind"] for own in summary["suspects"]]


def test_clusters_stand_in_for_a_site_that_is_not_recorded():
    np.savez("rows.npz", **sites(home_share=0.9, signature=6))
    summary = found(*FAST, *SHORT, "bise.enabled=true", data="rows.npz")
    stages = summary["stages"]
    assert summary["suspects"][0]["attribute"] == "clusters"
    assert stages[summary["chosen"]]["accuracy"] > stages["global"]["accuracy"] + 0.1


def test_many_classes_get_more_clusters_than_they_could_fill():
    rng, y = np.random.default_rng(0), np.arange(900) % 6
    np.savez("rows.npz", x=rng.normal(size=(900, 6)) + 3 * np.eye(6)[y], y=y)
    found(*FAST, "clients=2", data="rows.npz")
    assert len(Checkpoints(Path("run/checkpoints/clusters")).latest().state["centres"]) == 18
