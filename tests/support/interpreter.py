"""Starts the GPU kernels in Triton's interpreter, on host memory. Import it before Triton.

It also does what a GPU would and the interpreter does not: arguments get their annotated types, new memory holds
rubbish, programs run out of order, and an access outside the launch's arrays is an error.
"""

import bisect
import dataclasses
import inspect
import os
import sys
import threading
from functools import lru_cache

assert "triton" not in sys.modules, "Triton reads TRITON_INTERPRET when it is imported"
os.environ["TRITON_INTERPRET"] = "1"

import numpy as np  # noqa: E402
import torch  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

from grace_dl.kernels.arrays import DeviceArray  # noqa: E402
from grace_dl.kernels.cuda import jit, launcher, recording  # noqa: E402

_builder, _run, _empty = interpreter.interpreter_builder, launcher.Launcher.run, launcher.Launcher.empty
#: Ranks may be threads, and the interpreter's state is global.
_one_at_a_time = threading.Lock()
_allowed = {}
_finish, _replay = recording.Recording.finish, recording.Recording.replay
#: The bounds of the launches that this thread is about to start, and where their tables lie.
_next = threading.local()


class _Regions:
    def __init__(self, bounds):
        self._bounds = sorted(bounds)
        self._starts = [start for start, _ in self._bounds]
        self._ends = np.maximum.accumulate([end for _, end in self._bounds] or [0]).tolist()

    def _hold(self, first, end):
        index = bisect.bisect_right(self._starts, first) - 1
        return index >= 0 and end <= self._ends[index]

    def require(self, pointers, mask):
        used, size = pointers.data[mask.data], pointers.get_element_ty().primitive_bitwidth // 8
        if len(used):
            first, last = (int(used[0]),) * 2 if len(used) == 1 else (int(used.min()), int(used.max()))
            assert first % size == 0, "a misaligned access"
            inside = self._hold(first, last + size) or all(self._hold(each, each + size) for each in used.tolist())
            assert inside, "an access outside the arrays of this launch"


def _bounds(array):
    last = sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides or ()))
    return array.address, array.address + (last + 1 if array.strides else array.size) * array.dtype.itemsize


def _bounds_of(kernel, arguments):
    """What a launch may write, and what it may read apart from its tables."""
    arrays = [each for argument in arguments for each in (argument if type(argument) is list else [argument])]
    bounds = [_bounds(each) for each in arrays if type(each) is DeviceArray]
    offsets = dict(zip(kernel.arg_names, arguments)).get("offsets", (0,))
    return bounds, [(start + offset, end + offset) for start, end in bounds for offset in offsets]


def _checked_run(self, kernel, programs, *arguments):
    _next.launches, _next.tables = iter([_bounds_of(kernel, arguments)]), lambda: self._arena
    _run(self, kernel, programs, *arguments)


def _checked_finish(self, borrowed):
    self.bounds = [[each and _bounds_of(each.kernel, each.arguments) for each in log] for log in self._logs]
    return _finish(self, borrowed)


def _checked_replay(self, stretch):
    _next.launches, _next.tables = iter(self.bounds[stretch]), lambda: self._tables
    _replay(self, stretch)


def _guard(name, access, mask_at):
    unguarded = getattr(_builder, name)

    def guarded(*arguments):
        _allowed[access].require(arguments[name == "create_atomic_rmw"], arguments[mask_at])
        return unguarded(*arguments)

    setattr(_builder, name, guarded)


def _splat(kind, scalar, splat=_builder.create_splat):
    # The interpreter gives a comparison its operands' type, and would spread it as such.
    return splat(kind, interpreter.TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)


def _by_name(look_up):
    found = {}
    return lambda kind: found[kind.name] if kind.name in found else found.setdefault(kind.name, look_up(kind))


def _rubbish(self, shape, dtype):
    array = _empty(self, shape, dtype)
    array.owner.view(-1).view(torch.uint8).fill_(0xFF)
    return array


@lru_cache(maxsize=None)
def _types(kernel):
    return [parameter.annotation for parameter in inspect.signature(kernel.fn).parameters.values()]


def _typed(value, kind):
    if kind.is_floating():
        return tl.tensor(interpreter.TensorHandle(np.array([value], f"f{kind.primitive_bitwidth // 8}"), kind), kind)
    assert type(value) is int, f"Triton's launcher takes no {type(value).__name__} for {kind}"
    data = np.array([value], np.uint64 if kind.is_ptr() else f"i{kind.primitive_bitwidth // 8}")
    return tl.tensor(interpreter.TensorHandle(data, kind), kind)


def _start(kernel, programs, arguments, place):
    written, read = next(_next.launches)
    with _one_at_a_time, np.errstate(all="ignore"):
        _allowed.update(write=_Regions(written), read=_Regions([*read, _bounds(_next.tables())]))
        _builder.set_grid_dim(programs, 1, 1)
        typed = [_typed(value, kind) for value, kind in zip(arguments, _types(kernel), strict=True)]
        for program in [*range(1, programs, 2), *reversed(range(0, programs, 2))]:
            _builder.set_grid_idx(program, 0, 0)
            kernel.rewrite()(*typed)


# The interpreter patches the language anew at each call of a helper, which takes most of its time. Once will do.
interpreter._patch_lang(jit.block_at.fn)
interpreter._patch_lang(tl.standard.sum.fn)
interpreter._patch_lang = lambda function: None
# Before Triton 3.7 it calls int() on an array of one, which NumPy no longer allows.
tl.tensor.__index__ = lambda self: self.handle.data.item()
interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
_builder.create_splat = _splat
_guard("create_masked_load", "read", 1)
_guard("create_masked_store", "write", 2)
_guard("create_atomic_rmw", "write", 3)
launcher.start, launcher.Launcher.run, launcher.Launcher.empty = _start, _checked_run, _rubbish
recording.Recording.finish, recording.Recording.replay = _checked_finish, _checked_replay
