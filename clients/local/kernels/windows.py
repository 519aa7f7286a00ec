"""Convolution, 2 x 2 max-pooling and ReLU in one pass, with the sums in vector registers.

For a small batch PyTorch spends as long rearranging and pooling as it does multiplying.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from clients.local.kernels.rows import (
    INDEX,
    LANES,
    VECTOR,
    Array,
    accumulate,
    addresses,
    aligned_zeros,
    spread,
    unwrapped,
)

_OUTS = 2 * LANES  # channels at a time
_CELLS = LANES // 8  # pooled outputs at a time: with AVX-512 there are registers for two


@dataclass(frozen=True)
class Windows:
    """Where a convolution reads, in one sample with channels last."""

    shape: tuple[int, int, int]  # of the pooled outputs
    taps: Array  # in a window, each weight's input
    corners: Array  # each place's window
    places: Array  # the four places of each pooled output


@lru_cache
def windows_of(sample: tuple[int, ...], weights: tuple[int, ...]) -> Windows:
    (height, width, channels), (outs, rows, columns, expected) = sample, weights
    if channels != expected or height <= rows or width <= columns:  # the kernels check no bounds
        raise RuntimeError(f"Inputs {sample} do not fit a convolution {weights}, channels last.")
    offsets = np.arange(height * width * channels).reshape(sample)
    corners = offsets[: height - rows + 1, : width - columns + 1, 0]
    down, across = len(corners) // 2, corners.shape[1] // 2
    pooled = np.arange(corners.size).reshape(corners.shape)[: 2 * down, : 2 * across]
    places = pooled.reshape(down, 2, across, 2).swapaxes(1, 2)
    taps = offsets[:rows, :columns]
    return Windows((down, across, outs), taps.flatten(), corners.flatten(), places.flatten())


def convolve_and_pool(x: Array, w: Array, bias: Array) -> tuple[Array, Array]:
    """With channels last: the outputs, and for each the place in its sample that won the pool."""
    at = windows_of(x.shape[1:], w.shape)
    both = _convolve_and_pool(x, w.reshape(len(w), -1), bias, at.taps, at.corners, at.places)
    cells, shape = len(x) * len(at.places) // 4, (len(x), *at.shape)
    y, won = (np.ascontiguousarray(own[:cells, : len(w)]).reshape(shape) for own in both)
    return y, won


@njit(cache=True)
def _convolve_and_pool(
    x: Array, kernels: Array, bias: Array, taps: Array, own_corners: Array, own_places: Array
) -> tuple[Array, Array]:
    outs, cells = len(kernels), len(x) * len(own_places) // 4
    padded = -(-cells // _CELLS) * _CELLS  # a surplus cell reads the first window
    corners, places = np.zeros(4 * padded, np.int64), np.zeros(4 * padded, np.int32)
    for sample in range(len(x)):
        for window, place in enumerate(own_places):
            at = np.uint64(sample * len(own_places) + window)
            corners[at], places[at] = sample * x[0].size + own_corners[np.uint64(place)], place

    y = np.empty((padded, -(-outs // _OUTS) * _OUTS), np.float32)
    won = np.empty(y.shape, np.int32)
    for first in range(0, outs, _OUTS):
        # The biases, then each tap's weights.
        block, own = aligned_zeros((1 + len(taps)) * _OUTS), np.uint64(min(_OUTS, outs - first))
        for out in range(own):
            block[out] = bias[first + out]
        for tap in range(len(taps)):
            for out in range(own):
                block[np.uint64((1 + tap) * _OUTS + out)] = kernels[np.uint64(first + out), tap]
        for cell in range(0, padded, _CELLS):
            # numba supplies an intrinsic's first argument.
            _pool(y, won, cell, first, y.shape[1], x, corners, places, block, taps, len(taps))  # type: ignore[call-arg]
    return y, won


def _generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    values = unwrapped(context, builder, signature, arguments)
    y, won, cell, first, stride, x, corners, places, block, taps, count = values
    whole = cell.type

    def of_window(array: Any, window: int) -> Any:
        at = builder.add(builder.mul(cell, whole(4)), whole(window))
        return builder.load(builder.gep(array, [at]))

    def weights(row: Any) -> list[Any]:
        start = builder.mul(row, whole(_OUTS))
        return [builder.load(at, align=4) for at in addresses(builder, block, start, 2)]

    windows = [builder.gep(x, [of_window(corners, window)]) for window in range(4 * _CELLS)]
    sums = [[cgutils.alloca_once_value(builder, b) for b in weights(whole(0))] for _ in windows]
    with cgutils.for_range(builder, count) as loop:
        tap = builder.load(builder.gep(taps, [loop.index]))
        factors = weights(builder.add(loop.index, whole(1)))
        for window, totals in zip(windows, sums, strict=True):
            value = spread(builder, builder.load(builder.gep(window, [tap])))
            for total, factor in zip(totals, factors, strict=True):
                accumulate(builder, total, value, factor)

    for own in range(_CELLS):
        start = builder.add(builder.mul(builder.add(cell, whole(own)), stride), first)
        targets = addresses(builder, y, start, 2), addresses(builder, won, start, 2)
        for half, (to_y, to_won) in enumerate(zip(*targets, strict=True)):
            best, place = VECTOR([0] * LANES), ir.VectorType(INDEX, LANES)(None)  # zero is ReLU
            for window in range(4 * own, 4 * own + 4):
                total = builder.load(sums[window][half])
                is_nan = builder.fcmp_unordered("uno", total, total)
                wins = builder.or_(builder.fcmp_ordered(">", total, best), is_nan)
                best = builder.select(wins, total, best)
                place = builder.select(wins, spread(builder, of_window(places, window)), place)
            builder.store(best, to_y, align=4)
            builder.store(place, to_won, align=4)
    return context.get_dummy_value()


@intrinsic
def _pool(
    _: Any,
    y: Any,
    won: Any,
    cell: Any,
    first: Any,
    stride: Any,
    x: Any,
    corners: Any,
    places: Any,
    block: Any,
    taps: Any,
    count: Any,
) -> Any:
    """Fill _CELLS cells of _OUTS channels, from `cell` and `first` on. No bounds are checked."""
    kinds = y, won, cell, first, stride, x, corners, places, block, taps, count
    return types.void(*kinds), _generate
