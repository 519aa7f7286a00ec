"""How whole runs grow with the data and the clients.

python benchmarks/scale.py rows     # a table of 20,000 rows, then of 200,000
python benchmarks/scale.py images   # 9.4 GB of decoded images, under a watch on memory
python benchmarks/scale.py clients data.path=FASHION [clients=N]   # 20, 1,000 and 10,000 clients
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from product import absolute, run

from fl_debias.config.layers import read_overrides
from fl_debias.launch.resources import Resources

# Cuts an image down at once, so that the run's time goes to reading, not arithmetic.
POOLING_MODEL = """
from torch import nn
def net(shape, classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, classes))
"""


def unreclaimable(process: psutil.Process) -> int:
    use = process.memory_info()
    return use.rss - use.shared


def proportional(process: psutil.Process) -> int:
    """All that it has in memory, with each shared page divided among its users."""
    return process.memory_full_info().pss


def rows(scratch: Path) -> None:
    rng, seconds = np.random.default_rng(0), []
    for size in (20_000, 200_000):
        label = rng.integers(2, size=size)
        bias = np.where(rng.random(size) < 0.9, label, 1 - label)
        table = np.column_stack([label, bias, rng.normal((label + bias)[:, None], 3, (size, 10))])
        (folder := scratch / str(size)).mkdir()
        header = ",".join(["label", "bias", *"abcdefghij"])
        np.savetxt(folder / "t.csv", table, "%.5g", ",", header=header, comments="")
        seconds.append(run(folder, "data.path=t.csv", "data.bias=bias").seconds)
        print(f"{size:,} rows: {seconds[-1]:.0f} s")
    print(f"ratio: {seconds[1] / seconds[0]:.1f}")


def images(scratch: Path, count: int = 12_000, side: int = 512) -> None:
    for number in range(count):
        (folder := scratch / "set" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 16), 200 * (number % 2)).save(folder / f"{number}.png")
    (scratch / "pooling.py").write_text(POOLING_MODEL)
    settings = "model.name=pooling:net", "rounds=1", "dbe.enabled=false", "train.batch_size=8"
    outcome = run(
        scratch, "data.path=set", f"data.image_size={side}", *settings, memory=unreclaimable
    )
    seconds, peak = outcome.seconds, outcome.peak_bytes
    decoded = count * side * side * 3
    print(f"{decoded / 1e9:.1f} GB of images: {peak / 1e9:.1f} GB of memory, {seconds:.0f} s")


def clients(scratch: Path) -> None:
    """Round 2 is the first that also scores, and reads private state. There is no warm-up."""
    words = absolute(sys.argv[2:])
    for count in [n] if (n := read_overrides(words).get("clients")) else (20, 1000, 10_000):
        outcome = run(
            scratch / str(count),
            "dbe-paper-fashion-mnist",
            *("partition.kind=iid", "partition.min_size=1", "dbe.mean_regularization=false"),
            *("rounds=3", *words, f"clients={count}"),
            until=lambda folder: folder.rounds_done() >= 2,
            memory=proportional,
        )
        work = outcome.median("training_seconds") + outcome.median("evaluation_seconds")
        whole, workers = outcome.median("seconds"), Resources.plan(outcome.folder.config()).workers
        print(
            f"{count} clients: {outcome.peak_bytes / 1e9:.1f} GB, {whole:.1f} s a round, "
            f"{1000 * (whole - work / workers) / int(count):.1f} ms of overhead a client, "
            f"{outcome.seconds:.0f} s to the end of round 2",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        {"rows": rows, "images": images, "clients": clients}[sys.argv[1]](Path(temporary))
