"""What the first release stored, and what was written against it, still works."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from fl_debias import Predictor, cli, load_model
from fl_debias.config.layers import flatten
from fl_debias.config.model import Config
from fl_debias.config.resolve import keys_of, resolve, to_flat
from fl_debias.folders.checkpoints import Checkpoints
from fl_debias.folders.deployment import CoordinatorFolder, SiteFolder
from fl_debias.folders.run import RunFolder
from fl_debias.migration.settings import REMOVED, upgraded
from tests.released import script
from tests.support.grid import LocalGrid
from tests.support.runs import prepare, same, weights

HERE = Path(__file__).parent


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the fixtures, with the plug-in on the import path."""
    folder = shutil.copytree(HERE / "975df7b", tmp_path / "stored")
    for path in folder.glob("*/config.yaml"):
        path.write_text(path.read_text().replace("/FIXTURES", str(folder)))
    monkeypatch.setattr(sys, "path", [str(HERE), *sys.path])
    return folder


def test_a_program_of_that_release_gives_the_same_numbers(stored):
    found, expected = script.main(stored), json.loads((stored / "expected.json").read_text())
    assert found.keys() == expected.keys()
    for key, numbers in expected.items():
        assert found[key] == pytest.approx(numbers, abs=1e-5), key


def command(*words):
    cli.app([*map(str, words)], standalone_mode=False)


def test_the_finished_run_is_reported_exported_pruned_again_and_extended(stored):
    folder = RunFolder.open(stored / "finished")
    before = weights(folder, "finetuned")
    command("report", folder.path)
    assert "fine-tuned" in folder.report_file.read_text()
    command("export", folder.path, "--client", "north", "--out", "north.pt2")
    row = {"weight": 80.0, "visits": 2.0, "ward": "ear"}
    columns = {"weight": torch.tensor([80.0]).double(), "visits": torch.tensor([2.0]).double()}
    found = torch.export.load("north.pt2").module()(columns | {"ward": torch.tensor([0])})
    expected = Predictor(folder.path, client="north").predict([row]).probabilities
    assert found["probabilities"].detach().numpy() == pytest.approx(expected)

    trained = weights(folder)
    command("prune", folder.path, "engine=inline", "bise.steps=8")
    assert same(weights(folder), trained)
    command("resume", folder.path, "rounds=6")
    assert (folder.summary()["status"], folder.rounds_done()) == ("completed", 6)
    assert not same(weights(folder), trained)
    assert same(load_model(folder.path / "earlier" / "1").state_dict(), before)


@pytest.mark.parametrize("name", ["in-training", "in-search", "after-central-search"])
def test_a_stopped_run_resumes_to_the_end(stored, name):
    folder, whole = RunFolder.open(stored / f"stopped-{name}"), RunFolder.open(stored / "finished")
    done = folder.metrics()
    command("resume", folder.path, "engine=inline")
    assert list(folder.summary()["stages"]) == ["global", "pruned", "finetuned"]
    assert all(
        now["loss"] == row["loss"] for now, row in zip(folder.metrics()[1:], done[1:], strict=False)
    )
    for stage in ("global",) if "central" in name else ("global", "pruned", "finetuned"):
        torch.testing.assert_close(weights(folder, stage), weights(whole, stage), atol=1e-5, rtol=0)


def test_its_plug_in_still_gets_each_update_and_trains_the_same_weights(stored):
    released = RunFolder.open(stored / "with-plug-in")
    folder = LocalGrid(2).finish(prepare(Path("run"), preset=str(released.config_file)))
    now, then = (Checkpoints(f.checkpoints / "train").latest().state for f in (folder, released))
    assert then["plugins/median/sizes"].shape == (3,)
    torch.testing.assert_close(now, then, atol=1e-5, rtol=0)


def test_its_deployment_folders_open_and_take_another_site(stored):
    site = SiteFolder(stored / "federation/sites/north")
    assert (site.address(), site.node().name) == ("localhost:18443", "north")
    coordinator = CoordinatorFolder.open(stored / "federation/coordinator")
    registered = coordinator.sites()
    assert (sorted(registered), coordinator.port("control_port")) == (["St Mary's", "north"], 18444)
    coordinator.authority.unlink()  # its key is not among the fixtures
    command("deploy", "localhost:18443", "east", "--out", stored / "federation")
    assert coordinator.sites().items() > registered.items()


FIRST, SECOND = (json.loads(path.read_text()) for path in sorted(HERE.glob("*/configs.json"))[::-1])
GONE = {*REMOVED, "format", "data.rules"}


def test_each_setting_added_since_has_a_value_that_keeps_the_old_recipe():
    assert set(keys_of(Config)) - GONE == {*FIRST["keys"], *upgraded({})[1]} - GONE


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=["first", "second"])
def test_an_old_config_means_the_old_recipe(release):
    for preset, text in release["presets"].items():
        (folder := Path(preset)).mkdir()
        (folder / "config.yaml").write_text(text)
        stored = dict(flatten(yaml.safe_load(text)))
        old = {key: value for key, value in stored.items() if key not in (*GONE, "goal")}
        added = upgraded(stored)[1]
        for config in resolve(f"{preset}/config.yaml", {}), RunFolder.open(folder).config():
            now = {key: value for key, value in to_flat(config).items() if key not in GONE}
            assert now == old | {key: added[key] for key in now.keys() - old.keys()}, preset
