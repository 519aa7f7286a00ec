"""Federated BISE against central BISE on the same rows, and what central BISE needs."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from bise_pruning.finetune import loop as finetune
from bise_pruning.finetune.worst_group import moved
from bise_pruning.search import local
from bise_pruning.search.masks import Masks
from clients.phases import own as own_models
from fl_debias.base import seeds
from fl_debias.base.devices import pick_device
from fl_debias.base.errors import RunError, UserError
from fl_debias.folders.checkpoints import Checkpoints
from fl_debias.preflight import operator_shard, survey
from fl_debias.protocol.finetune import CountHits, GroupHits
from fl_debias.protocol.requests import BadReply, Sizes
from strategies.phases import finetune as server
from tests.support.runs import finish, prepare, run, same, weights

# Rows by (label, bias) at each client. Conflicting rows weigh three times as much as the others,
# and most of them are at the smallest client.
CLIENTS = {"a": (60, 2, 3, 20), "b": (25, 3, 2, 65), "c": (5, 25, 25, 5)}
TABLE = "data.label=y", "data.bias=b", "data.client=site", "rounds=1", "analysis=false"
ONE_STEP = "bise.gates=hard", "bise.baselines=[]", "bise.finetune.steps=1", "bise.lr=0.01"


def table(name="rows.csv", clients=CLIENTS, split=True):
    rows = [
        (site, group // 2, group % 2, part)
        for site, sizes in clients.items()
        for group, size in enumerate(sizes)
        for part in ["train"] * size + ["validation", "test"] * (split and size > 0)
    ]
    frame, rng = pd.DataFrame(rows, columns=["site", "y", "b", "split"]), np.random.default_rng(0)
    frame = frame.assign(
        u=frame.y + rng.normal(size=len(frame)), v=frame.b + rng.random(len(frame))
    )
    frame.drop(columns=[] if split else "split").to_csv(name, index=False)
    return Path(name).resolve()


@pytest.fixture
def same_rows(monkeypatch):
    """In place of a random draw: every row, as often as its weight says."""

    def draw(weights, count):
        return torch.arange(len(weights)).repeat_interleave((weights * 1.5).round().long())

    for module in (local, finetune):
        monkeypatch.setattr(module, "draw", draw)


def both(*settings):
    for where in ("federated", "central"):
        words = f"data.path={table()}", *TABLE, *ONE_STEP, *settings, f"bise.where={where}"
        yield run(Path(where), *words, preset=None)


@pytest.mark.parametrize("gamma", [0, 1e-9])  # with the probes, but not their mutual information
def test_the_federated_mask_gradient_is_the_central_one(same_rows, monkeypatch, gamma):
    gradients, step = [], Masks.step

    def note(masks, total_steps):
        learnt = masks.parameters() if gamma else [masks.logits]
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in learnt]))
        step(masks, total_steps)

    monkeypatch.setattr(Masks, "step", note)
    list(both("bise.steps=1", f"bise.gamma={gamma}", *["bise.probe_epochs=0"] * bool(gamma)))
    federated, central = gradients
    assert central.abs().max() > 1e-4
    torch.testing.assert_close(federated, central, rtol=1e-4, atol=1e-7)


def test_a_federated_epoch_of_one_batch_weighs_the_groups_once():
    epoch = "bise.schedule=epochs", "bise.epochs=1", "bise.gamma=0", "bise.optimizer=sgd"
    federated, central = (
        Checkpoints(folder.checkpoints / "search").latest().state["logits"]
        for folder in both(*epoch, "bise.initial_logit=0", "bise.lr=1")
    )
    assert central.abs().max() > 1e-4
    torch.testing.assert_close(federated, central, rtol=1e-4, atol=1e-7)


def fine_tuning_changes(*settings):
    for folder in both("bise.steps=1", *settings):
        before, after = weights(folder, "pruned"), weights(folder, "finetuned")
        yield torch.cat([(after[name] - before[name]).flatten() for name in before])


def test_a_federated_fine_tuning_step_is_the_central_one(same_rows):
    federated, central = fine_tuning_changes("bise.finetune.lr=1")
    assert central.abs().max() > 1e-2
    torch.testing.assert_close(federated, central, rtol=1e-4, atol=1e-6)


@pytest.fixture
def expected_batch(monkeypatch):
    """In place of a random batch: the loss that it has on average, whatever the weights."""
    chances = []

    def draw(weights, count):
        chances.append(weights / weights.mean())
        return torch.arange(len(weights))

    monkeypatch.setattr(finetune, "draw", draw)
    monkeypatch.setattr(finetune, "_loss", partial(loss_with, chances, finetune._loss))


def loss_with(chances, loss, model, head, batch, weights, *rest):
    drawn = SimpleNamespace(shares=lambda *_: chances.pop()[:, None])
    return loss(model, head, batch, drawn, *rest)


TEMPERED = "bise.finetune.sampling_power=0.4", "bise.finetune.logit_adjustment=1"
WORST_GROUP = "goal=worst-group", "bise.finetune.group_lr=3"


def test_tempered_and_adjusted_it_is_still_the_central_one(expected_batch):
    federated, central = fine_tuning_changes(*TEMPERED, "bise.finetune.lr=1")
    assert central.abs().max() > 1e-2
    torch.testing.assert_close(federated, central, rtol=1e-4, atol=1e-6)


def test_the_weights_move_as_the_central_ones_do(expected_batch, monkeypatch):
    # A client's momentum starts afresh in each round, so neither side gets any.
    moves = []
    monkeypatch.setattr(finetune, "MOMENTUM", 0)
    for module in (finetune, server):
        monkeypatch.setattr(module, "moved", lambda *a: moves.append(moved(*a)) or moves[-1])
    steps = "bise.finetune.steps=3", "bise.finetune.lr=0.3"
    federated, central = fine_tuning_changes(*TEMPERED, *WORST_GROUP, *steps)
    assert moves[1].max() > 1.5 * moves[1].min()
    torch.testing.assert_close(moves[:2], moves[2:])
    torch.testing.assert_close(federated, central, rtol=1e-4, atol=1e-6)


def test_server_momentum_adds_the_last_change_again():
    state = {"w": torch.tensor(1.0)}
    for change in (2, 4, 0):
        before, state["w"] = {"w": state["w"]}, state["w"] + change
        server._add_momentum(state, before, 0.5)
    assert state["w"] == 1 + 2 + 5 + 2.5


def test_moving_weights_and_momentum_resume_exactly(monkeypatch):
    words = f"data.path={table()}", *TABLE, *ONE_STEP, *WORST_GROUP, "bise.steps=1"
    words += "bise.finetune.steps=5", "bise.finetune.server_momentum=0.5"
    whole, save = run(Path("whole"), *words, preset=None), Checkpoints.save

    def save_and_stop(checkpoints, now):
        save(checkpoints, now)
        if (checkpoints.folder.name, now.round) == ("finetuned", 2):
            raise RunError("stopped")

    monkeypatch.setattr(Checkpoints, "save", save_and_stop)
    broken = prepare(Path("broken"), *words, preset=None)
    with pytest.raises(RunError, match="stopped"):
        finish(broken)
    assert same(weights(finish(broken), "finetuned"), weights(whole, "finetuned"))
    kept = Checkpoints(whole.checkpoints / "finetuned").latest().state
    assert kept["emphasis"].std() > 0.1
    assert kept["velocity/head.weight"].any()


@pytest.mark.parametrize(("hits", "asked"), [(3, 2), (-1, 2), (0, 6), (0, 5)])
def test_impossible_hits_are_refused(hits, asked):
    request = CountHits("finetuned", 1, {}, {}, counts=torch.tensor([[5, 5]]))
    request.check(GroupHits(torch.tensor([[[2, 0]], [[4, 0]]])), Sizes(4, 0, 0))
    with pytest.raises(BadReply):
        request.check(GroupHits(torch.tensor([[[hits, 0]], [[asked, 0]]])), Sizes(4, 0, 0))


@pytest.mark.parametrize("labels", ["true", "false"])
def test_a_late_client_balances_the_bias_when_it_calibrates_a_pruned_model(monkeypatch, labels):
    balances, calibrate = [], own_models.calibrate

    def note(model, samples, offset, settings, balance):
        if len(samples) == sum(CLIENTS["c"]):
            balances.append(balance)
        return calibrate(model, samples, offset, settings, balance)

    monkeypatch.setattr(own_models, "calibrate", note)
    late = "late_clients=1", "bise.steps=1", f"bise.bias_labels={labels}"
    run(Path("run"), f"data.path={table()}", *TABLE, *ONE_STEP, *late, preset=None)
    unpruned, *debiased = balances
    assert unpruned is None
    assert [float(own.max() / own.min()) > 2 for own in debiased] == [True, True]


ALIGNED = {"a": (60, 0, 0, 20), "b": (25, 0, 0, 65)}
CENTRAL = *TABLE, *ONE_STEP, "bise.steps=1", "bise.where=central"


def test_only_the_operator_needs_conflicting_samples_and_it_uses_all_its_rows():
    aligned, mixed = table("aligned.csv", ALIGNED, split=False), table(split=False)
    with pytest.raises(UserError, match="no conflicting samples"):
        prepare(
            Path("no"), f"data.path={mixed}", *CENTRAL, f"bise.data_path={aligned}", preset=None
        )
    folder = run(
        Path("yes"), f"data.path={aligned}", *CENTRAL, f"bise.data_path={mixed}", preset=None
    )
    assert "finetuned" in folder.summary()["stages"]
    held = operator_shard(folder.config(), survey(folder.config()).schema)
    assert len(held.train) + len(held.validation) == 240


@pytest.mark.parametrize("where", ["federated", "central"])
def test_inferred_bias_without_conflicting_samples_is_refused_before_training(where):
    frame = pd.read_csv(table())
    frame.assign(u=frame.y * 2.5, v=frame.y * 1.5).to_csv("rows.csv", index=False)
    settings = "bise.bias_labels=false", "train.lr=0.5", f"bise.where={where}"
    with pytest.raises(UserError, match="no conflicting samples"):
        run(Path("run"), "data.path=rows.csv", *TABLE, *settings, preset=None)
    assert not Path("run/checkpoints/train").exists()


def test_a_gpu_is_seeded_from_its_first_use(monkeypatch):
    started, seeded = [], []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("fl_debias.base.devices._start_cuda", lambda: started.append(True))
    monkeypatch.setattr("fl_debias.base.devices._keep_to_float32_and_one_order", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(started))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "manual_seed", seeded.append)
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: nullcontext())
    assert pick_device("auto").type == "cuda"
    with seeds.seeded(3, "operator"):
        assert seeded == [seeds.derive(3, "operator")]
