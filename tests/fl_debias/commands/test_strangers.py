"""A run folder may come from anybody."""

import json
import shutil
import stat
import sys
from pathlib import Path

import pytest
import yaml

import fl_debias
from fl_debias import UserError, cli

CODE = """
import pathlib
from fl_debias import Algorithm
from torch import nn
pathlib.Path("it-ran").touch()
class Plain(Algorithm): ...
def model(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0] * shape[1] * shape[2], classes))
"""


def command(*words):
    cli.app([*map(str, words)], standalone_mode=False)


@pytest.fixture
def folder(finished, monkeypatch):
    Path("strange.py").write_text(CODE)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield Path(shutil.copytree(finished.path, "run"))
    sys.modules.pop("strange", None)


def change(path, key, value):
    *sections, leaf = key.split(".")
    place = whole = yaml.safe_load(path.read_text()) if path.suffix == ".yaml" else None
    place = whole = whole or json.loads(path.read_text())
    for name in sections:
        place = place.setdefault(name, {})
    place[leaf] = value
    path.write_text(json.dumps(whole))


@pytest.mark.parametrize(
    "key",
    ["model.name", "algorithm.name", "data.name", "train.augment", "state.bise.finetune.augment"],
)
@pytest.mark.parametrize("words", [("resume", "rounds=4"), ("prune",)])
def test_code_in_its_settings_is_not_imported(folder, key, words):
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    del settings["bise"]["finetune"]["augment"]
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    change(folder / "config.yaml", key, "strange:Plain")
    with pytest.raises(UserError, match="add --trust strange:Plain"):
        command(words[0], folder, *words[1:], "--trust", "other:name")
    assert not Path("it-ran").exists()


def test_only_the_code_that_a_command_needs_must_be_named(folder):
    change(folder / "config.yaml", "algorithm.name", "strange:Plain")
    fl_debias.load_model(folder)
    with pytest.raises(UserError, match="--trust"):
        command("report", folder)
    change(folder / "models/global.json", "model.name", "strange:model")
    for words in ("export",), ("predict", "x.png"), ("evaluate", "data.path=x"):
        with pytest.raises(UserError, match=r"trust=\['strange:model'\]"):
            command(words[0], folder, *words[1:], "--stage", "global")
    assert not Path("it-ran").exists()
    command("report", folder, "--trust", "strange:Plain")
    assert Path("it-ran").exists()


def test_a_run_trusts_what_its_caller_named(folder):
    settings = {"rounds": 1, "engine": "inline", "bise.enabled": False, "analysis": False}
    run = fl_debias.run("demo", model="strange:model", settings=settings, progress=False)
    assert stat.S_IMODE(run.path.stat().st_mode) == 0o700
    assert run.resume({"rounds": 2}, progress=False).model().head.out_features == 10
    assert fl_debias.load_model(run, model="strange:model").head.out_features == 10
    with pytest.raises(UserError, match="name it again"):
        fl_debias.load_model(run)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("schema.encoding.shape", [3, 10**6, 10**6], "more than the limit"),
        ("schema.encoding.deviation", [0], "damaged, in deviation"),
        ("schema.encoding.mean", [float("nan")], "damaged"),
        ("schema.labels", ["a", "b"], "size mismatch"),
        ("schema.target.kind", "wishes", "wishes"),
        ("plan", {"nowhere": {"out": [0]}}, "damaged"),
        ("decision", {"scale": [1, 2], "shift": [0]}, "damaged"),
        ("model.width", "wide", "damaged, in model.width"),
        ("format", 3, "has format 3"),
    ],
)
def test_a_damaged_model_is_named(folder, key, value, cause):
    change(folder / "models/global.json", key, value)
    with pytest.raises(UserError, match=cause):
        fl_debias.load_model(folder, "global")


@pytest.mark.parametrize("name", ["flower.log", "checkpoints/elsewhere", "exports"])
def test_nothing_is_written_through_a_link(folder, name):
    (home := Path("home").resolve()).mkdir()
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(home / "profile" if "." in name else home)
    for words in ("resume", folder, "rounds=4"), ("export", folder):
        with pytest.raises(UserError, match="leads out of the run folder"):
            command(*words)
    assert list(home.iterdir()) == []
