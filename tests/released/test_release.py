"""What the first release stored, and what was written against it, still works."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.released import script

HERE = Path(__file__).parent


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the fixtures, with the plug-in on the import path."""
    folder = shutil.copytree(HERE / "format-1", tmp_path / "stored")
    for path in folder.glob("*/config.yaml"):
        path.write_text(path.read_text().replace("/FIXTURES", str(folder)))
    monkeypatch.setattr(sys, "path", [str(HERE), *sys.path])
    return folder


def test_a_program_of_that_release_gives_the_same_numbers(stored):
    found, expected = script.main(stored), json.loads((stored / "expected.json").read_text())
    assert found.keys() == expected.keys()
    for key, numbers in expected.items():
        assert found[key] == pytest.approx(numbers, abs=1e-5), key
