"""Codes in the format of `kernels.cpu.packing`, and the messages of several ranks that decoders read in one pass."""

from typing import Any, Tuple

import triton
import triton.language as tl

from grace_dl.kernels.cuda.jit import BLOCK, Ints, Table, address, length, load_block, store_block


def ranks_at(offsets: Any) -> Tuple[Tuple[int, ...], int]:
    """The table of the distances in bytes from the first rank's message to each, and their number."""
    table = (0,) if offsets is None else tuple(offsets.tolist())
    return table, len(table)


@triton.jit
def _layout(words: Table, tensor: tl.tensor, width: tl.tensor) -> tuple:
    """How many of a code's bits are plain bytes, and the word at which the planes of the others start."""
    return tl.where(width >= 8, 8, 0), tl.where(width > 8, length(words, tensor) // width * 8, 0)


@triton.jit
def store_codes(
    words: Table, tensor: tl.tensor, width: tl.tensor, start: tl.tensor, count: tl.tensor, codes: tl.tensor
) -> None:
    """Packs a block of codes, the first of which has the index `start`, of a tensor that has `count`."""
    base, at = address(words, tensor), start + tl.arange(0, codes.shape[0])
    codes = tl.where(at < count, codes, 0)
    lowest, planes = _layout(words, tensor, width)
    if lowest != 0:
        last = (count - 1) | tl.where(width > 8, 31, 3)
        store_block(base.to(tl.pointer_type(tl.int8)), start, last.to(tl.int64) + 1, codes.to(tl.int8))
    rows = tl.reshape(codes, [codes.shape[0] // 32, 32])
    groups = start // 32 + tl.arange(0, codes.shape[0] // 32)
    out = base.to(Ints) + planes + groups * (width - lowest)
    for plane in range(width - lowest):
        bits = (rows >> (lowest + plane)) & 1
        tl.store(out + plane, tl.sum(bits << tl.arange(0, 32)[None, :], 1), groups * 32 < count)


@triton.jit
def load_codes(
    words: Table,
    tensor: tl.tensor,
    offset: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    block: tl.constexpr = BLOCK,
) -> tl.tensor:
    """A block of codes from the message that lies `offset` bytes after the table's."""
    base, at = address(words, tensor) + offset, start + tl.arange(0, block)
    lowest, planes = _layout(words, tensor, width)
    codes = tl.zeros([block], tl.int32)
    if lowest != 0:
        codes = load_block(base.to(tl.pointer_type(tl.uint8)), start, count, block).to(tl.int32)
    source, lane = base.to(Ints) + planes + (at >> 5) * (width - lowest), at & 31
    for plane in range(width - lowest):
        codes |= ((tl.load(source + plane, at < count, 0) >> lane) & 1) << (lowest + plane)
    return codes
