"""A weighted sum of rows, accumulated in vector registers.

Numba vectorises a plain loop too, but then loads and stores the sum for every row, which takes
twice as long. The vectors are LLVM's portable ones, so this runs on any CPU.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]
LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
VECTOR, INDEX = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32)


def unwrapped(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """An intrinsic's arguments, each array as the address of its data."""
    return [
        context.make_array(kind)(context, builder, value).data
        if isinstance(kind, types.Array)
        else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def addresses(builder: Any, array: Any, start: Any, vectors: int, step: Any = None) -> list[Any]:
    """Of vectors that lie `step` elements apart, or side by side."""
    kind, whole = ir.VectorType(array.type.pointee, LANES).as_pointer(), start.type
    first, step = builder.gep(array, [start]), whole(LANES) if step is None else step
    gaps = (builder.mul(step, whole(vector)) for vector in range(vectors))
    return [builder.bitcast(builder.gep(first, [gap]), kind) for gap in gaps]


def spread(builder: Any, value: Any) -> Any:
    """A vector with the value in every lane."""
    vector = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, INDEX(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(INDEX, LANES)(None))


def accumulate(builder: Any, total: Any, left: Any, right: Any) -> None:
    term = builder.fmul(left, right, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)


def _adder(vectors: int) -> Any:
    """`add_rows` for a length of so many vectors, which lie `step` apart in the source."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = unwrapped(context, builder, signature, arguments)
        target, to, source, offset, starts, scales, count, step = values
        targets = addresses(builder, target, to, vectors)
        sums = [cgutils.alloca_once_value(builder, builder.load(at, align=4)) for at in targets]
        with cgutils.for_range(builder, count) as loop:
            start, scale = (builder.load(builder.gep(a, [loop.index])) for a in (starts, scales))
            scale = spread(builder, scale)
            row = addresses(builder, source, builder.add(offset, start), vectors, step)
            for total, at in zip(sums, row, strict=True):
                accumulate(builder, total, scale, builder.load(at, align=4))
        for total, at in zip(sums, targets, strict=True):
            builder.store(builder.load(total), at, align=4)
        return context.get_dummy_value()

    @intrinsic
    def add(
        _: Any,
        target: Any,
        to: Any,
        source: Any,
        offset: Any,
        starts: Any,
        scales: Any,
        count: Any,
        step: Any,
    ) -> Any:
        return types.void(target, to, source, offset, starts, scales, count, step), generate

    return add


# Ten fit in AVX2's sixteen registers.
_add_ten, _add_four, _add_one, add_five = map(_adder, (10, 4, 1, 5))


@njit(inline="always")
def add_rows(
    target: Any,
    to: int,
    source: Any,
    offset: int,
    starts: Any,
    scales: Any,
    count: int,
    length: int,
) -> None:
    """target[to:][:length] += scales[i] * source[offset + starts[i]:][:length], for i < count.

    `length` is a multiple of LANES. No bounds are checked.
    """
    done = 0
    while done + 10 * LANES <= length:
        _add_ten(target, to + done, source, offset + done, starts, scales, count, LANES)
        done += 10 * LANES
    while done + 4 * LANES <= length:
        _add_four(target, to + done, source, offset + done, starts, scales, count, LANES)
        done += 4 * LANES
    while done < length:
        _add_one(target, to + done, source, offset + done, starts, scales, count, LANES)
        done += LANES


@njit(cache=True)
def aligned_zeros(size: int) -> Array:
    """They start a cache line: a vector that straddles two takes twice as long to load."""
    spare = np.zeros(size + 16, np.float32)
    first = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[first : first + size]


@njit(cache=True)
def aligned_copy(values: Array) -> Array:
    """Flat, and followed by zeros, so that a vector may start at any of the values."""
    flat, copy = values.ravel(), aligned_zeros(values.size + LANES)
    for at in range(len(flat)):
        copy[at] = flat[at]
    return copy
