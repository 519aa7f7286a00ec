"""Whole steps of plain SGD on a CPU without autograd, which takes two fifths of a small step."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numba import njit
from torch import Tensor, nn

from clients.local.kernels.linear import linear_backward, linear_outputs
from clients.local.kernels.pooled import channels_last, pooled_backward
from clients.local.kernels.rows import Array
from clients.local.kernels.windows import convolve_and_pool
from fl_debias.algorithms.dbe import Dbe


class Descent:
    """For pooled convolutions, a rectified linear layer and a head. It moves their own weights."""

    def __init__(
        self, layers: Sequence[nn.Module], dbe: Dbe | None, rate: float, private_rate: float
    ) -> None:
        *convolutions, self.hidden, self.head = (
            tuple(map(_view, own.parameters())) for own in layers
        )
        self.convolutions, self.dbe = convolutions, dbe
        self.rate, self.private_rate = rate, private_rate

    def train(self, batches: Iterable[tuple[Tensor, Tensor]]) -> float:
        """The mean cross-entropy."""
        with np.errstate(all="ignore"):  # the caller looks for divergence
            losses = [self._step(channels_last(x), labels.numpy()) for x, labels in batches]
        return sum(losses) / len(losses)

    def _step(self, x: Array, labels: Array) -> float:
        passes = []
        for weight, bias in self.convolutions:
            y, winners = convolve_and_pool(x, weight, bias)
            passes.append((x, weight, bias, y, winners))
            x = y
        maps = np.ascontiguousarray(x.transpose(0, 3, 1, 2))
        flat = maps.reshape(len(x), self.hidden[0].shape[1])
        features = np.maximum(linear_outputs(flat, *self.hidden), 0)

        loss, g = self._step_head(features, labels)
        g = self._step_linear(self.hidden, flat, g * (features > 0))
        g = np.ascontiguousarray(g.reshape(maps.shape).transpose(0, 2, 3, 1))
        while passes:
            x, weight, bias, y, winners = passes.pop()
            g = pooled_backward(x, weight, y, g, winners, bool(passes), weight, bias, -self.rate)
        return loss

    def _step_head(self, features: Array, labels: Array) -> tuple[float, Array]:
        """The loss, and its gradient in the features."""
        offset = self.dbe.offset() if self.dbe else None
        prbm = None if offset is None else _view(offset)
        shifted = features if prbm is None else features + prbm
        loss, g = _cross_entropy(linear_outputs(shifted, *self.head), labels)
        g = self._step_linear(self.head, shifted, g)
        if prbm is not None:
            prbm -= self.private_rate * g.sum(0)
        if self.dbe and (pull := self.dbe.penalty_gradient(features)) is not None:
            g += pull
        return loss, g

    def _step_linear(self, layer: tuple[Array, ...], x: Array, g: Array) -> Array:
        weight, bias = layer
        bias -= self.rate * g.sum(0)
        return linear_backward(x, weight, g, weight, -self.rate)


def _view(weight: Tensor) -> Array:
    values = weight.detach().numpy()
    return values.transpose(0, 2, 3, 1) if values.ndim == 4 else values


@njit(cache=True, boundscheck=True, error_model="numpy")
def _cross_entropy(logits: Array, labels: Array) -> tuple[float, Array]:
    """The mean, and its gradient."""
    (batch, classes), loss, gradient = logits.shape, 0.0, np.empty(logits.shape, np.float32)
    for sample in range(batch):
        own, top, total = logits[sample], -np.inf, 0.0
        for logit in own:
            top = max(top, logit)
        for at in range(classes):
            gradient[sample, at] = math.exp(own[at] - top)
            total += gradient[sample, at]
        loss += math.log(total) + top - own[labels[sample]]
        for at in range(classes):
            gradient[sample, at] = (gradient[sample, at] / total - (at == labels[sample])) / batch
    return loss / batch, gradient
