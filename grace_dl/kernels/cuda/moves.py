"""The kernels behind a `Gpu`'s own methods: copies, conversions, and sums of what the ranks sent."""

import triton.language as tl

from grace_dl.kernels import dtypes
from grace_dl.kernels.cuda.elements import (
    BFLOAT16,
    FLOAT16,
    FLOAT64,
    form_of,
    offsets_in,
    read_at,
    read_block,
    write_at,
    write_block,
)
from grace_dl.kernels.cuda.jit import (
    BLOCK,
    INFINITY_BITS,
    NAN_BITS,
    Doubles,
    Floats,
    Table,
    address,
    block_of,
    clamp,
    float_of,
    floats,
    ints,
    kernel,
    lanes_of,
    length,
    load_block,
    magnitude_bits,
    minus_zeros,
    store_block,
)

_LARGEST_FLOAT16 = tl.constexpr(dtypes.LARGEST[dtypes.FLOAT16])
_LARGEST_BFLOAT16 = tl.constexpr(dtypes.LARGEST[dtypes.BFLOAT16])
_RUN = tl.constexpr(512)


@kernel
def copy(grid: Table, sources: Table, targets: Table) -> None:
    tensor, start, size = block_of(grid)
    store_block(ints(targets, tensor), start, size, load_block(ints(sources, tensor), start, size))


@kernel
def load(grid: Table, sources: Table, forms: Table, flats: Table) -> None:
    tensor, start, size = block_of(grid)
    kind, is_contiguous = form_of(forms, tensor)
    if is_contiguous:
        values = read_block(address(sources, tensor), kind, start, size)
    else:
        at = start + tl.arange(0, BLOCK)
        values = read_at(address(sources, tensor), kind, offsets_in(forms, tensor, at), at < size)
    store_block(floats(flats, tensor), start, size, values)


@kernel
def store(grid: Table, flats: Table, targets: Table, forms: Table) -> None:
    tensor, start, size = block_of(grid)
    kind, is_contiguous = form_of(forms, tensor)
    values = load_block(floats(flats, tensor), start, size)
    if (kind == FLOAT16) | (kind == BFLOAT16):
        limit = tl.where(kind == FLOAT16, _LARGEST_FLOAT16, _LARGEST_BFLOAT16)
        values = tl.where(magnitude_bits(values) < INFINITY_BITS, clamp(values, limit), values)
    if is_contiguous:
        write_block(address(targets, tensor), kind, start, size, values)
    else:
        at = start + tl.arange(0, BLOCK)
        write_at(address(targets, tensor), kind, offsets_in(forms, tensor, at), at < size, values)


@kernel
def divide(
    grid: Table, sources: Table, source_forms: Table, divisor: tl.float64, targets: Table, target_forms: Table
) -> None:
    tensor, at, inside = lanes_of(grid)
    values = tl.load(address(sources, tensor).to(Doubles) + offsets_in(source_forms, tensor, at), inside, 0.0)
    tl.store(address(targets, tensor).to(Doubles) + offsets_in(target_forms, tensor, at), values / divisor, inside)


@kernel
def add_in_rank_order(grid: Table, parts: Table, ranks: tl.int32, kind: tl.int32, out: tl.int64) -> None:
    _, start, size = block_of(grid)
    if kind == FLOAT64:
        wide = minus_zeros(BLOCK).to(tl.float64)
        for rank in range(ranks):
            wide += load_block(address(parts, rank).to(Doubles), start, size)
        store_block(out.to(Doubles), start, size, wide)
    else:
        total = minus_zeros(BLOCK)
        for rank in range(ranks):
            total += read_block(address(parts, rank), kind, start, size)
        write_block(out, kind, start, size, total)


@kernel
def root_means(grid: Table, sums: Doubles, count: tl.float64, out: Floats) -> None:
    _, at, inside = lanes_of(grid)
    tl.store(out + at, tl.sqrt(tl.load(sums + at, inside, 0.0) / count).to(tl.float32), inside)


@kernel
def mark_non_finite(
    peaks: Table, ranks: tl.int32, targets: Table, forms: Table, states: Table, kinds: tl.int32
) -> None:
    """One program a tensor. `states` holds all tensors' entries of one kind, then those of the next."""
    tensor, lanes, worst = tl.program_id(0), tl.arange(0, _RUN), tl.zeros([_RUN], tl.int32)
    for first in range(0, ranks, _RUN):
        is_rank = first + lanes < ranks
        of_ranks = tl.load(peaks + 2 * (first + lanes), is_rank, 0).to(Floats)
        worst = tl.maximum(worst, magnitude_bits(tl.load(of_ranks + tensor, is_rank, 0.0)))
    if tl.max(worst) >= INFINITY_BITS:
        size, at = length(targets, tensor), tl.arange(0, BLOCK)
        kind, _ = form_of(forms, tensor)
        nans = float_of(tl.full([BLOCK], NAN_BITS, tl.int32))
        for start in range(0, size, BLOCK):
            write_at(address(targets, tensor), kind, offsets_in(forms, tensor, start + at), start + at < size, nans)
        for entry in range(tensor, kinds * tl.num_programs(0), tl.num_programs(0)):
            for start in range(0, length(states, entry), BLOCK):
                store_block(floats(states, entry), start, length(states, entry), tl.zeros([BLOCK], tl.float32))
