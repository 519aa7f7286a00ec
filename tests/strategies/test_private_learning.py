"""What can be learnt under privacy.epsilon, and what is refused."""

import random
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from clients.phases.private import gate
from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.protocol.private.account import Account
from tests.fl_debias.data.test_own_data import visits
from tests.support.private import COLUMNS, DEBIASING, EPSILON, TRAINING
from tests.support.runs import prepare, run
from tests.support.secure import SECURE

MIXING = """
from torch import nn
class Centred(nn.Flatten):
    def forward(self, x): return super().forward(x - x.mean(0))
net = lambda shape, n: nn.Sequential(Centred(), nn.Linear(192, 8), nn.ReLU(), nn.Linear(8, n))
"""


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("privacy.epsilon=0", "privacy.epsilon=0 is not valid: it should be greater than 0"),
        ("privacy.epsilon=-1", "privacy.epsilon=-1 is not valid"),
        ("privacy.epsilon=0.001", "too small to release anything"),
        ("privacy.delta=0.001", "above one over the number of rows"),
        ("privacy.epsilon=null privacy.delta=1e-6", "no effect: there is no epsilon"),
        ("train.batch_size=8", "privacy.sampling and the numbers of steps take its place"),
        ("algorithm.name=scaffold", "Use fedavg"),
        ("participation=0.8", "Leave out participation"),
        ("analysis=true", "Set analysis=false"),
        ("data.share=0.5", "needs all the rows"),
        ("train.clip=null", "needs a train.clip"),
        ("rounds=1000", "rounds=1000 is too many"),
        ("bise.bias_labels=false", "needs bias labels"),
        ("bise.select=best", "bise.select=last"),
        ("bise.where=central", "give public data as bise.data_path"),
        ("model.name=bise-convnet", "cannot train the BatchNorm"),
        ("model.name=mixing:net bise.enabled=false", "does not depend on the rest of the batch"),
    ],
)
def test_what_cannot_be_private_is_refused_with_the_way_out(settings, cause, monkeypatch):
    Path("mixing.py").write_text(MIXING)
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(UserError, match=cause):
        prepare(Path("run"), EPSILON, *settings.split())
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("target", "figure", "least"),
    [("data.label=heavy,often", "auc", 0.8), ("data.label=dose data.task=number", "r2", 0.5)],
)
def test_several_labels_and_a_number_are_learnt_through_the_noise(target, figure, least):
    table = visits(3000)[["weight", "visits", "sex"]]
    own = {"heavy": table.weight > 76, "often": (table.visits > 3).where(table.index % 9 > 0)}
    own = {"dose": 500 + 3 * table.weight + 9 * table.visits} if figure == "r2" else own
    table.assign(**own).to_csv("a.csv", index=False)
    how = "data.path=a.csv", "data.bias=sex", *target.split(), "clients=2", "privacy.steps=20"
    summary = run(Path("run"), *how, EPSILON, "rounds=2", *DEBIASING, preset=None).summary()
    assert summary["stages"]["global"][figure] > least
    assert "finetuned" in summary["stages"]
    assert 7.9 < summary["privacy"]["epsilon"] <= 8


def test_a_table_is_learnt_and_debiased_through_the_noise(monkeypatch):
    monkeypatch.setattr(gate.noise, "os", SimpleNamespace(urandom=random.Random(0).randbytes))
    table = visits(6000).drop(columns="hospital")
    table.assign(weight=table.weight * 1000, visits=table.visits + 2000).to_csv(
        "a.csv", index=False
    )
    how = "privacy.steps=24", "rounds=2", "privacy.sampling=0.2", "clients=3", SECURE
    how += ("data.bias_as_feature=true",)
    folder = run(Path("run"), "data.path=a.csv", *COLUMNS, EPSILON, *how, preset=None)
    stages = folder.summary()["stages"]
    assert stages["global"]["accuracy"] > 0.8
    assert (
        stages["finetuned"]["worst_group_accuracy"] > stages["global"]["worst_group_accuracy"] + 0.1
    )
    scales = storage.read_json(folder.roster_file)["schema"]["encoding"]["numeric"]
    for name, values in pd.read_csv("a.csv")[["weight", "visits"]].items():
        assert scales[name]["mean"] == pytest.approx(values.mean(), abs=max(20, 0.3 * values.std()))
        assert 0.5 < scales[name]["deviation"] / values.std() < 5


def test_late_and_held_out_clients_baselines_and_public_data_for_bise():
    visits(600).to_csv("visits.csv", index=False)
    how = "data.path=visits.csv", *COLUMNS, *TRAINING, "data.client=hospital", "late_clients=1"
    how += "data.holdout=Zürich", "bise.steps=2", "bise.finetune.steps=2"
    every = "bise.baselines=random,magnitude,last-layer,reweighted"
    summary = run(Path("run"), *how, every, preset=None).summary()
    assert len(summary["baselines"]) == 4
    assert summary["stages"]["global"]["held_out_accuracy"] is not None
    # Where nothing is pruned, several stages have one model, whose histogram is paid for once.
    assert 7.8 < summary["privacy"]["epsilon"] <= 8

    central = "bise.where=central", "bise.data_path=visits.csv", "bise.batch_size=32"
    folder = run(Path("central"), *how, *central, preset=None)
    kinds = Counter(kind for kind, *_ in Account(folder.account_file).releases.values())
    assert (kinds["NoisyGradient"], kinds["NoisyMaskGradient"], kinds["Score"]) == (4, 0, 3)
