"""What must hold for the algorithms over whole runs."""

import numpy as np
import pytest
import torch
from torch import nn

from fl_debias import Algorithm, Plugin, ServerPlugin, load_model
from fl_debias.algorithms.registry import ALGORITHMS
from fl_debias.base import storage
from fl_debias.base.tensors import section
from fl_debias.folders.checkpoints import Checkpoints
from fl_debias.models.build import build_model
from fl_debias.preflight import survey
from tests.fl_debias.algorithms.toy import HEAD, tensors
from tests.support.grid import LocalGrid
from tests.support.runs import TRAINING_ONLY, prepare, private_state, run, same, weights


class Sizes(Plugin):
    def finish(self, model, samples):
        is_largest = len(samples) > 450
        return {"rows": torch.tensor(len(samples))} | (
            {"large": torch.ones(1)} if is_largest else {}
        )


class MeanSize(ServerPlugin):
    warms_up = True

    def report_shapes(self):
        return {"rows": (), "large": (1,), "never": (2,)}

    def next_state(self, state, mean):
        return state or mean.report


class WarmsUp(Algorithm):
    def plugins(self, model):
        return {"sizes": Sizes()}

    def server_plugins(self, model):
        return {"sizes": MeanSize()}


def test_any_plug_in_can_warm_up_and_gets_means_weighted_by_size(tmp_path, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "warms-up", WarmsUp)
    folder = run(tmp_path, *TRAINING_ONLY, "rounds=1", "algorithm.name=warms-up")
    rows = np.array([own[0] for own in storage.read_json(folder.roster_file)["sizes"].values()])
    assert 0 < (rows > 450).sum() < 3
    state, _ = storage.read_tensors(next((folder.checkpoints / "warm-up").iterdir()))
    expected = {"rows": rows @ rows / rows.sum(), "large": [1.0]}
    torch.testing.assert_close(section("plugins/sizes", state), tensors(expected))
    assert state["plugins/dbe/mean"].any()


def test_scaffolds_server_holds_the_mean_of_all_variates_though_only_some_take_part(tmp_path):
    settings = "algorithm.name=scaffold", "participation=0.67", "rounds=4", "data.share=0.3"
    folder = run(tmp_path, *TRAINING_ONLY, *settings)
    rows = {name: own[0] for name, own in storage.read_json(folder.roster_file)["sizes"].items()}
    key, state = "plugins/control/variate", Checkpoints(folder.checkpoints / "train").latest().state
    mean = sum(private_state(folder, name)[key] * n for name, n in rows.items()) / sum(
        rows.values()
    )
    assert mean.norm() > 0.1
    torch.testing.assert_close(state[key], mean)


def partly_frozen(shape, classes):
    stem = nn.Sequential(nn.Linear(192, 16), nn.BatchNorm1d(16)).requires_grad_(False)
    body = nn.Sequential(nn.Flatten(), stem, nn.ReLU(), nn.Linear(16, 16), nn.ReLU())
    body.register_buffer("constants", torch.tensor([1e-20, 1 / 3, 1e12, -torch.inf]))
    return nn.Sequential(body, nn.Linear(16, classes))


@pytest.mark.parametrize("name", ["fedavg", "fedavgm", "fedadam", "scaffold", "fedrep", "ditto"])
def test_frozen_layers_and_constant_buffers_keep_their_values(tmp_path, name):
    settings = [word for word in TRAINING_ONLY if not word.startswith(("model.", "bise."))]
    own = f"model.name={__name__}:partly_frozen", f"algorithm.name={name}", "train.weight_decay=0.1"
    folder = run(
        tmp_path, *settings, *own, "data.share=0.3", *["bise.enabled=false"] * (name != "fedrep")
    )
    start = build_model(folder.config().model, survey(folder.config()).schema, 0).state_dict()
    end = load_model(tmp_path, client="0", trust=[f"{__name__}:partly_frozen"]).state_dict()
    changed = {
        key.removeprefix("extractor.body.") for key in end if not torch.equal(start[key], end[key])
    }
    assert changed == {"0.3.weight", "0.3.bias", "head.weight", "head.bias"}


@pytest.fixture(scope="module")
def fedavg(tmp_path_factory):
    return weights(run(tmp_path_factory.mktemp("fedavg"), *TRAINING_ONLY, "dbe.enabled=false"))


@pytest.mark.parametrize(
    ("settings", "term"),
    [
        ("algorithm.name=fedprox dbe.enabled=false", "algorithm.mu"),
        ("algorithm.name=moon dbe.enabled=false", "algorithm.mu"),
        ("algorithm.name=fedgen dbe.enabled=false", "algorithm.mu"),
        ("dbe.prbm=false", "dbe.kappa"),
    ],
)
def test_with_its_term_at_zero_an_algorithm_is_exactly_fedavg(fedavg, tmp_path, settings, term):
    assert same(
        weights(run(tmp_path / "off", *TRAINING_ONLY, *settings.split(), f"{term}=0")), fedavg
    )
    assert not same(
        weights(run(tmp_path / "on", *TRAINING_ONLY, *settings.split(), f"{term}=1")), fedavg
    )


@pytest.mark.parametrize(
    "settings", ["algorithm.name=ditto", "dbe.enabled=false calibration.enabled=true"]
)
def test_personalisation_leaves_the_global_model_as_fedavgs(fedavg, tmp_path, settings):
    assert same(weights(run(tmp_path, *TRAINING_ONLY, *settings.split())), fedavg)


def test_a_kept_optimiser_makes_rounds_equal_to_epochs(tmp_path):
    common = (
        *TRAINING_ONLY,
        "clients=1",
        "dbe.enabled=false",
        "train.batch_size=5000",
        "train.optimizer=adam",
        "train.lr=1e-3",
    )
    epochs = weights(run(tmp_path / "epochs", *common, "rounds=1", "train.epochs=3"))
    kept = weights(run(tmp_path / "kept", *common, "train.keep_optimizer=true"))
    fresh = weights(run(tmp_path / "fresh", *common))
    assert (
        (kept[HEAD] - epochs[HEAD]).abs().max()
        < 1e-5
        < 1e-3
        < (fresh[HEAD] - epochs[HEAD]).abs().max()
    )


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "fedavg"])
def test_an_algorithm_gives_the_same_through_flowers_messages(tmp_path, name):
    settings = *TRAINING_ONLY, "rounds=2", "data.share=0.3", f"algorithm.name={name}"
    inline = run(tmp_path / "inline", *settings)
    sent = LocalGrid(2).finish(prepare(tmp_path / "sent", *settings))
    assert same(weights(sent), weights(inline))
    assert sent.summary()["stages"] == inline.summary()["stages"]
