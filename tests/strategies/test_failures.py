"""Runs that go wrong: they stop with their cause, and resume to the very same weights."""

import errno
import os
import shutil

import pytest
from flwr.app import Error, Message, RecordDict

from clients import handlers
from fl_debias.algorithms.recipe import TrainSettings
from fl_debias.base import storage
from fl_debias.base.console import plain_console
from fl_debias.base.errors import RunError, UserError
from fl_debias.commands.runs import reopen_to_resume, resume
from fl_debias.folders.run import RunFolder
from fl_debias.protocol.training import Train
from tests.support.grid import (
    Crash,
    crash,
    on_reply,
    tampering,
)
from tests.support.runs import (
    QUICK,
    TRAINING_ONLY,
    finish,
    prepare,
    private_state,
    run,
    same,
    weights,
)


def stopped(tmp_path, kind="Train", number=8):
    folder = prepare(tmp_path / "run", *QUICK)
    with pytest.raises(Crash):
        finish(folder, on_reply(kind, number, crash))
    return folder


def assert_finishes_as(folder, finished):
    finish(folder)
    assert same(weights(folder, "finetuned"), weights(finished, "finetuned"))
    assert same(private_state(folder), private_state(finished))
    assert folder.summary()["stages"] == finished.summary()["stages"]
    assert [(r["phase"], r["round"], r.get("loss")) for r in folder.metrics()] == [
        (r["phase"], r["round"], r.get("loss")) for r in finished.metrics()
    ]


@pytest.mark.parametrize(
    ("kind", "number"),
    [
        ("Describe", 1),
        ("WarmUp", 2),
        ("Train", 6),
        ("MaskGradient", 8),
        ("OwnFigures", 2),
        ("Score", 5),
        ("Finetune", 5),
    ],
)
def test_a_crash_after_a_client_saved_and_before_its_reply_arrived(
    finished, tmp_path, kind, number
):
    assert_finishes_as(stopped(tmp_path, kind, number), finished)


def test_a_truncated_checkpoint_falls_back_by_a_round(finished, tmp_path):
    folder = stopped(tmp_path)
    os.truncate(max((folder.checkpoints / "train").iterdir()), 1000)
    assert_finishes_as(folder, finished)


def test_a_full_disk_is_named_and_loses_nothing(finished, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = stopped(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        finish(
            folder,
            on_reply("Train", 1, lambda _, reply: patch.setattr(os, "fsync", full) or reply),
        )
    assert not list(folder.path.rglob("*.partial"))
    assert_finishes_as(folder, finished)


def test_lost_private_state_is_never_reset(tmp_path):
    folder = stopped(tmp_path)
    shutil.rmtree(folder.clients / "1")
    with pytest.raises(RunError, match="Client '1': its private state from round 2 is gone"):
        finish(folder)


def test_changed_data_is_noticed(tmp_path):
    folder = stopped(tmp_path)
    folder.config_file.write_text(folder.config_file.read_text().replace("rho: 0.95", "rho: 0.9"))
    with pytest.raises(UserError, match="data has changed"):
        finish(folder)


def test_extending_a_run_equals_running_longer(finished, tmp_path):
    folder = run(tmp_path, *QUICK, "rounds=2")
    assert not reopen_to_resume(folder, {})
    with pytest.raises(UserError, match="2 are already done"):
        reopen_to_resume(folder, {"rounds": "1"})
    assert reopen_to_resume(folder, {"rounds": "3"})
    assert_finishes_as(folder, finished)
    assert RunFolder(tmp_path / "earlier" / "1").summary()["rounds"] == 2


FAULTS = {
    "no reply within": lambda message, reply: None,
    "node is gone": lambda message, reply: Message(Error(3, "The node is gone."), reply_to=message),
    "cannot be read": lambda message, reply: Message(RecordDict(), reply_to=message),
    "out of range": tampering(lambda tensors: tensors["sums"][3].fill_(-(2**63))),
    "shape": tampering(lambda tensors: tensors.update(sums=tensors["sums"][1:])),
    # The hits and rows of the client's own model stand before `saved` and three timings.
    "impossible": tampering(lambda tensors: tensors["sums"][-9:-7].add_(10**6)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_too_few_replies_fail_the_round_and_keep_the_last_checkpoint(tmp_path, cause):
    folder = prepare(tmp_path, *TRAINING_ONLY, "timeout=0.05")
    with pytest.raises(RunError, match=f"Round 2 of 'train' has too few replies.*{cause}"):
        finish(folder, on_reply("Train", 5, FAULTS[cause]))
    assert folder.rounds_done() == 1


@pytest.mark.parametrize("kind", ["TrainProbes", "MaskGradient", "Finetune"])
@pytest.mark.parametrize("emptying", [dict.clear, lambda tensors: tensors["sums"].zero_()])
def test_an_empty_reply_does_not_count(trained, tmp_path, kind, emptying):
    folder = RunFolder(shutil.copytree(trained.path, tmp_path / "run"))
    with pytest.raises(RunError, match=r"too few replies.*empty"):
        finish(folder, on_reply(kind, 2, tampering(emptying)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return stopped(tmp_path_factory.mktemp("trained"), "TrainProbes", 1)


def test_an_extended_cosine_goes_on_from_its_last_rate(tmp_path, monkeypatch, capsys):
    rates, build = [], TrainSettings.build_optimizer
    monkeypatch.setattr(
        TrainSettings, "build_optimizer", lambda *a: rates.append(a[-1]) or build(*a)
    )
    settings = "clients=1", "dbe.enabled=false", "train.schedule=cosine", "train.lr=0.04"
    folder = run(tmp_path / "run", *TRAINING_ONLY, *settings, "engine=inline")
    resume(folder, {"rounds": "5"}, plain_console())
    assert "goes on at 0.01 " in capsys.readouterr().out
    resume(folder, {"rounds": "7", "train.restart_lr": "0.02"}, plain_console())
    assert rates == pytest.approx([0.04, 0.03, 0.01, 0.01, 0.005, 0.02, 0.01])
    assert same(weights(run(tmp_path / "again", preset=str(folder.config_file))), weights(folder))


def test_within_the_quorum_a_bad_reply_is_only_left_out(tmp_path):
    folder = run(
        tmp_path,
        *TRAINING_ONLY,
        "quorum=0.6",
        intercept=on_reply("Train", 5, FAULTS["out of range"]),
    )
    assert [row["clients"] for row in folder.metrics() if row["phase"] == "train"] == [3, 2, 3]
    assert all(tensor.isfinite().all() for tensor in weights(folder).values())


@pytest.mark.parametrize("recipe", ["train.lr=1e12 train.clip=null", "train.lr=100"])
def test_a_diverged_loss_is_named(tmp_path, recipe):
    with pytest.raises(RunError, match=r"loss diverged.*train\.lr"):
        run(tmp_path, *TRAINING_ONLY, *recipe.split())


def test_an_exceptions_text_stays_on_the_client(tmp_path, monkeypatch):
    def careless(client, request):
        raise ValueError("patient 4711")

    monkeypatch.setitem(handlers.HANDLERS, "Train", (Train, careless))
    with pytest.raises(RunError, match="ValueError") as failure:
        run(tmp_path / "far", *TRAINING_ONLY, intercept=lambda message, reply: reply)
    assert "4711" not in str(failure.value)
    with pytest.raises(RunError, match="4711") as failure:  # inline, it is there to be debugged
        run(tmp_path / "inline", *TRAINING_ONLY)
    assert isinstance(failure.value.__context__.__cause__, ValueError)


def test_a_file_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "later.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match=r"format 3.*upgrade"):
        storage.read_json(tmp_path / "later.json")
