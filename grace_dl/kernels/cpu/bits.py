"""Work on the bits and bytes of single words."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from grace_dl.kernels.cpu.jit import Array, inline, int64
from grace_dl.kernels.cpu.lanes import emit_call, has_feature
from grace_dl.kernels.cpu.memory import store_eight

#: The places of so many bits fit a byte each.
PAGE = 256
_EACH_BYTE = np.uint64(0x0101010101010101)
_MEMBERS = (np.arange(256)[:, None] >> np.arange(8)) & 1


def _words(octets: np.ndarray) -> np.ndarray:
    return octets.astype(np.uint8).view(np.uint64).ravel()


#: For each mask of eight lanes, as eight bytes: its members' lanes, in order...
MEMBER_LANES = _words(np.argsort(1 - _MEMBERS, axis=1, kind="stable"))
#: ...and each lane's place among the members, or 8 if it is none.
MEMBER_PLACES = _words(np.where(_MEMBERS, np.cumsum(_MEMBERS, axis=1) - 1, 8))


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, given: builder.cttz(given[0], cgutils.true_bit)


@intrinsic
def count_bits(_: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, given: builder.ctpop(given[0])


@inline
def list_members(masks: Array, places: Array) -> int:
    """Writes where the set bits of up to a page of bytes lie, and returns how many. No branch depends on them."""
    found, first = int64(0), np.uint64(0)
    for eight in masks:
        store_eight(places, found, MEMBER_LANES[eight] + first)
        found += count_bits(eight)
        first += np.uint64(8) * _EACH_BYTE
    return found


@intrinsic
def pick_bytes(_: Any, word: Any, places: Any) -> Any:
    """Byte i is the word's byte at the place that byte i of `places` gives, or zero for place 8."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        octets, words = ir.VectorType(ir.IntType(8), 16), ir.VectorType(ir.IntType(64), 2)
        first = ir.IntType(32)(0)
        source, places = (
            builder.bitcast(builder.insert_element(words(None), each, first), octets) for each in arguments
        )
        if has_feature(context, "ssse3"):
            picked = emit_call(builder, "llvm.x86.ssse3.pshuf.b.128", octets, source, places)
        else:
            picked = octets(None)
            for lane in map(first.type, range(8)):
                octet = builder.extract_element(source, builder.extract_element(places, lane))
                picked = builder.insert_element(picked, octet, lane)
        return builder.extract_element(builder.bitcast(picked, words), first)

    return types.uint64(types.uint64, types.uint64), build
