"""`evaluate` and rounds=0 take a model as it is."""

import hashlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fairlearn.metrics import MetricFrame, selection_rate
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset

import fl_debias
from fl_debias import UserError
from fl_debias.base.console import plain_console
from fl_debias.commands import evaluation, runs
from fl_debias.folders.run import Lent
from tests.fl_debias.inference.test_export import BRIEF, patients
from tests.support.grid import SiteGrid

pytestmark = pytest.mark.filterwarnings("ignore::fl_debias.inference.predictor.InputWarning")
evaluate = partial(fl_debias.evaluate, progress=False)
NEW = patients(400, 1).replace({"Ward": {"": "Eye"}})
NEW = NEW.assign(Age=NEW.Age + 5, extra=np.arange(400) % 7).iloc[:, ::-1]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    roles = {"data.label": "ill", "data.bias": "smokes", "data.ignore": "old,days"}
    brief = BRIEF | {"bise": {"steps": 4, "lr": 0.6, "finetune.steps": 2, "baselines": []}}
    out = tmp_path_factory.mktemp("trained") / "run"
    return fl_debias.run(data=patients(), settings=roles | brief, out=out, progress=False)


def checksums(folder):
    return {p: hashlib.md5(p.read_bytes()).digest() for p in folder.rglob("*") if p.is_file()}


def given(result):
    assert (list(result.summary["stages"]), result.summary["status"]) == (["given"], "completed")
    return result.summary["stages"]["given"]


def require_fairlearns(figures, predictions):
    scorers = {"sensitivity": metrics.recall_score, "flagged": selection_rate}
    frame = MetricFrame(
        metrics=scorers, y_true=NEW.ill, y_pred=predictions.labels, sensitive_features=NEW.smokes
    )
    assert figures["accuracy"] == pytest.approx(metrics.accuracy_score(NEW.ill, predictions.labels))
    auc = metrics.roc_auc_score(NEW.ill, predictions.probabilities[:, 1])
    assert figures["auc"] == pytest.approx(auc, abs=2e-3)
    for value, row in frame.by_group.iterrows():
        own = figures["by_bias"]["smokes"][value]
        assert {key: own[key] for key in scorers} == pytest.approx(row.to_dict())


@pytest.mark.parametrize(
    ("which", "settings"),
    [({}, {"data.audit": "Ward"}), ({"stage": "pruned", "client": "1"}, {"privacy.secure": True})],
)
def test_a_run_is_scored_on_every_row_as_fairlearn_does(run, which, settings):
    before = checksums(run.path)
    result = evaluate(run, data=NEW, settings=settings, out="audit", **which)
    require_fairlearns(given(result), run.predict(NEW, **which))
    assert result.predict(NEW).labels == run.predict(NEW, **which).labels
    assert checksums(run.path) == before
    assert (result.path / "report.html").exists()
    with pytest.raises(UserError, match="changes no model"):
        result.prune()


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_an_export_is_scored_without_its_run(run, name, monkeypatch):
    file = run.export(name, "finetuned")
    monkeypatch.setattr(torch, "load", None)  # it would unpickle
    NEW.to_csv("new.csv", index=False)
    require_fairlearns(given(evaluate(file, data="new.csv")), run.predict(NEW, "finetuned"))
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(UserError, match="no description"):
        evaluate(file, data="new.csv")


def test_real_sites_score_it_under_secure_sums(run, monkeypatch):
    for at, site in enumerate("abc"):
        NEW[at::3].to_csv(f"{site}.csv", index=False)
    grid = SiteGrid({site: f"{site}.csv" for site in "abc"}, Path("sites").resolve()).deploy()
    monkeypatch.setattr(evaluation, "serving_coordinator", lambda config: None)
    monkeypatch.setattr(runs, "launch", lambda folder, console: grid.finish(folder))
    folder = evaluation.start(run.path, {"sites": "a,b,c"}, Path("out"), plain_console(), Lent())
    assert folder.config().privacy.secure
    require_fairlearns(given(fl_debias.Run(folder.path)), run.predict(NEW))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "Say which rows"),
        ({"data": NEW.drop(columns="Age")}, "(?i)age"),
        ({"data": NEW.assign(ill=NEW.ill + 1)}, "2"),
        ({"data": NEW, "settings": {"rounds": 3}}, "cannot change 'rounds'"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(run, arguments, cause):
    with pytest.raises(UserError, match=cause):
        evaluate(run, out="audit", **arguments)
    assert not Path("audit").exists()


def stay():
    """From age in years and a flag to a stay in days."""
    model = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1))
    with torch.no_grad():
        model[0].weight.abs_()
        model[2].bias += 38 - model(torch.tensor([[55.0, 0.4]]))[0]
    return model


@pytest.mark.parametrize("form", ["frame", "arrays", "dataset"])
def test_a_module_gets_inputs_and_answers_as_its_owner_holds_them(form):
    model, x = stay(), torch.tensor(NEW[["old", "Age"]].to_numpy()[:, ::-1].copy()).float()
    np.savez("a.npz", x=x.numpy(), y=NEW.days)
    data, roles = {
        "frame": (NEW[["Age", "days", "old"]], {"data.label": "days"}),
        "arrays": ("a.npz", {}),
        "dataset": (TensorDataset(x, torch.tensor(NEW.days.to_numpy())), {}),
    }[form]
    expected = model(x).detach()
    figures = given(evaluate(model, data=data, settings=roles))
    assert figures["mae"] == pytest.approx(metrics.mean_absolute_error(NEW.days, expected), 1e-4)
    assert figures["r2"] == pytest.approx(metrics.r2_score(NEW.days, expected), abs=1e-3)

    run = fl_debias.run(data=data, model=model, settings=roles | BRIEF | {"rounds": 0})
    torch.testing.assert_close(run.model()(x), expected)
    rows = data if form == "frame" else x
    assert run.predict(rows).labels == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


def test_a_loaded_model_is_not_given_unscaled_rows(run):
    with pytest.raises(UserError, match="Pass that run to `evaluate`"):
        evaluate(run.model(), data=NEW, settings={"data.label": "ill"})
