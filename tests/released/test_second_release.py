"""What the second release stored still opens, predicts the same, and resumes."""

import fcntl
import json
import shutil
from pathlib import Path

import pytest
import torch

from bise_pruning import load
from fl_debias import Predictor, UserError
from fl_debias.base import storage
from fl_debias.commands import runs
from fl_debias.folders.deployment import SiteFolder
from fl_debias.folders.run import RunFolder
from tests.released import script
from tests.released.test_release import HERE, command
from tests.support.grid import SiteGrid
from tests.support.runs import weights

EXPECTED = json.loads((HERE / "126546d/expected.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::fl_debias.inference.predictor.InputWarning")


@pytest.fixture(autouse=True)
def _stored(_isolated):
    shutil.copytree(HERE / "126546d", ".", dirs_exist_ok=True)
    for path in Path().rglob("config.yaml"):
        path.write_text(path.read_text().replace("/FIXTURES", str(Path.cwd())))


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("[!.]*"))
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_every_model_predicts_the_same():
    loaded = load(script.network(), "pruned.safetensors")(script.numbers(4, 6))
    assert loaded[:, 0].tolist() == pytest.approx(EXPECTED["loaded"], abs=1e-5)
    for key in EXPECTED.keys() - {"loaded"}:
        (run, rows, stage, client), (probabilities, labels) = json.loads(key), EXPECTED[key]
        found = Predictor(run, stage, client).predict(rows)
        assert found.probabilities[:8, 0].tolist() == pytest.approx(probabilities, abs=1e-5), key
        assert found.labels[:40] == labels, key


@pytest.mark.parametrize("name", ["training", "search"])
def test_a_stopped_run_resumes_to_the_same_weights(name):
    command("resume", f"stopped-in-{name}", "engine=inline")
    folder, whole = RunFolder.open(Path(f"stopped-in-{name}")), RunFolder.open(Path("table"))
    for stage in "global", "pruned", "finetuned":
        torch.testing.assert_close(weights(folder, stage), weights(whole, stage), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["extended", "text", "images"])
def test_a_finished_run_is_reported_and_extended(name):
    command("report", name)
    command("resume", name, "rounds=7", "engine=inline")
    folder = RunFolder.open(Path(name))
    assert (folder.summary()["status"], folder.rounds_done()) == ("completed", 7)


@pytest.mark.parametrize(("name", "more"), [("sites", {"rounds": 5}), ("private", {})])
def test_real_sites_go_on_with_their_keys_state_and_ledgers(name, more, monkeypatch):
    grid = SiteGrid({site: f"{site}.csv" for site in "abc"}, Path(name).resolve())
    grid.folders = {site: SiteFolder(Path(name, "keys/sites", site)) for site in "abc"}
    grid.serve()
    monkeypatch.setattr(runs, "serving_coordinator", lambda config: None)
    folder = RunFolder.open(Path(name, "run"))
    assert runs.reopen_to_resume(folder, more)
    summary = grid.finish(folder).summary()
    assert (summary["status"], folder.absences()) == ("completed", {})
    assert len(Predictor(next(Path(name, "a").glob("run-*")), client="a").predict("a.csv").labels)
    if name == "private":
        (account,) = Path("private/a/privacy.ledger").glob("run-*.json")
        assert storage.read_json(account) == storage.read_json(folder.account_file)
        assert summary["privacy"]["epsilon"] <= 8


@pytest.mark.parametrize("writes", [3, 18])
def test_an_interrupted_upgrade_loses_nothing(monkeypatch, writes):
    before, whole = contents("table"), RunFolder.open(Path(shutil.copytree("table", "whole")))
    write, left = storage.write_bytes, iter(range(writes, -1, -1))
    monkeypatch.setattr(storage, "write_bytes", lambda *args: 1 / next(left) and write(*args))
    with pytest.raises(ZeroDivisionError):
        RunFolder.open(Path("table"))
    monkeypatch.setattr(storage, "write_bytes", write)
    assert contents(RunFolder.open(Path("table")).path) == contents(whole.path)
    after = contents("table") | contents("table/format-1")
    assert {name: after[name] for name in before} == before


def test_a_folder_that_the_old_release_is_writing_is_only_read():
    before = contents("table")
    with open("table/.server.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert len(Predictor("table").predict("visits.csv").labels) == 300
        with pytest.raises(UserError, match="in use"):
            command("resume", "table")
    assert contents("table") == before


def test_a_newer_format_is_refused_by_name():
    config = Path("table/config.yaml")
    config.write_text(config.read_text().replace("format: 1", "format: 3"))
    with pytest.raises(UserError, match=r"config.yaml has format 3.*upgrade fl-debias"):
        Predictor("table")
