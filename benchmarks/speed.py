"""A round of the DBE paper's recipe beside a plain PyTorch loop, and where its time goes.

python benchmarks/speed.py round data.path=FASHION [partition.file=SPLIT] [KEY=VALUE]...
python benchmarks/speed.py target data.path=FASHION [partition.file=SPLIT]   # the time to 85%
"""

import statistics
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from plain_loop import round_times
from product import absolute, echo, run

from fl_debias.folders.run import RunFolder
from fl_debias.launch.resources import Resources
from fl_debias.preflight import survey

TARGET = 0.85


def has_reached_target(folder: RunFolder) -> bool:
    return any(row.get("personalized_accuracy", 0) >= TARGET for row in folder.metrics())


def one_round(scratch: Path, settings: list[str]) -> None:
    product = run(scratch / "paper", "dbe-paper-fashion-mnist", "rounds=2", *settings)
    config = product.folder.config()
    resources, whole = Resources.plan(config), product.median("seconds")
    compute, evaluation, serialisation = (
        product.median(f"{part}_seconds") / resources.workers
        for part in ("training", "evaluation", "serialisation")
    )
    serialisation += product.median("server_serialisation_seconds")
    outside = whole - compute - evaluation
    empty = statistics.median(echo(product, resources)["seconds"])
    print(
        f"{resources}\na round: {whole:.2f} s = compute {compute:.2f} + evaluation {evaluation:.2f}"
        f" + serialisation {serialisation:.2f} + waiting {outside - serialisation:.2f}\n"
        f"outside compute and evaluation: {outside:.2f} s, {outside / empty:.2f} times an empty "
        f"exchange of the same weights ({empty:.2f} s)",
        flush=True,
    )

    torch.set_num_threads(len(psutil.Process().cpu_affinity() or [0]))
    plain = next(round_times(survey(config)))
    print(f"the plain loop's round: {plain:.2f} s, {plain / whole:.2f} times ours")


def to_target(scratch: Path, settings: list[str]) -> None:
    quick = run(scratch, "fashion-mnist", *settings, until=has_reached_target)
    verdict = "reaches" if has_reached_target(quick.folder) else "ends below"
    print(f"`fashion-mnist` {verdict} {TARGET:.0%} after {quick.seconds:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        part = {"round": one_round, "target": to_target}[sys.argv[1]]
        part(Path(temporary), absolute(sys.argv[2:]))
