"""Moving values between the lanes of a vector, to places that are known only at run time."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from grace_dl.kernels.cpu.bits import MEMBER_LANES, count_bits
from grace_dl.kernels.cpu.jit import Array, inline
from grace_dl.kernels.cpu.lanes import LANES, Lanes, emit_call, has_feature
from grace_dl.kernels.cpu.memory import data_of, load, stack_block, store, viewed, whole, window

_I1, _I8, _I32 = ir.IntType(1), ir.IntType(8), ir.IntType(32)
#: How many codes `pick` takes.
PICKED = 64


def _part(builder: Any, words: Any, first: int, count: int) -> Any:
    return builder.shuffle_vector(words, words, ir.VectorType(_I32, count)(list(range(first, first + count))))


def _lane_by_lane(builder: Any, words: Any, places: Any) -> Any:
    moved = words.type(None)
    for lane in map(_I32, range(words.type.count)):
        word = builder.extract_element(words, builder.extract_element(places, lane))
        moved = builder.insert_element(moved, word, lane)
    return moved


@intrinsic
def _store_members(_: Any, out: Any, lanes: Any, mask: Any, orders: Any) -> Any:
    """Writes a whole vector's room at most. Unchecked."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, table = (data_of(context, builder, signature.args[i], arguments[i]) for i in (0, 3))
        target = builder.bitcast(target, _I32.as_pointer())
        words = builder.bitcast(arguments[1], ir.VectorType(_I32, LANES))
        count = 16 if has_feature(context, "avx512f") else 8
        for first in range(0, LANES, count):
            some = _part(builder, words, first, count)
            bits = builder.trunc(builder.lshr(arguments[2], arguments[2].type(first)), ir.IntType(count))
            if count == 16:
                members = builder.bitcast(bits, ir.VectorType(_I1, count))
                moved = emit_call(builder, "llvm.x86.avx512.mask.compress.v16i32", some.type, some, some, members)
            else:
                order = builder.load(builder.gep(table, [builder.zext(bits, _I32)]))
                places = builder.zext(builder.bitcast(order, ir.VectorType(_I8, count)), some.type)
                if has_feature(context, "avx2"):
                    moved = emit_call(builder, "llvm.x86.avx2.permd", some.type, some, places)
                else:
                    moved = _lane_by_lane(builder, some, places)
            builder.store(moved, builder.bitcast(target, moved.type.as_pointer()), align=4)
            target = builder.gep(target, [builder.ctpop(builder.zext(bits, ir.IntType(64)))])

    return types.void(out, Lanes(out.dtype), types.int64, orders), build


@inline
def append(out: Array, count: int, lanes: Any, mask: int) -> None:
    """Stores the lanes whose bits are set from `out[count]` on. A vector's room from there may be overwritten."""
    if count + LANES <= len(out):
        _store_members(whole(out, count), lanes, mask, MEMBER_LANES)
    elif mask:
        room = viewed(stack_block(types.int32), out.dtype)
        _store_members(room, lanes, mask, MEMBER_LANES)
        store(window(out, count, count_bits(mask)), 0, load(room, 0))


@intrinsic
def can_pick(_: Any) -> Any:
    """Whether the processor looks 64 bytes up at once, in a table that it holds in registers."""
    return types.boolean(), lambda context, *_: _I1(has_feature(context, "avx512vbmi"))


@intrinsic
def pick(_: Any, planes: Any, codes: Any, out: Any, start: Any) -> Any:
    """As `look_up`, for 64 codes of a byte. Plane i has byte i of all 256 entries. Only if `can_pick()`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not has_feature(context, "avx512vbmi"):
            return
        octets, start = ir.VectorType(_I8, PICKED), arguments[3]
        table, source, target = (data_of(context, builder, *each) for each in zip(signature.args[:3], arguments))

        def read(array: Any, at: Any) -> Any:
            return builder.load(builder.bitcast(builder.gep(array, [at]), octets.as_pointer()), align=1)

        def interleaved(first: Any, second: Any, unit: int) -> Any:
            count = first.type.count
            order = [side + at + i for at in range(0, count, unit) for side in (0, count) for i in range(unit)]
            return builder.shuffle_vector(first, second, ir.VectorType(_I32, 2 * count)(order))

        places, found = read(source, start), []
        for plane in range(0, 4 * 256, 256):
            quarters = [read(table, _I32(plane + first)) for first in range(0, 256, PICKED)]
            name = "llvm.x86.avx512.vpermi2var.qi.512"
            low, high = (emit_call(builder, name, octets, quarters[i], places, quarters[i + 1]) for i in (0, 2))
            found.append(builder.select(builder.icmp_signed("<", places, octets(None)), high, low))
        entries = interleaved(interleaved(found[0], found[1], 1), interleaved(found[2], found[3], 1), 2)
        builder.store(entries, builder.bitcast(builder.gep(target, [start]), entries.type.as_pointer()), align=4)

    return types.void(planes, codes, out, types.intp), build
