"""Convolution, 2 x 2 max-pooling and ReLU on a CPU: one forward pass, and a sparse backward one.

Pooling passes a gradient to one output in four, and ReLU blocks some of those. A dense kernel
multiplies all these zeros. This one skips them.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn
from torch.nn import functional

from clients.local.kernels.rows import LANES, Array, add_five, add_rows, aligned_zeros
from clients.local.kernels.windows import convolve_and_pool


def pooled_convolution(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    return _PooledConvolution.apply(inputs, layer.weight, layer.bias)


class _PooledConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x, w = _channels_last(inputs), _channels_last(weight)
        if x.shape[3] != w.shape[3] or min(np.subtract(x.shape, w.shape)[1:3]) < 1:
            raise RuntimeError(f"Inputs {inputs.shape} do not fit a convolution {weight.shape}.")
        y, ctx.winners = convolve_and_pool(x, w, bias.detach().numpy())
        ctx.save_for_backward(inputs, weight, bias, outputs := _channels_first(y))
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias, outputs = ctx.saved_tensors
        if torch.is_grad_enabled():  # a penalty on gradients needs their graph
            return _dense_gradients(gradient, inputs, weight, bias)
        x, w, y, g = map(_channels_last, (inputs, weight, outputs, gradient))
        dx, dw, db = _gradients(x, w, y, g, ctx.winners, ctx.needs_input_grad[0])
        of_inputs = _channels_first(dx) if ctx.needs_input_grad[0] else None
        return of_inputs, _channels_first(dw), torch.from_numpy(db)


def _dense_gradients(gradient: Tensor, *operands: Tensor) -> tuple[Tensor | None, ...]:
    inputs, weight, bias = operands
    outputs = functional.max_pool2d(functional.conv2d(inputs, weight, bias), 2).relu()
    wanted = [operand for operand in operands if operand.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, gradient, create_graph=True))
    return tuple(next(found) if operand.requires_grad else None for operand in operands)


def _channels_last(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.detach().numpy().transpose(0, 2, 3, 1))


def _channels_first(array: Array) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array).transpose(0, 3, 1, 2))


@njit(cache=True)
def _gradients(
    x: Array, w: Array, y: Array, g: Array, winners: Array, needs_dx: bool
) -> tuple[Array, Array, Array]:
    """With channels last, each row of a kernel covers one unbroken span of the input."""
    batch, height, width, channels = x.shape
    outs, rows, columns, _ = w.shape
    cells, span, line = y.shape[1] * y.shape[2], columns * channels, width * channels
    across = width - columns + 1
    places = (height - rows + 1) * across
    corners = np.empty(places, np.int64)  # where in a sample each output's window starts
    for place in range(places):
        corners[place] = place // across * line + place % across * channels

    # Spans are rounded up to whole vectors. The surplus meets zero weights, or is cut off.
    wide = -(-span // LANES) * LANES
    xs, dx = aligned_zeros(x.size + LANES), aligned_zeros(x.size + LANES)
    ws, dw = aligned_zeros(outs * rows * wide), aligned_zeros(outs * rows * wide)
    db = np.zeros(outs, np.float32)
    _copy(xs, x.ravel(), 1, x.size, x.size)
    _copy(ws, w.ravel(), outs * rows, wide, span)
    y, g, winners = y.ravel(), g.ravel(), winners.ravel()

    windows, scales = np.empty(cells, np.int64), np.empty(cells, np.float32)
    kernels, shares = np.empty((places, outs), np.int64), np.empty((places, outs), np.float32)
    for sample in range(batch):
        start, counts = sample * height * line, np.zeros(places, np.int64)
        for out in range(outs):
            live, total = 0, np.float32(0)
            for cell in range(cells):
                # Every entry is written, and only a live one is counted: a branch would be slower.
                at = np.uint64((sample * cells + cell) * outs + out)
                won, is_live = np.uint64(winners[at]), y[at] > 0
                windows[live], scales[live] = start + corners[won], g[at]
                live += is_live
                total += g[at] * np.float32(is_live)
                if needs_dx:
                    kernels[won, counts[won]] = out * rows * wide
                    shares[won, counts[won]] = g[at]
                    counts[won] += is_live
            db[out] += total
            if wide == LANES and rows == 5:  # a lone vector's additions would wait for each other
                add_five(dw, out * rows * wide, xs, 0, windows, scales, live, line)
                continue
            for row in range(rows):
                add_rows(dw, (out * rows + row) * wide, xs, row * line, windows, scales, live, wide)
        for row in range(rows if needs_dx else 0):
            for place in range(places):
                to = start + corners[place] + row * line
                add_rows(dx, to, ws, row * wide, kernels[place], shares[place], counts[place], wide)
    of_weights = np.ascontiguousarray(dw.reshape(outs, rows, wide)[:, :, :span])
    return dx[: x.size].reshape(x.shape), of_weights.reshape(w.shape), db


@njit(inline="always")
def _copy(target: Array, source: Array, rows: int, stride: int, length: int) -> None:
    for row in range(rows):
        to, of = np.uint64(row * stride), np.uint64(row * length)
        for k in range(np.uint64(length)):
            target[to + k] = source[of + k]
