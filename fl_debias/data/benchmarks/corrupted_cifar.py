"""Corrupted-CIFAR10: read from the published folders, or generated from CIFAR-10."""

import re
from pathlib import Path

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.benchmarks.cifar import CIFAR10_CLASSES, read_cifar
from fl_debias.data.benchmarks.corruptions import NAMES, SIZE, Corruptions
from fl_debias.data.benchmarks.planting import plant
from fl_debias.data.dataset import Array, Column, Dataset, Split
from fl_debias.data.images.decoded import decode, eight_bit_files
from fl_debias.data.images.folders import images_in
from fl_debias.data.inputs.pixels import ImageArray, Pixels
from fl_debias.data.settings import DataSettings

_PHOTOGRAPH_SIZE = 128


def corrupted_cifar10(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    source = settings.path or settings.cache
    for root in (source / "cifar10c", source):
        if any(root.glob("*pct")):
            return _published(root, settings)
    return _generated(settings, rng)


def _published(root: Path, settings: DataSettings) -> Dataset:
    level = root / f"{round(100 - 100 * settings.rho, 4):g}pct"
    folders = {
        level / "align": Split.TRAIN,
        level / "conflict": Split.TRAIN,
        level / "valid": Split.VALIDATION,
        root / "test": Split.TEST,
    }
    paths, rows = [], []
    for folder, split in folders.items():
        if not folder.is_dir() and split != Split.VALIDATION:
            levels = ", ".join(sorted(path.name for path in root.glob("*pct")))
            raise UserError(f"There is no {folder} (data.rho={settings.rho}; found: {levels}).")
        for path in images_in(folder):
            if not (match := re.search(r"_([0-9])_([0-9])$", path.stem)):
                raise UserError(f"{path} is not named NUMBER_LABEL_BIAS.png.")
            paths.append(path)
            rows.append((int(match[1]), int(match[2]), split))
    labels, values, splits = np.array(rows).reshape(-1, 3).T
    inputs = eight_bit_files(paths, SIZE, settings.cache)
    return Dataset(
        inputs, Column(CIFAR10_CLASSES, labels), {"corruption": Column(NAMES, values)}, splits
    )


class _Corrupted:
    """Stands in for an image array. A client pays only for the rows it uses, and only once."""

    dtype = np.dtype(np.uint8)

    def __init__(self, clean: ImageArray, values: Array, settings: DataSettings, seed: int) -> None:
        self.clean, self.values, self.severity, self.seed = clean, values, settings.severity, seed
        self.shape = clean.shape
        self.images, self.done = np.empty(clean.shape, np.uint8), np.zeros(len(values), bool)
        photographs = images_in(settings.frost) if settings.frost else []
        if settings.frost and not photographs:
            raise UserError(f"data.frost={settings.frost} holds no images.")
        self.frost = [decode(path, _PHOTOGRAPH_SIZE) for path in photographs]

    def __getitem__(self, rows: Array) -> Array:
        for row in np.unique(rows[~self.done[rows]]):
            corruptions = Corruptions(
                self.severity, self.frost, np.random.default_rng([self.seed, row])
            )
            self.images[row] = corruptions.apply(NAMES[self.values[row]], self.clean[row[None]][0])
        self.done[rows] = True
        return self.images[rows]


def _generated(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    clean = read_cifar(settings, 10)
    assert isinstance(clean.inputs, Pixels)
    assert clean.splits is not None
    values = plant(clean.labels.codes, clean.splits, settings.rho, rng)
    images = _Corrupted(clean.inputs.images, values, settings, int(rng.integers(1 << 62)))
    frost = f"cut from the photographs in {settings.frost}" if settings.frost else "a drawn texture"
    note = f"Corrupted-CIFAR10 is generated at severity {settings.severity}; its frost is {frost}."
    biases = {"corruption": Column(NAMES, values)}
    return Dataset(Pixels(images), clean.labels, biases, clean.splits, notes=[note])
