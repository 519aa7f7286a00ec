"""Image files of any size and mode, decoded once into a cache on disk, or as they are needed."""

import contextlib
import hashlib
import os
import shutil
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Array, Column, Dataset, Split, natural_order
from fl_debias.data.inputs.pixels import Pixels
from fl_debias.data.partition.splits import parse_split
from fl_debias.data.settings import DataSettings

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MAX_PIXELS = 150_000_000
MAX_CACHE_BYTES = 8 << 30
# Pillow would also try formats that hand the file to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


class UnreadableImage(UserError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"Cannot read the image {path}: {cause}")
        self.path = path


def longer_side(path: Path) -> int | None:
    """None for a broken file, which is reported when it is decoded."""
    with contextlib.suppress(*_ERRORS), Image.open(path, formats=_FORMATS) as file:
        return max(file.size)
    return None


def decode(path: Path, size: int) -> Array:
    """uint8 [size, size, 3], upright, with transparency laid over white."""
    try:
        with Image.open(path, formats=_FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
            file.draft(None, (2 * size, 2 * size))  # lets large JPEGs decode at a fraction
            image = ImageOps.exif_transpose(file)
    except _ERRORS as error:
        raise UnreadableImage(path, error) from error
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


class _OnDemand:
    """Stands in for the array of a set that is too large to cache."""

    def __init__(self, paths: Sequence[Path], size: int) -> None:
        self.paths, self.shape = paths, (len(paths), size, size, 3)

    def __getitem__(self, rows: Array) -> Array:
        return np.stack([decode(self.paths[row], self.shape[1]) for row in rows])


def image_files(paths: Sequence[Path], size: int, cache: Path | None) -> Pixels:
    digest = hashlib.sha256(f"1 {size}".encode())
    for path in paths:
        try:
            status = path.stat()
        except OSError as error:
            raise UnreadableImage(path, error.strerror) from error
        digest.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}\n"))
    if cache is None:
        return Pixels(_OnDemand(paths, size))
    cached = cache / "decoded" / f"{digest.hexdigest()[:32]}.npy"
    if not cached.exists():
        if not _has_room(cached.parent, len(paths) * size * size * 3):
            return Pixels(_OnDemand(paths, size))
        _fill_cache(cached, paths, size)
    return Pixels(np.load(cached, mmap_mode="r"))


def _has_room(folder: Path, needed: int) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return needed <= min(MAX_CACHE_BYTES, shutil.disk_usage(folder).free // 2)


def _fill_cache(cached: Path, paths: Sequence[Path], size: int) -> None:
    partial = cached.with_suffix(f".{os.getpid()}.partial")
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(paths), size, size, 3)}
    try:
        with (
            partial.open("wb") as file,
            ThreadPoolExecutor(os.cpu_count()) as pool,
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        ):
            np.lib.format.write_array_header_1_0(file, header)
            for start in range(0, len(paths), 256):
                for image in pool.map(lambda path: decode(path, size), paths[start : start + 256]):
                    file.write(image.tobytes())
        partial.replace(cached)
    finally:
        partial.unlink(missing_ok=True)


def images_in(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    return sorted((path for path in found if not path.name.startswith(".")), key=str)


def subfolders(folder: Path) -> list[Path]:
    names = (p.name for p in folder.iterdir() if p.is_dir())
    return [folder / n for n in natural_order(names) if not n.startswith((".", "__MACOSX"))]


def class_folders(root: Path, size: int, settings: DataSettings) -> Dataset:
    """root/CLASS/image, or root/SPLIT/CLASS/image."""
    children = subfolders(root)
    named = {c: parse_split(c.name) for c in children if not c.name.isdigit()}
    parents = {folder: split for folder, split in named.items() if split is not None}
    found = [
        (path, folder.name, split)
        for parent, split in (parents or {root: Split.TRAIN}).items()
        for folder in subfolders(parent)
        for path in images_in(folder)
    ]
    if not found:
        raise UserError(
            f"{root} has no images in class folders (CLASS/a.png or train/CLASS/a.png)."
        )
    paths, labels, splits = zip(*found, strict=True)
    return Dataset(
        image_files(paths, size, settings.cache), Column.of(labels), {}, np.array(splits)
    )
