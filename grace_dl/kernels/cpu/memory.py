"""Loads, stores and views. A vector stops at the end of its array, so a loop needs no second version for its tail."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from grace_dl.kernels.cpu.jit import BLOCK, Array, inline
from grace_dl.kernels.cpu.lanes import LANES, NUMBERS, Lanes, emit_call, emit_splat, suffix_of

_I32, _I64 = ir.IntType(32), ir.IntType(64)
#: How many values ahead a pass asks for memory, so that it arrives while the pass computes.
_AHEAD = 256
#: A result of this many values would leave the near caches before anyone read it.
_STREAMED = 1 << 16


def data_of(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    return context.make_array(kind)(context, builder, array).data


def _access(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> tuple[Any, Any, Any]:
    """The address of a vector, whether all of it lies in the array, and how many values are left there."""
    fields = context.make_array(kind)(context, builder, array)
    vector = context.get_value_type(Lanes(kind.dtype))
    left = builder.sub(fields.nitems, start)
    pointer = builder.bitcast(builder.gep(fields.data, [start]), vector.as_pointer())
    return pointer, builder.icmp_signed(">=", left, left.type(LANES)), left


def _inside(builder: Any, left: Any) -> Any:
    return builder.icmp_signed("<", NUMBERS, emit_splat(builder, builder.trunc(left, _I32)))


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """Zeros past the array's end."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, whole, left = _access(context, builder, array, *arguments)
        vector, size = context.get_value_type(signature.return_type), array.dtype.bitwidth // 8
        slot = cgutils.alloca_once(builder, vector)
        with builder.if_else(whole, likely=True) as (inside, at_the_end):
            with inside:
                builder.store(builder.load(pointer, align=size), slot)
            with at_the_end:
                name = f"llvm.masked.load.{suffix_of(vector)}.p0{suffix_of(vector)}"
                some = emit_call(builder, name, vector, pointer, _I32(size), _inside(builder, left), vector(None))
                builder.store(some, slot)
        return builder.load(slot)

    return Lanes(array.dtype)(array, types.intp), build


def _emit_store(context: Any, builder: Any, array: Any, arguments: Any, streaming: Any = None) -> None:
    pointer, whole, left = _access(context, builder, array, *arguments[:2])
    lanes, size, hint = arguments[2], array.dtype.bitwidth // 8, builder.module.add_metadata([_I32(1)])
    with builder.if_else(whole, likely=True) as (inside, at_the_end):
        with inside, builder.if_else(streaming or cgutils.false_bit) as (past_the_cache, through_it):
            with past_the_cache:
                builder.store(lanes, pointer, align=16).set_metadata("nontemporal", hint)
            with through_it:
                builder.store(lanes, pointer, align=size)
        with at_the_end:
            name = f"llvm.masked.store.{suffix_of(lanes.type)}.p0{suffix_of(lanes.type)}"
            emit_call(builder, name, ir.VoidType(), lanes, pointer, _I32(size), _inside(builder, left))


@intrinsic
def store(_: Any, array: Any, start: Any, lanes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _emit_store(context, builder, array, arguments)

    return types.void(array, types.intp, Lanes(array.dtype)), build


@intrinsic
def stream(_: Any, array: Any, start: Any, lanes: Any, streaming: Any) -> Any:
    """As `store`, but past the caches if `streaming`, which needs an address aligned to 16 bytes and then `fence`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _emit_store(context, builder, array, arguments, arguments[3])

    return types.void(array, types.intp, Lanes(array.dtype), types.boolean), build


@intrinsic
def fence(_: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")

    return types.void(), build


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Harmless outside the array."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.bitcast(_access(context, builder, array, *arguments)[0], cgutils.voidptr_t)
        emit_call(builder, "llvm.prefetch.p0i8", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))

    return types.void(array, types.intp), build


@inline
def read(values: Array, start: int) -> Any:
    """`load`, in a pass over floats that are not in the near caches."""
    prefetch(values, start + _AHEAD)
    prefetch(values, start + _AHEAD + LANES // 2)
    return load(values, start)


@inline
def can_stream(out: Array) -> bool:
    """Writing past the caches spares reading the old contents first."""
    return len(out) >= _STREAMED and out.ctypes.data % 16 == 0


@intrinsic
def look_up(_: Any, table: Any, codes: Any, out: Any, start: Any) -> Any:
    """Copies the table's entries for 32 unsigned codes to the same places in `out`. Unchecked.

    Two loads and a store for each take less time than a gather instruction, or than building a vector.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        entries, *both = (data_of(context, builder, *each) for each in zip(signature.args[:3], arguments))
        source, target = (builder.gep(each, [arguments[3]]) for each in both)
        for lane in map(_I32, range(LANES)):
            code = builder.zext(builder.load(builder.gep(source, [lane])), _I64)
            builder.store(builder.load(builder.gep(entries, [code])), builder.gep(target, [lane]))

    return types.void(table, codes, out, types.intp), build


def _view(context: Any, builder: Any, kind: Any, first: Any, length: Any) -> Any:
    element = context.get_data_type(kind.dtype)
    size, view = _I64(context.get_abi_sizeof(element)), context.make_array(kind)(context, builder)
    data = builder.bitcast(first, element.as_pointer())
    context.populate_array(view, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
    return view._getvalue()


def _flat(element: Any) -> Any:
    return types.Array(element, 1, "C")


@intrinsic
def stack_block(_: Any, element: Any) -> Any:
    """`BLOCK` uninitialised values in the calling function's frame."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        room = cgutils.alloca_once(builder, context.get_data_type(element.instance_type), size=BLOCK)
        room.align = 64
        return _view(context, builder, signature.return_type, room, _I64(BLOCK))

    return _flat(element.instance_type)(element), build


@intrinsic
def window(_: Any, array: Any, start: Any, count: Any) -> Any:
    """At most `count` values from `start`, without a slice's handling of negative bounds."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, _, left = _access(context, builder, array, *arguments[:2])
        length = builder.select(builder.icmp_signed("<", arguments[2], left), arguments[2], left)
        return _view(context, builder, signature.return_type, first, length)

    return _flat(array.dtype)(array, types.intp, types.intp), build


@intrinsic
def whole(_: Any, array: Any, start: Any) -> Any:
    """A vector that the caller knows to lie in the array, so that a load or store need not look."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _view(
            context, builder, signature.return_type, _access(context, builder, array, *arguments)[0], _I64(LANES)
        )

    return _flat(array.dtype)(array, types.intp), build


@intrinsic
def viewed(_: Any, array: Any, element: Any) -> Any:
    """The same memory as another type."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = context.make_array(array)(context, builder, arguments[0])
        length = builder.udiv(builder.mul(fields.nitems, _I64(array.dtype.bitwidth)), _I64(element.dtype.bitwidth))
        return _view(context, builder, signature.return_type, fields.data, length)

    return _flat(element.dtype)(array, element), build


@intrinsic
def shifted(_: Any, field: Any, offset: Any) -> Any:
    """The same field of the message that lies `offset` bytes further on."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = context.make_array(field)(context, builder, arguments[0])
        first = builder.gep(builder.bitcast(fields.data, cgutils.voidptr_t), [arguments[1]])
        return _view(context, builder, signature.return_type, first, fields.nitems)

    return _flat(field.dtype)(field, types.intp), build


@intrinsic
def at_address(_: Any, address: Any, length: Any, element: Any) -> Any:
    """Memory that the caller keeps alive."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        return _view(context, builder, signature.return_type, first, arguments[1])

    return _flat(element.dtype)(types.int64, types.int64, element), build


@intrinsic
def load_eight(_: Any, octets: Any, start: Any) -> Any:
    """Eight bytes from anywhere, as one word. Unchecked."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.gep(data_of(context, builder, octets, arguments[0]), [arguments[1]])
        return builder.load(builder.bitcast(first, _I64.as_pointer()), align=1)

    return types.uint64(octets, types.intp), build


@intrinsic
def store_eight(_: Any, octets: Any, start: Any, word: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.gep(data_of(context, builder, octets, arguments[0]), [arguments[1]])
        builder.store(arguments[2], builder.bitcast(first, _I64.as_pointer()), align=1)

    return types.void(octets, types.intp, types.uint64), build


@intrinsic
def tally(_: Any, totals: Any, slot: Any, value: Any) -> Any:
    """Adds the value and 1 to one pair of float64s, in a single store."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pair = ir.VectorType(ir.DoubleType(), 2)
        pairs = builder.bitcast(data_of(context, builder, totals, arguments[0]), pair.as_pointer())
        pointer, gain = (
            builder.gep(pairs, [arguments[1]]),
            builder.insert_element(pair([0.0, 1.0]), arguments[2], _I32(0)),
        )
        builder.store(builder.fadd(builder.load(pointer, align=8), gain), pointer, align=8)

    return types.void(totals, types.intp, types.float64), build
