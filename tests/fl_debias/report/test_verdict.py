"""What a run says of its models: the choice, the claims, the figures and the warnings."""

import re
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn import metrics as fair
from sklearn import metrics

import fl_debias
from clients.node.report import write_own_report
from fl_debias.base import storage
from fl_debias.data.dataset import Schema
from fl_debias.folders.run import RunFolder
from fl_debias.report.cautions import missed_at_clients
from fl_debias.report.figures import Scorer
from fl_debias.report.verdict import verdict
from fl_debias.report.worth import is_usable
from fl_debias.scores.binary import exact_figures
from fl_debias.scores.positive import require_findable
from fl_debias.scores.results import StageResult, Tally
from tests.support.runs import same

ROLES = {"data.label": "sick", "data.bias": "sex", "data.client": "hospital", "analysis": False}
PLAIN = {"model.name": "linear", "rounds": 8, "data.features": "marker,height"}
BRIEF = {"bise.steps": 2, "bise.lr": 1e-9, "bise.probe_epochs": 1, "bise.baselines": []}


def patients(seed, rows, shortcut, sick=0.45):
    """With `shortcut` 0.5, sex says nothing of the label."""
    rng = np.random.default_rng(seed)
    sick = rng.random(rows) < sick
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


def trained(table, out="run", **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    settings = ROLES | PLAIN | (BRIEF if settings.get("bise.enabled", True) else {}) | settings
    return fl_debias.run(data=table, settings=settings, out=out, progress=False)


def on_test(run, table, stage=None):
    """The test rows, and the run's predictions for them."""
    rows = table[(pd.read_csv(run.path / "splits.csv").split == "test").to_numpy()]
    return rows, run.predict(rows, stage)


def said(run):
    return " ".join([*verdict(run.summary), *run.summary["warnings"]])


TABLE = patients(0, 6000, 0.9)
WARDS = patients(0, 6000, 0.9, 0.3).assign(ward=np.resize(["<b>A|</b>", "*B*", "C"], 6000))


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    out = tmp_path_factory.mktemp("biased") / "run"
    return trained(WARDS, out, data__holdout="south", data__audit="ward")


def test_a_real_gain_and_its_price_are_said_under_the_same_rule(biased):
    summary, text = biased.summary, said(biased)
    assert summary["usable"]
    chosen = summary["chosen"]
    changes = {c["measure"]: c for c in summary["stages"][chosen]["changes"]}
    assert changes["accuracy"]["before"] == pytest.approx(summary["baselines"]["moved"]["accuracy"])
    assert summary["baselines"]["moved"]["decision"]["rule"] == "balanced"
    assert re.match("Use the (pruned|fine-tuned) model", text)
    assert re.search(r"AUC went from 0.9\d+ to 0.\d+. Better: balanced accuracy", text)
    assert "At 'south', held out of training" in text
    assert same(biased.model().state_dict(), biased.model(chosen).state_dict())


def test_figures_are_fairlearns_for_biases_audits_pairs_and_the_held_out(biased):
    rows, found = on_test(biased, WARDS, "finetuned")
    rows = rows.assign(truth=rows.sick == "yes", risk=found.probabilities[:, 1])
    rows["answer"] = np.array(found.labels) == "yes"
    stage, is_apart = biased.summary["stages"]["finetuned"], rows.hospital == "south"
    rates = {"sensitivity": metrics.recall_score, "specificity": fair.true_negative_rate}
    rates |= {"flagged": fair.selection_rate, "positive_predictive_value": metrics.precision_score}
    for figures, part in ((stage, rows[~is_apart]), (stage["held_out"], rows[is_apart])):
        both = {"y_true": part.truth, "y_pred": part.answer}
        for name, values in (figures["by_bias"] | figures["by_audit"]).items():
            groups = part[name.split(", ")].agg(", ".join, axis=1)
            frame = fair.MetricFrame(metrics=rates, **both, sensitive_features=groups)
            for value, expected in frame.by_group.iterrows():
                assert {k: values[value][k] for k in rates} == pytest.approx(dict(expected))
        assert list(figures["by_audit"]) == ["ward", "sex, ward"]
        gap = fair.equalized_odds_difference(**both, sensitive_features=part.sex)
        assert figures["gaps"]["sex"]["equalized_odds"]["gap"] == pytest.approx(gap)
        by_ward = [(figures["by_audit"]["ward"][k], own) for k, own in part.groupby("ward")]
        for own, some in [(figures, part), *by_ward]:
            assert own["auc"] == pytest.approx(
                metrics.roc_auc_score(some.truth, some.risk), abs=1e-3
            )
            assert own["predicted_rate"] == pytest.approx(some.risk.mean(), abs=1e-4)


def test_an_audit_changes_no_weight_and_no_probability(biased):
    plain = trained(WARDS, data__holdout="south")
    for stage in biased.summary["stages"]:
        assert same(plain.model(stage).state_dict(), biased.model(stage).state_dict())
    assert np.array_equal(*(run.predict(WARDS).probabilities for run in (plain, biased)))


def test_the_first_page_and_the_card_keep_a_users_text_as_text(biased):
    page, card = ((biased.path / name).read_text() for name in ("report.html", "model-card.md"))
    front = page[: page.index("<h2 class")]
    for text in (front, card):
        assert all(own in text for own in ("Cohort", "marker", "PPV", "Limits", "What left"))
        assert "MAC" not in text
        assert "fedavg" not in text
    assert "<b>" not in page
    assert r"ward: \<b\>A\|\</b\>" in card
    assert r"\*B\*" in card


def test_a_headline_never_recommends_what_the_test_calls_worse(biased):
    summary = biased.summary
    summary["choice"]["goal"] = "accuracy"
    for change in summary["stages"][summary["chosen"]]["changes"]:
        change["finding"] = "worse" if change["measure"] == "accuracy" else "better"
    assert "the test data speaks against it" in verdict(summary)[0]


def test_a_rare_outcome_gets_true_risks_is_found_and_needs_no_later_stage():
    table = patients(1, 6000, 0.5, sick=0.05)
    table.loc[0, "sex"] = "Other"
    run = trained(table)
    assert run.summary["chosen"] == "global"
    for own in run.summary["stages"].values():
        for model in (own, own["personalized"]):
            assert model["calibration_error"] < 0.03
            assert model["sensitivity"] > 0.6
    sick = table[table.sick == "yes"]
    assert np.mean(np.array(run.predict(sick, client="north").labels) == "yes") > 0.6
    assert "could not be judged: 'no' with sex 'Other'" in said(run)
    assert not re.search("Better|Worse", said(run))


def test_a_site_that_is_also_the_bias_is_scored_alone_once():
    run = trained(TABLE, data__client="sex", data__features="marker", bise__enabled=False)
    assert list(run.summary["without_model"]) == ["sex"]


def test_a_model_that_the_bias_alone_beats_is_called_so_with_the_cost_of_leaving_it_out():
    run = trained(TABLE, data__features="marker", bise__enabled=False)
    rows, _ = on_test(run, TABLE)
    alone = metrics.roc_auc_score(rows.sick == "yes", rows.sex == "F")
    assert run.summary["without_model"]["sex"]["auc"] == pytest.approx(alone)
    assert "sex alone predicts the label as well" in verdict(run.summary)[0]
    best = metrics.roc_auc_score(rows.sick == "yes", 1.6 * rows.marker + 4.4 * (rows.sex == "F"))
    assert run.summary["unused_biases"]["sex"] == pytest.approx(best, abs=0.01)
    assert re.search(r"That costs at least 0\.\d\d of AUC", said(run))


def test_a_handful_of_validation_rows_against_the_shortcut_is_made_up_by_cross_fitting():
    rng, labels = np.random.default_rng(0), np.arange(1600) % 2
    is_test = np.arange(1600) >= 1000
    site = labels ^ (rng.random(1600) < np.where(is_test, 0.5, 0.04))
    inputs = rng.normal(size=(1600, 60))
    inputs[:, :2] += np.stack([2.5 * labels, 6 * site], 1)
    np.savez("x.npz", x=inputs, y=labels, bias=site, split=np.where(is_test, "test", "train"))
    settings = BRIEF | {"model.name": "linear", "clients": 2, "analysis": False, "engine": "inline"}
    summary = fl_debias.run(data="x.npz", settings=settings, out="run", progress=False).summary
    assert (summary["chosen"], summary["choice"]["rule"]) == ("finetuned", "cross-fitted")
    balanced = [summary["stages"][k]["balanced_accuracy"] for k in ("global", "finetuned")]
    assert summary["choice"]["more"] == pytest.approx(balanced, abs=0.15)


def test_a_model_of_noise_is_not_usable():
    run = trained(patients(2, 400, 0.5), data__features="height", bise__enabled=False)
    assert run.summary["usable"] is False
    assert verdict(run.summary)[0].startswith("Do not use the global model")


@pytest.mark.parametrize(("signal", "fewest", "most"), [(0, 0, 10), (1, 380, 400)])
def test_usable_passes_noise_one_time_in_a_hundred(signal, fewest, most):
    torch.manual_seed(0)
    truths, rows = (torch.arange(120)[:, None] < 30).long(), torch.tensor([90, 30])
    scorer, passed = Scorer(Schema(["no", "yes"], {}, {}), rows, None, 1), 0
    for _ in range(400):
        area = exact_figures(signal * truths + torch.randn(120, 1), truths)["auc"]
        tally = Tally({"test": rows.expand(2, 2)}, ranking={"rows": 120, "auc": [[area]]})
        passed += is_usable(StageResult(tally), scorer)
    assert fewest <= passed <= most


def test_three_classes_get_scikit_learns_figures_and_one_that_is_never_found_is_named():
    table = TABLE[:2000].copy()
    table.loc[::14, "sick"] = "unsure"
    run = trained(table, bise__enabled=False, goal="accuracy")
    (rows, found), own = on_test(run, table), run.summary["stages"]["global"]
    area = metrics.roc_auc_score(rows.sick, found.probabilities, multi_class="ovr")
    assert own["auc"] == pytest.approx(area, abs=1e-3)
    assert own["f1"] == pytest.approx(metrics.f1_score(rows.sick, found.labels, average="macro"))
    assert own["confusion"] == metrics.confusion_matrix(rows.sick, found.labels).tolist()
    assert re.search(r"finds none of the \d+ test rows labelled 'unsure'", said(run))


def test_several_labels_get_scikit_learns_figures_without_their_unknown_cells():
    table = TABLE[:3000].assign(sick=TABLE.sick.eq("yes") * 1.0)
    table["fever"] = (table.marker + np.random.default_rng(0).normal(0, 2, 3000) > 2) * 1.0
    table.loc[::5, "fever"] = np.nan
    run = trained(table, data__label="sick,fever", decision__sensitivity=0.9)
    (rows, found), own = on_test(run, table), run.summary["stages"][run.summary["chosen"]]
    for at, (name, figures) in enumerate(own["by_label"].items()):
        known = rows[name].notna().to_numpy()
        truth, answers = rows[name][known], np.array(found.labels, float)[known, at]
        area = metrics.roc_auc_score(truth, found.probabilities[known, at])
        assert figures["auc"] == pytest.approx(area, abs=1e-3)
        assert figures["sensitivity"] == pytest.approx(metrics.recall_score(truth, answers))
        assert 0.83 < figures["sensitivity"] < 0.97
    assert own["auc"] == pytest.approx(np.mean([k["auc"] for k in own["by_label"].values()]))
    assert "The worst label is 'fever'" in said(run)


def test_a_number_gets_scikit_learns_figures_for_each_bias_value():
    table = TABLE[:2000].copy()
    table["stay"] = 9 + 2 * table.marker + np.random.default_rng(0).normal(size=2000)
    run = trained(table, data__label="stay")
    (rows, found), own = on_test(run, table), run.summary["stages"][run.summary["chosen"]]
    rows = rows.assign(answer=found.labels)
    by_sex = [(own["by_bias"]["sex"][sex], part) for sex, part in rows.groupby("sex")]
    for figures, part in [(own, rows), *by_sex]:
        errors = part.answer - part.stay
        expected = errors.abs().mean(), errors.mean(), metrics.r2_score(part.stay, part.answer)
        assert [figures[k] for k in ("mae", "mean_error", "r2")] == pytest.approx(
            expected, abs=1e-4
        )
    assert run.summary["usable"]
    assert own["worst_group_mae"] > own["mae"]


def test_a_sites_own_report_has_its_three_models_its_notes_and_its_examples(biased, tmp_path):
    home, stored = RunFolder(tmp_path), RunFolder.open(biased.path)
    home.write_result("global", stored.result("global"))
    storage.write_json(home.notes_file, {"notes": ["Two cells of <weight> are empty."]})
    storage.write_json(home.clients / "north" / "clusters.json", {"cluster 1": [4, 0]})
    write_own_report(home, "north", Scorer.of(stored).schema)
    page, models = (
        home.report_file.read_text(),
        stored.result("global")["clients"]["north"]["models"],
    )
    shared, own, alone = (f"{models[k]['accuracy']:.1%}" for k in ("shared", "own", "alone"))
    assert f"is {alone}. The shared model has {shared}, and this site&#39;s own has {own}" in page
    assert "Two cells of &lt;weight&gt; are empty." in page
    assert "<td>cluster 1</td><td>5 and 1</td>" in page


def test_a_model_that_calls_all_the_healthy_sick_is_named():
    sound, task = [[5, 20], [6, 24]], Schema(["healthy", "sick"], {}, {}).task
    clients = {"va": {"shared": sound, "own": [[0, 24], [6, 24]]}, "east": {"own": sound}}
    results = {"global": StageResult(clients={k: {"by_code": v} for k, v in clients.items()})}
    assert missed_at_clients(results, "global", task) == [
        "At 'va', its own model (global) answers 'sick' for all 6 test rows labelled 'healthy'."
    ]


def test_the_class_to_find_is_not_guessed_from_the_alphabet():
    table = TABLE[:2000].replace({"sick": {"yes": "cancer", "no": "healthy"}})
    asked = {"decision__sensitivity": 0.9, "bise__enabled": False}
    with pytest.raises(fl_debias.UserError, match=r"data\.classes=healthy,cancer finds 'cancer'"):
        trained(table, **asked)
    run = trained(table, data__classes="healthy,cancer", **asked)
    rows, found = on_test(run, table)
    share = metrics.recall_score(rows.sick, found.labels, pos_label="cancer")
    assert 0.83 < share < 0.97
    assert (
        f"finds {share:.1%} of the {rows.sick.eq('cancer').sum()} rows labelled 'cancer'"
        in said(run)
    )


@pytest.mark.parametrize(
    ("names", "counts", "is_plain"),
    [
        ("0 1", [1, 9], True),
        ("<=50K >50K", [1, 9], True),
        ("benign malignant", [1, 9], True),
        ("ham spam", [9, 1], True),
        ("cat dog", [5, 5], False),
        ("abnormal normal", [9, 1], False),
        ("1 2", [9, 1], False),
        ("a b c", [9, 1, 1], False),
    ],
)
def test_the_positive_class_is_plain_from_its_name_or_its_rarity(names, counts, is_plain):
    with nullcontext() if is_plain else pytest.raises(fl_debias.UserError):
        require_findable(Schema(names.split(), {}, {}).task, torch.tensor(counts), False)


@pytest.mark.parametrize(("noise", "rule"), [(0, "likeliest"), (3, "balanced")])
def test_a_weak_model_does_not_give_everybody_the_commoner_answer(noise, rule):
    table = patients(0, 3000, 0.5, sick=0.22)
    table["marker"] += np.random.default_rng(1).normal(0, noise, 3000)
    run = trained(table, bise__enabled=False)
    scores = run.summary["stages"]["global"]
    assert scores["decision"]["rule"] == rule
    assert min(scores["sensitivity"], scores["personalized"]["sensitivity"]) > 0.4
