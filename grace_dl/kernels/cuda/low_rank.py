"""Products of a matrix with thin factors. A factor holds its `rank` columns one after another."""

from typing import Any, Tuple

import numpy as np
import triton
import triton.language as tl

from grace_dl.kernels.cuda.counter_random import uniform
from grace_dl.kernels.cuda.dense import Arrays
from grace_dl.kernels.cuda.jit import (
    BLOCK,
    Doubles,
    Floats,
    Table,
    address,
    block_of,
    floats,
    kernel,
    length,
    load_block,
    minus_zeros,
    saturate,
    store_block,
)
from grace_dl.kernels.cuda.launcher import Launcher
from grace_dl.kernels.cuda.tables import Keys, float_bits, grid_of

#: What is left of a column after orthogonalising is rounding error below this share of its length.
_DEPENDENT = tl.constexpr(1e-6)
#: A program of a product finds so many entries of one column of a factor.
_TILE = tl.constexpr(32)
_RUN = tl.constexpr(1024)


def _weights(weight: Any, count: int) -> Tuple[int, ...]:
    return tuple(float_bits(weight if type(weight) is list else [weight] * count))


@triton.jit
def _weight(weights: Table, tensor: tl.tensor) -> tl.tensor:
    return tl.load(weights + tensor).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _column(q: Floats, at: tl.tensor, inside: tl.tensor, key: tl.tensor, drawn: tl.tensor) -> tl.tensor:
    if drawn:
        values = tl.where(inside, uniform(key, at) - 0.5, 0.0)
    else:
        values = tl.load(q + at, inside, 0.0)
    return values.to(tl.float64)


@triton.jit
def _magnitude_sum(q: Floats, first: tl.tensor, end: tl.tensor, key: tl.tensor, drawn: tl.tensor) -> tl.tensor:
    totals = tl.zeros([_RUN], tl.float64)
    for start in range(first, end, _RUN):
        at = start + tl.arange(0, _RUN)
        totals += tl.abs(_column(q, at, at < end, key, drawn))
    return tl.sum(totals)


@kernel
def _normalise(factors: Table, rank: tl.int32, keys: Table) -> None:
    """One program a column."""
    tensor = tl.program_id(0) // rank
    q, size, key = floats(factors, tensor), length(factors, tensor) // rank, tl.load(keys + tensor)
    first = tl.program_id(0) % rank * size
    total = _magnitude_sum(q, first, first + size, key, tl.full([], 0, tl.int1))
    drawn = ~((total > 0) & (total - total == 0))
    if drawn:
        total = _magnitude_sum(q, first, first + size, key, drawn)
    for start in range(first, first + size, _RUN):
        at = start + tl.arange(0, _RUN)
        inside = at < first + size
        tl.store(q + at, (_column(q, at, inside, key, drawn) * (0.5 / total)).to(tl.float32), inside)


def normalise(gpu: Launcher, q: Arrays, rank: int, key: Keys) -> None:
    gpu.run(_normalise, len(q) * rank, q, rank, key)


@triton.jit
def _project(
    grid: Table, matrices: Table, factors: Table, rank: tl.tensor, outs: Table, weights: Table, across: tl.constexpr
) -> None:
    """Sums along each row, or `across` the rows. A tile's programs are neighbours, and so share the cache."""
    tensor, unit, _ = block_of(grid)
    inner, outer, column = length(factors, tensor) // rank, length(outs, tensor) // rank, unit % rank
    matrix, factor = floats(matrices, tensor), floats(factors, tensor) + column * inner
    weight = _weight(weights, tensor)
    own, totals = unit // rank * _TILE + tl.arange(0, _TILE), tl.zeros([_TILE, BLOCK // _TILE], tl.float32)
    for start in range(0, inner, BLOCK // _TILE):
        along = (start + tl.arange(0, BLOCK // _TILE))[None, :]
        if across:
            at = along * outer + own[:, None]
        else:
            at = own[:, None] * inner + along
        values = tl.load(matrix + at, (own[:, None] < outer) & (along < inner), 0.0)
        totals += values * (tl.load(factor + along, along < inner, 0.0) * weight)
    tl.store(floats(outs, tensor) + column * outer + own, tl.sum(totals, 1), own < outer)


@kernel
def _project_rows(grid: Table, matrices: Table, factors: Table, rank: tl.int32, outs: Table, weights: Table) -> None:
    _project(grid, matrices, factors, rank, outs, weights, False)


@kernel
def _project_columns(grid: Table, matrices: Table, factors: Table, rank: tl.int32, outs: Table, weights: Table) -> None:
    _project(grid, matrices, factors, rank, outs, weights, True)


def _multiply(gpu: Launcher, product: Any, matrix: Arrays, factor: Arrays, rank: int, out: Arrays, weight: Any) -> None:
    grid = grid_of(tuple(-(-each.size // (rank * _TILE.value)) * rank for each in out), 1)
    gpu.over(product, grid, matrix, factor, rank, out, _weights(weight, len(out)))


def project_rows(gpu: Launcher, matrix: Arrays, q: Arrays, rank: int, p: Arrays, weight: Any) -> None:
    _multiply(gpu, _project_rows, matrix, q, rank, p, weight)


def project_columns(gpu: Launcher, matrix: Arrays, p: Arrays, rank: int, q: Arrays, weight: Any) -> None:
    _multiply(gpu, _project_columns, matrix, p, rank, q, weight)


@triton.jit
def _dot(first: tl.tensor, second: tl.tensor, rows: tl.tensor) -> tl.tensor:
    totals = tl.zeros([_RUN], tl.float64)
    for start in range(0, rows, _RUN):
        at = start + tl.arange(0, _RUN)
        totals += tl.load(first + at, at < rows, 0.0) * tl.load(second + at, at < rows, 0.0)
    return tl.sum(totals)


@triton.jit
def _combine(out: tl.tensor, own: tl.tensor, other: tl.tensor, factor: tl.tensor, rows: tl.tensor) -> None:
    """out = own * out + factor * other, in float64. All threads see it afterwards."""
    for start in range(0, rows, _RUN):
        at = start + tl.arange(0, _RUN)
        values = tl.load(out + at, (at < rows) & (own != 0), minus_zeros(_RUN)).to(tl.float64)
        values += factor * tl.load(other + at, at < rows, 0.0).to(tl.float64)
        tl.store(out + at, values.to(out.dtype.element_ty), at < rows)
    tl.debug_barrier()


@kernel
def _orthogonalise(factors: Table, rank: tl.int32, copies: Table) -> None:
    """One program a tensor."""
    tensor = tl.program_id(0)
    p, wide, rows = floats(factors, tensor), address(copies, tensor).to(Doubles), length(factors, tensor) // rank
    _combine(wide, 0, p, 1.0, rows * rank)
    for index in range(rank):
        column = wide + index * rows
        before = tl.sqrt(_dot(column, column, rows))
        for earlier in range(index):
            _combine(column, 1, wide + earlier * rows, -_dot(column, wide + earlier * rows, rows), rows)
        after = tl.sqrt(_dot(column, column, rows))
        _combine(column, 0, column, tl.where(after <= before * _DEPENDENT, 0.0, 1.0 / after), rows)
    _combine(p, 0, wide, 1.0, rows * rank)


def orthogonalise(gpu: Launcher, p: Arrays, rank: int) -> None:
    gpu.run(_orthogonalise, len(p), p, rank, gpu.scratch("wide", [each.size for each in p], np.float64))


@kernel
def _expand(
    grid: Table,
    lefts: Table,
    rights: Table,
    rank: tl.int32,
    outs: Table,
    weights: Table,
    residuals: Table,
    residual_weights: Table,
) -> None:
    tensor, start, size = block_of(grid)
    at = start + tl.arange(0, BLOCK)
    rows, columns = length(lefts, tensor) // rank, (length(rights, tensor) // rank).to(tl.int32)
    row = at // columns
    p, q = floats(lefts, tensor) + row, floats(rights, tensor) + (at - row * columns)
    product = tl.zeros([BLOCK], tl.float32)
    for index in range(rank):
        product += tl.load(p + index * rows, at < size, 0.0) * tl.load(q + index * columns, at < size, 0.0)
    store_block(floats(outs, tensor), start, size, saturate(_weight(weights, tensor) * product))
    if length(residuals, tensor) > 0:
        residual, change = floats(residuals, tensor), saturate(_weight(residual_weights, tensor) * product)
        store_block(residual, start, size, saturate(load_block(residual, start, size) + change))


def expand(
    gpu: Launcher, p: Arrays, q: Arrays, rank: int, out: Arrays, weight: Any, residual: Any, residual_weight: Any
) -> None:
    count = len(out)
    kept = gpu.each(residual, count), _weights(residual_weight, count)
    gpu.over(_expand, out, p, q, rank, out, _weights(weight, count), *kept)
