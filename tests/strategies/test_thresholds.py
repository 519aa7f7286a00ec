"""thresholds=true: a line for each bias value, which predicting must then be told."""

import numpy as np
import pytest
import torch

import fl_debias
from fl_debias.base.errors import UserError
from tests.fl_debias.report.test_verdict import PLAIN, ROLES, TABLE

SETTINGS = ROLES | PLAIN | {"bise.enabled": False, "thresholds": True, "goal": "worst-group"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("thresholds") / "run"
    return fl_debias.run(data=TABLE, settings=SETTINGS, out=out, progress=False)


def test_the_worst_group_nears_the_best_possible(run):
    """The classes are 1.6 deviations apart, so the best is 79%, give or take 5 on 60 rows."""
    worst = {name: own["worst_group_accuracy"] for name, own in run.summary["stages"].items()}
    assert worst["global"] < 0.5 < 0.64 < worst["thresholded"]
    assert run.summary["chosen"] == "thresholded"
    assert "the law may forbid" in (run.path / "report.html").read_text()


def test_each_value_has_its_own_line_and_the_risks_stay_as_they_were(run):
    rows = TABLE.head(300)
    before, after = (run.predict(rows, stage) for stage in ("global", None))
    assert after.probabilities == pytest.approx(before.probabilities, abs=1e-5)
    fields = run.summary["stages"]["thresholded"]["decision"]
    odds = (np.diff(np.log(after.probabilities))[:, 0] - fields["shift"]) / fields["scale"]
    offsets = run.model().offsets.numpy()[(rows.sex == "M").astype(int)]
    assert after.labels == np.where(odds + offsets > 0, "yes", "no").tolist() != before.labels
    apart = run.predict(rows.drop(columns="sex"), biases=list(rows.sex.str.lower()))
    assert apart.labels == after.labels


def test_a_missing_or_unknown_value_is_refused(run):
    with pytest.raises(UserError, match="needs each row's sex"):
        run.predict(TABLE.drop(columns="sex"))
    with pytest.raises(UserError, match="no line for sex 'X'"):
        run.predict(TABLE.assign(sex="X"))
    with pytest.raises(UserError, match="needs each row's bias value"):
        run.model()(torch.zeros(3, 2))


def test_an_export_takes_the_biases(run):
    rows = TABLE.head(40)
    inputs = {name: torch.tensor(rows[name].to_numpy()) for name in ("height", "marker")}
    inputs["biases"] = torch.tensor((rows.sex == "M").to_numpy()).long()[:, None]
    exported, expected = torch.export.load(run.export("model.pt2")).module(), run.predict(rows)
    _, risks, answers = exported(inputs).values()
    assert risks.detach().numpy() == pytest.approx(expected.probabilities, abs=1e-5)
    assert [expected.classes[at] for at in answers] == expected.labels


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data.label": "hospital", "data.client": None}, "two classes, and it has 3"),
        ({"data.bias": []}, "needs data.bias"),
    ],
)
def test_what_has_no_lines_is_refused_before_training(settings, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        fl_debias.run(data=TABLE, settings=SETTINGS | settings, out="run", progress=False)
    assert not (tmp_path / "run").exists()
