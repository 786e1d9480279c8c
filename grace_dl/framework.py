"""What the engine asks of a framework."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import numpy as np

from grace_dl.errors import GraceError, SettingsError
from grace_dl.kernels.arrays import Array, address_of, bytes_spanned, on_host, place_of, size_of
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import FLOAT32, FLOAT64, FLOATS
from grace_dl.kernels.host import HOST, as_float32
from grace_dl.transports.base import Transport

Tensor = Any


@lru_cache(maxsize=None)
def warn_of_copies(reason: str) -> None:
    warnings.warn(f"{reason}, so gradients are copied from the GPU and back, which is slower.", stacklevel=2)


class Framework(ABC):
    """Turns a framework's tensors into arrays and back. bfloat16 arrays have the type `kernels.dtypes.BFLOAT16`."""

    name: str
    #: Whether it has `follow`.
    exchanges_updates = False

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def to_array(self, tensor: Tensor) -> np.ndarray:
        """The tensor's values, in its own memory where possible. Read-only unless a result may be written there."""

    @abstractmethod
    def to_tensor(self, array: np.ndarray, like: Tensor = None) -> Tensor:
        """A tensor of the array's shape and type, on the device of `like`. It may share the array's memory."""

    def locate(self, tensor: Tensor) -> Array:
        """As `to_array`, but a `DeviceArray` if there are kernels for the tensor's device.

        `to_tensor` and `write_back` must then take those too.
        """
        return self.to_array(tensor)

    def require_tensor(self, value: Any, shape: tuple[int, ...], source: str) -> None:
        """For what a user's method returned in place of a tensor of this shape. A flat one of that size will do."""
        if not self.is_tensor(value):
            raise GraceError(f"{source} must return a {self.name} tensor, but returned {type(value).__name__}.")
        found = tuple(map(int, value.shape))
        if found not in (shape, (size_of(shape),)):
            raise GraceError(f"{source} must return a tensor of shape {shape}, but returned one of shape {found}.")

    def checked_array(self, value: Any, shape: tuple[int, ...], source: str) -> np.ndarray:
        self.require_tensor(value, shape, source)
        return self.to_array(value).reshape(shape)

    def copy_of_result(
        self, value: Any, shape: tuple[int, ...] | None, source: str, device: Device, keeps_float64: bool = True
    ) -> Array:
        """A `working_copy` of what a user's method returned, in the shape that is expected, if one is."""
        if shape is not None:
            self.require_tensor(value, shape, source)
        copy = self.working_copy(self.to_array(value) if device is HOST else self.locate(value), device, keeps_float64)
        return copy if shape in (None, copy.shape) else copy.reshape(shape)

    def working_copy(self, array: Array, device: Device, keeps_float64: bool = True) -> Array:
        """Contiguous, on that device, and in at least single precision."""
        is_wide = keeps_float64 and array.dtype == FLOAT64
        if device is HOST or place_of(array) != device.place or array.dtype not in FLOATS:
            return device.adopt(np.array(on_host(array), order="C") if is_wide else as_float32(on_host(array)))
        copy = device.empty(array.shape, FLOAT64 if is_wide else FLOAT32)
        if is_wide:
            device.divide([array], 1, [copy])
        else:
            device.load([array], [copy.ravel()])
        return copy

    def operand(self, array: Array) -> Any:
        """The same memory, as something that has Python's arithmetic operators."""
        return array if place_of(array) is None else self.to_tensor(array)

    def extent(self, tensor: Tensor, array: Array) -> tuple[int, int]:
        """The addresses at which a tensor starts and ends, given what `locate` made of it."""
        start = address_of(array)
        return start, start + bytes_spanned(array)

    def device(self, place: Any) -> Device:
        """A new workspace at the place of an array that `locate` gave."""
        raise NotImplementedError

    def wait(self, tensor: Tensor) -> None:  # noqa: B027
        """Returns once the tensor's device has done the work that it was given."""

    def describe(self, tensor: Tensor) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and element type of a parameter's gradient."""
        array = self.to_array(tensor)
        return array.shape, array.dtype

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Room for a result that does not go into the gradient."""
        return np.empty(shape, dtype)

    def write_back(self, array: np.ndarray, tensor: Tensor) -> Tensor:
        """The result, after it was written into the array that `to_array(tensor)` gave."""
        return self.to_tensor(array, tensor)

    def to_saved(self, array: np.ndarray) -> Any:
        """The array as it stands in a `state_dict()`. Loading takes tensors and arrays alike."""
        return array

    def to_restored(self, array: np.ndarray) -> Tensor:
        """The array as a user's part gets it back from a checkpoint."""
        return self.to_tensor(array)

    def threads(self) -> int:
        """How many threads the user lets this process compute on."""
        return 1

    def follow(self, exchange: Any, optimizer: Any, named_parameters: Any) -> None:
        """Gives an exchange of updates the optimizer's model, and has it called around each step."""
        raise NotImplementedError

    def stateful(self, grace: Any) -> Any:
        raise SettingsError(
            "stateful() is for torch.distributed.checkpoint, and needs a grace object from grace_dl.dist. With this "
            "one, save gather_state_dict()."
        )

    def check_upstream(self) -> None:  # noqa: B027
        """Raises if an upstream that the script has imported cannot take a grace object."""

    @abstractmethod
    def transport(self, upstream: str | None, **options: Any) -> Transport:
        """The transport over 'horovod' or 'byteps', or with None over whichever the script has started."""
