"""A linear layer and its ReLU on a CPU, for a batch so small that a BLAS call is mostly set-up.

The weights are read once each way, and the backward pass skips the outputs that ReLU blocked.
Under plain SGD it can also take the weights' step, so that their gradient is never stored.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn

from clients.local.kernels.rows import Array, add_rows, aligned_zeros

LARGEST_BATCH = 16
_BLOCK = 8  # rows of weights that stay in the fastest cache together


def rectified_linear(layer: nn.Linear, inputs: Tensor, rate: float = 0.0) -> Tensor:
    """With a `rate`, the backward pass may move the weights in place of giving their gradient."""
    fits = inputs.dim() == 2 and inputs.shape[1] == layer.in_features
    if not fits or len(inputs) > LARGEST_BATCH or inputs.dtype != torch.float32:
        return layer(inputs).relu_()
    return _RectifiedLinear.apply(inputs, layer.weight, layer.bias, rate)


class _RectifiedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, rate: float) -> Tensor:
        ctx.rate = rate if weight.requires_grad and weight.is_contiguous() else 0.0
        outputs = torch.from_numpy(_outputs(*map(_array, (inputs, weight, bias))))
        ctx.save_for_backward(inputs, weight, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, outputs = ctx.saved_tensors
        if torch.is_grad_enabled():  # a penalty on gradients needs their graph
            gradient = gradient * (outputs > 0)
            return gradient @ weight, gradient.T @ inputs, gradient.sum(0), None
        x, w, y, g = map(_array, (inputs, weight, outputs, gradient))
        dx, dw, db = map(torch.from_numpy, _gradients(x, w, y, g, ctx.rate))
        return dx, None if ctx.rate else dw, db, None


def _array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.detach().numpy())


@njit(cache=True, fastmath={"reassoc", "contract"})
def _outputs(x: Array, w: Array, bias: Array) -> Array:
    """Four outputs of two samples at a time. At the edges, the last one is done again."""
    y, last = np.empty((len(x), len(w)), np.float32), len(w) - 1
    for o in range(0, len(w), 4):
        p, q, r = min(o + 1, last), min(o + 2, last), min(o + 3, last)
        wo, wp, wq, wr = w[o], w[p], w[q], w[r]
        for a in range(0, len(x), 2):
            b = min(a + 1, len(x) - 1)
            xa, xb = x[a], x[b]
            ao = ap = aq = ar = bo = bp = bq = br = np.float32(0)
            for k in range(len(xa)):
                u, v = xa[k], xb[k]
                ao, ap, aq, ar = ao + u * wo[k], ap + u * wp[k], aq + u * wq[k], ar + u * wr[k]
                bo, bp, bq, br = bo + v * wo[k], bp + v * wp[k], bq + v * wq[k], br + v * wr[k]
            y[a, o], y[a, p], y[a, q], y[a, r] = ao, ap, aq, ar
            y[b, o], y[b, p], y[b, q], y[b, r] = bo, bp, bq, br
    return np.maximum(y + bias, np.float32(0))


@njit(cache=True, fastmath={"contract"})
def _gradients(x: Array, w: Array, y: Array, g: Array, rate: float) -> tuple[Array, Array, Array]:
    (batch, width), outs = x.shape, len(w)
    xs, ws, step = aligned_zeros(x.size), w.ravel(), np.float32(-rate)
    xs[:] = x.ravel()
    dx, dw = aligned_zeros(x.size), aligned_zeros(width if rate else w.size)
    db = np.zeros(outs, np.float32)
    starts, scales = np.empty(batch + _BLOCK, np.int64), np.empty(batch + _BLOCK, np.float32)
    for first in range(0, outs, _BLOCK):
        last = min(first + _BLOCK, outs)
        for sample in range(batch):
            live = 0
            for out in range(first, last):
                starts[live], scales[live] = out * width, g[sample, out]
                live += y[sample, out] > 0
            add_rows(dx, sample * width, ws, 0, starts, scales, live, width)
        for out in range(first, last):
            live = 0
            for sample in range(batch):
                starts[live], scales[live] = sample * width, g[sample, out]
                live += y[sample, out] > 0
            db[out] = scales[:live].sum()
            if live:
                add_rows(dw, 0 if rate else out * width, xs, 0, starts, scales, live, width)
            row = w[out]
            for at in range(width if live and rate else 0):
                row[at] += step * dw[at]
                dw[at] = 0
    return dx.reshape(x.shape), dw.reshape(-1, width), db
