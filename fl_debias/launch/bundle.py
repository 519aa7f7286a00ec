"""Lay out the Flower app from the installed packages: a wheel has no pyproject.toml."""

import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from fl_debias.launch.superlink import write_toml

PACKAGES = ("bise_pruning", "fl_debias", "strategies", "clients")
_PROJECT = """\
[project]
name = "fl-debias"
version = "{version}"
description = "Federated learning with DBE and BISE"
dependencies = []

[tool.flwr.app]
publisher = "fl-debias"

[tool.flwr.app.components]
serverapp = "strategies.app:app"
clientapp = "clients.app:app"

[tool.flwr.app.config]
resume = ""
workers = ""
"""


def package_folder(package: str) -> Path:
    spec = find_spec(package)
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent


def run_command(scratch: Path, run: Path, workers: int = 0) -> list[str]:
    """The `flwr run` that continues a run folder."""
    config = write_toml(scratch / "run.toml", {"resume": run, "workers": workers})
    return ["flwr", "run", str(lay_out_app(scratch / "app")), "--run-config", str(config)]


def lay_out_app(folder: Path) -> Path:
    for package in PACKAGES:
        shutil.copytree(
            package_folder(package), folder / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    (folder / "pyproject.toml").write_text(_PROJECT.format(version=version("fl-debias")))
    return folder
