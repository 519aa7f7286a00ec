"""How whole runs grow with the data.

python benchmarks/scale.py rows     # a table of 20,000 rows, then of 200,000
python benchmarks/scale.py images   # 9.4 GB of decoded images, under a watch on memory
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from fl_debias.rundir import RunFolder

# Cuts an image down at once, so that the run's time goes to reading, not arithmetic.
POOLING_MODEL = """
from torch import nn
def net(shape, classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, classes))
"""


def run(folder: Path, *settings: str) -> tuple[float, int]:
    """Seconds, and the peak of all the processes' memory that the system cannot reclaim."""
    started, peak = time.perf_counter(), 0
    command = [
        sys.executable,
        "-m",
        "fl_debias",
        "run",
        *settings,
        "analysis=false",
        "--out",
        "run",
    ]
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            uses = [member.memory_info() for member in (process, *process.children(recursive=True))]
            peak = max(peak, sum(use.rss - use.shared for use in uses))
        time.sleep(0.5)
    assert RunFolder(folder / "run").summary()["status"] == "completed"
    return time.perf_counter() - started, peak


def rows(scratch: Path) -> None:
    rng, seconds = np.random.default_rng(0), []
    for size in (20_000, 200_000):
        label = rng.integers(2, size=size)
        bias = np.where(rng.random(size) < 0.9, label, 1 - label)
        table = np.column_stack([label, bias, rng.normal((label + bias)[:, None], 3, (size, 10))])
        (folder := scratch / str(size)).mkdir()
        header = ",".join(["label", "bias", *"abcdefghij"])
        np.savetxt(folder / "t.csv", table, "%.5g", ",", header=header, comments="")
        seconds.append(run(folder, "data.path=t.csv", "data.bias=bias")[0])
        print(f"{size:,} rows: {seconds[-1]:.0f} s")
    print(f"ratio: {seconds[1] / seconds[0]:.1f}")


def images(scratch: Path, count: int = 12_000, side: int = 512) -> None:
    for number in range(count):
        (folder := scratch / "set" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 16), 200 * (number % 2)).save(folder / f"{number}.png")
    (scratch / "pooling.py").write_text(POOLING_MODEL)
    settings = "model.name=pooling:net", "rounds=1", "dbe.enabled=false", "train.batch_size=8"
    seconds, peak = run(scratch, "data.path=set", f"data.image_size={side}", *settings)
    decoded = count * side * side * 3
    print(f"{decoded / 1e9:.1f} GB of images: {peak / 1e9:.1f} GB of memory, {seconds:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        {"rows": rows, "images": images}[sys.argv[1]](Path(temporary))
