"""Entries in the format of `kernels.cpu.narrow_entries`."""

from typing import List

import triton
import triton.language as tl

from grace_dl.kernels.cuda.dense import Arrays
from grace_dl.kernels.cuda.jit import (
    BLOCK,
    MAGNITUDE_BITS,
    Floats,
    Ints,
    Table,
    block_of,
    float_of,
    floats,
    ints,
    kernel,
    length,
    load_block,
    magnitude_bits,
    store_block,
)
from grace_dl.kernels.cuda.launcher import Launcher
from grace_dl.kernels.cuda.tables import grid_of, grid_over

#: A program's share of the entries, when it packs them.
_RUN = tl.constexpr(512)
#: The words of a bitmap that a program unpacks at once.
_WORDS = tl.constexpr(32)
#: Each program that unpacks counts its whole bitmap first, so a payload may not have many.
_MOST_PROGRAMS = 64
_LARGEST_POSITION = tl.constexpr(2**31 - 1)


@triton.jit
def _sections(words: Table, tensor: tl.tensor, count: tl.tensor, low_bits: tl.tensor, bits: tl.tensor) -> tuple:
    """The bitmap, its length, and the width of an entry."""
    width = low_bits + bits % 32
    return ints(words, tensor), length(words, tensor) - (count.to(tl.int64) * width + 31) // 32, width


@triton.jit
def _store_two_means(values: Floats, count: tl.tensor, ends: Floats) -> None:
    lower, upper, above = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.int32)
    nonzero = tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        sizes = tl.abs(load_block(values, start, count))
        lower += sizes.to(tl.float64)
        nonzero += (magnitude_bits(sizes) != 0).to(tl.int32)
    share = tl.where(tl.sum(nonzero) < count, 0.0, 1.0)
    mean = (tl.sum(lower) / count.to(tl.float64)).to(tl.float32)
    lower = tl.zeros([BLOCK], tl.float64)
    for start in range(0, count, BLOCK):
        sizes = tl.abs(load_block(values, start, count))
        lower += tl.where(sizes > mean, 0.0, sizes).to(tl.float64)
        upper += tl.where(sizes > mean, sizes, 0.0).to(tl.float64)
        above += (sizes > mean).to(tl.int32)
    members = tl.sum(above)
    low = (tl.sum(lower) / (count - members).to(tl.float64)).to(tl.float32) * share
    tl.store(ends, low)
    tl.store(ends + 1, tl.where(members > 0, (tl.sum(upper) / members.to(tl.float64)).to(tl.float32), low))


@triton.jit
def _store_extremes(values: Floats, count: tl.tensor, ends: Floats) -> None:
    least, most = tl.full([BLOCK], MAGNITUDE_BITS, tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        sizes = magnitude_bits(load_block(values, start, count))
        least = tl.minimum(least, tl.where(tl.arange(0, BLOCK) < count - start, sizes, MAGNITUDE_BITS))
        most = tl.maximum(most, sizes)
    tl.store(ends, float_of(tl.min(least)))
    tl.store(ends + 1, float_of(tl.max(most)))


@kernel
def _find_levels(sources: Table, bits: tl.int32, ends: Table, words: Table) -> None:
    """One program a tensor. It also clears the words."""
    tensor = tl.program_id(0)
    count, size = length(sources, tensor).to(tl.int32), length(words, tensor).to(tl.int32)
    for start in range(0, size, BLOCK):
        store_block(ints(words, tensor), start, size, tl.zeros([BLOCK], tl.int32))
    if (count > 0) & (bits == 2):
        _store_two_means(floats(sources, tensor), count, floats(ends, tensor))
    elif (count > 0) & (bits < 32):
        _store_extremes(floats(sources, tensor), count, floats(ends, tensor))


@triton.jit
def _levels(ends: Table, tensor: tl.tensor, bits: tl.tensor, exist: tl.tensor) -> tuple:
    """The lowest level, its distance from the highest, and the highest's number."""
    lowest = tl.load(floats(ends, tensor), exist, 0.0).to(tl.float64)
    return lowest, tl.load(floats(ends, tensor) + 1, exist, 0.0).to(tl.float64) - lowest, (1 << ((bits - 1) & 15)) - 1


@kernel
def _pack_entries(
    grid: Table, sources: Table, positions: Table, widths: Table, bits: tl.int32, ends: Table, words: Table
) -> None:
    tensor, start, count = block_of(grid)
    at, low_bits = start + tl.arange(0, _RUN), tl.load(widths + tensor)
    bitmap, border, width = _sections(words, tensor, count, low_bits, bits)
    places = load_block(ints(positions, tensor), start, count, _RUN).to(tl.int64)
    marks = at + (places >> low_bits)
    tl.atomic_or(bitmap + (marks >> 5), 1 << (marks & 31).to(tl.int32), at < count, sem="relaxed")
    values = load_block(floats(sources, tensor), start, count, _RUN)
    lowest, reach, top = _levels(ends, tensor, bits, (count > 0) & (bits < 32))
    most = (top * top).to(tl.float64)
    units = (tl.abs(values).to(tl.float64) - lowest) * tl.where(reach > 0, most / reach, 0.0) - 0.25
    units = tl.where(units > 0, tl.where(units < most, units, most), 0.0)
    codes = tl.where(bits < 32, (tl.sqrt(units) + 0.5).to(tl.int64) + tl.where(values < 0, top + 1, 0), 0)
    first = at * width
    shifted = ((places & ((1 << low_bits) - 1)) | (codes << low_bits)) << (first & 31)
    entries, inside = bitmap + border + (first >> 5), (at < count) & (width > 0)
    tl.atomic_or(entries, shifted.to(tl.int32), inside, sem="relaxed")
    tl.atomic_or(entries + 1, (shifted >> 32).to(tl.int32), inside & ((first & 31) + width > 32), sem="relaxed")


def pack_entries(
    gpu: Launcher, values: Arrays, positions: Arrays, low_bits: List[int], bits: int, floats: Arrays, words: Arrays
) -> None:
    gpu.run(_find_levels, len(values), values, bits, floats, words)
    gpu.over(_pack_entries, grid_over(values, _RUN.value), values, positions, tuple(low_bits), bits, floats, words)


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    words = words.to(tl.uint32, bitcast=True)
    pairs = words - ((words >> 1) & 0x55555555)
    fours = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    return ((((fours + (fours >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _marks_before(bitmap: Ints, border: tl.tensor, word: tl.tensor) -> tuple:
    """How many bits are set before a word, and in all."""
    before, total = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, border, BLOCK):
        counts = _count_bits(load_block(bitmap, start, border))
        before += tl.where(start + tl.arange(0, BLOCK) < word, counts, 0)
        total += counts
    return tl.sum(before), tl.sum(total)


@kernel
def _unpack_entries(
    grid: Table, ends: Table, words: Table, widths: Table, bits: tl.int32, outs: Table, positions: Table
) -> None:
    """Each program takes a part of a bitmap, with a lane for each bit."""
    tensor, part, parts = block_of(grid)
    count, low_bits = length(positions, tensor).to(tl.int32), tl.load(widths + tensor)
    bitmap, border, width = _sections(words, tensor, count, low_bits, bits)
    lowest, reach, top = _levels(ends, tensor, bits, (count > 0) & (bits < 32))
    first, end = border * part // tl.maximum(parts, 1), border * (part + 1) // tl.maximum(parts, 1)
    found, total = _marks_before(bitmap, border, first)
    if (total != count) | (lowest < 0) | (reach < 0):
        for run in range(part * BLOCK, count, parts * BLOCK):
            store_block(ints(positions, tensor), run, count, tl.full([BLOCK], -1, tl.int32))
    else:
        for word in range(first, end, _WORDS):
            at = 32 * word + tl.arange(0, 32 * _WORDS).to(tl.int64)
            marks = (tl.load(bitmap + (at >> 5), at < 32 * end, 0) >> (at & 31).to(tl.int32)) & 1
            indices, is_entry = found + tl.cumsum(marks, 0) - 1, marks != 0
            found += tl.sum(marks)
            start = indices * width
            source, shift = bitmap + border + (start >> 5), start & 31
            entries = tl.load(source, is_entry & (width > 0), 0).to(tl.int64) & 0xFFFFFFFF
            entries = (entries | (tl.load(source + 1, is_entry & (shift + width > 32), 0).to(tl.int64) << 32)) >> shift
            places = ((at - indices) << low_bits) | (entries & ((1 << low_bits) - 1))
            tl.store(ints(positions, tensor) + indices, tl.minimum(places, _LARGEST_POSITION).to(tl.int32), is_entry)
            level, sign = (entries >> low_bits) & top, (entries >> tl.maximum(width - 1, 0)) & 1
            sizes = lowest + reach / (top * top).to(tl.float64) * (level * level).to(tl.float64)
            values = (sizes * (1 - 2 * sign).to(tl.float64)).to(tl.float32)
            tl.store(floats(outs, tensor) + indices, values, is_entry & (bits < 32))


def unpack_entries(
    gpu: Launcher, floats: Arrays, words: Arrays, low_bits: List[int], bits: int, values: Arrays, positions: Arrays
) -> None:
    """A damaged payload gets positions outside its tensor, as an error would have to wait for the device."""
    grid = grid_of(tuple(min(-(-each.size // _RUN.value), _MOST_PROGRAMS) for each in positions), 1)
    gpu.over(_unpack_entries, grid, floats, words, tuple(low_bits), bits, values, positions)
