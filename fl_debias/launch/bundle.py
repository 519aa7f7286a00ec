"""Lay out the Flower app from the installed packages: a wheel has no pyproject.toml."""

import hashlib
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from fl_debias.launch.superlink import write_toml

PACKAGES = ("bise_pruning", "fl_debias", "strategies", "clients")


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


def installed_files() -> dict[str, Path]:
    """By their names in a bundle."""
    return {
        path.relative_to(folder.parent).as_posix(): path
        for folder in map(package_folder, PACKAGES)
        for path in sorted(folder.rglob("*"))
        if path.suffix in (".py", ".yaml")
    }


def installed_version() -> str:
    """It differs wherever the code does, as between two checkouts of one release."""
    code = b"".join(path.read_bytes() for path in installed_files().values())
    return f"{version('fl-debias')}+{hashlib.sha256(code).hexdigest()[:8]}"


def package_folder(package: str) -> Path:
    spec = find_spec(package)
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent
