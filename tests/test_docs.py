"""The manual's examples run, and its list of settings is the code's."""

import re
import sys
from pathlib import Path

import pytest

from fl_debias import load_model
from fl_debias.config.reference import reference
from tests.support.runs import QUICK, run, same, weights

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
    assert (
        load_model(folder.path).head.in_features
        < load_model(folder.path, "global").head.in_features
        == 64
    )
