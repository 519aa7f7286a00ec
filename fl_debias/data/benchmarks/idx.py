"""MNIST and Fashion-MNIST, from their four IDX files."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.benchmarks.download import download
from fl_debias.data.dataset import Array, Split
from fl_debias.data.settings import DataSettings

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
MAX_BYTES = 1 << 30


def read_mnist(settings: DataSettings, family: str) -> tuple[Array, Array, Array]:
    """Images, labels and splits, training rows first. `family` is torchvision's class name."""
    folder = settings.path or settings.cache
    if settings.path is None and not all(_find(folder / family, name) for name in FILES):
        download(family, folder, f"the four IDX files ({', '.join(FILES)})")
    paths = []
    for name in FILES:
        path = _find(folder / family, name) or _find(folder, name)
        if path is None:
            raise UserError(
                f"{name} is not in {folder}. Put the four IDX files of {family} there, "
                f"gzipped or not ({', '.join(FILES)}), or set data.path to their folder."
            )
        paths.append(path)
    arrays = [read_idx(path, dims) for path, dims in zip(paths, (3, 1, 3, 1), strict=True)]
    for at in (0, 2):
        images, labels = arrays[at : at + 2]
        if len(images) != len(labels):
            raise UserError(
                f"{paths[at]} has {len(images)} images, but {paths[at + 1].name} has "
                f"{len(labels)} labels."
            )
        if labels.max(initial=0) > 9:
            raise UserError(f"{paths[at + 1]} has the label {labels.max()}; {family} has 0 to 9.")
    if arrays[0].shape[1:] != arrays[2].shape[1:]:
        raise UserError(f"The training and test images in {folder} differ in size.")
    splits = np.repeat([Split.TRAIN, Split.TEST], [len(arrays[1]), len(arrays[3])])
    return np.concatenate(arrays[::2]), np.concatenate(arrays[1::2]).astype(np.int64), splits


def read_idx(path: Path, dims: int) -> Array:
    try:
        with path.open("rb") as file:
            # Browsers unzip a download and keep its name, so the content decides.
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            content = (gzip.open(file) if zipped else file).read(MAX_BYTES + 1)  # noqa: SIM115
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged: {error}") from error
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} holds more than the limit of {MAX_BYTES >> 30} GiB.")
    start = 4 + 4 * dims
    if content[:4] != bytes([0, 0, 8, dims]) or len(content) < start:
        raise UserError(f"{path} is not an IDX file of {'images' if dims == 3 else 'labels'}.")
    shape = np.frombuffer(content, ">u4", dims, offset=4).tolist()
    if len(content) - start != math.prod(shape):
        raise UserError(f"{path} is damaged: its size does not match its header's {shape}.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def _find(folder: Path, name: str) -> Path | None:
    """Also under the names that mirrors and unzippers give, and in torchvision's raw/."""
    pattern = re.compile(name.replace("-idx", "[-.]idx") + r"(\.gz)?", re.IGNORECASE)
    for place in (folder, folder / "raw", folder / name):
        for path in sorted(place.iterdir()) if place.is_dir() else ():
            if pattern.fullmatch(path.name) and path.is_file():
                return path
    return None
