"""Products of a matrix with thin factors. A factor holds its `rank` columns one after another."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from grace_dl.kernels.cpu.counter_random import uniform
from grace_dl.kernels.cpu.floats import compensated, note_peak, saturated, sizes_of
from grace_dl.kernels.cpu.jit import NOTHING, ZERO, Array, Arrays, helper, inline, int64, kernel
from grace_dl.kernels.cpu.lanes import LANES, multiply_add, splat, sum_of
from grace_dl.kernels.cpu.memory import can_stream, fence, load, prefetch, read, store, stream, viewed, whole, window
from grace_dl.kernels.cpu.scratch import scratch

#: What is left of a column after orthogonalising is rounding error below this share of its length.
_DEPENDENT = 1e-6
_ROWS = 4


@kernel
def normalise(q: Array, rank: int, key: int) -> None:
    """Scales columns so that no product with them can overflow, and draws those that are zero."""
    length = len(q) // rank
    for start in range(0, len(q), length):
        column = window(q, start, length)
        total = 0.0
        for index in range(length):
            total += abs(column[index])
        if not 0.0 < total < math.inf:
            total = 0.0
            for index in range(0, length, LANES):
                store(column, index, uniform(key, start + index) - 0.5)
            for index in range(length):
                total += abs(column[index])
        for index in range(length):
            column[index] *= 0.5 / total


@inline
def _four_columns(factor: Array, length: int, first: int) -> Any:
    """Sums over four at once do not wait for each other. The last column stands in for those that are missing."""
    last = len(factor) - length
    return (
        window(factor, first * length, length),
        window(factor, min((first + 1) * length, last), length),
        window(factor, min((first + 2) * length, last), length),
        window(factor, min((first + 3) * length, last), length),
    )


@inline
def _product(p: Array, q: Array, rank: int, rows: int, columns: int, row: int, start: int) -> Any:
    """32 values of a row of P Q'."""
    product = splat(ZERO)
    if start + LANES <= columns:
        for factor in range(rank):
            product += load(whole(q, factor * columns + start), 0) * p[np.uint64(factor * rows + row)]
    else:
        for factor in range(rank):
            product += load(window(q, factor * columns, columns), start) * p[np.uint64(factor * rows + row)]
    return product


@inline
def _plus_product(values: Any, product: Any, weight: float) -> Any:
    return saturated(values + saturated(product * weight))


@kernel
def project_rows(
    matrix: Array,
    q: Array,
    rank: int,
    p: Array,
    weight: float,
    peak: Array = NOTHING,
    gradient: Array = NOTHING,
    beta: float = 1.0,
    gamma: float = 1.0,
    last_q: Array = NOTHING,
    last_weight: float = 0.0,
) -> None:
    """P = weight * M Q.

    With a `last_q`, M first gains what `expand` would have added to it as a residual, for the P that is there.
    """
    rows, columns, largest = len(p) // rank, len(q) // rank, splat(np.int32(0))
    for row in range(rows):
        values, fresh = window(matrix, row * columns, columns), window(gradient, row * columns, columns)
        for first in range(0, rank, 4):
            q0, q1, q2, q3 = _four_columns(q, columns, first)
            sum0 = sum1 = sum2 = sum3 = splat(ZERO)
            for start in range(0, columns, LANES):
                some = read(values, start)
                if first == 0 and len(gradient):
                    if len(last_q):
                        some = _plus_product(some, _product(p, last_q, rank, rows, columns, row, start), last_weight)
                    some = compensated(some, read(fresh, start), beta, gamma)
                    store(values, start, some)
                largest = max(largest, sizes_of(some))
                sum0, sum1 = multiply_add(some, load(q0, start), sum0), multiply_add(some, load(q1, start), sum1)
                sum2, sum3 = multiply_add(some, load(q2, start), sum2), multiply_add(some, load(q3, start), sum3)
            p0, p1, p2, p3 = _four_columns(p, rows, first)
            p0[row], p1[row] = weight * sum_of(sum0), weight * sum_of(sum1)
            p2[row], p3[row] = weight * sum_of(sum2), weight * sum_of(sum3)
    note_peak(peak, largest)


@helper
def _exact_dot(first: Array, second: Array) -> float:
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@kernel
def _orthogonalise(p: Array, rank: int, room: Array) -> None:
    rows, wide = len(p) // rank, viewed(room, np.float64)
    for factor in range(rank):
        column = window(wide, factor * rows, rows)
        for row in range(rows):
            column[row] = p[factor * rows + row]
        before = math.sqrt(_exact_dot(column, column))
        for earlier in range(factor):
            other = window(wide, earlier * rows, rows)
            overlap = _exact_dot(column, other)
            for row in range(rows):
                column[row] -= overlap * other[row]
        length = math.sqrt(_exact_dot(column, column))
        scale = 0.0 if length <= _DEPENDENT * before else 1 / length
        for row in range(rows):
            column[row] *= scale
            p[factor * rows + row] = column[row]


def orthogonalise(p: Arrays, rank: int) -> None:
    """Gram-Schmidt, in a fixed order so that all ranks get the same bits. Dependent columns become zero."""
    _orthogonalise(p, rank, *scratch("float64", [2 * max(map(len, p))]))


@kernel
def project_columns(matrix: Array, p: Array, rank: int, q: Array, weight: float) -> None:
    """Q = weight * M' P."""
    rows, columns, scale = len(p) // rank, len(q) // rank, np.float32(weight)
    for index in range(len(q)):
        q[index] = ZERO
    # Several rows at once, so that Q is loaded and stored once for them all.
    for top in range(0, rows, _ROWS):
        end = min(top + _ROWS, rows)
        for first in range(0, rank, 4):
            (p0, p1, p2, p3), (q0, q1, q2, q3) = _four_columns(p, rows, first), _four_columns(q, columns, first)
            for start in range(0, columns, LANES):
                for ahead in range(0, _ROWS * LANES, LANES // 2):
                    prefetch(matrix, end * columns + _ROWS * start + ahead)
                sum0, sum1, sum2, sum3 = load(q0, start), load(q1, start), load(q2, start), load(q3, start)
                for row in range(np.uint64(top), np.uint64(end)):
                    some = load(window(matrix, int64(row) * columns, columns), start)
                    sum0, sum1 = multiply_add(some, p0[row] * scale, sum0), multiply_add(some, p1[row] * scale, sum1)
                    sum2, sum3 = multiply_add(some, p2[row] * scale, sum2), multiply_add(some, p3[row] * scale, sum3)
                store(q0, start, sum0)
                store(q1, start, sum1)
                store(q2, start, sum2)
                store(q3, start, sum3)


@kernel
def expand(p: Array, q: Array, rank: int, out: Array, weight: float, residual: Array, residual_weight: float) -> None:
    """out = weight * P Q', and `residual` gains residual_weight * P Q'. Either may be empty."""
    rows, columns = len(p) // rank, len(q) // rank
    streaming = can_stream(out) and columns % 4 == 0
    for row in range(rows):
        target, kept = window(out, row * columns, columns), window(residual, row * columns, columns)
        for start in range(0, columns, LANES):
            product = _product(p, q, rank, rows, columns, row, start)
            if len(out):
                stream(target, start, saturated(product * weight), streaming)
            if len(residual):
                store(kept, start, _plus_product(read(kept, start), product, residual_weight))
    fence()
