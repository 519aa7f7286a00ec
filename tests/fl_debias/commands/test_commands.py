"""The command line in this process, with the inline engine standing in for Flower."""

import csv
import math
import shutil
import sys

import onnxruntime
import pytest
import torch
from typer import rich_utils

from fl_debias import cli, load_model
from fl_debias.base.errors import UserError
from fl_debias.commands import runs
from fl_debias.commands.compare import plan
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.folders.run import RunFolder
from fl_debias.report.labels import labels
from fl_debias.scores.mdl import description_length
from tests.support.runs import TRAINING_ONLY, finish


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs fl-debias; returns its exit status and all that it printed."""
    monkeypatch.setattr(runs, "simulate", lambda app, folder, console: finish(folder))
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["fl-debias", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, "".join(capsys.readouterr())

    return call


def test_help_describes_the_arguments_and_shows_no_markup(command, monkeypatch):
    monkeypatch.setattr(rich_utils, "MAX_WIDTH", 200)
    status, output = command("deploy", "--help")
    assert status == 0
    assert "Where sites reach the coordinator." in output
    assert "[default: federation]" in output
    assert "\\" not in output


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run demo roundz=2", "Did you mean 'rounds'?"),
        ("run biased-mnist data.path=nowhere", "Put the four IDX files"),
        ("run demo clients=500", "partition cannot be made"),
        ("run demo data.rho=1", "no conflicting samples"),
        ("run demo model.name=cnn", "16 pixels or more"),
        ("run missing.yaml", "no file missing.yaml"),
        ("resume .", "not a run folder"),
        ("report .", "holds no run"),
    ],
)
def test_a_mistake_exits_2_and_leaves_nothing(command, tmp_path, words, cause):
    status, output = command(*words.split())
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert cause in output


def test_a_run_is_never_overwritten(command, finished):
    before = finished.summary_file.read_bytes()
    status, output = command("run", "demo", "--out", finished.path)
    assert (status, finished.summary_file.read_bytes()) == (2, before)
    assert "already holds a run" in output


def test_a_run_in_use_is_not_resumed_twice(command, finished):
    with finished.lock("launcher"):
        assert "still going" in command("resume", finished.path)[1]
    status, output = command("resume", finished.path)
    assert status == 0
    assert "nothing to do" in output


def test_check_shows_clients_and_groups(command):
    status, output = command("check", "demo", "algorithm.name=fedper")
    assert status == 0
    assert "colour alone predicts 9" in output
    assert "fedper has no global model to prune" in output


def test_presets_are_listed(command):
    assert "dbe-paper-tiny-imagenet-pathological" in command("presets")[1]


def test_report_rebuilds_the_page(command, finished, tmp_path):
    folder = RunFolder(shutil.copytree(finished.path, tmp_path / "run"))
    folder.report_file.unlink()
    assert command("report", folder.path)[0] == 0
    assert folder.report_file.read_text() == finished.report_file.read_text()


@pytest.mark.parametrize(("name", "client"), [("model.onnx", "1"), ("model.pt2", None)])
def test_export(command, finished, name, client):
    assert (
        command("export", finished.path, "--out", name, *(["--client", client] if client else []))[
            0
        ]
        == 0
    )
    for rows in (1, 5):
        inputs = torch.randn(rows, 3, 8, 8)
        if name.endswith("onnx"):
            logits = torch.tensor(
                onnxruntime.InferenceSession(name).run(None, {"inputs": inputs.numpy()})[0]
            )
        else:
            logits = torch.export.load(name).module()(inputs)
        torch.testing.assert_close(
            logits, load_model(finished.path, client=client)(inputs), atol=1e-4, rtol=0
        )
    assert command("export", finished.path, "--out", name)[0] == 2
    assert "no client '9'" in command("export", finished.path, "--client", "9")[1]


def test_a_grid_skips_what_does_not_apply_and_refuses_what_never_does():
    cells = plan(
        "demo",
        [
            "algorithm.name=fedprox,ditto",
            "dbe.enabled=true,false",
            "bise.baselines=[random,last-layer]",
        ],
        [],
        "0,1",
    )
    found = [(c.config.algorithm.name, c.config.dbe.enabled) for c in cells if c.config.seed == 1]
    assert found == [("fedprox", True), ("fedprox", False), ("ditto", False)]
    assert {tuple(cell.config.bise.baselines) for cell in cells} == {("random", "last-layer")}
    with pytest.raises(UserError, match="no effect"):
        plan("demo", ["algorithm.name=fedavg,fedper", "algorithm.mu=1"], [], None)


def test_compare_survives_a_failed_cell_and_resumes(command, tmp_path):
    cases = (
        "--case",
        "dbe.enabled=false",
        "--case",
        "train.lr=1e12 train.clip=null",
        "--case",
        "dbe.enabled=true",
    )
    words = "compare", "demo", *TRAINING_ONLY, *cases, "--seeds", "0,1", "--out", "grid"
    status, output = command(*words)
    assert status == 1
    assert "2 of 6 runs failed" in output

    with (tmp_path / "grid/comparison.csv").open() as file:
        rows = {row["run"]: row for row in csv.DictReader(file)}
    assert list(rows) == ["no DBE", "DBE"]
    one, other = (
        RunFolder(p).summary()["stages"]["global"]["accuracy"]
        for p in tmp_path.glob("grid/dbe-enabled-true*/*")
    )
    assert float(rows["DBE"]["global_accuracy"]) == pytest.approx((one + other) / 2)
    assert float(rows["DBE"]["global_accuracy_std"]) == pytest.approx(
        abs(one - other) / math.sqrt(2)
    )
    assert rows["no DBE"]["personalized_accuracy"] == rows["no DBE"]["global_accuracy"]
    assert "diverged" in (tmp_path / "grid/comparison.html").read_text()

    assert command(*words)[1].count("nothing to do") == 4
    assert "was run with data.rho=0.95" in command(*words, "data.rho=0.9")[1]
    assert "no DBE" in command("report", "grid", "--out", "again")[1]


def test_mdl_tells_informative_features_from_noise():
    labels = torch.randint(4, (2000,))
    assert description_length(torch.randn(2000, 8), labels, 4) == pytest.approx(2000 * 2, rel=0.05)
    assert description_length(torch.eye(4)[labels], labels, 4) < 150
    assert description_length(torch.zeros(1, 3), labels[:1], 4) == 2


def test_runs_are_named_by_what_sets_them_apart():
    cases = {
        "fedavg + DBE, calibrated": "",
        "fedavg + DBE": "calibration.enabled=false seed=1",
        "fedavg + DBE, no PRBM": "dbe.prbm=false",
        "ditto": "algorithm.name=ditto",
        "moon, algorithm.mu=1.0": "algorithm.name=moon dbe.enabled=false",
        "moon, algorithm.mu=2.0": "algorithm.name=moon dbe.enabled=false algorithm.mu=2",
    }
    configs = [resolve("demo", read_overrides(words.split())) for words in cases.values()]
    assert labels(configs) == list(cases)
    unpruned = {"bise.enabled": False, "dbe.enabled": False}, {"algorithm.name": "local"}
    assert labels([resolve("demo", given) for given in unpruned]) == ["fedavg", "local"]
