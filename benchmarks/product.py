"""Run `fl-debias run` as a user does, and watch it from outside."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from fl_debias.base.storage import Json
from fl_debias.folders.run import RunFolder
from fl_debias.launch.processes import ProcessTree
from fl_debias.launch.resources import Resources
from fl_debias.launch.simulation import start_superlink
from fl_debias.launch.superlink import write_toml


@dataclass(frozen=True)
class Outcome:
    folder: RunFolder
    seconds: float
    peak_bytes: int  # of all its processes together

    def median(self, key: str, phase: str = "train") -> float:
        """Over the rounds but the first, which has no evaluation."""
        rows = [row for row in self.folder.metrics() if row["phase"] == phase]
        return statistics.median(row[key] for row in rows[1:])


def run(
    folder: Path,
    *settings: str,
    until: Callable[[RunFolder], bool] = lambda _: False,
    memory: Callable[[psutil.Process], int] | None = None,
) -> Outcome:
    """In `folder`, to the end or until the condition holds."""
    folder.mkdir(exist_ok=True)
    out, started, peak = RunFolder(folder / "run"), time.perf_counter(), 0
    command = [sys.executable, "-m", "fl_debias", "run", *settings, "--out=run"]
    command += [] if "analysis=true" in settings else ["analysis=false"]
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None and not until(out):
        with contextlib.suppress(psutil.Error):
            members = (process, *process.children(recursive=True)) if memory else ()
            peak = max(peak, sum(map(memory, members)) if memory else 0)
        time.sleep(3 if memory else 0.1)
    seconds = time.perf_counter() - started
    if process.poll() is None:
        process.terminate()
        process.wait()
    elif out.summary()["status"] != "completed":
        sys.exit("The run failed.")
    return Outcome(out, seconds, peak)


def echo(product: Outcome, resources: Resources) -> Json:
    """The times of an empty app, on Flower as it ships, that sends the run's weights about."""
    out, weights = product.folder.path / "echo.json", product.folder.models / "global.safetensors"
    with ProcessTree(product.folder.log_file) as tree:
        start_superlink(tree)
        values = {"nodes": str(resources.nodes), "weights": str(weights), "out": str(out)}
        command = ["flwr", "run", str(Path(__file__).parent / "echo"), "--stream"]
        command += ["--run-config", str(write_toml(tree.scratch / "run.toml", values))]
        stream = tree.start([*command, "--federation-config", resources.federation_config()])
        while stream.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.1)
    return dict(json.loads(out.read_text()))


def absolute(words: list[str]) -> list[str]:
    """KEY=VALUE words whose paths hold in any folder."""
    pairs = (word.partition("=") for word in words)
    return [
        f"{k}={Path(v).resolve() if k.endswith(('.path', '.file')) else v}" for k, _, v in pairs
    ]
