"""A small network on fixed edge filters, for differential privacy.

Noise costs most where features must be learnt from nothing. Handcrafted ones do better (Tramèr and
Boneh, ICLR 2021). These are the first order of a scattering transform, of the brightness alone.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_debias.models.split import SplitModel

_SCALES, _ANGLES, _SIDE, _CELLS = (1.0, 2.0), 8, 9, 7


class Wavelets(nn.Module):
    """For each cell of a grid: the strength of edges by scale and angle, and the mean colour."""

    filters: Tensor

    def __init__(self, sides: list[int]) -> None:
        super().__init__()
        self.stride = 2 if min(sides) >= 4 * _CELLS else 1
        self.cell = [math.ceil(side / self.stride / _CELLS) for side in sides]
        waves = torch.stack(
            [_morlet(s, math.pi * a / _ANGLES) for s in _SCALES for a in range(_ANGLES)]
        )
        self.register_buffer("filters", torch.cat([waves.real, waves.imag])[:, None])

    def forward(self, images: Tensor) -> Tensor:
        grey = functional.pad(images.mean(1, keepdim=True), [_SIDE // 2] * 4, "replicate")
        waves = functional.conv2d(grey, self.filters, stride=self.stride)
        real, imaginary = functional.avg_pool2d(waves * waves, self.cell, ceil_mode=True).chunk(
            2, 1
        )
        edges = (real + imaginary + 1e-8).sqrt()
        cell = [self.stride * side for side in self.cell]
        colours = functional.avg_pool2d(images, cell, ceil_mode=True)
        return torch.cat([functional.group_norm(edges, len(_SCALES)), colours / 2], 1).flatten(1)


def wavelet_net(shape: list[int], classes: int, width: float) -> SplitModel:
    front, hidden = Wavelets(shape[1:]), math.ceil(64 * width)
    inputs = front(torch.zeros(1, *shape)).shape[1]
    extractor = nn.Sequential(front, nn.Linear(inputs, hidden), nn.Tanh())
    return SplitModel(extractor, nn.Linear(hidden, classes))


def _morlet(scale: float, angle: float) -> Tensor:
    """A wave under a Gaussian, with a mean of zero."""
    down, across = torch.meshgrid(*[torch.arange(_SIDE) - _SIDE // 2] * 2, indexing="ij")
    along = across * math.cos(angle) + down * math.sin(angle)
    window = torch.exp(-(along**2 + (down**2 + across**2 - along**2) / 2) / (2 * scale**2))
    window /= window.sum()
    wave = torch.exp(1j * 1.6 / scale * along)
    return window * (wave - (window * wave).sum())
