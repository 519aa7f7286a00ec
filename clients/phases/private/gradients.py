"""The sum of each record's own gradient, clipped to a length of 1."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional

from fl_debias.base.tensors import Tensors
from fl_debias.models.split import SplitModel
from fl_debias.models.wavelets import Wavelets

# (logits, features, *columns) -> each row's loss. A column has one entry for each row.
Loss = Callable[..., Tensor]
_VALUES_AT_ONCE = 1 << 24  # of gradients
_MARGIN = 1.0001  # for rounding in float32
_FIXED = (nn.ReLU, nn.Tanh, nn.MaxPool2d, nn.AdaptiveAvgPool2d, nn.Flatten, Wavelets)
_PLAIN = (nn.Linear, nn.Conv2d, *_FIXED)


def clipping(squares: Tensor, bound: float) -> Tensor:
    """From rows' squared lengths, the factors that clip them to `bound`, and divide them by it."""
    return (1 / (_MARGIN * squares.sqrt().clamp(min=bound))).nan_to_num(0, 0)


def finite(values: Tensor) -> Tensor:
    """A record that overflows counts as nothing. An error would show that it is there."""
    return values if values.sum().isfinite() else values.nan_to_num(0, 0, 0)


def clipped_sum(
    model: SplitModel, names: list[str], bound: float, loss: Loss, inputs: Tensor, *columns: Tensor
) -> tuple[Tensors, Tensor]:
    """For the parameters named, in units of `bound`; and the logits."""
    how = _by_layer if _is_plain(model) else _by_record
    return how(model, names, bound, loss, inputs, *columns)


def _is_plain(model: SplitModel) -> bool:
    """Our own small networks. A user's is wrapped in an adapter."""
    layers = model.extractor
    is_list = type(layers) is nn.Sequential and type(model.head) is nn.Linear
    return is_list and all(type(layer) in _PLAIN for layer in layers.children())


def _by_layer(
    model: SplitModel, names: list[str], bound: float, loss: Loss, inputs: Tensor, *columns: Tensor
) -> tuple[Tensors, Tensor]:
    """From each layer's input and its output's gradient, which is several times faster."""
    layers = [*model.extractor.named_children(), ("", model.head)]
    seen, logits = {}, inputs
    for name, layer in layers:
        features, logits = logits, logits.relu() if isinstance(layer, nn.ReLU) else layer(logits)
        if isinstance(layer, nn.Linear | nn.Conv2d) and logits.requires_grad:
            seen[f"extractor.{name}" if name else "head"] = layer, features.detach(), logits
    total = loss(logits, features, *columns).sum()
    slopes = torch.autograd.grad(total, [output for _, _, output in seen.values()])

    whole, pairs = {}, {}  # each row's gradient, or the two vectors whose outer product it is
    for (name, (layer, given, _)), slope in zip(seen.items(), slopes, strict=True):
        given, slope = finite(given), finite(slope)
        if isinstance(layer, nn.Conv2d):
            whole[f"{name}.weight"] = _of_convolution(layer, given, slope)
            slope = slope.sum((2, 3))
        else:
            pairs[f"{name}.weight"] = slope, given
        whole[f"{name}.bias"] = slope
    squares = sum(_squares(whole[n]) for n in names if n in whole) + sum(
        squares_of_product(*pairs[n]) for n in names if n in pairs
    )
    factors = clipping(torch.as_tensor(squares), bound)
    sums = {n: (pairs[n][0].T * factors) @ pairs[n][1] for n in names if n in pairs}
    for name in whole.keys() & names:
        summed = torch.tensordot(factors, finite(whole[name]), 1)
        sums[name] = summed.permute(0, 3, 1, 2) if summed.dim() == 4 else summed
    return sums, logits.detach()


def _of_convolution(layer: nn.Conv2d, inputs: Tensor, slopes: Tensor) -> Tensor:
    """[rows, outputs, height, width, channels]."""
    (height, width), (down, across) = layer.kernel_size, layer.stride
    top, left = map(int, layer.padding)
    padded = functional.pad(inputs.permute(0, 2, 3, 1), (0, 0, left, left, top, top))
    windows = padded.unfold(1, height, down).unfold(2, width, across).permute(0, 1, 2, 4, 5, 3)
    products = slopes.flatten(2) @ windows.flatten(3).flatten(1, 2)
    return products.unflatten(2, (height, width, -1))


def _squares(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows.reshape(len(rows), -1), dim=1).square()


def squares_of_product(one: Tensor, other: Tensor) -> Tensor:
    """Of each row's outer product. In float32, a tiny factor's square could hide a huge one's."""
    return (_squares(one.double()) * _squares(other.double())).float()


class _Both(nn.Module):
    def __init__(self, model: SplitModel) -> None:
        super().__init__()
        self.extractor, self.head = model.extractor, model.head

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.head(features := self.extractor(inputs)), features


def _by_record(
    model: SplitModel, names: list[str], bound: float, loss: Loss, inputs: Tensor, *columns: Tensor
) -> tuple[Tensors, Tensor]:
    """Any model. It sees one record at a time, so it cannot mix them."""
    both, weights = _Both(model), {name: model.get_parameter(name).detach() for name in names}

    def of_one(weights: Tensors, *row: Tensor) -> tuple[Tensor, Tensor]:
        x, *own = (value[None] for value in row)
        logits, features = functional_call(both, weights, (x,))
        return loss(logits, features, *own)[0], logits[0].detach()

    sums, logits = {name: torch.zeros_like(own) for name, own in weights.items()}, []
    size = max(1, _VALUES_AT_ONCE // sum(own.numel() for own in weights.values()))
    for part in zip(*(values.split(size) for values in (inputs, *columns)), strict=True):
        try:
            with torch.no_grad():  # or the parameters that are not named would keep a graph
                each, outputs = vmap(partial(grad(of_one, has_aux=True), weights))(*part)
        except RuntimeError:  # the model branches on values, or has an operation that vmap lacks
            each, outputs = _one_by_one(of_one, weights, part)
        factors = clipping(torch.stack(list(map(_squares, each.values()))).sum(0), bound)
        for name, own in each.items():
            sums[name] += torch.tensordot(factors, finite(own), 1)
        logits.append(outputs)
    return sums, torch.cat(logits)


def _one_by_one(
    of_one: Callable[..., tuple[Tensor, Tensor]], weights: Tensors, part: tuple[Tensor, ...]
) -> tuple[Tensors, Tensor]:
    leaves, rows = {name: own.detach().requires_grad_() for name, own in weights.items()}, []
    for row in zip(*part, strict=True):
        with torch.backends.cudnn.flags(enabled=False):  # its RNNs have no gradient in eval mode
            value, logits = of_one(leaves, *row)
        own = torch.autograd.grad(value, list(leaves.values()), materialize_grads=True)
        rows.append((*own, logits))
    *each, logits = map(torch.stack, zip(*rows, strict=True))
    return dict(zip(leaves, each, strict=True)), logits
