"""How a function becomes a kernel, and the helpers that all kernels share.

A table of arrays holds an address and a length for each. A grid's table holds, for each program, its tensor, the index
at which its block starts, and the tensor's length. Every tensor has at least one program, even if it is empty.
"""

import inspect
from typing import Any, Callable, List

import triton
import triton.language as tl

#: A program's share of a tensor. Counts within a block must fit 16 bits.
BLOCK = tl.constexpr(4096)
LARGEST = tl.constexpr((2 - 2.0**-23) * 2.0**127)
MAGNITUDE_BITS = tl.constexpr(0x7FFFFFFF)
SIGN_BIT = tl.constexpr(-(1 << 31))
INFINITY_BITS = tl.constexpr(0x7F800000)
NAN_BITS = tl.constexpr(0x7FC00000)
#: A fused multiply-add would round otherwise than the CPU does.
OPTIONS = {"num_warps": 16, "num_stages": 1, "enable_fp_fusion": False, "sanitize_overflow": False}
_DIVISION_FLUSHES_DENORMALS = tl.constexpr(triton.__version__.startswith("3.5."))

Table: Any = tl.pointer_type(tl.int64)
Ints: Any = tl.pointer_type(tl.int32)
Floats: Any = tl.pointer_type(tl.float32)
Doubles: Any = tl.pointer_type(tl.float64)

KERNELS: List[Any] = []


def kernel(function: Callable[..., None]) -> Any:
    """Its annotations fix its signature, so it is compiled once, whatever the values of its arguments."""
    KERNELS.append(triton.jit(function, do_not_specialize=list(inspect.signature(function).parameters)))
    return KERNELS[-1]


@triton.jit
def block_at(grid: Table, index: tl.tensor) -> tuple:
    row = grid + 3 * index.to(tl.int64)
    # Wider indices would take twice the registers.
    return tl.load(row), tl.load(row + 1).to(tl.int32), tl.load(row + 2).to(tl.int32)


@triton.jit
def block_of(grid: Table) -> tuple:
    """This program's tensor, the index at which its block starts, and the tensor's length."""
    return block_at(grid, tl.program_id(0))


@triton.jit
def lanes_of(grid: Table) -> tuple:
    """This program's tensor, the indices of its block, and which of those lie inside the tensor."""
    tensor, start, size = block_of(grid)
    at = start + tl.arange(0, BLOCK)
    return tensor, at, at < size


@triton.jit
def address(arrays: Table, tensor: tl.tensor) -> tl.tensor:
    return tl.load(arrays + 2 * tensor)


@triton.jit
def length(arrays: Table, tensor: tl.tensor) -> tl.tensor:
    return tl.load(arrays + 2 * tensor + 1)


@triton.jit
def floats(arrays: Table, tensor: tl.tensor) -> tl.tensor:
    return address(arrays, tensor).to(Floats)


@triton.jit
def ints(arrays: Table, tensor: tl.tensor) -> tl.tensor:
    return address(arrays, tensor).to(Ints)


@triton.jit
def aligned(first: tl.tensor) -> tl.tensor:
    """Rounds a pointer down to a multiple of four elements. A hint on the pointer itself would hold in all its uses."""
    unit: tl.constexpr = first.dtype.element_ty.primitive_bitwidth // 2
    return tl.multiple_of((first.to(tl.int64) // unit * unit).to(first.dtype), unit)


@triton.jit
def is_whole(first: tl.tensor, room: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Whether so many elements can be moved four at a time."""
    return (room >= count) & (aligned(first).to(tl.int64) == first.to(tl.int64))


@triton.jit
def load_block(array: tl.tensor, start: tl.tensor, size: tl.tensor, count: tl.constexpr = BLOCK) -> tl.tensor:
    """Zeros stand for what lies past the array's end. A whole, aligned block is read four elements at a time."""
    first, lanes = array + start, tl.arange(0, count)
    if is_whole(first, size - start, count):
        values = tl.load(aligned(first) + lanes)
    else:
        values = tl.load(first + lanes, lanes < size - start, 0)
    return values


@triton.jit
def store_block(array: tl.tensor, start: tl.tensor, size: tl.tensor, values: tl.tensor) -> None:
    first, lanes = array + start, tl.arange(0, values.shape[0])
    if is_whole(first, size - start, values.shape[0]):
        tl.store(aligned(first) + lanes, values)
    else:
        tl.store(first + lanes, values, lanes < size - start)


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    return bits_of(values) & MAGNITUDE_BITS


@triton.jit
def clamp(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Lets a NaN through."""
    return tl.clamp(values, -limit, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def saturate(values: tl.tensor) -> tl.tensor:
    return tl.clamp(values.to(tl.float32), -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def divide(dividends: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    """Rounded to nearest. Rounding the float64 quotient gives the same float32."""
    if _DIVISION_FLUSHES_DENORMALS:
        return (dividends.to(tl.float64) / divisors.to(tl.float64)).to(tl.float32)
    else:
        return tl.div_rn(dividends, divisors)


@triton.jit
def minus_zeros(count: tl.constexpr) -> tl.tensor:
    """Adding one changes no value, not even a zero's sign. Before 3.9, Triton takes the literal -0.0 for 0.0."""
    return float_of(tl.full([count], SIGN_BIT, tl.int32))


@triton.jit
def so_far(out: Floats, start: tl.tensor, size: tl.tensor, add: tl.tensor) -> tl.tensor:
    """What a decoder adds to."""
    values = minus_zeros(BLOCK)
    if add != 0:
        values = load_block(out, start, size)
    return values
