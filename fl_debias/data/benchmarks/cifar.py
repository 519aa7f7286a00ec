"""CIFAR-10 and CIFAR-100, from the official binary or Python files, or from class folders."""

import pickletools
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.benchmarks.download import download
from fl_debias.data.dataset import Array, Column, Dataset, Split
from fl_debias.data.images.folders import class_folders
from fl_debias.data.inputs.pixels import Pixels
from fl_debias.data.settings import DataSettings

CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905
_BATCHES = {
    10: [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"],
    100: ["train", "test"],
}
_IMAGE_BYTES = 3 * 32 * 32


def cifar10(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    return read_cifar(settings, 10)


def cifar100(settings: DataSettings, rng: np.random.Generator) -> Dataset:
    return read_cifar(settings, 100)


def read_cifar(settings: DataSettings, classes: int) -> Dataset:
    source = settings.path or settings.cache
    if settings.path is None and not any(source.glob(f"cifar-{classes}-*/")):
        download(f"CIFAR{classes}", source, "its binary or Python version")
    if not source.exists():
        raise UserError(
            f"There is no {source}. Set data.path to CIFAR-{classes}'s folder or archive."
        )
    files = dict(_official_files(source, classes))
    if not files:
        dataset = class_folders(source, 32, settings)
        if (found := len(dataset.labels.names)) != classes:
            raise UserError(f"{source} has {found} class folders; CIFAR-{classes} has {classes}.")
        return dataset

    batches = []
    for name in _BATCHES[classes]:
        try:
            if f"{name}.bin" in files:
                batches.append(_binary_batch(files[f"{name}.bin"], classes))
            else:
                batches.append(_python_batch(files[name], classes))
        except (KeyError, ValueError) as error:
            raise UserError(f"The CIFAR file {name} in {source} is missing or damaged.") from error
    images, labels = (np.concatenate(part) for part in zip(*batches, strict=True))
    if labels.max() >= classes:
        raise UserError(f"{source} has the label {labels.max()}, beyond CIFAR-{classes}'s.")
    splits = np.full(len(labels), Split.TRAIN)
    splits[-len(batches[-1][1]) :] = Split.TEST
    names = CIFAR10_CLASSES if classes == 10 else [str(label) for label in range(classes)]
    images = np.ascontiguousarray(images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    return Dataset(Pixels(images), Column(names, labels.astype(np.int64)), splits=splits)


def _official_files(source: Path, classes: int) -> Iterator[tuple[str, bytes]]:
    wanted = {f"{name}{suffix}" for name in _BATCHES[classes] for suffix in ("", ".bin")}
    if source.is_dir():
        for folder in (source, *source.glob(f"cifar-{classes}-*/")):
            yield from ((n, (folder / n).read_bytes()) for n in wanted if (folder / n).is_file())
        return
    try:
        with tarfile.open(source) as archive:
            for member in archive:
                if Path(member.name).name in wanted and (file := archive.extractfile(member)):
                    yield Path(member.name).name, file.read()
    except (tarfile.TarError, EOFError, OSError) as error:
        raise UserError(f"{source} is not a readable CIFAR archive.") from error


def _binary_batch(content: bytes, classes: int) -> tuple[Array, Array]:
    label_bytes = 1 if classes == 10 else 2  # CIFAR-100 puts the coarse label first
    rows = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _IMAGE_BYTES)
    return rows[:, label_bytes:], rows[:, label_bytes - 1]


def _python_batch(content: bytes, classes: int) -> tuple[Array, Array]:
    """These files are pickles. Their literals are read off, and nothing in them is run."""
    key, wanted = b"", b"labels" if classes == 10 else b"fine_labels"
    pixels, labels = b"", []
    for opcode, value, _ in pickletools.genops(content):
        if isinstance(value, str | bytes | bytearray):
            text = value.encode("latin-1") if isinstance(value, str) else bytes(value)
            pixels = max(pixels, text, key=len)
            # Python 3 wraps bytes in a call when it writes the old protocol.
            key = key if text in (b"latin1", b"_codecs encode") else text
        elif key == wanted and opcode.name in ("INT", "BININT", "BININT1", "BININT2"):
            labels.append(value)
    return np.frombuffer(pixels, np.uint8).reshape(len(labels), _IMAGE_BYTES), np.array(labels)
