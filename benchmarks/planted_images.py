"""Write real images with a planted shortcut, and the CSV that lists them.

python benchmarks/planted_images.py FASHION_MNIST_FOLDER OUT [--rows N]

Five kinds of clothing stand on five tints. 95% of the training images have their kind's own tint.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image

from fl_debias.data.benchmarks.idx import read_mnist
from fl_debias.data.benchmarks.mnist import CLOTHES, COLOURS
from fl_debias.data.benchmarks.planting import plant
from fl_debias.data.dataset import Split
from fl_debias.data.settings import DataSettings

KINDS = [0, 1, 4, 7, 8]


def write(source: Path, out: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    images, labels, splits = read_mnist(DataSettings(path=source), "FashionMNIST")
    chosen = rng.permutation(np.flatnonzero(np.isin(labels, KINDS)))[:rows]
    kinds, splits = np.searchsorted(KINDS, labels[chosen]), splits[chosen]
    tints = plant(kinds, splits, 0.95, rng)
    (out / "images").mkdir(parents=True)
    with (out / "list.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "kind", "tint", "split"])
        for row, tint, split in zip(chosen, tints, splits, strict=True):
            name, colour = list(COLOURS.items())[tint]
            pixels = np.maximum(images[row][..., None], np.array(colour, np.uint8) // 2)
            Image.fromarray(pixels).save(out / f"images/{row}.png")
            writer.writerow(
                [f"images/{row}.png", CLOTHES[labels[row]], name, Split(split).name.lower()]
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=int, default=4000)
    arguments = parser.parse_args()
    write(arguments.source, arguments.out, arguments.rows)
