"""The manual's examples run, and its list of settings is the code's."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fl_debias import load_model
from fl_debias.base.errors import UserError
from fl_debias.config.reference import reference
from fl_debias.debiasing.stages import STAGES, Stage
from fl_debias.tasks.number import NumberTask
from fl_debias.tasks.table import TASKS
from strategies import phases
from tests.support.runs import QUICK, prepare, run, same, weights

DOCS = Path(__file__).parents[1] / "docs"


def write_examples(folder):
    """Save the modules of extending.md, and return the settings of its two commands."""
    page = (DOCS / "extending.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
        (folder / name).write_text(code)
    return [words.split() for words in re.findall(r"^fl-debias run demo (.*)", page, re.MULTILINE)]


@pytest.fixture(autouse=True)
def _restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def test_the_settings_page_is_current():
    assert (DOCS / "settings.md").read_text() == reference()


def test_the_example_algorithm(finished, tmp_path):
    settings, _ = write_examples(tmp_path)
    assert not same(weights(run(tmp_path / "on", *QUICK, *settings)), weights(finished))
    assert same(
        weights(run(tmp_path / "off", *QUICK, *settings, "algorithm.strength=0")), weights(finished)
    )


def test_the_example_model(tmp_path):
    _, settings = write_examples(tmp_path)
    folder = run(tmp_path / "run", *(word for word in QUICK if "width" not in word), *settings)
    whole, pruned = (
        load_model(folder.path, stage, trust=["my_model:small_net"])
        for stage in ("global", "pruned")
    )
    assert pruned.head.in_features < whole.head.in_features == 64


def test_the_manual_is_short_and_its_links_lead_somewhere():
    pages = [DOCS.parent / "README.md", *DOCS.glob("*.md")]
    assert sum(len(p.read_text().split()) for p in pages if p.name != "settings.md") <= 13_000
    for page in (*pages, DOCS.parent / "CHANGELOG.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def rows(labels):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 3))
    np.savez("rows.npz", x=x, y=labels(x, rng), bias=(x[:, 0] + x[:, 1] > 0).astype(int))
    return "data.path=rows.npz", "rounds=2", "analysis=false", "bise.steps=2", "bise.baselines=[]"


@pytest.mark.parametrize("privacy", [[], ["privacy.epsilon=8", "privacy.steps=4"]])
def test_the_example_phase(tmp_path, monkeypatch, privacy):
    write_examples(tmp_path)
    monkeypatch.setattr(phases, "__path__", [*phases.__path__, str(tmp_path)])
    (line,) = re.findall(r"`(Stage\(.*?\))`", (DOCS / "extending.md").read_text())
    monkeypatch.setitem(STAGES, "even", stage := eval(line, {"Stage": Stage}))
    settings = *rows(lambda x, rng: (x[:, 0] > 0.7).astype(int)), "bise.finetune.enabled=false"
    folder = run(tmp_path / "run", *settings, *privacy, preset=None)
    assert "evened" in folder.report_file.read_text()
    counts = (weights(folder)["head.bias"] - weights(folder, "even")["head.bias"]).exp()
    assert counts[0] / counts[1] == pytest.approx(3.1, rel=0.5 if privacy else 0.1)
    assert torch.allclose(counts, counts.round(), atol=2e-3) != bool(privacy)

    monkeypatch.setitem(STAGES, "even", replace(stage, releases=None))
    if privacy:
        with pytest.raises(UserError, match="even"):
            prepare(tmp_path / "refused", *settings, *privacy, preset=None)


class UpperQuantile(NumberTask):
    def losses(self, outputs, labels):
        errors = labels[:, None] - outputs
        return torch.maximum(0.9 * errors, -0.1 * errors)


def test_a_new_kind_of_target_is_a_class_and_a_line(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "upper", UpperQuantile)
    settings = rows(lambda x, rng: 50 + 4 * x[:, 0] + rng.normal(0, 3, len(x)))
    short = "rounds=6", "data.task=upper", "bise.finetune.steps=2"
    folder = run(tmp_path / "run", *settings, *short, preset=None)
    stages = folder.summary()["stages"]
    assert list(stages) == ["global", "pruned", "finetuned"]
    assert stages["global"]["mean_error"] == pytest.approx(1.28 * 3, abs=1)
