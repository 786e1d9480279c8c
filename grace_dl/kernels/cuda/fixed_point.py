"""The four classes of `kernels.cpu.fixed_point`. One pass counts each block's members, and another moves them."""

from typing import List, Tuple

import triton
import triton.language as tl

from grace_dl.errors import TransportError
from grace_dl.kernels.cuda.dense import Arrays
from grace_dl.kernels.cuda.jit import (
    BLOCK,
    NAN_BITS,
    Ints,
    Table,
    address,
    block_of,
    clamp,
    float_of,
    floats,
    kernel,
    length,
    load_block,
    magnitude_bits,
    saturate,
    so_far,
    store_block,
)
from grace_dl.kernels.cuda.launcher import Launcher
from grace_dl.kernels.cuda.packing import load_codes, store_codes
from grace_dl.kernels.cuda.reductions import SLOTS, arrives_last, own_slots, scan
from grace_dl.kernels.cuda.tables import Grid, float_bits, grid_over
from grace_dl.kernels.damage import MISSING_CLASSES

_BYTE, _SHORT, _FLOAT = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
#: Adding and subtracting it rounds to a whole number, and halves to an even one.
_ROUNDER = tl.constexpr(1.5 * 2.0**23)


@kernel
def _classify(
    grid: Table, sources: Table, bound: tl.int32, byte_reach: tl.int32, short_reach: tl.int32, classes: Table
) -> None:
    tensor, start, size = block_of(grid)
    bits = magnitude_bits(load_block(floats(sources, tensor), start, size))
    low = (bits >= bound) ^ (bits >= byte_reach) ^ (bits >= short_reach)
    codes = low.to(tl.int32) | ((bits >= byte_reach).to(tl.int32) << 1)
    store_codes(classes, tensor, tl.full([], 2, tl.int32), start, size, codes)


@triton.jit
def _marks(classes: Table, tensor: tl.tensor, start: tl.tensor, size: tl.tensor) -> tuple:
    """The classes, and for each a one in the 16 bits that count its kind."""
    codes = load_codes(classes, tensor, 0, tl.full([], 2, tl.int32), start, size)
    return codes, tl.where(codes != 0, tl.full([BLOCK], 1, tl.int64) << (16 * codes), 0)


@kernel
def _count(grid: Table, classes: Table, counters: Ints, counts: Ints, before: Ints, totals: Ints) -> None:
    tensor, start, size = block_of(grid)
    _, marks = _marks(classes, tensor, start, size)
    kinds = tl.arange(0, SLOTS)
    tl.store(own_slots(counts) + kinds, ((tl.sum(marks) >> (16 * kinds)) & 0xFFFF).to(tl.int32))
    if arrives_last(counters, tensor, size):
        scan(counts, before, totals, tl.program_id(0), tensor, start, size)


def _scan(gpu: Launcher, grid: Grid, classes: Arrays) -> tuple:
    counts, before, totals = gpu.room_to_scan(grid)
    gpu.over(_count, grid, classes, gpu.counters(grid.tensors), counts, before, totals)
    return before, totals


@triton.jit
def _places(classes: Table, tensor: tl.tensor, start: tl.tensor, size: tl.tensor, before: Ints) -> tuple:
    """Each value's class, and its index in that class's stream."""
    codes, marks = _marks(classes, tensor, start, size)
    return codes, tl.load(own_slots(before) + codes) + (((tl.cumsum(marks, 0) - marks) >> (16 * codes)) & 0xFFFF)


@triton.jit
def _steps(values: tl.tensor, per_step: tl.tensor, reach: tl.tensor) -> tl.tensor:
    return ((clamp(values * per_step, reach) + _ROUNDER) - _ROUNDER).to(tl.int32)


@kernel
def _encode(
    grid: Table,
    sources: Table,
    per_coarse: tl.float32,
    per_fine: tl.float32,
    classes: Table,
    before: Ints,
    totals: Ints,
    ones: Table,
    twos: Table,
    fours: Table,
) -> None:
    tensor, start, size = block_of(grid)
    values = load_block(floats(sources, tensor), start, size)
    codes, places = _places(classes, tensor, start, size, before)
    octets = address(ones, tensor).to(tl.pointer_type(tl.int8))
    shorts = address(twos, tensor).to(tl.pointer_type(tl.int16))
    tl.store(octets + places, _steps(values, per_coarse, 127.0).to(tl.int8), codes == _BYTE)
    tl.store(shorts + places, _steps(values, per_fine, 32767.0).to(tl.int16), codes == _SHORT)
    tl.store(floats(fours, tensor) + places, values, codes == _FLOAT)
    # The first block fills up the streams' last words.
    octet_count, short_count = tl.load(totals + SLOTS * tensor + _BYTE), tl.load(totals + SLOTS * tensor + _SHORT)
    spare = tl.arange(0, 4)
    tl.store(octets + octet_count + spare, 0, (start == 0) & (spare < (-octet_count & 3)))
    tl.store(shorts + short_count + spare, 0, (start == 0) & (spare < (short_count & 1)))


def encode_fixed_point(
    gpu: Launcher,
    values: Arrays,
    bound: float,
    coarse: float,
    fine: float,
    classes: Arrays,
    ones: Arrays,
    twos: Arrays,
    floats: Arrays,
) -> List[Tuple[int, ...]]:
    """Waits for the device, to learn the lengths."""
    byte_reach, grid = min(127.5 * coarse, 1.0), grid_over(values)
    gpu.over(_classify, grid, values, *float_bits([bound, byte_reach, max(32767.5 * fine, byte_reach)]), classes)
    before, totals = _scan(gpu, grid, classes)
    gpu.over(_encode, grid, values, 1 / coarse, 1 / fine, classes, before, totals, ones, twos, floats)
    counts = totals.to_host().reshape(len(values), -1).tolist()
    return [(len(own), -(-one // 4), -(-two // 2), four) for own, (_, one, two, four) in zip(classes, counts)]


@kernel
def _decode(
    grid: Table,
    classes: Table,
    before: Ints,
    ones: Table,
    twos: Table,
    fours: Table,
    coarse: tl.float32,
    fine: tl.float32,
    outs: Table,
    weight: tl.float32,
    add: tl.int32,
) -> None:
    tensor, start, size = block_of(grid)
    codes, places = _places(classes, tensor, start, size, before)
    is_byte = (codes == _BYTE) & (places < 4 * length(ones, tensor))
    is_short = (codes == _SHORT) & (places < 2 * length(twos, tensor))
    is_float = (codes == _FLOAT) & (places < length(fours, tensor))
    values = tl.load(address(ones, tensor).to(tl.pointer_type(tl.int8)) + places, is_byte, 0).to(tl.float32) * coarse
    values += tl.load(address(twos, tensor).to(tl.pointer_type(tl.int16)) + places, is_short, 0).to(tl.float32) * fine
    values += tl.load(floats(fours, tensor) + places, is_float, 0.0) * weight
    values = tl.where((codes == 0) | is_byte | is_short | is_float, values, float_of(tl.full([], NAN_BITS, tl.int32)))
    out = floats(outs, tensor)
    store_block(out, start, size, saturate(so_far(out, start, size, add) + values))


def decode_fixed_point(
    gpu: Launcher,
    classes: Arrays,
    ones: Arrays,
    twos: Arrays,
    floats: Arrays,
    coarse: float,
    fine: float,
    out: Arrays,
    weight: float,
    add: bool,
) -> None:
    """Values that a damaged payload lacks become NaN."""
    if any(own.size != -(-each.size // 32) * 2 for own, each in zip(classes, out)):
        raise TransportError(MISSING_CLASSES)
    grid = grid_over(out)
    before, _ = _scan(gpu, grid, classes)
    gpu.over(_decode, grid, classes, before, ones, twos, floats, coarse * weight, fine * weight, out, weight, add)
