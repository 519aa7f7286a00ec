"""Many images or volumes as a model's inputs, from files or from memory."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fl_debias.base.errors import UserError
from fl_debias.base.storage import Json
from fl_debias.data.dataset import Array, Fetch
from fl_debias.data.images import medical
from fl_debias.data.images.decoded import UnreadableImage, decoded
from fl_debias.data.images.files import Facts, facts_of, read_file
from fl_debias.data.images.ordinary import of_array, of_image
from fl_debias.data.images.scan import Scan, ends_of, resized, viewed
from fl_debias.data.inputs.pixels import Pictures, Pixels
from fl_debias.data.settings import DataSettings

DEFAULT_SIZE = 64
_AIR, _CT_WINDOW = -900, ["-1024", "1024"]  # in Hounsfield units


class Images(Pictures):
    cache: Path | None = None  # for decoded copies

    def __init__(self, facts: Sequence[Facts], data: DataSettings) -> None:
        self.facts, self.data, self._pixels = facts, data, dict[tuple[int, int], Pixels]()

    @abstractmethod
    def scans(self, row: int, side: int) -> list[Scan]: ...

    @abstractmethod
    def name(self, row: int) -> str: ...

    def __len__(self) -> int:
        return len(self.facts)

    def content(self, row: int) -> bytes:
        facts, data = self.facts[row], self.data
        how = repr([data.pixel_range, data.window]) if facts.is_deep else ""
        return bytes.fromhex(facts.digest) + how.encode()

    def slices(self, row: int, side: int) -> Array:
        try:
            return viewed(self.scans(row, side), self.data)
        except Exception as error:  # it has changed since it was surveyed
            raise UnreadableImage(self.name(row), error) from error

    def describe(self, rows: Array) -> Json:
        return {"kind": "image", "shape": [3, *[self.data.image_size or DEFAULT_SIZE] * 2]}

    def encoder(self, encoding: Json) -> Fetch:
        _, height, width = encoding["shape"]
        if (height, width) not in self._pixels:
            self._pixels[height, width] = self._decoded(height, width)
        return self._pixels[height, width].encoder(encoding)

    def _decoded(self, height: int, width: int) -> Pixels:
        def one(row: int) -> Array:
            if self.facts[row].problem:  # it is left out
                return np.zeros((height, width, 3), np.uint16)
            image = resized(_flattened(self.slices(row, max(height, width))), height, width)[0]
            return np.broadcast_to((image * 65535).round(), (height, width, 3)).astype(np.uint16)

        key = b"".join(self.content(row) + b"|" for row in range(len(self)))
        return Pixels(decoded(one, (len(self), height, width, 3), np.uint16, key, self.cache))

    def problems(self) -> Iterator[tuple[int, str]]:
        for row, facts in enumerate(self.facts):
            try:
                if facts.problem:
                    raise ValueError(facts.problem)
                if not facts.is_tagged:
                    ends_of(facts.low, facts.high, self.data)
            except ValueError as error:
                self.facts[row] = facts._replace(problem=str(error))  # type: ignore[index]
                yield row, str(UnreadableImage(self.name(row), error))

    def _untagged(self) -> dict[int, Facts]:
        """Deep images that do not say what is white. A blank one fits any depth."""
        return {r: f for r, f in enumerate(self.facts) if not f.is_tagged and f.low < f.high}

    def found_settings(self) -> dict[str, Any]:
        sound = [facts for facts in self.facts if not facts.problem]
        side = np.quantile([f.side for f in sound] or [DEFAULT_SIZE], 0.5, method="lower")
        most = 1024 if self.data.as_held else DEFAULT_SIZE
        found: dict[str, Any] = {"data.image_size": int(np.clip(side, 8, most))}
        found["data.parsing.volumes"] = any(facts.slices > 1 for facts in sound)
        deep = self._untagged().values()
        if not deep or self.data.pixel_range or self.data.window:
            return found
        if all(facts.slices > 1 and facts.low < _AIR for facts in deep):
            return found | {"data.window": _CT_WINDOW}
        low, high = min(f.low for f in deep), max(f.high for f in deep)
        whole = high > 1 and all(f.low % 1 == f.high % 1 == 0 for f in deep)
        black = -(2.0 ** math.ceil(math.log2(-low))) if low < 0 else 0.0
        white = 2.0 ** math.ceil(math.log2(high + whole)) - whole if high > 0 else 1.0
        # One range would leave an image of fewer bits nearly black.
        is_shared = all(16 * (facts.high - black) > white - black for facts in deep)
        return found | {"data.pixel_range": [black, white]} if is_shared else found

    def require_one_depth(self, notes: list[str]) -> None:
        data, untagged = self.data, self._untagged().items()
        depths = {ends_of(f.low, f.high, data): row for row, f in untagged if not f.problem}
        if data.window == ["each"] or not depths:
            return
        (black, white), *others = depths
        if others:
            ranges = (f"{self.name(row)} fits {a:g} to {b:g}" for (a, b), row in depths.items())
            raise UserError(
                f"The images seem to differ in their depth: {', and '.join(ranges)}. If they share "
                "one range, set it, as in data.pixel_range=0,65535. To scale each from its own "
                "darkest to its brightest, as suits MRI, set data.window=each."
            )
        notes.append(f"Pixel values from {black:g} to {white:g} are read as black to white.")

    def on_depth(self) -> Iterator[str]:
        """For new images, whose depth may not be that of the training data."""
        if self.data.pixel_range and not self.data.window:
            black, white = self.data.pixel_range
            untagged = self._untagged().items()
            if dark := [row for row, f in untagged if 16 * (f.high - black) <= white - black]:
                yield (
                    f"{len(dark):,} images, such as {self.name(dark[0])}, are nearly black in the "
                    f"run's range of {black:g} to {white:g}. They may have fewer bits."
                )


class ImageFiles(Images):
    def __init__(
        self,
        files: Sequence[Sequence[Path]],
        facts: Sequence[Facts],
        data: DataSettings,
        cache: Path | None,
    ) -> None:
        """A row has one file, or those of a series."""
        super().__init__(facts, data)
        self.files, self.cache = files, cache

    def scans(self, row: int, side: int) -> list[Scan]:
        return [read_file(path, side)[0] for path in self.files[row]]

    def name(self, row: int) -> str:
        first, *others = self.files[row]
        return f"{first.parent} (a series)" if others else str(first)


class HeldImages(Images):
    def __init__(self, items: Any, data: DataSettings, cache: Path | None = None) -> None:
        """Arrays, or what `reader_of` knows. They need not be of one size."""
        self.values, self.cache = items, cache
        super().__init__([self._facts(row) for row in range(len(items))], data)

    def _facts(self, row: int) -> Facts:
        try:
            (scan,) = self.scans(row, 0)
            facts = facts_of(scan, max(scan.values.shape[1:3]))
        except ValueError as error:
            return Facts(str(error))
        form = f"{facts.looks} {scan.values.shape} {scan.values.dtype} {scan.is_negative}"
        return facts._replace(digest=hashlib.sha256(form.encode()).hexdigest())

    def scans(self, row: int, side: int) -> list[Scan]:
        item = self.values[row]
        return [(reader_of(item) or of_array)(item)]

    def name(self, row: int) -> str:
        return f"in row {row + 1}"


def reader_of(item: object) -> Callable[[Any], Scan] | None:
    """For an image as Pillow, pydicom or nibabel has opened it."""
    if isinstance(item, Image.Image):
        return of_image
    if hasattr(type(item), "pixel_array"):
        return medical.of_dicom
    return medical.of_nifti if hasattr(type(item), "dataobj") else None


def _flattened(slices: Array) -> Array:
    """For a model without a backbone, a volume is its least, mean and greatest value in depth."""
    if len(slices) == 1:
        return slices
    grey = slices.mean(3)
    return np.stack([grey.min(0), grey.mean(0), grey.max(0)], -1)[None]
