"""PNG, JPEG, TIFF and their like, and images in memory."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from fl_debias.data.dataset import Array
from fl_debias.data.images.scan import Scan, require_size

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# Pillow would also try formats that hand the file to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_BITS, _PHOTOMETRIC, _ORIENTATION = 258, 262, 274  # TIFF's tags


def read_ordinary(path: Path, side: int) -> tuple[Scan, int]:
    """With its longer side. A large JPEG is decoded at a fraction, down to twice `side`."""
    try:
        file = Image.open(path, formats=FORMATS)
    except UnidentifiedImageError:
        if path.suffix.lower() not in (".tif", ".tiff"):
            raise
        return (scan := _deep_tiff(path)), max(scan.values.shape[1:3])
    with file:
        frames = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)
        require_size(frames, file.height, file.width)
        longer, is_colour = max(file.size), len(file.getbands()) > 1
        # In colour, Pillow keeps only the upper 8 of 16 bits.
        if file.format == "PNG" and file.tile[0].args in ("RGB;16B", "RGBA;16B"):
            return _deep_png(path), longer
        if is_colour and max(getattr(file, "tag_v2", {}).get(_BITS, [8])) > 8:
            return _deep_tiff(path), longer
        file.draft(None, (2 * side, 2 * side))
        scans = [
            of_image(frame) for frame in (ImageSequence.Iterator(file) if frames > 1 else [file])
        ]
    first = scans[0]  # pages of another size are its thumbnails
    pages = [scan.values for scan in scans if scan.values.shape == first.values.shape]
    return Scan.of(np.concatenate(pages), first.is_negative), longer


def of_image(image: Image.Image) -> Scan:
    """Upright, with transparency laid over white."""
    is_deep = image.mode.startswith(("I", "F"))
    is_negative = is_deep and getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0
    image = ImageOps.exif_transpose(image)
    if not is_deep:
        image = over_white(image)
        image = image.convert("L" if image.mode in ("1", "L") else "RGB")
    return Scan.of(np.atleast_3d(np.asarray(image))[None], is_negative)


def over_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def of_array(pixels: Any) -> Scan:
    """An image or a volume, with its channels first, last or absent."""
    values = np.asarray(pixels)
    if not 2 <= values.ndim <= 4 or values.size == 0:
        raise ValueError(f"its shape, {list(values.shape)}, is not an image's")
    is_rgba = values.ndim == 3 and values.shape[2] == 4
    if values.ndim == 2 or min(values.shape[0], values.shape[-1]) > 4:
        values = values[..., None]
    elif values.shape[-1] > 4:
        values = np.moveaxis(values, 0, -1)
    if values.ndim > 4:
        raise ValueError(f"its shape, {list(values.shape[:-1])}, has no axis of channels")
    values = values if values.ndim == 4 else values[None]
    if values.shape[3] in (2, 4) and not (is_rgba or values.dtype == np.uint8):
        values = np.concatenate(np.split(values, values.shape[3], 3))  # such as MRI's sequences
    return Scan.of(_opaque(values))


def _opaque(values: Array) -> Array:
    """A second or fourth channel is transparency."""
    if values.shape[-1] in (1, 3):
        return values
    colours, alpha = values[..., :-1], values[..., -1:]
    white = 1 if alpha.max() <= 1 and values.dtype.kind == "f" else 255
    white = 65535 if alpha.max() > 255 else white
    if alpha.min() == alpha.max() > 0:
        return colours
    laid = white + (colours.astype(np.float32) - white) * (alpha / np.float32(white))
    return laid if values.dtype.kind == "f" else laid.round().astype(values.dtype)


def _deep_png(path: Path) -> Scan:
    """Decoded twice: read in the other byte order, it gives the lower 8 bits."""

    def half(order: str) -> Array:
        with Image.open(path, formats=["PNG"]) as file:
            file.tile = [tile._replace(args=f"{file.mode};16{order}") for tile in file.tile]
            return np.asarray(ImageOps.exif_transpose(file)).astype(np.uint16)

    return Scan.of(_opaque((half("B") << 8 | half("L"))[None]))


def _deep_tiff(path: Path) -> Scan:
    import tifffile

    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        page = series.keyframe
        require_size(len(series), page.imagelength, page.imagewidth)
        values, axes = series.asarray(), series.axes
        turn = page.tags.valueof(_ORIENTATION, 1)
    values = np.moveaxis(values, axes.index("S"), -1) if "S" in axes else values[..., None]
    if values.shape[-1] > 4 or page.photometric > 2:
        raise ValueError(
            f"its {values.shape[-1]} channels are neither grey nor red, green and blue"
        )
    values = values.reshape(-1, *values.shape[-3:])
    values = values.swapaxes(1, 2) if turn > 4 else values
    values = np.flip(values, [(), (2,), (1, 2), (1,)][(turn - 1) % 4])
    return Scan.of(_opaque(values), page.photometric == 0)
