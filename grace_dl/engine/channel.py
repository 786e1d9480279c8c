"""Turns a method's rounds into a transport's collectives, and counts what is sent."""

from __future__ import annotations

import atexit
import itertools
import signal
import sys
import threading
import time
from typing import Any, Generator, List, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from grace_dl.engine.lengths import announced, announcement
from grace_dl.errors import GraceError, TransportError
from grace_dl.kernels.arrays import Array, on_host, place_of, split
from grace_dl.kernels.dtypes import BFLOAT16, FLOAT32, HALVES, INT32, name_of
from grace_dl.kernels.host import Devices
from grace_dl.methods.rounds import Gather, GatherVarying, Round, Rounds, Sum
from grace_dl.state.ledger import Ledger
from grace_dl.transports.base import Pending, Transport
from grace_dl.transports.through_host import ThroughHost

#: Yields collectives that it has started, and is resumed with their results.
Steps = Generator[List[Pending], List[Array], Any]

#: Up to so many ranks, gathering halves moves no more bytes than a ring sum of float32.
MOST_RANKS_TO_GATHER_HALVES = 4
#: A message's length travels as an int32.
_MOST_WORDS = 2**31 - 1
_LEAST_SECONDS_TO_EXIT, _MOST_SECONDS_TO_EXIT = 10, 60
#: For each of the transports' lines on which this rank has stopped waiting, why it has.
_given_up: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def _is_done_by(pending: Pending, deadline: float) -> bool:
    """A wait in the background ends soon after the script does, or the process could not exit."""
    main = threading.main_thread()
    while threading.current_thread() is not main and deadline - time.monotonic() > _LEAST_SECONDS_TO_EXIT:
        if pending.wait(1):
            return True
        if not main.is_alive():
            deadline = time.monotonic() + _LEAST_SECONDS_TO_EXIT
    return pending.wait(max(deadline - time.monotonic(), 0))


class Task:
    """Work that stops at collectives. It runs up to the first as it is made."""

    def __init__(self, channel: Channel, what: str, steps: Steps) -> None:
        self._channel, self._what, self._steps = channel, what, steps
        self._pending: list[Pending] = []
        self.is_finished, self.value = False, None
        self._resume(None)

    def _resume(self, results: Any) -> None:
        try:
            self._pending = self._steps.send(results)
        except StopIteration as stop:
            self.is_finished, self.value = True, stop.value

    def can_advance(self, seconds: float = 0) -> bool:
        return all(pending.wait(seconds) if seconds else pending.done() for pending in self._pending)

    def advance(self, timeout: float) -> None:
        """Waits for its collectives, and runs up to the next ones."""
        deadline = time.monotonic() + timeout
        try:
            if not all(_is_done_by(pending, deadline) for pending in self._pending):
                raise TransportError(
                    f"No answer from the other ranks within {timeout:g} s, in {self._what}. One of them has stopped, "
                    "makes other calls than this one, or has another kind of spec (`off`, or one with `every`). If it "
                    "is only slow, raise the `timeout` setting."
                )
        except BaseException as failure:
            self._channel.give_up(f"{type(failure).__name__} in {self._what}", timeout)
            raise
        pending, self._pending = self._pending, []
        self._resume([each.result() for each in pending])

    def complete(self, timeout: float) -> Any:
        while not self.is_finished:
            self.advance(timeout)
        return self.value

    def abandon(self, timeout: float) -> None:
        """Frees the names of its collectives for another try, if the other ranks got as far."""
        transport, pending, self._pending = self._channel.transport, self._pending, []
        for each in () if transport.line in _given_up or transport.is_outdated() else pending:
            if each.wait(timeout):
                each.result()


class Channel:
    """Carries rounds over a transport. With a ledger, it counts their bytes there."""

    def __init__(self, transport: Transport, devices: Devices, ledger: Ledger | None = None) -> None:
        self.transport, self._devices, self._ledger = transport, devices, ledger or Ledger()
        self._widened: dict[str, Array] = {}
        self._joiners: dict[tuple[str, Any], Any] = {}

    def uncounted(self) -> Channel:
        """For what is no payload, such as a checkpoint."""
        return Channel(self.transport, self._devices)

    def new_name(self) -> str:
        """Keeps one stream of collectives apart from the others. Ranks ask in the same order."""
        return f"grace{self.transport.new_channel()}"

    def start(self, what: str, steps: Steps) -> Task:
        if self.transport.line in _given_up:
            raise TransportError(
                "This rank gave up waiting for the others in an earlier step, so their exchanges no longer line up "
                f"({_given_up[self.transport.line]}). Restart the job."
            )
        return Task(self, what, steps)

    def give_up(self, reason: str, timeout: float) -> None:
        """A collective that nobody waits for stays in flight, where a late rank would pair it with the wrong one.

        So after a wait that ran out or was interrupted, no grace object starts another on that line.
        """
        transport = self.transport
        if transport.line not in _given_up and not transport.is_outdated() and transport.size > 1:
            _given_up[transport.line] = reason
            if transport.blocks_exit:
                atexit.register(_limit_exit, transport, timeout)

    def _carrier(self, buffer: Array) -> Any:
        place = place_of(buffer)
        if place is None or self.transport.reaches(place):
            return self.transport
        return ThroughHost(self.transport, self._devices[place])

    def run(self, name: str, request: Round, rounds: Rounds, route: str) -> Steps:
        """Carries the round that a scheme has yielded, and then its further ones. `route` names a communicator."""
        for number in itertools.count():
            outcome = yield from self.carry(f"{name}.{number}", request, route)
            try:
                request = rounds.send(outcome)
            except StopIteration:
                return

    def carry(self, name: str, request: Round, route: str = "allgather") -> Steps:
        if isinstance(request, Sum):
            return (yield from self._sum(name, request.buffer, route))
        if isinstance(request, Gather):
            return (yield from self._gather(name, request.words, route))
        if isinstance(request, GatherVarying):
            return (yield from self._gather_varying(name, request.pieces, route))
        (rows,) = yield [self._carrier(request.rows).alltoall(f"{name}.trade", self._counted(request.rows.ravel()))]
        return rows.reshape(request.rows.shape)

    def broadcast(self, name: str, words: Array, root: int) -> Steps:
        """Gives the root's int32 words. All ranks pass as many."""
        if not self.transport.has_broadcast:
            return (yield from self._gather(name, words, "allgather"))[root]
        (arrived,) = yield [self.transport.broadcast(f"{name}.from{root}", words, root)]
        return arrived

    def _counted(self, buffer: Array) -> Array:
        self._ledger.sent_bytes += buffer.nbytes
        return buffer

    def _sum(self, name: str, buffer: Array, route: str) -> Steps:
        transport, kind, device = self.transport, name_of(buffer.dtype), self._devices[place_of(buffer)]
        if route == "allreduce" and kind in transport.summable:
            (total,) = yield [self._carrier(buffer).sum(f"{name}.sum.{kind}.{len(buffer)}", self._counted(buffer))]
            return total
        if route == "allreduce" and buffer.dtype in HALVES and transport.size > MOST_RANKS_TO_GATHER_HALVES:
            widened, bits, is_bfloat16 = self._widened.get(name), [buffer.view(np.uint16)], buffer.dtype == BFLOAT16
            if widened is None or (len(widened), place_of(widened)) != (len(buffer), device.place):
                widened = self._widened[name] = device.empty((len(buffer),), FLOAT32)
            device.kernels.widen(bits, is_bfloat16, [widened], 1.0, False)
            device.kernels.narrow([(yield from self._sum(name, widened, route))], bits, is_bfloat16, 1, 0.0, 0.0)
            return buffer
        raw = buffer.view(np.uint8)
        words = (np.pad(raw, (0, -len(raw) % 4)) if len(raw) % 4 else raw).view(np.int32)
        gathered = yield from self._gather(name, words, route)
        device.add_in_rank_order([each.view(buffer.dtype)[: len(buffer)] for each in gathered], buffer)
        return buffer

    def _gather(self, name: str, words: Array, route: str) -> Steps:
        transport = self.transport
        if route == "broadcast" and transport.has_broadcast:
            return (yield from self._broadcast(name, words, [len(words)] * transport.size))
        (joined,) = yield [self._carrier(words).gather(f"{name}.gather", self._counted(words))]
        if len(joined) != len(words) * transport.size:
            raise TransportError(
                f"The ranks sent messages of different lengths in {name}. Check that all ranks have the same settings "
                "and make the same calls, and restart the job."
            )
        return split(joined, [len(words)] * transport.size)

    def _gather_varying(self, name: str, pieces: Sequence[Array], route: str) -> Steps:
        transport, place = self.transport, place_of(pieces[0])
        if (name, place) not in self._joiners:
            self._joiners[name, place] = self._devices[place].joiner()
        join = self._joiners[name, place].join
        broadcasts = route == "broadcast" and transport.has_broadcast
        total = sum(map(len, pieces))
        if total >= _MOST_WORDS:
            raise GraceError(
                f"A message of {total} words (of 4 bytes) is above the limit of {_MOST_WORDS - 1}. Split the largest "
                "tensor, or lower `bucket_mb`."
            )
        if transport.ragged and not broadcasts:
            framed = self._counted(join([np.array([total], np.int32), *pieces]))
            (joined,) = yield [self._carrier(framed).gather(f"{name}.gather", framed)]
            return _unframe(joined, transport.size)
        lengths = announced((yield from self._gather(f"{name}.lengths", announcement(total), "allgather")))
        if broadcasts:
            return (yield from self._broadcast(name, join(pieces), lengths))
        padded = join([*pieces, np.zeros(max(lengths) - total, np.int32)])
        return [row[:used] for row, used in zip((yield from self._gather(name, padded, route)), lengths)]

    def _broadcast(self, name: str, words: Array, lengths: list[int]) -> Steps:
        carrier, device = self._carrier(words), self._devices[place_of(words)]
        names = [f"{name}.from{root}" for root in range(len(lengths))]
        buffers = [
            self._counted(words) if root == self.transport.rank else device.room(names[root], length, INT32)
            for root, length in enumerate(lengths)
        ]
        return (yield [carrier.broadcast(names[root], buffer, root) for root, buffer in enumerate(buffers)])


def _unframe(joined: Array, count: int) -> list[Array]:
    messages: list[Array] = []
    while len(joined) and len(messages) < count:
        end = 1 + int(on_host(joined[:1])[0])
        if not 0 < end <= len(joined):
            break
        messages.append(joined[1:end])
        joined = joined[end:]
    if len(joined) or len(messages) != count:
        raise TransportError(
            "The gathered messages' lengths do not add up: one was damaged on the way. Check the network, and restart "
            "the job."
        )
    return messages


def _limit_exit(transport: Transport, timeout: float) -> None:
    """The upstreams wait for the lost rank again, in exit handlers and destructors that only a signal can end."""
    if transport.is_outdated():
        return
    seconds = round(min(max(timeout, _LEAST_SECONDS_TO_EXIT), _MOST_SECONDS_TO_EXIT))
    print(
        f"grace_dl: an exchange is unfinished, so SIGALRM will end this rank if it takes over {seconds} s to exit.",
        file=sys.stderr,
        flush=True,
    )
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)
