"""Lay out the Flower app from the installed packages: a wheel has no pyproject.toml."""

import shutil
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from fl_debias.launch.superlink import write_toml


@dataclass(frozen=True)
class App:
    packages: tuple[str, ...]
    server: str
    client: str
    worker: str = ""  # the module that a Ray worker imports as it starts

    def run_command(
        self, scratch: Path, run: Path, workers: int = 0, next_file: Path | None = None
    ) -> list[str]:
        """The `flwr run` that continues a run folder, and then each that `next_file` names."""
        values = {"resume": str(run), "workers": workers, "next": str(next_file or "")}
        config = write_toml(scratch / "run.toml", values)
        return ["flwr", "run", str(self.lay_out(scratch / "app")), "--run-config", str(config)]

    def lay_out(self, folder: Path) -> Path:
        for package in self.packages:
            caches = shutil.ignore_patterns("__pycache__")
            shutil.copytree(package_folder(package), folder / package, ignore=caches)
        app = {
            "publisher": "fl-debias",
            "components": {"serverapp": self.server, "clientapp": self.client},
            "config": {"resume": "", "workers": 0, "next": ""},
        }
        project = {"name": "fl-debias", "version": version("fl-debias"), "dependencies": []}
        write_toml(folder / "pyproject.toml", {"project": project, "tool": {"flwr": {"app": app}}})
        return folder


def package_folder(package: str) -> Path:
    spec = find_spec(package)
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent
