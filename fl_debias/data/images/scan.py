"""An image or a volume as its file holds it, and the way from there to values from 0 to 1."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn import functional

from fl_debias.data.dataset import Array
from fl_debias.data.settings import DataSettings

MAX_PIXELS = 150_000_000
MAX_VOXELS = 600_000_000
MAX_SLICES = 32
Ends = tuple[float, float]  # black and white
# What a deep image is taken for when neither its tags nor the settings say: the first that fits.
DEPTHS = (0, 1), (-1, 1), (0, 255), (0, 4095), (-4096, 4095), (0, 65535), (-32768, 32767)


class NoImage(ValueError):
    """A sound file that holds something else, such as a DICOM report."""


@dataclass(frozen=True)
class Scan:
    values: Array  # [slices, height, width, 1 or 3]
    shown: Callable[[Array], Array] | None = None  # to 0..1, where the file says how
    is_negative: bool = False  # the least value is white
    # [3, 3]: one step along each axis, in millimetres towards the left, the back and the head.
    steps: Array | None = None
    origin: Array | None = None  # of a slice that may be one of a series
    header: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, values: Array, is_negative: bool = False, steps: Array | None = None) -> "Scan":
        if values.dtype.kind not in "biuf":
            raise ValueError(f"its values, of the type {values.dtype}, are no plain numbers")
        white = {"uint8": 255, "bool": 1}.get(values.dtype.name)
        return cls(values, between(0, white) if white else None, is_negative, steps)

    @property
    def is_deep(self) -> bool:
        return self.values.dtype.name not in ("uint8", "bool")


def between(black: float, white: float) -> Callable[[Array], Array]:
    return lambda values: (values.astype(np.float32) - black) / np.float32(white - black or 1)


def require_size(slices: int, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
    if slices * height * width > MAX_VOXELS:
        raise ValueError(f"it has more than the limit of {MAX_VOXELS:,} voxels")


def extremes(scans: Sequence[Scan]) -> Ends:
    lows, highs = zip(*((scan.values.min(), scan.values.max()) for scan in scans), strict=True)
    if not np.isfinite([*lows, *highs]).all():
        raise ValueError("it holds NaN or infinity")
    return float(min(lows)), float(max(highs))


def ends_of(low: float, high: float, data: DataSettings) -> Ends:
    """Black and white of a deep image with these extremes, whose tags say nothing."""
    if data.window:
        return (low, high) if data.window == ["each"] else (*map(float, data.window),)  # type: ignore[return-value]
    for black, white in [data.pixel_range] if data.pixel_range else DEPTHS:
        if black <= low and high <= white:
            return black, white
    known = "{:g} to {:g} of data.pixel_range".format(*data.pixel_range or (0, 0))
    raise ValueError(
        f"its values run from {low:g} to {high:g}, outside the range "
        + (known if data.pixel_range else "of 16 bits. Set data.window")
    )


def viewed(scans: Sequence[Scan], data: DataSettings) -> Array:
    """float32 [slices, height, width, channels] from 0 to 1, of one file or of a series."""

    def is_open(scan: Scan) -> bool:
        return scan.shown is None or (scan.is_deep and bool(data.window))

    if len({scan.values.shape[1:] for scan in scans}) > 1:
        raise ValueError("its slices differ in size")
    scans, steps = _stacked(scans)
    common = between(*ends_of(*extremes(scans), data)) if any(map(is_open, scans)) else None
    parts = []
    for scan in scans:
        show = common if is_open(scan) else scan.shown
        assert show is not None
        part = show(scan.values).clip(0, 1).astype(np.float32, copy=False)
        parts.append(1 - part if scan.is_negative else part)
    values = np.concatenate(parts) if len(parts) > 1 else parts[0]
    values = values if steps is None else _upright(values, steps)
    if len(values) > MAX_SLICES:  # slabs, so that nothing falls between two slices
        values = np.stack([slab.mean(0) for slab in np.array_split(values, MAX_SLICES)])
    return np.ascontiguousarray(values)


def resized(values: Array, height: int, width: int) -> Array:
    if values.shape[1:3] == (height, width):
        return values
    batch = torch.from_numpy(np.ascontiguousarray(values)).permute(0, 3, 1, 2)
    batch = functional.interpolate(batch, (height, width), mode="bilinear", antialias=True)
    return batch.permute(0, 2, 3, 1).numpy()


def _stacked(scans: Sequence[Scan]) -> tuple[Sequence[Scan], Array | None]:
    """A series in the order in which it lies in the body, with its steps."""
    first = scans[0]
    if len(scans) == 1:
        return scans, first.steps if first.origin is None else None
    scans = sorted(scans, key=lambda scan: float(scan.header.get("InstanceNumber", 0)))
    if first.steps is None or any(scan.origin is None for scan in scans):
        return scans, None
    normal = np.cross(*first.steps[1:])
    origins = np.array([scan.origin for scan in scans])
    order = (origins @ normal).argsort(kind="stable")
    step = (origins[order[-1]] - origins[order[0]]) / (len(scans) - 1)
    return [scans[at] for at in order], np.stack([step, *first.steps[1:]]) if step.any() else None


def _upright(values: Array, steps: Array) -> Array:
    """Axial slices from the feet up, with square pixels, as a radiologist sees them."""
    lengths = np.linalg.norm(steps, axis=1).clip(1e-6)
    along = (steps / lengths[:, None])[:, ::-1].T  # [head, back, left] by the array's axes
    _, axes = linear_sum_assignment(-np.abs(along))
    values = np.flip(values, tuple(axis for at, axis in enumerate(axes) if along[at, axis] < 0))
    order = sorted(axes, key=lambda axis: values.shape[axis] > 1)  # a single slice stays one
    values, spacing = values.transpose(*order, 3), lengths[order[1:]]
    height, width = (values.shape[1:3] * (spacing / spacing.min()).clip(max=32)).round()
    return resized(values, int(height), int(width))
