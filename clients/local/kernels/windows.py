"""Convolution, 2 x 2 max-pooling and ReLU in one pass, with the sums in vector registers.

For a small batch PyTorch spends as long rearranging and pooling as it does multiplying.
"""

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
    addresses,
    aligned_zeros,
    spread,
    unwrapped,
)

_OUTS = 2 * LANES  # channels at a time
_CELLS = LANES // 8  # pooled outputs at a time: with AVX-512 there are registers for two


@njit(cache=True)
def convolve_and_pool(x: Array, w: Array, bias: Array) -> tuple[Array, Array]:
    """With channels last: the outputs, and for each the place in its sample that won the pool."""
    batch, height, width, channels = x.shape
    outs, rows, columns, _ = w.shape
    across, line, span = width - columns + 1, width * channels, columns * channels
    shape = batch, (height - rows + 1) // 2, across // 2
    cells, blocks = shape[0] * shape[1] * shape[2], -(-outs // _OUTS)

    padded = -(-cells // _CELLS) * _CELLS  # a surplus cell reads the first window
    corners, places = np.zeros(4 * padded, np.int64), np.zeros(4 * padded, np.int32)
    for at, (sample, down, along, rise, step) in enumerate(np.ndindex(*shape, 2, 2)):
        row, column = 2 * down + rise, 2 * along + step
        corners[at] = (sample * height + row) * line + column * channels
        places[at] = row * across + column
    taps = np.empty(rows * span, np.int64)  # where in a window each weight's input is
    for tap in range(len(taps)):
        taps[tap] = tap // span * line + tap % span

    y = np.empty((padded, blocks * _OUTS), np.float32)
    won = np.empty(y.shape, np.int32)
    kernels = w.reshape(outs, len(taps))
    for first in range(0, outs, _OUTS):
        # The biases, then each tap's weights.
        block = aligned_zeros((1 + len(taps)) * _OUTS).reshape(-1, _OUTS)
        for out in range(min(_OUTS, outs - first)):
            block[0, out] = bias[first + out]
            for tap in range(len(taps)):
                block[1 + tap, out] = kernels[first + out, tap]
        for cell in range(0, padded, _CELLS):
            # numba supplies an intrinsic's first argument.
            _pool(y, won, cell, first, y.shape[1], x, corners, places, block, taps, len(taps))  # type: ignore[call-arg]
    return (
        np.ascontiguousarray(y[:cells, :outs]).reshape(*shape, outs),
        np.ascontiguousarray(won[:cells, :outs]).reshape(*shape, outs),
    )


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
                term = builder.fmul(value, factor, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)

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
