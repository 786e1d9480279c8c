"""Lists of arrays of any shape and type, as one message of int32 words."""

from __future__ import annotations

import functools
import operator
from typing import Optional, Sequence

import numpy as np

from grace_dl.errors import GraceError, TransportError
from grace_dl.kernels.dtypes import name_of, named

#: None stands for a tensor that was not finite.
Payload = Optional[Sequence[np.ndarray]]

_TYPES = "float32 float16 bfloat16 float64 bool uint8 int8 int16 int32 int64 uint16 uint32 uint64".split()
_NOT_FINITE = -1


def header_of(payloads: Sequence[Payload]) -> list[int]:
    """For each payload the number of arrays, then for each array its type and rank in one word, and its shape."""
    header = []
    for payload in payloads:
        header.append(_NOT_FINITE if payload is None else len(payload))
        for array in payload or ():
            if name_of(array.dtype) not in _TYPES:
                raise GraceError(f"A payload cannot hold {name_of(array.dtype)}. Use one of {', '.join(_TYPES)}.")
            header += [_TYPES.index(name_of(array.dtype)) | array.ndim << 8, *array.shape]
    return header


def pack(payloads: Sequence[Payload]) -> np.ndarray:
    header = header_of(payloads)
    arrays = [array for payload in payloads for array in payload or ()]
    words = np.zeros(len(header) + sum(-(-array.nbytes // 4) for array in arrays), np.int32)
    words[: len(header)] = header
    start = len(header)
    for array in arrays:
        words[start:].view(np.uint8)[: array.nbytes] = array.ravel().view(np.uint8)
        start += -(-array.nbytes // 4)
    return words


def unpack(words: np.ndarray, count: int) -> list[Payload]:
    """Views into a message, which may be padded at its end."""
    position = 0

    def take(length: int) -> np.ndarray:
        nonlocal position
        if not 0 <= length <= len(words) - position:
            raise TransportError(
                "A message is shorter than its header says: it was damaged on the way. Check the network, and restart "
                "the job."
            )
        position += length
        return words[position - length : position]

    def read_type_and_shape() -> tuple[np.dtype, list[int]]:
        ndim, code = divmod(int(take(1)[0]), 256)
        shape = take(ndim).tolist()
        if code >= len(_TYPES) or any(extent < 0 for extent in shape):
            raise TransportError(
                "A message's header is invalid: it was damaged on the way. Check the network, and restart the job."
            )
        return named(_TYPES[code]), shape

    def read_array(dtype: np.dtype, shape: list[int]) -> np.ndarray:
        length = functools.reduce(operator.mul, shape, dtype.itemsize)
        return take(-(-length // 4)).view(np.uint8)[:length].view(dtype).reshape(shape)

    headers = []
    for _ in range(count):
        arrays = int(take(1)[0])
        headers.append(None if arrays == _NOT_FINITE else [read_type_and_shape() for _ in range(arrays)])
    return [None if header is None else [read_array(*each) for each in header] for header in headers]
