"""A bucket's payloads as one message of int32 words.

First come the tensors' peaks, as floats: a non-finite one tells every rank to give up on that tensor. A varying codec's
field lengths follow. Then come the fields, tensor by tensor.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Sequence

import numpy as np

from grace_dl.errors import TransportError
from grace_dl.kernels.arrays import Array, DeviceArray, address_of
from grace_dl.kernels.device import Device
from grace_dl.kernels.host import HOST
from grace_dl.methods.base import ALONE, Batch, Codec, Fields
from grace_dl.methods.job import Spec, split
from grace_dl.methods.rounds import Gather, GatherVarying

WRONG_LENGTH = (
    "A message's length is not the expected one: it was damaged on the way. Check the network, and restart the job."
)


def _bounds(lengths: np.ndarray, start: int) -> list[list[slice]]:
    """For each field, where each tensor's lies."""
    ends = start + np.cumsum(lengths).reshape(lengths.shape)
    return [list(map(slice, first, last)) for first, last in zip((ends - lengths).T.tolist(), ends.T.tolist())]


class Message:
    def __init__(self, layout: Layout, words: Array, bounds: list[list[slice]]) -> None:
        self.peaks = words[: layout.count].view(np.float32)
        self._typed = [words.view(dtype) for dtype in layout.codec.field_types]
        self._bounds = bounds
        self._fields: dict[tuple[int, int], Fields] = {}

    def fields(self, span: slice) -> Fields:
        key = span.start, span.stop
        if key not in self._fields:
            pairs = zip(self._typed, self._bounds)
            self._fields[key] = [[typed[each] for each in bounds[span]] for typed, bounds in pairs]
        return self._fields[key]


class Layout:
    def __init__(self, codec: Codec, shapes: Sequence[tuple[int, ...]], sizes: Sequence[int]) -> None:
        self.codec, self.count = codec, len(sizes)
        self.lengths = np.array([codec.lengths(shape, size) for shape, size in zip(shapes, sizes)], np.int64)
        self.header = self.count + (self.lengths.size if codec.varying else 0)
        #: A varying message is shorter.
        self.length = self.header + int(self.lengths.sum())
        self._bounds = _bounds(self.lengths, self.header)

    @classmethod
    def of(cls, codec: Codec, specs: Sequence[Spec]) -> Layout:
        return cls(codec, [spec.shape for spec in specs], [spec.size for spec in specs])

    def open_all(self, messages: Sequence[Array], device: Device) -> list[Message]:
        """Views of the ranks' messages, once it is sure that none reaches outside its own."""
        if not self.codec.varying:
            if any(len(words) != self.length for words in messages):
                raise TransportError(WRONG_LENGTH)
            return list(map(self.open_padded, messages))
        if any(len(words) < self.header for words in messages):
            raise TransportError(WRONG_LENGTH)
        headers = device.download_joined([words[self.count : self.header] for words in messages])
        return list(map(self._open_varying, messages, headers.reshape(-1, *self.lengths.shape).astype(np.int64)))

    def _open_varying(self, words: Array, lengths: np.ndarray) -> Message:
        if (lengths < 0).any() or (lengths > self.lengths).any() or self.header + lengths.sum() != len(words):
            raise TransportError(WRONG_LENGTH)
        return Message(self, words, _bounds(lengths, self.header))

    def open_padded(self, words: Array) -> Message:
        """Views of a message of fixed size, which may be followed by anything."""
        if len(words) < self.length:
            raise TransportError(WRONG_LENGTH)
        if type(words) is DeviceArray:
            return words.remembered(self, lambda: Message(self, words, self._bounds))
        return Message(self, words, self._bounds)


def offsets_of(messages: Sequence[Message]) -> np.ndarray:
    addresses = np.array([address_of(message.peaks) for message in messages], np.int64)
    return addresses - addresses[0]


class Inbox:
    """The ranks' latest messages."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._addresses: list[int] = []
        self.messages: list[Message] = []
        self.offsets = ALONE

    def open(self, arrived: Sequence[Array], device: Device) -> None:
        """Messages of fixed size that lie where the last ones did have the same views."""
        addresses = [each for words in arrived for each in (address_of(words), len(words))]
        if self._layout.codec.varying or addresses != self._addresses:
            self.messages = self._layout.open_all(arrived, device)
            self._addresses, self.offsets = addresses, offsets_of(self.messages)


class Draft:
    """A message being written, span by span. A fixed-size one is written in place, in `words` if given."""

    def __init__(self, layout: Layout, words: Array | None = None, device: Device = HOST) -> None:
        self._layout, self._codec, self._device = layout, layout.codec, device
        length = layout.header if self._codec.varying else layout.length
        self._words = device.zeros((length,), np.int32) if words is None else words[:length]
        self._message = Message(layout, self._words, layout._bounds)
        self._lengths = np.zeros(layout.lengths.shape, np.int32)
        self._pieces: dict[int, Array] = {}
        self._joiners: dict[int, Any] = defaultdict(device.joiner)
        self.peaks = split(self._message.peaks, [1] * layout.count)

    def fields(self, span: slice) -> Fields:
        """Where a message of fixed size has them. They are the same objects at every step."""
        return self._message.fields(span)

    def encode(self, batch: Batch) -> Fields:
        """Encodes a span's tensors, and returns their fields."""
        if not self._codec.varying:
            fields = self.fields(batch.span)
            self._codec.encode(batch, fields)
            self._codec.measure(fields, batch)
            return fields
        layout, types = self._layout, self._codec.field_types
        room = [
            batch.kernels.scratch(f"field {index}", lengths, dtype)
            for index, (lengths, dtype) in enumerate(zip(layout.lengths[batch.span].T.tolist(), types))
        ]
        lengths = self._lengths[batch.span]
        lengths[:] = np.array(self._codec.encode(batch, room))
        fields = [[array[:used] for array, used in zip(arrays, each)] for arrays, each in zip(room, lengths.T.tolist())]
        in_order = [array.view(np.int32) for arrays in zip(*fields) for array in arrays]
        self._pieces[batch.span.start] = self._joiners[batch.span.start].join(in_order)
        self._codec.measure(fields, batch)
        return fields

    def sent_bytes(self) -> list[int]:
        layout = self._layout
        lengths = self._lengths if self._codec.varying else layout.lengths
        return (4 * (layout.header // layout.count + lengths.sum(1, np.int64))).tolist()

    def gather(self) -> Gather | GatherVarying:
        """The round that shares the finished message."""
        if not self._codec.varying:
            return Gather(self._words)
        self._device.write(self._lengths.ravel(), self._words[self._layout.count :])
        return GatherVarying([self._words, *(self._pieces[start] for start in sorted(self._pieces))])
