"""The digit and clothing benchmarks, plain and with planted colours."""

from importlib.metadata import distribution

import numpy as np

from fl_debias.data.benchmarks.idx import read_mnist
from fl_debias.data.benchmarks.planting import plant
from fl_debias.data.dataset import Array, Column, Dataset, Split
from fl_debias.data.inputs.pixels import Pixels
from fl_debias.data.settings import DataSettings

DIGITS = [str(digit) for digit in range(10)]
CLOTHES = "T-shirt,trouser,pullover,dress,coat,sandal,shirt,sneaker,bag,ankle boot".split(",")  # noqa: SIM905
COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (225, 225, 0),
    "magenta": (225, 0, 225),
    "cyan": (0, 255, 255),
    "orange": (255, 128, 0),
    "rose": (255, 0, 128),
    "violet": (128, 0, 255),
    "grey": (128, 128, 128),
}
LEFT_COLOURS = (
    (0.984, 0.313, 0.169),
    (0.991, 0.916, 0.352),
    (0.673, 0.461, 0.580),
    (0.783, 0.832, 0.601),
    (0.088, 0.778, 0.982),
    (0.321, 0.961, 0.446),
    (0.025, 0.236, 0.759),
    (0.555, 0.102, 0.762),
    (0.208, 0.393, 0.019),
    (0.834, 0.202, 0.267),
)
COLOUR_NOISE = 0.005


def mnist(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    images, labels, splits = read_mnist(settings, "MNIST")
    return Dataset(Pixels(images[..., None]), Column(DIGITS, labels), splits=splits)


def fashion_mnist(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    images, labels, splits = read_mnist(settings, "FashionMNIST")
    return Dataset(Pixels(images[..., None]), Column(CLOTHES, labels), splits=splits)


def biased_mnist(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    images, labels, splits = read_mnist(settings, "MNIST")
    ink = (images > 0) * np.uint8(255)
    return _on_colours(ink, labels, plant(labels, splits, settings.rho, rng), splits)


def digits(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    """scikit-learn's 1,797 digits. They are few, so each test digit comes in all ten colours."""
    # Its file is read here, since importing scikit-learn would cost each process over a second.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    source = np.loadtxt(str(file), delimiter=",")
    order = rng.permutation(len(source))
    test, train = np.split(order, [max(1, round(len(order) * settings.test))])
    rows = np.concatenate([train, test.repeat(len(COLOURS))])
    labels = source[rows, -1].astype(np.int64)
    splits = np.where(np.arange(len(rows)) < len(train), Split.TRAIN, Split.TEST)
    colours = plant(labels, splits, settings.rho, rng)
    colours[len(train) :] = np.tile(np.arange(len(COLOURS)), len(test))
    ink = (source[rows, :-1].reshape(-1, 8, 8) * 255 / 16).round().astype(np.uint8)
    return _on_colours(ink, labels, colours, splits)


def multicolor_mnist(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    grey, labels, splits = read_mnist(settings, "MNIST")
    images = np.empty((*grey.shape, 3), np.uint8)
    middle, left_colours = grey.shape[2] // 2, np.array(LEFT_COLOURS)
    halves = {
        "left": (slice(None, middle), settings.rho, left_colours),
        "right": (slice(middle, None), settings.second_rho, 1 - left_colours),
    }
    biases = {}
    for name, (columns, rho, palette) in halves.items():
        values = plant(labels, splits, rho, rng)
        colours = (palette[values] + rng.normal(0, COLOUR_NOISE, (len(labels), 3))).clip(0, 1)
        tint = (255 * colours).astype(np.uint16)[:, None, None]
        images[:, :, columns] = np.minimum(grey[:, :, columns, None] + tint, 255)
        biases[name] = Column([f"{name} {digit}" for digit in DIGITS], values)
    return Dataset(Pixels(images), Column(DIGITS, labels), biases, splits)


def _on_colours(ink: Array, labels: Array, colours: Array, splits: Array) -> Dataset:
    """White ink on a coloured background."""
    images = np.empty((*ink.shape, 3), np.uint8)
    for code, background in enumerate(COLOURS.values()):
        shades = np.linspace(background, (255, 255, 255), 256).round().astype(np.uint8)
        images[colours == code] = shades.take(ink[colours == code], axis=0)
    biases = {"colour": Column(list(COLOURS), colours)}
    return Dataset(Pixels(images), Column(DIGITS, labels), biases, splits)
