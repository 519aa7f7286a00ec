"""The function that the local loop calls in place of an extractor."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fl_debias.algorithms.recipe import TrainSettings

Forward = Callable[[Tensor], Tensor]


def training_forward(
    extractor: nn.Module, settings: TrainSettings, device: torch.device, rate: float = 0.0
) -> Forward:
    """It shares the extractor's parameters, and returns float32 features.

    `rate` is that of plain SGD. Give it only if nothing else uses the weights or their gradients.
    """
    forward: Forward = extractor
    if settings.kernels == "compiled":
        forward = torch.compile(extractor)
    elif settings.kernels == "cuda-graphs":
        forward = partial(_replay, torch.compile(extractor, mode="reduce-overhead"))
    elif settings.kernels == "auto" and device.type == "cpu" and settings.precision == "float32":
        forward = _with_our_kernels(extractor, rate)
    return forward if settings.precision == "float32" else partial(_in_bfloat16, forward, device)


def _replay(graphed: Forward, inputs: Tensor) -> Tensor:
    torch.compiler.cudagraph_mark_step_begin()
    return graphed(inputs).clone()  # the next replay overwrites the graph's own output


def _in_bfloat16(forward: Forward, device: torch.device, inputs: Tensor) -> Tensor:
    with torch.autocast(device.type, torch.bfloat16):
        return forward(inputs).float()


def _with_our_kernels(extractor: nn.Module, rate: float) -> Forward:
    if type(extractor) is not nn.Sequential or any(map(_is_hooked, extractor.modules())):
        return extractor
    layers, steps, has_numba = list(extractor), list[Forward](), False
    while layers:
        if isinstance(first := layers[0], nn.Conv2d) and _is_pooled_convolution(layers[:3]):
            from clients.local.kernels.pooled import pooled_convolution  # loads Numba

            steps.append(partial(pooled_convolution, first))
            layers, has_numba = layers[3:], True
        elif has_numba and isinstance(first, nn.Linear) and _is_rectified_linear(layers[:2]):
            from clients.local.kernels.linear import rectified_linear  # alone, it would not pay

            steps.append(partial(rectified_linear, first, rate=rate))
            del layers[:2]
        else:
            steps.append(layers.pop(0))

    def forward(inputs: Tensor) -> Tensor:
        for step in steps:
            inputs = step(inputs)
        return inputs

    return forward


def _is_pooled_convolution(layers: Sequence[nn.Module]) -> bool:
    match layers:
        case [
            nn.Conv2d(stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1, bias=Tensor()),
            nn.MaxPool2d(kernel_size=2, stride=2, padding=0, dilation=1, ceil_mode=False),
            nn.ReLU(),
        ]:
            return type(layers[0]) is nn.Conv2d and layers[0].weight.dtype == torch.float32
    return False


def _is_rectified_linear(layers: Sequence[nn.Module]) -> bool:
    match layers:
        case [nn.Linear(bias=Tensor()) as linear, nn.ReLU()]:
            return type(linear) is nn.Linear and linear.in_features % 16 == 0  # whole vectors
    return False


def _is_hooked(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)
