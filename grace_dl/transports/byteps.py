"""Collectives through BytePS's servers, for every framework: the patched core takes plain host buffers."""

from __future__ import annotations

import ctypes
import importlib
import time
from ctypes import c_char_p, c_double, c_int, c_uint64, c_void_p

import numpy as np

from grace_dl.errors import SettingsError, TransportError
from grace_dl.transports.base import Pending, Transport

#: BytePS's numbers for the element types.
_TYPES = {"float32": 0, "float64": 1, "float16": 2}
#: Python handles Ctrl-C only between two calls into C.
_LONGEST_CALL_SECONDS = 0.1
_SIGNATURES = {
    "byteps_exchange_sum": (c_void_p, [c_char_p, c_void_p, c_uint64, c_int]),
    "byteps_exchange_gather": (c_void_p, [c_char_p, c_void_p, c_uint64]),
    "byteps_exchange_wait": (c_int, [c_void_p, c_double]),
    "byteps_exchange_error": (c_char_p, [c_void_p]),
    "byteps_exchange_result_bytes": (c_uint64, [c_void_p]),
    "byteps_exchange_copy_result": (None, [c_void_p, c_void_p]),
    "byteps_exchange_release": (None, [c_void_p]),
    "byteps_sent_bytes": (c_uint64, []),
    "byteps_received_bytes": (c_uint64, []),
}


class BytePSTransport(Transport):
    name = "byteps"

    def __init__(self, framework: str) -> None:
        # Each plugin holds a core of its own.
        self._core: ctypes.CDLL = importlib.import_module(f"byteps.{framework}.ops")._basics.C_LIB_CTYPES
        if not hasattr(self._core, "byteps_exchange_sum"):
            raise SettingsError("this BytePS is not patched, so it takes no grace object. Run: grace-dl build byteps")
        if not self._core.byteps_initialized():
            raise SettingsError(f"BytePS is not running. Call byteps.{framework}.init() first.")
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self._core, name)
            function.restype, function.argtypes = result, arguments
        if self._core.byteps_local_size() > 1:
            raise SettingsError(
                "a grace object needs BytePS workers of one process each, but BYTEPS_LOCAL_SIZE is "
                f"{self._core.byteps_local_size()}. Start one worker for each GPU: several may share a host."
            )

    @property
    def rank(self) -> int:
        return self._core.byteps_rank()

    @property
    def size(self) -> int:
        return self._core.byteps_size()

    def sum(self, name: str, buffer: np.ndarray) -> Pending:
        dtype = _TYPES[buffer.dtype.name]
        handle = self._core.byteps_exchange_sum(name.encode(), buffer.ctypes.data, buffer.nbytes, dtype)
        return _Exchange(self._core, handle, buffer.dtype, buffer if buffer.flags.writeable else None)

    def gather(self, name: str, words: np.ndarray) -> Pending:
        handle = self._core.byteps_exchange_gather(name.encode(), words.ctypes.data, words.nbytes)
        return _Exchange(self._core, handle, words.dtype, None)

    def wire_bytes(self) -> tuple[int, int]:
        """All that this process has sent and received through BytePS, with ps-lite's headers."""
        return self._core.byteps_sent_bytes(), self._core.byteps_received_bytes()


class _Exchange(Pending):
    """The core has copied what it sends and writes only when asked, so an abandoned exchange touches no array."""

    def __init__(self, core: ctypes.CDLL, handle: int, dtype: np.dtype, output: np.ndarray | None) -> None:
        self._core = core
        self._handle: int | None = handle
        self._dtype = dtype
        self._output = output

    def done(self) -> bool:
        return self.wait(0)

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._handle and not self._core.byteps_exchange_wait(self._handle, min(seconds, _LONGEST_CALL_SECONDS)):
            seconds = deadline - time.monotonic()
            if seconds <= 0:
                return False
        return True

    def result(self) -> np.ndarray:
        if not self._handle or not self.done():
            raise TransportError(
                "the result of a BytePS exchange was asked for twice, or before it had ended. Call receive_step once "
                "for each send_step."
            )
        try:
            error = self._core.byteps_exchange_error(self._handle)
            if error:
                raise TransportError(error.decode(errors="replace"))
            size = self._core.byteps_exchange_result_bytes(self._handle)
            output = self._output
            if output is None or output.nbytes != size:
                output = np.empty(size, np.uint8).view(self._dtype)
            self._core.byteps_exchange_copy_result(self._handle, output.ctypes.data)
            return output
        finally:
            self._release()

    def _release(self) -> None:
        if self._handle:
            self._core.byteps_exchange_release(self._handle)
            self._handle = None

    __del__ = _release
