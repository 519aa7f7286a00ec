"""Images at a model's size, decoded once into a file on disk, or as they are needed."""

import hashlib
import math
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fl_debias.base.errors import UserError
from fl_debias.data.copies import private_copies_in
from fl_debias.data.dataset import Array
from fl_debias.data.images.files import in_parallel, stamps_of
from fl_debias.data.images.ordinary import FORMATS, over_white
from fl_debias.data.images.scan import require_size
from fl_debias.data.inputs.pixels import ImageArray, Pixels

MAX_CACHE_BYTES = 8 << 30


class UnreadableImage(UserError):
    def __init__(self, name: object, cause: object) -> None:
        super().__init__(f"Cannot read the image {name}: {cause}.")


@dataclass(frozen=True)
class _OnDemand:
    one: Callable[[int], Array]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, rows: Array) -> Array:
        images = list(in_parallel(self.one, rows.tolist()))
        return np.array(images, self.dtype).reshape(len(rows), *self.shape[1:])


def decoded(
    one: Callable[[int], Array], shape: tuple[int, ...], dtype: type, key: bytes, cache: Path | None
) -> ImageArray:
    """`one` decodes a row, and `key` changes with what it gives."""
    images = _OnDemand(one, shape, np.dtype(dtype))
    if cache is None:
        return images
    try:
        folder = private_copies_in(cache)
    except (OSError, UserError):
        return images
    path = folder / f"{hashlib.sha256(repr(shape).encode() + key).hexdigest()[:32]}.npy"
    if not path.exists():
        needed = math.prod(shape) * images.dtype.itemsize
        if needed > min(MAX_CACHE_BYTES, shutil.disk_usage(folder).free // 2):
            return images
        partial = path.with_suffix(f".{os.getpid()}.partial")
        try:
            partial.touch(0o600)
            write_images(images, np.arange(shape[0]), partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return np.load(path, mmap_mode="r")


def write_images(images: ImageArray, rows: Array, path: Path) -> None:
    """A piece at a time: a mapped file would count as memory until it is closed."""
    shape = len(rows), *images.shape[1:]
    with path.open("wb") as file:
        header = {"descr": images.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(rows), 256):
            file.write(images[rows[start : start + 256]].tobytes())


def eight_bit_files(
    paths: Sequence[Path], size: int, cache: Path | None, ends: Sequence[float] = ()
) -> Pixels:
    """As the benchmarks are read, and all files without the rule `full_depth`."""
    key, shape = f"{stamps_of(paths)} {ends}".encode(), (len(paths), size, size, 3)
    return Pixels(decoded(lambda row: decode(paths[row], size, ends), shape, np.uint8, key, cache))


def decode(path: Path, size: int, ends: Sequence[float] = ()) -> Array:
    """uint8 [size, size, 3], upright, with transparency laid over white."""
    try:
        with Image.open(path, formats=FORMATS) as file:
            require_size(1, file.height, file.width)
            file.draft(None, (2 * size, 2 * size))
            image = ImageOps.exif_transpose(file)
        if (is_deep := image.mode.startswith(("I", "F"))) or (ends and ends[1] < 255):
            values = np.asarray(image if is_deep else image.convert("RGB"), np.float64)
            black, white = ends or (0, 255 if image.mode == "F" else 65535)
            if not black <= values.min() <= values.max() <= white:
                raise ValueError(f"its values lie outside the range {black:g} to {white:g}")
            image = Image.fromarray(
                ((values - black) / ((white - black) / 255)).round().astype("u1")
            )
        image = over_white(image).convert("RGB")
        return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableImage(path, error) from error
