"""Reading and writing floats of any type and layout."""

from functools import lru_cache
from operator import attrgetter
from typing import Any, List, Sequence, Tuple

import triton
import triton.language as tl

from grace_dl.kernels import dtypes
from grace_dl.kernels.arrays import DeviceArray
from grace_dl.kernels.cuda.jit import (
    INFINITY_BITS,
    Doubles,
    Floats,
    Table,
    bits_of,
    float_of,
    load_block,
    magnitude_bits,
    store_block,
)
from grace_dl.kernels.cuda.tables import Fixed

KINDS = {dtype: kind for kind, dtype in enumerate(dtypes.FLOATS)}
FLOAT32 = tl.constexpr(KINDS[dtypes.FLOAT32])
FLOAT16 = tl.constexpr(KINDS[dtypes.FLOAT16])
BFLOAT16 = tl.constexpr(KINDS[dtypes.BFLOAT16])
FLOAT64 = tl.constexpr(KINDS[dtypes.FLOAT64])

_form = attrgetter("dtype", "shape", "strides")


def forms_of(arrays: Sequence[DeviceArray]) -> Fixed:
    """The table that `form_of` and `offsets_in` read."""
    return _forms(tuple(map(_form, arrays)))


@lru_cache(maxsize=1024)
def _forms(forms: Tuple[Any, ...]) -> Fixed:
    """Where each array's row starts, then the rows: a kind, the outermost stride, and the other axes, inner first."""
    starts: List[int] = []
    rows: List[int] = []
    for dtype, shape, strides in forms:
        axes: List[List[int]] = []
        for extent, stride in zip(shape[::-1], (strides or ())[::-1]):
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1][0] *= extent
            elif extent > 1:
                axes.append([extent, stride])
        outermost = axes.pop()[1] if axes else 1
        starts.append(len(forms) + len(rows))
        rows += [KINDS[dtype], outermost, len(axes), *(number for axis in axes for number in axis)]
    return Fixed(starts + rows)


@triton.jit
def form_of(forms: Table, tensor: tl.tensor) -> tuple:
    """An array's kind, and whether it is contiguous."""
    row = forms + tl.load(forms + tensor)
    return tl.load(row), (tl.load(row + 1) == 1) & (tl.load(row + 2) == 0)


@triton.jit
def offsets_in(forms: Table, tensor: tl.tensor, at: tl.tensor) -> tl.tensor:
    """How many elements from an array's address the values with these flat indices lie."""
    row = forms + tl.load(forms + tensor)
    rest, offsets = at.to(tl.int32), tl.zeros(at.shape, tl.int64)
    for axis in range(tl.load(row + 2)):
        extent = tl.load(row + 3 + 2 * axis).to(tl.int32)
        outer = rest // extent
        offsets += (rest - outer * extent) * tl.load(row + 4 + 2 * axis)
        rest = outer
    return offsets + rest * tl.load(row + 1)


@triton.jit
def _load_each(array: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(array + at, inside, 0)


@triton.jit
def _store_each(array: tl.tensor, at: tl.tensor, inside: tl.tensor, values: tl.tensor) -> None:
    tl.store(array + at, values, inside)


@triton.jit
def _read(load: tl.constexpr, array: tl.tensor, kind: tl.tensor, where: tl.tensor, bounds: tl.tensor) -> tl.tensor:
    if kind == FLOAT32:
        values = load(array.to(Floats), where, bounds)
    elif kind == FLOAT16:
        values = load(array.to(tl.pointer_type(tl.float16)), where, bounds).to(tl.float32)
    elif kind == BFLOAT16:
        values = float_of(load(array.to(tl.pointer_type(tl.int16)), where, bounds).to(tl.int32) << 16)
    else:
        values = load(array.to(Doubles), where, bounds).to(tl.float32)
    return values


@triton.jit
def _write(
    store: tl.constexpr, array: tl.tensor, kind: tl.tensor, where: tl.tensor, bounds: tl.tensor, values: tl.tensor
) -> None:
    if kind == FLOAT32:
        store(array.to(Floats), where, bounds, values)
    elif kind == FLOAT16:
        store(array.to(tl.pointer_type(tl.float16)), where, bounds, values.to(tl.float16))
    elif kind == BFLOAT16:
        # In integers, which Triton's interpreter rounds as a GPU does.
        bits = bits_of(values)
        rounded = tl.where(magnitude_bits(values) > INFINITY_BITS, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        store(array.to(tl.pointer_type(tl.int16)), where, bounds, rounded.to(tl.int16))
    else:
        store(array.to(Doubles), where, bounds, values.to(tl.float64))


@triton.jit
def read_block(array: tl.tensor, kind: tl.tensor, start: tl.tensor, size: tl.tensor) -> tl.tensor:
    """As float32, from the contiguous array at an address."""
    return _read(load_block, array, kind, start, size)


@triton.jit
def write_block(array: tl.tensor, kind: tl.tensor, start: tl.tensor, size: tl.tensor, values: tl.tensor) -> None:
    _write(store_block, array, kind, start, size, values)


@triton.jit
def read_at(array: tl.tensor, kind: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return _read(_load_each, array, kind, offsets, inside)


@triton.jit
def write_at(array: tl.tensor, kind: tl.tensor, offsets: tl.tensor, inside: tl.tensor, values: tl.tensor) -> None:
    _write(_store_each, array, kind, offsets, inside, values)
