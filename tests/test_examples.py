"""The examples under docs/examples/ run, and differ from plain Flower as the manual says."""

import difflib
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from flwr.app import Context, RecordDict
from safetensors.torch import load_file

import bise_pruning
from tests.support.flower_apps import LocalGrid

DOCS = Path(__file__).parents[1] / "docs"
APP = DOCS / "examples" / "quickstart"
DIFF = re.search(r"```diff\n(.*?)```", (DOCS / "flower-apps.md").read_text(), re.DOTALL)[1]


def variant(folder, edits):
    """A copy of the app, with each (file, old, new) applied at exactly one place."""
    shutil.copytree(APP, folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name, old, new in edits:
        text = (folder / name).read_text()
        assert text.count(old) == 1, old
        (folder / name).write_text(text.replace(old, new))
    return folder


def without_dbe():
    """The manual's diff, backwards."""
    for name, hunks in re.findall(r"^--- (\S+)\n(.*?)(?=^--- |\Z)", DIFF, re.DOTALL | re.MULTILINE):
        for hunk in re.split(r"^@@.*\n", hunks, flags=re.MULTILINE)[1:]:
            lines = hunk.splitlines(keepends=True)
            yield name, *("".join(x[1:] for x in lines if x[0] != sign) for sign in "-+")


@contextmanager
def importing(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.startswith("digits_app")]:
                del sys.modules[name]


def accuracy(folder, **changes):
    config = tomllib.loads((folder / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    config |= {name.replace("_", "-"): value for name, value in changes.items()}
    with importing(folder):
        from digits_app import client_app, server_app

        grid = LocalGrid(client_app.app, server_app.CLIENTS, config)
        server_app.app(grid, Context(1, 1, {}, RecordDict(), config))
    scores = [reply.content["metrics"] for reply in grid.replies[-1]]
    right = sum(score["accuracy"] * score["num-examples"] for score in scores)
    return right / sum(score["num-examples"] for score in scores)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return variant(tmp_path_factory.mktemp("plain") / "app", without_dbe())


def test_every_example_is_one_that_is_run_here():
    scripts = {str(path.relative_to(APP.parent)) for path in APP.parent.rglob("*.py")}
    outside_the_app = {name for name in scripts if not name.startswith("quickstart/digits_app/")}
    scripts = {"quickstart/simulate.py", "quickstart/prune.py"}
    assert outside_the_app == scripts | {"predict_with_onnx.py"}  # that one runs in test_export.py


def test_adding_dbe_changes_at_most_ten_lines(plain):
    changed = 0
    for path in [plain / "pyproject.toml", *plain.rglob("*.py")]:
        assert "dbe" not in path.read_text().lower()
        before = path.read_text().splitlines()
        after = (APP / path.relative_to(plain)).read_text().splitlines()
        changed += sum(line[0] in "+-" for line in difflib.ndiff(before, after))
    assert 0 < changed <= 10


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam"])
def test_dbe_raises_personalised_accuracy(plain, strategy):
    short = {"strategy": strategy, "num_server_rounds": 3, "local_epochs": 1}
    assert accuracy(APP, **short) > accuracy(plain, **short) + 0.03


def test_pruning_the_result_lessens_the_shortcut(capsys):
    accuracy(APP, num_server_rounds=5)
    with importing(APP):
        script = runpy.run_path(str(APP / "prune.py"))
        saved = bise_pruning.load(script["task"].Net(), "pruned.safetensors")
        reloaded = script["task"].test(saved, script["unbiased"])
    before, _, tuned = map(float, re.findall(r"  \S+: ([\d.]+)%", capsys.readouterr().out))
    assert script["result"].sparsity > 0.1
    assert tuned > before + 10
    assert tuned == pytest.approx(100 * reloaded, abs=0.05)


def test_flwr_run_gives_the_in_process_result():
    """simulate.py starts Flower in a ProcessTree, which keeps Ray on loopback."""
    config = "num-server-rounds=2 local-epochs=1"
    command = [sys.executable, APP / "simulate.py", "--run-config", config]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    weights = {name: value.clone() for name, value in load_file("model.safetensors").items()}
    expected = accuracy(APP, num_server_rounds=2, local_epochs=1)
    printed = float(re.search(r"own test data: ([\d.]+)%", done.stdout)[1])
    assert printed == pytest.approx(100 * expected, abs=1)
    torch.testing.assert_close(weights, load_file("model.safetensors"), atol=1e-3, rtol=0)
