"""The ten corruptions of Corrupted-CIFAR10, on 32x32 images scaled to [0, 1].

Their strengths at severities 1 to 5 are CIFAR-10-C's (Hendrycks and Dietterich, 2019). The
textures of snow, frost, fog and water are drawn in our own way, so they only resemble theirs.
"""

import io
from collections.abc import Sequence

import numpy as np
import scipy  # loads its parts on first use, which saves every process half a second
from PIL import Image

from fl_debias.data.dataset import Array

SIZE = 32
NAMES = "snow frost fog brightness contrast spatter elastic jpeg pixelate saturate".split()  # noqa: SIM905


class Corruptions:
    def __init__(self, severity: int, frost: Sequence[Array], rng: np.random.Generator) -> None:
        self.level, self.frost_photographs, self.rng = severity - 1, frost, rng

    def apply(self, name: str, image: Array) -> Array:
        """uint8 in, uint8 out."""
        return _to_bytes(getattr(self, name)(image / 255))

    def snow(self, x: Array) -> Array:
        mean, spread, zoom, threshold, streak, clear = (
            (0.1, 0.2, 1, 0.6, 3, 0.95),
            (0.1, 0.2, 1, 0.5, 4, 0.9),
            (0.15, 0.3, 1.75, 0.55, 4, 0.9),
            (0.25, 0.3, 2.25, 0.6, 6, 0.85),
            (0.3, 0.3, 1.25, 0.65, 12, 0.8),
        )[self.level]
        coarse = self.rng.normal(mean, spread, (int(np.ceil(SIZE / zoom)),) * 2)
        flakes = scipy.ndimage.zoom(coarse, zoom, order=1)[:SIZE, :SIZE]
        flakes = np.where(flakes < threshold, 0, flakes.clip(0, 1))
        angle, lags = np.radians(self.rng.uniform(45, 135)), np.arange(2 * streak)
        fading = np.exp(-0.5 * (lags / streak) ** 2)
        trails = sum(
            weight
            * np.roll(flakes, (round(lag * np.sin(angle)), round(lag * np.cos(angle))), (0, 1))
            for lag, weight in zip(lags, fading / fading.sum(), strict=True)
        )
        haze = np.maximum(x, (x @ [0.299, 0.587, 0.114])[..., None] * 1.5 + 0.5)
        return clear * x + (1 - clear) * haze + (trails + np.rot90(trails, 2))[..., None]

    def frost(self, x: Array) -> Array:
        kept, added = ((1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45))[self.level]
        if self.frost_photographs:
            photograph = self.frost_photographs[int(self.rng.integers(len(self.frost_photographs)))]
            top, left = self.rng.integers(len(photograph) - SIZE, size=2)
            ice = photograph[top : top + SIZE, left : left + SIZE] / 255
        else:
            veins = (1 - abs(2 * self._clouds(roughness=1.1) - 1)) ** 4
            ice = (0.35 + 0.65 * veins[..., None]) * [0.8, 0.9, 1]
        return kept * x + added * ice

    def fog(self, x: Array) -> Array:
        density, decay = ((0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75))[self.level]
        veiled = x + density * self._clouds(roughness=1 + np.log2(decay))[..., None]
        return veiled * x.max() / (x.max() + density)

    def brightness(self, x: Array) -> Array:
        lift = (0.05, 0.1, 0.15, 0.2, 0.3)[self.level]
        return _in_hsv(x, gain=(1, 1, 1), lift=(0, 0, lift))

    def contrast(self, x: Array) -> Array:
        mean = x.mean(axis=(0, 1))
        return mean + (x - mean) * (0.75, 0.5, 0.4, 0.3, 0.15)[self.level]

    def spatter(self, x: Array) -> Array:
        mean, spread, blur, threshold = (
            (0.62, 0.1, 0.7, 0.7),
            (0.65, 0.1, 0.8, 0.7),
            (0.65, 0.3, 1, 0.69),
            (0.65, 0.1, 0.7, 0.69),
            (0.65, 0.1, 0.5, 0.68),
        )[self.level]
        wet = (
            scipy.ndimage.gaussian_filter(self.rng.normal(mean, spread, (SIZE, SIZE)), blur)
            > threshold
        )
        drops = scipy.ndimage.gaussian_filter(wet.astype(float), 0.6)[..., None]
        if self.level < 3:  # water, and from severity 4 mud
            return x + 0.5 * drops * np.array([175, 238, 238]) / 255
        mud = np.where(drops < 0.8, 0, drops)
        return x * (1 - mud) + mud * np.array([63, 42, 20]) / 255

    def elastic(self, x: Array) -> Array:
        reach, smoothness, tilt = (
            SIZE
            * np.array(
                (
                    (0, 0, 0.08),
                    (0.05, 0.2, 0.07),
                    (0.08, 0.06, 0.06),
                    (0.1, 0.04, 0.05),
                    (0.1, 0.03, 0.03),
                )
            )[self.level]
        )
        grid = np.indices((SIZE, SIZE), dtype=float)
        skew = self.rng.uniform(-tilt, tilt, (2, 2)) / (SIZE * 2 / 3)
        ripple = scipy.ndimage.gaussian_filter(
            self.rng.uniform(-1, 1, grid.shape), (0, *[smoothness] * 2)
        )
        at = grid + np.tensordot(skew, grid - SIZE / 2, 1) + reach * ripple
        at += self.rng.uniform(-tilt, tilt, (2, 1, 1)) / 2
        planes = [
            scipy.ndimage.map_coordinates(x[..., c], at, order=1, mode="reflect") for c in range(3)
        ]
        return np.stack(planes, axis=-1)

    def jpeg(self, x: Array) -> Array:
        file = io.BytesIO()
        Image.fromarray(_to_bytes(x)).save(file, "JPEG", quality=(80, 65, 58, 50, 40)[self.level])
        return np.asarray(Image.open(file)) / 255

    def pixelate(self, x: Array) -> Array:
        side, box = int(SIZE * (0.95, 0.9, 0.85, 0.75, 0.65)[self.level]), Image.Resampling.BOX
        small = Image.fromarray(_to_bytes(x)).resize((side, side), box)
        return np.asarray(small.resize((SIZE, SIZE), box)) / 255

    def saturate(self, x: Array) -> Array:
        gain, lift = ((0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2))[self.level]
        return _in_hsv(x, gain=(1, gain, 1), lift=(0, lift, 0))

    def _clouds(self, roughness: float) -> Array:
        """Noise from 0 to 1 whose amplitude falls with frequency to the power `roughness`."""
        axis = np.fft.fftfreq(SIZE, 1 / SIZE)
        frequency = np.hypot(axis[:, None], axis).clip(min=1)
        spectrum = np.fft.fft2(self.rng.normal(size=(SIZE, SIZE))) / frequency**roughness
        clouds = np.fft.ifft2(spectrum).real
        return (clouds - clouds.min()) / np.ptp(clouds)


def _in_hsv(x: Array, gain: Sequence[float], lift: Sequence[float]) -> Array:
    from matplotlib.colors import hsv_to_rgb, rgb_to_hsv  # importing it writes to the home folder

    return hsv_to_rgb((rgb_to_hsv(x) * np.array(gain) + np.array(lift)).clip(0, 1))


def _to_bytes(x: Array) -> Array:
    return (x.clip(0, 1) * 255).round().astype(np.uint8)
