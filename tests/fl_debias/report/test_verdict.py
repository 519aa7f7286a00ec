"""What a run says of its models: the choice, the claims, the figures and the warnings."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score, roc_auc_score

import fl_debias
from fl_debias.report.cautions import missed_at_clients
from fl_debias.report.verdict import verdict
from tests.support.runs import same

ROLES = {"data.label": "sick", "data.bias": "sex", "data.client": "hospital", "analysis": False}
BRIEF = {"rounds": 4, "bise.steps": 4, "bise.finetune.steps": 40, "bise.finetune.rounds": 4}


def patients(seed, rows, shortcut):
    """With `shortcut` 0.5, sex says nothing of the label."""
    rng = np.random.default_rng(seed)
    sick = rng.random(rows) < 0.45
    is_woman = sick == (rng.random(rows) < shortcut)
    return pd.DataFrame(
        {
            "marker": rng.normal(1.6 * sick).round(3),
            "height": rng.normal(178 - 25 * is_woman, 4).round(1),
            "sex": np.where(is_woman, "F", "M"),
            "hospital": rng.choice(["north", "east", "south"], rows),
            "sick": np.where(sick, "yes", "no"),
        }
    )


def trained(table, out, **settings):
    settings = ROLES | BRIEF | {"bise.baselines": []} | settings
    return fl_debias.run(data=table, settings=settings, out=out, progress=False)


def findings(summary):
    return {c["measure"]: c["finding"] for c in summary["stages"][summary["chosen"]]["changes"]}


TABLE = patients(0, 6000, 0.9)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return trained(TABLE, tmp_path_factory.mktemp("biased") / "run", **{"data.holdout": "south"})


def test_a_real_gain_and_its_price_are_both_said(biased):
    summary = biased.summary
    scores = summary["choice"]["scores"]
    assert summary["chosen"] == max(scores, key=scores.get) != "global"
    found = findings(summary)
    assert (found["worst_group_accuracy"], found["accuracy"]) == ("better", "worse")
    text = " ".join(verdict(summary))
    assert re.match("Use the (pruned|fine-tuned) model", text)
    assert re.search(r"Better: [^:]*worst.* Worse: overall accuracy", text)
    assert "At 'south', held out of training" in text
    assert same(biased.model().state_dict(), biased.model(summary["chosen"]).state_dict())


def test_the_global_model_is_served_where_it_suits_the_goal():
    run = trained(TABLE, "run", goal="accuracy", **{"bise.gamma": 100, "bise.lr": 1})
    assert run.summary["chosen"] == "global"
    assert verdict(run.summary)[0] == "Use the global model."
    assert same(run.model().state_dict(), run.model("global").state_dict())
    assert np.array_equal(*(run.predict(TABLE, s).probabilities for s in (None, "global")))


def test_two_class_figures_are_scikit_learns_by_group_and_for_the_held_out(biased):
    rows = TABLE.assign(split=pd.read_csv(biased.path / "splits.csv").split)
    rows["chance"] = biased.predict(TABLE, "finetuned").probabilities[:, 1]
    is_held_out, stage = rows.hospital == "south", biased.summary["stages"]["finetuned"]
    parts = (
        (stage, rows[(rows.split == "test") & ~is_held_out]),
        (stage["held_out"], rows[is_held_out]),
    )
    for figures, part in parts:
        by_sex = [(figures["by_bias"]["sex"][sex], own) for sex, own in part.groupby("sex")]
        for found, own in [(figures, part), *by_sex]:
            truth, answers = own.sick == "yes", own.chance > 0.5
            assert found["auc"] == pytest.approx(roc_auc_score(truth, own.chance), abs=0.005)
            assert found["sensitivity"] == pytest.approx(recall_score(truth, answers))
            assert found["specificity"] == pytest.approx(recall_score(~truth, ~answers))
            assert found["predicted_rate"] == pytest.approx(own.chance.mean(), abs=1e-4)


def test_a_headline_never_recommends_what_the_test_calls_worse(biased):
    summary = biased.summary
    summary["choice"]["goal"] = "accuracy"
    assert "the test data speaks against it" in verdict(summary)[0]


def test_a_bias_of_pure_noise_gets_no_claim():
    summaries = [trained(patients(n, 300, 0.5), Path(str(n))).summary for n in range(4)]
    assert not any(re.search("Better|Worse", " ".join(verdict(own))) for own in summaries)
    assert all("so the choice may be chance" in " ".join(verdict(own)) for own in summaries)


def test_a_model_that_calls_all_the_healthy_sick_is_named():
    sound = {"negative": [5, 6], "positive": [20, 24]}
    own = {"two_classes": {"test": sound, "personal": {"negative": [0, 6], "positive": [24, 24]}}}
    results = {"global": {"clients": {"va": own, "east": {"two_classes": {"personal": sound}}}}}
    assert missed_at_clients(results, "global", ["healthy", "sick"]) == [
        "At 'va', its own model (global) answers 'sick' for all 6 test rows labelled 'healthy'."
    ]
