"""Small products of matrices, a tile at a time, with the sums in vector registers.

No bounds are checked.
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
    accumulate,
    addresses,
    spread,
    unwrapped,
)

# AVX-512 has 32 registers, and AVX2 has 16.
ROWS, COLUMNS = 5 * LANES // 8, 2 * LANES
DOTS_DOWN, DOTS_ACROSS = 5, LANES // 4


@njit(cache=True)
def row_starts(count: int, tile: int, width: int) -> Array:
    """Of so many rows. The last one is repeated to fill a tile."""
    starts = np.empty(-(-count // tile) * tile, np.int64)
    for row in range(len(starts)):
        starts[row] = min(row, count - 1) * width
    return starts


def _zero_sums(builder: Any, rows: int, columns: int) -> list[list[Any]]:
    zero = VECTOR([0] * LANES)
    return [[cgutils.alloca_once_value(builder, zero) for _ in range(columns)] for _ in range(rows)]


def _item(builder: Any, array: Any, at: Any) -> Any:
    return builder.load(builder.gep(array, [INDEX(at) if isinstance(at, int) else at]))


def _add_product(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    values = unwrapped(context, builder, signature, arguments)
    target, targets, left, rows, columns, right, starts, count, width = values
    lefts = [builder.gep(left, [_item(builder, rows, row)]) for row in range(ROWS)]
    with cgutils.for_range_slice(builder, width.type(0), width, width.type(COLUMNS)) as (first, _):
        sums = _zero_sums(builder, ROWS, 2)
        with cgutils.for_range(builder, count) as loop:
            start = builder.add(_item(builder, starts, loop.index), first)
            factors = [builder.load(at, align=4) for at in addresses(builder, right, start, 2)]
            column = _item(builder, columns, loop.index)
            for own, totals in zip(lefts, sums, strict=True):
                value = spread(builder, _item(builder, own, column))
                for total, factor in zip(totals, factors, strict=True):
                    accumulate(builder, total, value, factor)
        for row, totals in enumerate(sums):
            start = builder.add(_item(builder, targets, row), first)
            for total, at in zip(totals, addresses(builder, target, start, 2), strict=True):
                builder.store(builder.fadd(builder.load(at, align=4), builder.load(total)), at, 4)
    return context.get_dummy_value()


@intrinsic
def add_product(
    _: Any,
    target: Any,
    targets: Any,
    left: Any,
    rows: Any,
    columns: Any,
    right: Any,
    starts: Any,
    count: Any,
    width: Any,
) -> Any:
    """For i < ROWS, k < count, and a `width` that is a multiple of COLUMNS:

    target[targets[i]:][:width] += left[rows[i] + columns[k]] * right[starts[k]:][:width]
    """
    kinds = target, targets, left, rows, columns, right, starts, count, width
    return types.void(*kinds), _add_product


def _dots(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    target, left, lefts, right, rights, width = unwrapped(context, builder, signature, arguments)
    lefts = [builder.gep(left, [_item(builder, lefts, row)]) for row in range(DOTS_DOWN)]
    rights = [builder.gep(right, [_item(builder, rights, row)]) for row in range(DOTS_ACROSS)]
    sums, ahead = _zero_sums(builder, DOTS_DOWN, DOTS_ACROSS), width.type(DOTS_ACROSS)
    with cgutils.for_range_slice(builder, width.type(0), width, width.type(LANES)) as (at, _):
        factors = [builder.load(*addresses(builder, own, at, 1), align=4) for own in rights]
        for own in rights:  # the next tile's rows, which the CPU would not fetch across a page
            _prefetch(builder, builder.gep(own, [builder.add(at, builder.mul(width, ahead))]))
        for own, totals in zip(lefts, sums, strict=True):
            values = builder.load(*addresses(builder, own, at, 1), align=4)
            for total, factor in zip(totals, factors, strict=True):
                accumulate(builder, total, values, factor)
    for place, total in enumerate(total for totals in sums for total in totals):
        builder.store(_sum(builder, builder.load(total)), builder.gep(target, [INDEX(place)]))
    return context.get_dummy_value()


def _prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INDEX, INDEX, INDEX])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    to_read, into_second_cache, as_data = INDEX(0), INDEX(2), INDEX(1)
    address = builder.bitcast(address, cgutils.voidptr_t)
    builder.call(prefetch, [address, to_read, into_second_cache, as_data])


def _sum(builder: Any, vector: Any) -> Any:
    while half := vector.type.count // 2:
        parts = (ir.VectorType(INDEX, half)(list(range(at, at + half))) for at in (0, half))
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, part) for part in parts))
    return builder.extract_element(vector, INDEX(0))


@intrinsic
def dots(_: Any, target: Any, left: Any, lefts: Any, right: Any, rights: Any, width: Any) -> Any:
    """For i < DOTS_DOWN, j < DOTS_ACROSS, and a `width` that is a multiple of LANES:

    target[i, j] = left[lefts[i]:][:width] @ right[rights[j]:][:width]
    """
    return types.void(target, left, lefts, right, rights, width), _dots
