"""Image files of any size and mode, decoded once into a cache on disk, or as they are needed."""

import contextlib
import hashlib
import os
import shutil
import stat
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Array
from fl_debias.data.inputs.pixels import Pixels
from fl_debias.data.settings import DataSettings

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MAX_PIXELS = 150_000_000
MAX_CACHE_BYTES = 8 << 30
_DARK = 32  # Pillow keeps the upper 8 of 16 bits in colour, so 12 bits come out below this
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


def decode(path: Path, size: int, ends: Sequence[float] = ()) -> Array:
    """uint8 [size, size, 3], upright, with transparency laid over white."""
    try:
        image = _upright(path, size)
        if _is_deep(image) or (ends and ends[1] < 255):
            values = np.asarray(image if _is_deep(image) else image.convert("RGB"), np.float64)
            image = Image.fromarray(
                _eight_bits(values, ends or (0, 255 if image.mode == "F" else 65535))
            )
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))
    except _ERRORS as error:
        raise UnreadableImage(path, error) from error


def _upright(path: Path, size: int) -> Image.Image:
    with Image.open(path, formats=_FORMATS) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
        file.draft(None, (2 * size, 2 * size))  # lets large JPEGs decode at a fraction
        return ImageOps.exif_transpose(file)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _eight_bits(values: Array, ends: Sequence[float]) -> Array:
    black, white = ends
    if not black <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, outside the range "
            f"{black:g} to {white:g} of data.pixel_range"
        )
    return ((values - black) / ((white - black) / 255)).round().astype(np.uint8)


def some_of(paths: Sequence[Path]) -> Sequence[Path]:
    return paths[:: max(1, len(paths) // 20) | 1]


def _extremes(paths: Sequence[Path]) -> list[tuple[float, float, str]]:
    """Each readable image's least and greatest value, and its depth: I, F or 8."""
    found = []
    for path in paths:
        with contextlib.suppress(*_ERRORS):  # reported when it is decoded
            image = _upright(path, 32)
            values = np.asarray(image if _is_deep(image) else image.convert("RGB"))
            depth = image.mode[0] if _is_deep(image) else "8"
            found.append((float(values.min()), float(values.max()), depth))
    return found


def pixel_range(paths: Sequence[Path]) -> list[float]:
    """Black and white for the whole set, rounded outward. Empty for ordinary 8-bit images."""

    def is_ordinary(found: list[tuple[float, float, str]]) -> bool:
        is_dark = 0 < max((high for _, high, _ in found), default=0) < _DARK
        return not is_dark and all(depth == "8" for _, _, depth in found)

    if is_ordinary(_extremes(some_of(paths))) or is_ordinary(found := _extremes(paths)):
        return []
    lows, highs, depths = zip(*([one for one in found if one[2] != "8"] or found), strict=True)
    whole, low, high = "F" not in depths, np.nanmin(lows), np.nanmax(highs)
    white = 2.0 ** np.ceil(np.log2(high + whole)) - whole if high > 0 else 1
    return [-float(2.0 ** np.ceil(np.log2(-low))) if low < 0 else 0.0, float(white)]


def image_notes(paths: Sequence[Path], settings: DataSettings) -> list[str]:
    notes, sample = [], some_of(paths)
    if settings.pixel_range:
        black, white = settings.pixel_range
        notes.append(f"Pixel values from {black:g} to {white:g} are read as black to white.")
    elif (ends := pixel_range(sample)) and ends[1] < 65535:
        notes.append(
            f"Warning: the images seem to use only the range {ends[0]:g} to {ends[1]:g}, and may "
            "come out nearly black. Set data.pixel_range."
        )
    for path in sample:
        with contextlib.suppress(*_ERRORS), Image.open(path, formats=_FORMATS) as file:
            if file.format != "MPO" and getattr(file, "is_animated", False):
                return [*notes, f"Warning: {path.name} has several frames; the first is used."]
    return notes


class _OnDemand:
    """Stands in for the array of a set that is too large to cache."""

    dtype = np.dtype(np.uint8)

    def __init__(self, paths: Sequence[Path], size: int, ends: Sequence[float]) -> None:
        self.paths, self.ends, self.shape = paths, ends, (len(paths), size, size, 3)

    def __getitem__(self, rows: Array) -> Array:
        return np.stack([decode(self.paths[row], self.shape[1], self.ends) for row in rows])


def image_files(
    paths: Sequence[Path], size: int, cache: Path | None, ends: Sequence[float] = ()
) -> Pixels:
    digest = hashlib.sha256(f"1 {size}{ends or ''}".encode())
    for path in paths:
        try:
            status = path.stat()
        except OSError as error:
            raise UnreadableImage(path, error.strerror) from error
        if stat.S_ISDIR(status.st_mode):
            raise UnreadableImage(path, "the cell is empty, or names a folder")
        digest.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}\n"))
    if cache is None:
        return Pixels(_OnDemand(paths, size, ends))
    cached = cache / "decoded" / f"{digest.hexdigest()[:32]}.npy"
    if not cached.exists():
        if not _has_room(cached.parent, len(paths) * size * size * 3):
            return Pixels(_OnDemand(paths, size, ends))
        _fill_cache(cached, paths, size, ends)
    return Pixels(np.load(cached, mmap_mode="r"))


def _has_room(folder: Path, needed: int) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return needed <= min(MAX_CACHE_BYTES, shutil.disk_usage(folder).free // 2)


def _fill_cache(cached: Path, paths: Sequence[Path], size: int, ends: Sequence[float]) -> None:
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
                for image in pool.map(
                    lambda path: decode(path, size, ends), paths[start : start + 256]
                ):
                    file.write(image.tobytes())
        partial.replace(cached)
    finally:
        partial.unlink(missing_ok=True)
