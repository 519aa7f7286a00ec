"""`fl_debias.run`, with data and models in memory."""

import copy
import html
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fl_debias
from fl_debias import UserError
from tests.fl_debias.data.test_own_data import visits
from tests.support.runs import same

ROLES = {"data.label": "outcome", "data.bias": "sex", "data.client": "hospital"}
BRIEF = {"rounds": 2, "analysis": False, "bise": {"steps": 4, "lr": 0.6, "finetune.steps": 2}}


def test_the_readmes_example(capsys):
    readme = (Path(__file__).parents[3] / "README.md").read_text()
    code = next(c for c in re.findall(r"```python\n(.*?)```", readme, re.S) if "fl_debias" in c)
    assert len(list(filter(None, code.splitlines()))) <= 5
    visits().replace("NA", "north").to_csv("visits.csv", index=False)
    visits(7).to_csv("new.csv", index=False)
    exec(code, names := {})
    output, run = capsys.readouterr().out, names["run"]
    assert "training: " in output
    assert str(run.predict("new.csv").labels) in output
    assert html.escape((run.path / "report.html").read_text()) in run._repr_html_()


def test_a_held_out_client_is_scored_apart_and_changes_no_weight():
    frame = visits(600)
    frame = frame.assign(split=["train", "train", "val", "test"] * 150)
    away, settings = frame[frame.hospital == "Zürich"], ROLES | BRIEF
    run = fl_debias.run(data=frame, settings=settings | {"data.holdout": "Zürich"}, out="all")
    without = fl_debias.run(data=frame.drop(away.index), settings=settings, out="without")
    for stage, scores in run.summary["stages"].items():
        assert same(run.model(stage).state_dict(), without.model(stage).state_dict())
        assert scores["accuracy"] == without.summary["stages"][stage]["accuracy"]
        right = (away.outcome == run.predict(away, stage).labels).mean()
        assert (scores["held_out"]["rows"], scores["held_out_accuracy"]) == (
            len(away),
            pytest.approx(right),
        )
    assert "Held out: Zürich" in (run.path / "report.html").read_text()


def datasets():
    labels = torch.arange(240) % 2
    rows = torch.randn(240, 5) + 2 * labels[:, None], labels, labels ^ (torch.arange(240) % 7 == 0)
    return {
        "north": TensorDataset(*(t[:140] for t in rows)),
        "south": TensorDataset(*(t[140:] for t in rows)),
    }


def network():
    return nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 2), nn.LogSoftmax(1))


def test_a_run_from_memory_says_what_it_needs_and_takes_it(capsys):
    data, module = datasets(), network()
    before, inputs = copy.deepcopy(module.state_dict()), data["south"].tensors[0]
    run = fl_debias.run(data=data, model=module, settings=BRIEF, out="run", progress=False)
    assert capsys.readouterr().out == ""
    assert same(module.state_dict(), before)
    assert run.summary["stages"]["global"]["accuracy"] > 0.9

    with pytest.raises(UserError, match="pass that object again as model="):
        fl_debias.load_model("run")
    expected = run.model(client="south")(inputs)
    assert torch.equal(fl_debias.load_model(run, client="south", model=network())(inputs), expected)
    predictor = fl_debias.Predictor("run", client="south", model=network())
    for rows in (inputs, inputs.numpy()):  # calibration keeps the order
        risks = predictor.predict(rows).probabilities[:, 1]
        assert (np.diff(risks[expected.diff()[:, 0].argsort()]) > -1e-6).all()
        assert risks.mean() == pytest.approx(0.5, abs=0.1)
    exported = torch.export.load(run.export("own.pt2", client="south")).module()
    torch.testing.assert_close(exported(inputs), expected)

    with pytest.raises(UserError, match="as data="):
        fl_debias.Run("run", model=module).resume({"rounds": 3})
    again = fl_debias.Run("run", model=module, data=data).resume({"rounds": 3})
    assert again.prune({"bise.steps": 3}).summary["rounds"] == 3


def test_personalize_takes_a_plain_module():
    module, (inputs, *_) = network(), datasets()["north"].tensors
    own = fl_debias.personalize(module, inputs, (torch.arange(140) % 10 == 0).long())
    assert own(inputs).softmax(1)[:, 1].mean().item() == pytest.approx(0.1, abs=0.005)
    assert module(inputs).exp()[:, 1].mean() > 0.2


def test_personalize_takes_several_labels_or_a_number():
    inputs, rare, biases = (
        torch.randn(200, 5),
        torch.arange(200) % 10 == 0,
        torch.arange(200) // 100,
    )
    own = fl_debias.personalize(nn.Linear(5, 2), inputs, torch.stack([rare, ~rare], 1), biases)
    assert own(inputs).sigmoid().mean(0).tolist() == pytest.approx([0.1, 0.9], abs=0.01)
    own = fl_debias.personalize(nn.Linear(5, 1), inputs, days := 500 + 90 * inputs[:, 0], biases)
    assert own(inputs).mean().item() == pytest.approx(days.mean().item(), abs=1)


class Stuck(nn.Module):
    """Its second layer works in eval mode only."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.fc = nn.Linear(5, 8), nn.Linear(7, 8), nn.Linear(8, 2)

    def forward(self, x):
        x = self.first(x)
        return self.fc(self.second(x) if self.training else x)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": Stuck()}, "cannot be trained.*second"),
        ({"model": network}, "Build it first"),
        ({"settings": {"bise.sparsity": 0.9999}}, "sparsity=0.9999 is out of reach"),
        ({"settings": {"bise.finetune.augment": "torch:sum"}}, "torch:sum must take a batch"),
        ({"settings": {"engine": "flower"}}, "use engine=inline"),
        ({"settings": {"roundz": 1}}, "Did you mean 'rounds'"),
        ({"settings": ["rounds=1"]}, "takes a dict"),
        ({"model": "mlp", "settings": {"model": {"name": "cnn"}}}, "given twice"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(tmp_path, arguments, cause):
    with pytest.raises(UserError, match=cause):
        fl_debias.run(data=datasets(), **arguments)
    assert list(tmp_path.iterdir()) == []
