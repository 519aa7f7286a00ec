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

from clients.local.kernels.rows import LANES, Array, add_five, add_rows, aligned_copy, aligned_zeros
from clients.local.kernels.tiles import COLUMNS, ROWS, add_product, row_starts
from clients.local.kernels.windows import convolve_and_pool, windows_of


def pooled_convolution(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    return _PooledConvolution.apply(inputs, layer.weight, layer.bias)


class _PooledConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x, w = channels_last(inputs), channels_last(weight)
        y, ctx.winners = convolve_and_pool(x, w, bias.detach().numpy())
        ctx.save_for_backward(inputs, weight, bias, outputs := _channels_first(y))
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias, outputs = ctx.saved_tensors
        if torch.is_grad_enabled():  # a penalty on gradients needs their graph
            return _dense_gradients(gradient, inputs, weight, bias)
        x, w, y, g = map(channels_last, (inputs, weight, outputs, gradient))
        dw, db, needs_dx = np.zeros_like(w), np.zeros(len(w), np.float32), ctx.needs_input_grad[0]
        dx = pooled_backward(x, w, y, g, ctx.winners, needs_dx, dw, db, 1.0)
        return _channels_first(dx) if needs_dx else None, _channels_first(dw), torch.from_numpy(db)


def _dense_gradients(gradient: Tensor, *operands: Tensor) -> tuple[Tensor | None, ...]:
    inputs, weight, bias = operands
    outputs = functional.max_pool2d(functional.conv2d(inputs, weight, bias), 2).relu()
    wanted = [operand for operand in operands if operand.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, gradient, create_graph=True))
    return tuple(next(found) if operand.requires_grad else None for operand in operands)


def channels_last(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.detach().numpy().transpose(0, 2, 3, 1))


def _channels_first(array: Array) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array).transpose(0, 3, 1, 2))


def pooled_backward(
    x: Array,
    w: Array,
    y: Array,
    g: Array,
    winners: Array,
    needs_dx: bool,
    to_weights: Array,
    to_bias: Array,
    scale: float,
) -> Array:
    """The inputs' gradient. The others, times `scale`, are added to targets, which may be `w`."""
    (outs, _, columns, channels), at = w.shape, windows_of(x.shape[1:], w.shape)
    g, winners = _unblocked(g, y, to_bias, scale), winners.ravel()
    if not needs_dx and columns * channels <= 8 and outs % COLUMNS == 0:
        dw = _few_taps(x, g, winners, at.taps, at.corners, outs).reshape(-1, outs)
        to_weights += scale * dw[: len(at.taps)].T.reshape(w.shape)
        return x[:0]
    dx = _sparse(x, w, g, winners, at.corners, needs_dx, to_weights.reshape(-1), scale)
    return dx[: x.size].reshape(-1, *x.shape[1:])


@njit(cache=True)
def _unblocked(g: Array, y: Array, to_bias: Array, scale: float) -> Array:
    """The gradient that ReLU lets pass, flat. Its sum, times `scale`, is added to `to_bias`."""
    outs, gradients, outputs = len(to_bias), g.ravel(), y.ravel()
    passed, sums = np.empty(g.size, np.float32), aligned_zeros(outs)
    for cell in range(0, g.size, outs):
        for out in range(outs):
            at = np.uint64(cell + out)
            passed[at] = gradients[at] * np.float32(outputs[at] > 0)
            sums[out] += passed[at]
    _add(to_bias, sums, scale)
    return passed


@njit(cache=True)
def _sparse(
    x: Array,
    w: Array,
    g: Array,
    winners: Array,
    corners: Array,
    needs_dx: bool,
    target: Array,
    scale: float,
) -> Array:
    """With channels last, each row of a kernel covers one unbroken span of the input."""
    batch, height, width, channels = x.shape
    outs, rows, columns, _ = w.shape
    cells, places = len(g) // max(1, batch * outs), len(corners)
    span, line = columns * channels, width * channels

    # Spans are rounded up to whole vectors. The surplus meets zero weights, or is cut off.
    wide = -(-span // LANES) * LANES
    xs, dx = aligned_copy(x), aligned_zeros(x.size + LANES if needs_dx else 0)
    ws, dw = w.ravel(), aligned_zeros(outs * rows * wide)
    if needs_dx and wide > span:
        ws, flat = aligned_zeros(len(dw)), ws
        for row in range(outs * rows):
            _add(ws[row * wide : row * wide + span], flat[row * span :], 1.0)

    windows, scales = np.empty(cells, np.int64), np.empty(cells, np.float32)
    kernels, shares = np.empty((places, outs), np.int64), np.empty((places, outs), np.float32)
    for sample in range(batch):
        start, counts = sample * height * line, np.zeros(places, np.int64)
        for out in range(outs):
            live = 0
            for cell in range(cells):
                # Every entry is written, and only a live one is counted: a branch would be slower.
                at = np.uint64((sample * cells + cell) * outs + out)
                won, is_live = np.uint64(winners[at]), g[at] != 0
                windows[live], scales[live] = start + corners[won], g[at]
                live += is_live
                if needs_dx:
                    kernels[won, counts[won]] = out * rows * wide
                    shares[won, counts[won]] = g[at]
                    counts[won] += is_live
            if wide == LANES and rows == 5:  # a lone vector's additions would wait for each other
                add_five(dw, out * rows * wide, xs, 0, windows, scales, live, line)
                continue
            for row in range(rows if live else 0):
                add_rows(dw, (out * rows + row) * wide, xs, row * line, windows, scales, live, wide)
        for row in range(rows if needs_dx else 0):
            for place in range(places):
                to = start + corners[place] + row * line
                add_rows(dx, to, ws, row * wide, kernels[place], shares[place], counts[place], wide)
    for row in range(outs * rows):
        _add(target[row * span : (row + 1) * span], dw[row * wide :], scale)
    return dx


@njit(cache=True)
def _few_taps(x: Array, g: Array, winners: Array, taps: Array, corners: Array, outs: int) -> Array:
    """The weights' gradient by tap, densely: on grey images, listing the zeros would cost more."""
    filled, starts = row_starts(len(taps), ROWS, 1), row_starts(len(corners), 1, outs)
    for at in range(len(filled)):
        filled[at] = taps[filled[at]]
    dw, targets = aligned_zeros(len(filled) * outs), row_starts(len(filled), 1, outs)
    for sample in range(len(x)):
        dense, size = aligned_zeros(len(corners) * outs), len(g) // len(x)
        for cell in range(sample * size, (sample + 1) * size, outs):
            for out in range(outs):
                cell_out = np.uint64(cell + out)  # added, since a blocked one names place 0
                dense[np.uint64(winners[cell_out] * outs + out)] += g[cell_out]
        for first in range(0, len(filled), ROWS):
            own, count = filled[first:], len(starts)
            add_product(dw, targets[first:], x[sample], own, corners, dense, starts, count, outs)  # type: ignore[call-arg]
    return dw


@njit(cache=True)
def _add(target: Array, source: Array, scale: float) -> None:
    for at in range(len(target)):
        target[at] += np.float32(scale) * source[at]
