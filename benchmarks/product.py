"""Run `fl-debias run` as a user does, and watch it from outside."""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from fl_debias.folders.run import RunFolder


@dataclass(frozen=True)
class Outcome:
    folder: RunFolder
    seconds: float
    peak_bytes: int  # of all its processes together

    def median(self, key: str) -> float:
        """Over the training rounds but the first, which has no evaluation."""
        rows = [row for row in self.folder.metrics() if row["phase"] == "train"]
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
    command = [sys.executable, "-m", "fl_debias", "run", *settings, "analysis=false", "--out=run"]
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None and not until(out):
        with contextlib.suppress(psutil.Error):
            members = (process, *process.children(recursive=True)) if memory else ()
            peak = max(peak, sum(map(memory, members)) if memory else 0)
        time.sleep(1 if memory else 0.2)
    seconds = time.perf_counter() - started
    if process.poll() is None:
        process.terminate()
        process.wait()
    elif out.summary()["status"] != "completed":
        sys.exit("The run failed.")
    return Outcome(out, seconds, peak)


def absolute(words: list[str]) -> list[str]:
    """KEY=VALUE words whose paths hold in any folder."""
    pairs = (word.partition("=") for word in words)
    return [
        f"{k}={Path(v).resolve() if k.endswith(('.path', '.file')) else v}" for k, _, v in pairs
    ]
