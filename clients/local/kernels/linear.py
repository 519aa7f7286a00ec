"""A linear layer on a CPU, for a batch so small that a BLAS call is mostly set-up.

The weights are read once each way, and the backward pass skips the outputs that ReLU blocked for
the whole batch. It can also take the weights' step, so that their gradient is never stored.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn

from clients.local.kernels.rows import Array, aligned_copy, aligned_zeros
from clients.local.kernels.tiles import DOTS_ACROSS, DOTS_DOWN, ROWS, add_product, dots, row_starts

LARGEST_BATCH = 16


def rectified_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    fits = inputs.dim() == 2 and inputs.shape[1] == layer.in_features
    if not fits or len(inputs) > LARGEST_BATCH or inputs.dtype != torch.float32:
        return layer(inputs).relu_()
    return _RectifiedLinear.apply(inputs, layer.weight, layer.bias)


class _RectifiedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        outputs = torch.from_numpy(linear_outputs(*map(_array, (inputs, weight, bias)))).relu_()
        ctx.save_for_backward(inputs, weight, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, outputs = ctx.saved_tensors
        gradient = gradient * (outputs > 0)
        if torch.is_grad_enabled():  # a penalty on gradients needs their graph
            return gradient @ weight, gradient.T @ inputs, gradient.sum(0)
        dw = torch.zeros(weight.shape)
        x, w, g = map(_array, (inputs, weight, gradient))
        dx = linear_backward(x, w, g, dw.numpy(), 1.0)
        return torch.from_numpy(dx), dw, gradient.sum(0)


def _array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.detach().numpy())


@njit(cache=True)
def linear_outputs(x: Array, w: Array, bias: Array) -> Array:
    (batch, width), outs = x.shape, len(w)
    xs, y = aligned_copy(x), np.empty((batch, outs), np.float32)
    samples, rows = row_starts(batch, DOTS_DOWN, width), row_starts(outs, DOTS_ACROSS, width)
    tile = np.empty((DOTS_DOWN, DOTS_ACROSS), np.float32)
    for out in range(0, outs, DOTS_ACROSS):
        for sample in range(0, batch, DOTS_DOWN):
            # numba supplies an intrinsic's first argument.
            dots(tile, xs, samples[sample:], w, rows[out:], width)  # type: ignore[call-arg]
            for i in range(min(DOTS_DOWN, batch - sample)):
                for j in range(min(DOTS_ACROSS, outs - out)):
                    y[sample + i, out + j] = tile[i, j] + bias[out + j]
    return y


@njit(cache=True)
def linear_backward(x: Array, w: Array, g: Array, target: Array, scale: float) -> Array:
    """The inputs' gradient. The weights', times `scale`, is added to `target`, which may be `w`."""
    (batch, width), outs = x.shape, len(w)
    samples, by_sample = row_starts(batch, ROWS, width), row_starts(batch + ROWS, ROWS, 1)
    stride = len(samples)
    # Rows that only fill a tile have no share, and so add nothing.
    shares, steps = aligned_zeros((outs + ROWS) * stride), aligned_zeros((outs + ROWS) * stride)
    rows, by_row, live = row_starts(outs, ROWS, width), row_starts(outs + ROWS, ROWS, stride), 0
    for out in range(outs):
        rows[live], is_live = out * width, False
        for sample in range(batch):
            shares[live * stride + sample] = g[sample, out]
            steps[live * stride + sample] = g[sample, out] * np.float32(scale)
            is_live |= g[sample, out] != 0
        live += is_live

    xs, dx = aligned_copy(x), aligned_zeros(x.size)
    for first in range(0, live, ROWS):
        own, places, count = rows[first:], by_row[first:], min(ROWS, live - first)
        for at in range(0, batch, ROWS):
            add_product(dx, samples[at:], shares, by_sample[at:], places, w, own, count, width)  # type: ignore[call-arg]
        add_product(target, own, steps, places, by_sample, xs, samples, batch, width)  # type: ignore[call-arg]
    return dx.reshape(x.shape)
