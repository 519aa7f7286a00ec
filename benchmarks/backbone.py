"""A frozen backbone on an image list with the columns image, label, site and split.

python benchmarks/backbone.py speed LIST.csv [KEY=VALUE ...]   # against a plain batched loop
python benchmarks/backbone.py cut LIST.csv [KEY=VALUE ...]     # 100%, 70% and 50% of its arithmetic
"""

import argparse
import csv
import statistics
import tempfile
import time
from pathlib import Path

import product
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import fl_debias
from bise_pruning.graph.cost import measure_latency
from fl_debias.config.layers import read_overrides
from fl_debias.data.backbones.backbone import Backbone
from fl_debias.folders.run import RunFolder

ROLES = "data.client=site", "data.bias=site"


def speed(images: Path, words: list[str], scratch: Path) -> None:
    settings = f"data.path={images}", f"data.cache={scratch / 'cache'}", *ROLES, *words
    first = product.run(scratch / "first", *settings)
    second = product.run(scratch / "second", *settings, "seed=1")
    backbone = Backbone.of(first.folder.saved("global").schema.encoding)
    with images.open() as file:
        paths = [images.parent / row["image"] for row in csv.DictReader(file)]

    began, network, size = time.perf_counter(), backbone.network(), (backbone.size, backbone.size)
    with torch.inference_mode():
        for at in range(0, len(paths), 32):
            batch = [Image.open(path).convert("RGB").resize(size) for path in paths[at : at + 32]]
            network(torch.stack(list(map(to_tensor, batch))))
    plain = time.perf_counter() - began
    print(f"{len(paths):,} images, plain loop on {torch.get_num_threads()} threads: {plain:.0f} s")
    print(f"first run: {first.seconds:.0f} s, {first.seconds / plain:.2f} times that")
    print(f"second run: {second.seconds:.0f} s")


def cut(images: Path, words: list[str], scratch: Path) -> None:
    """Magnitude cuts each layer as much as BISE, and is mended and given a head alike."""
    settings = read_overrides([*ROLES, "engine=inline", "analysis=false", *words])
    of_search = {key: settings.pop(key) for key in list(settings) if key.startswith("bise.")}
    run = fl_debias.run(data=images, settings=settings, out=scratch / "run", progress=False)
    rows = [("whole", run.summary["stages"]["finetuned"], run.model("global"))]
    for share in (0.3, 0.5):
        more = {"bise.mac_sparsity": share, "bise.baselines": "magnitude"}
        summary = run.prune(more | of_search, progress=False).summary
        print(f"Cut by {share:.0%}, the run chooses the stage '{summary['chosen']}'.", flush=True)
        model = run.model("pruned")  # magnitude's has layers of the same sizes
        rows.append(("BISE", summary["stages"]["pruned"], model))
        rows.append(("magnitude", summary["baselines"]["magnitude"], model))

    side = Backbone.of(RunFolder(run.path).saved("global").schema.encoding).size
    batch = torch.rand(4, 3, side, side)
    # In turns, so that a change in the machine's load falls on all alike.
    turns = [[measure_latency(model, batch, 1) / 4 for _, _, model in rows] for _ in range(9)]
    for (name, scores, _), seconds in zip(rows, zip(*turns, strict=True), strict=True):
        print(
            f"{name:<10} {scores['macs'] / rows[0][1]['macs']:4.0%} of the arithmetic, "
            f"balanced accuracy {scores['balanced_accuracy']:.1%}, "
            f"worst group {scores['worst_group_accuracy']:.1%}, "
            f"{1000 * statistics.median(seconds):.0f} ms an image"
        )


if __name__ == "__main__":
    benchmarks = {"speed": speed, "cut": cut}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("images", type=Path)
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[arguments.what](arguments.images.resolve(), arguments.settings, Path(folder))
