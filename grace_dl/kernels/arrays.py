"""Arrays in a GPU's memory, and the few functions that take those and NumPy's alike."""

from __future__ import annotations

from typing import Any, Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

#: A NumPy array or a `DeviceArray`.
Array = Any

_MOST_VIEWS = 64


def size_of(shape: Sequence[int]) -> int:
    size = 1
    for extent in shape:
        size *= extent
    return size


class DeviceArray:
    """An address, with those of NumPy's methods that make views. None of them calls the framework.

    `owner` is the tensor that keeps the memory alive, and `place` its device. `strides` count elements, and are None
    if the array is contiguous. Only then can it be cut or viewed.
    """

    __slots__ = ("_flat", "_views", "address", "dtype", "extent", "owner", "place", "shape", "size", "strides")

    def __init__(
        self,
        owner: Any,
        place: Any,
        address: int,
        shape: tuple[int, ...],
        size: int,
        dtype: np.dtype,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.owner, self.place, self.address = owner, place, address
        self.shape, self.size, self.dtype, self.strides = shape, size, dtype, strides
        #: Its row in a kernel's table.
        self.extent = address, size
        self._views: dict[Hashable, Any] | None = None
        self._flat: DeviceArray | None = None

    def __reduce__(self) -> Any:
        """A copy lies in its owner's copy, at the same distance from the start."""
        if self is ABSENT:
            return "ABSENT"
        start = self.address - self.owner.data_ptr()
        return _within, (self.owner, self.place, start, self.shape, self.dtype, self.strides)

    def _part(self, start: int, shape: tuple[int, ...], size: int, dtype: np.dtype) -> DeviceArray:
        assert self.strides is None
        return DeviceArray(self.owner, self.place, self.address + start * self.dtype.itemsize, shape, size, dtype)

    def remembered(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Views are made once, since a step that cut its buffers anew would take longer than its kernels."""
        if self._views is None or len(self._views) > _MOST_VIEWS:
            self._views = {}
        found = self._views.get(key)
        if found is None:
            found = self._views[key] = make()
        return found

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[DeviceArray]:
        return iter(split(self.ravel(), [size_of(self.shape[1:])] * len(self)))

    def __getitem__(self, part: slice) -> DeviceArray:
        start, stop, step = part.indices(self.size)
        assert step == 1 and len(self.shape) == 1
        size = max(stop - start, 0)
        return self._part(start, (size,), size, self.dtype)

    def ravel(self) -> DeviceArray:
        if len(self.shape) == 1:
            return self
        if self._flat is None:
            self._flat = self._part(0, (self.size,), self.size, self.dtype)
        return self._flat

    def reshape(self, shape: tuple[int, ...]) -> DeviceArray:
        return self.remembered(("shape", shape), lambda: self._part(0, shape, self.size, self.dtype))

    def view(self, dtype: Any) -> DeviceArray:
        def make() -> DeviceArray:
            size = self.nbytes // np.dtype(dtype).itemsize
            return self._part(0, (size,), size, np.dtype(dtype))

        return self.remembered(dtype, make)

    def to_host(self) -> np.ndarray:
        from grace_dl.kernels.torch_arrays import download

        return download(self)


def _within(
    owner: Any, place: Any, start: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None
) -> Array:
    # With `map_location`, torch.load may have put the owner on another GPU, or on the host.
    array = DeviceArray(owner, place, owner.data_ptr() + start, shape, size_of(shape), dtype, strides)
    if owner.is_cuda:
        array.place = owner.device
    return array if owner.device.type == array.place.type else array.to_host()


#: Stands in a kernel's table for state that a tensor does not have.
ABSENT = DeviceArray(None, None, 0, (0,), 0, np.dtype(np.float32))


def on_host(array: Array) -> np.ndarray:
    """The array itself, or a copy, which waits for the device."""
    return array.to_host() if type(array) is DeviceArray else array


def address_of(array: Array) -> int:
    return array.address if type(array) is DeviceArray else array.ctypes.data


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements of a view may lie at one address."""
    reach = 0
    for stride, extent in sorted((abs(stride), extent) for stride, extent in zip(strides, shape) if extent > 1):
        if stride <= reach:
            return True
        reach += stride * (extent - 1)
    return False


def bytes_spanned(array: Array) -> int:
    """From its first element to the end of its last."""
    if type(array) is DeviceArray:
        unit, is_contiguous = array.dtype.itemsize, array.strides is None
    else:
        unit, is_contiguous = 1, array.flags.c_contiguous
    if is_contiguous:
        return array.nbytes
    return array.dtype.itemsize + unit * sum(step * (extent - 1) for step, extent in zip(array.strides, array.shape))


def place_of(array: Array) -> Any:
    """None stands for the host."""
    return array.place if type(array) is DeviceArray else None


def split(flat: Array, lengths: Iterable[int]) -> list[Array]:
    if type(flat) is DeviceArray:
        key = tuple(lengths)
        return list(flat.remembered(key, lambda: _split(flat, key)))
    return _split(flat, lengths)


def _split(flat: Array, lengths: Iterable[int]) -> list[Array]:
    parts, start = [], 0
    for length in lengths:
        parts.append(flat[start : start + length])
        start += length
    return parts
