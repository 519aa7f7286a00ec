"""Networks that train from scratch."""

import math

from torch import nn

from fl_debias.base.errors import UserError
from fl_debias.models.split import SplitModel


def cnn(shape: list[int], classes: int) -> SplitModel:
    """The DBE paper's four layers. Pooling before ReLU gives the same values for less work."""
    channels, *sides = shape
    if min(sides) < 16:
        raise UserError(f"model.name=cnn needs images of 16 pixels or more, not {sides}.")
    cells = math.prod(((side - 4) // 2 - 4) // 2 for side in sides)
    extractor = nn.Sequential(
        *(nn.Conv2d(channels, 32, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Conv2d(32, 64, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.Linear(64 * cells, 512), nn.ReLU(inplace=True)),
    )
    return SplitModel(extractor, nn.Linear(512, classes))


def bise_convnet(shape: list[int], classes: int) -> SplitModel:
    """The BISE paper's network for BiasedMNIST."""
    extractor, channels = nn.Sequential(), shape[0]
    for width in (16, 32, 64, 128):
        activation = nn.Tanh() if width == 128 else nn.ReLU(inplace=True)
        extractor.extend(
            [nn.Conv2d(channels, width, 7, padding=3), nn.BatchNorm2d(width), activation]
        )
        channels = width
    extractor.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    return SplitModel(extractor, nn.Linear(channels, classes))


def compact(shape: list[int], classes: int, width: float) -> SplitModel:
    """Three strided convolutions and a linear layer, sized for a CPU.

    It has no BatchNorm, whose averaged statistics fit no client when labels are skewed.
    """
    channels, *sides = shape
    extractor = nn.Sequential()
    for base, kernel, largest_unstrided in ((32, 5, 16), (48, 3, 8), (96, 3, 4)):
        stride = 2 if min(sides) > largest_unstrided else 1
        layer = nn.Conv2d(channels, math.ceil(base * width), kernel, stride, kernel // 2)
        extractor.extend([layer, nn.ReLU(inplace=True)])
        channels, sides = layer.out_channels, [math.ceil(side / stride) for side in sides]
    if min(sides) > 4:
        extractor.append(nn.AdaptiveAvgPool2d(4))
        sides = [4, 4]
    hidden = nn.Linear(channels * math.prod(sides), math.ceil(256 * width))
    extractor.extend([nn.Flatten(), hidden, nn.ReLU(inplace=True)])
    for module in extractor:
        if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
            nn.init.kaiming_normal_(module.weight)
            nn.init.zeros_(module.bias)
    return SplitModel(extractor, nn.Linear(hidden.out_features, classes))


def mlp(shape: list[int], classes: int, width: float, depth: int) -> SplitModel:
    """Hidden layers of 100. The BISE paper has three for Multi-Color MNIST."""
    extractor, inputs, hidden = (
        nn.Sequential(nn.Flatten()),
        math.prod(shape),
        math.ceil(100 * width),
    )
    for size in [inputs] + [hidden] * (depth - 1):
        extractor.extend([nn.Linear(size, hidden), nn.ReLU(inplace=True)])
    return SplitModel(extractor, nn.Linear(hidden, classes))
