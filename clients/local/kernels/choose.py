"""The one way in to the kernels. Without Numba (the extra `fast`), PyTorch does their work."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fl_debias.algorithms.base import Phase
from fl_debias.algorithms.dbe import Dbe
from fl_debias.algorithms.recipe import TrainSettings
from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel
from fl_debias.protocol.averaging import ModelSums

if TYPE_CHECKING:
    from clients.local.kernels.descent import Descent

Forward = Callable[[Tensor], Tensor]


def training_forward(
    extractor: nn.Module, settings: TrainSettings, device: torch.device
) -> Forward:
    """It shares the extractor's parameters, and returns float32 features."""
    forward: Forward = extractor
    if settings.kernels == "cuda-graphs":
        forward = partial(_replay, torch.compile(extractor, mode="reduce-overhead"))
    elif _allows_ours(settings, device):
        forward = _with_our_kernels(extractor)
    return forward if settings.precision == "float32" else partial(_in_bfloat16, forward, device)


def scoring_forward(extractor: nn.Module, settings: TrainSettings, device: torch.device) -> Forward:
    return _with_our_kernels(extractor) if _allows_ours(settings, device) else extractor


def plain_descent(phase: Phase, settings: TrainSettings, lr: float) -> "Descent | None":
    """The loop without autograd, if it can take this phase."""
    model, plugins = phase.model, phase.plugins
    dbe = plugins[0] if plugins and type(plugins[0]) is Dbe else None
    is_plain = (
        _allows_ours(settings, model.device)
        and settings.optimizer == "sgd"
        and not (settings.momentum or settings.weight_decay or settings.clip)
        and len(plugins) == (dbe is not None)
    )
    if not is_plain or not (layers := _chain(model)):
        return None
    from clients.local.kernels.descent import Descent  # loads Numba
    from clients.local.kernels.linear import LARGEST_BATCH

    if settings.batch_size > LARGEST_BATCH:
        return None
    return Descent(layers, dbe, lr, lr * settings.private_rate)


def model_sums(before: Tensors, after: Tensors, loss: float, share: float) -> ModelSums:
    if share >= 0.01 or not _has_numba():  # among fewer clients, loading it would not pay
        return ModelSums.of(before, after, loss, share)
    from clients.local.kernels import changes

    return changes.model_sums(before, after, loss, share)


@cache
def _has_numba() -> bool:
    return find_spec("numba") is not None


def _chain(model: SplitModel) -> list[nn.Module]:
    """The layers that have weights, if the model is built like `cnn` and all of them train."""
    if type(model.extractor) is not nn.Sequential or any(map(_is_hooked, model.modules())):
        return []
    layers = list(model.extractor)
    *blocks, end = [layers[at : at + 3] for at in range(0, len(layers), 3)] or [[]]
    match end:
        case [nn.Flatten(start_dim=1, end_dim=-1), nn.Linear() as hidden, nn.ReLU()]:
            chain = [*(block[0] for block in blocks), hidden, model.head]
        case _:
            return []
    weights = [weight for layer in chain for weight in layer.parameters()]
    fits = (
        bool(blocks)
        and all(map(_is_pooled_convolution, blocks))
        and all(map(_is_whole_linear, chain[-2:]))
        and len(set(weights)) == len(weights) == 2 * len(chain)
        and all(weight.requires_grad and _is_laid_out(weight) for weight in weights)
    )
    return chain if fits else []


def _is_laid_out(weight: Tensor) -> bool:
    return (weight.permute(0, 2, 3, 1) if weight.dim() == 4 else weight).is_contiguous()


def _allows_ours(settings: TrainSettings, device: torch.device) -> bool:
    is_plain = device.type == "cpu" and settings.precision == "float32"
    return settings.kernels == "auto" and is_plain and _has_numba()


def _replay(graphed: Forward, inputs: Tensor) -> Tensor:
    torch.compiler.cudagraph_mark_step_begin()
    return graphed(inputs).clone()  # the next replay overwrites the graph's own output


def _in_bfloat16(forward: Forward, device: torch.device, inputs: Tensor) -> Tensor:
    with torch.autocast(device.type, torch.bfloat16):
        return forward(inputs).float()


def _with_our_kernels(extractor: nn.Module) -> Forward:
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

            steps.append(partial(rectified_linear, first))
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
    return len(layers) == 2 and _is_whole_linear(layers[0]) and isinstance(layers[1], nn.ReLU)


def _is_whole_linear(layer: nn.Module) -> bool:
    """The kernels take two vectors of inputs at a time."""
    return type(layer) is nn.Linear and layer.bias is not None and layer.in_features % 32 == 0


def _is_hooked(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)
