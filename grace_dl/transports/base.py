"""What the engine asks of a transport."""

from __future__ import annotations

import itertools
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, Hashable, Iterator

import numpy as np

_LONGEST_NAP_SECONDS = 0.002
_channels: dict[Hashable, Iterator[int]] = defaultdict(itertools.count)


class Pending(ABC):
    """A collective that has been started."""

    @abstractmethod
    def done(self) -> bool:
        """Whether it has ended, well or badly. Never waits."""

    @abstractmethod
    def result(self) -> np.ndarray:
        """The flat outcome, asked for once and only after it is done. Raises if the collective failed."""

    def wait(self, seconds: float) -> bool:
        """Waits until it is done, and says whether that happened in time."""
        start = time.monotonic()
        while not self.done():
            waited = time.monotonic() - start
            if waited > seconds:
                return False
            # Spinning would take the core from the thread that moves the bytes.
            time.sleep(min(waited / 32, _LONGEST_NAP_SECONDS))
        return True


class Done(Pending):
    """For a transport that answers at once."""

    def __init__(self, result: Any) -> None:
        self._result = result

    def done(self) -> bool:
        return True

    def result(self) -> np.ndarray:
        return self._result


class Transport(ABC):
    """Collectives on flat, contiguous arrays.

    No call waits for another rank. A name stands for the same collective on every rank, is in flight once at a time,
    and comes back every step. The caller leaves a buffer alone until its collective is done, and is finished with a
    result before it uses that name again, so a transport may keep one receiving buffer for each name.
    """

    name: str
    #: Collectives are matched by the order in which they start, not by name.
    ordered = False
    #: `gather` takes buffers whose length differs between ranks and between steps.
    ragged = True
    #: The element types that `sum` takes.
    summable = frozenset({"float16", "float32", "float64"})
    has_broadcast = False
    has_alltoall = False
    #: A thread may start collectives at any moment, without upsetting the script's own.
    allows_threads = True
    #: The upstream waits for the other ranks when the process exits.
    blocks_exit = True

    #: Tells apart sets of ranks, such as Horovod's process sets. Only a set's members draw its channels.
    scope: Hashable = 0

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    def line(self) -> Any:
        """What holds its collectives. One that is left unfinished there upsets all transports on the same line."""
        return self

    def is_outdated(self) -> bool:
        """Whether the upstream has been shut down since, as it is when an elastic job changes its ranks."""
        return False

    def reaches(self, place: Any) -> bool:
        """Whether its collectives also take the `DeviceArray`s of a GPU, and then give such."""
        return False

    def new_channel(self) -> int:
        """A number that keeps one stream of collectives apart from the others. Ranks ask in the same order."""
        return next(_channels[self.scope])

    @abstractmethod
    def sum(self, name: str, buffer: np.ndarray) -> Pending:
        """Adds the ranks' buffers, in place or not. Length and type never change under one name."""

    @abstractmethod
    def gather(self, name: str, words: np.ndarray) -> Pending:
        """Joins the ranks' int32 buffers, none of them empty, in rank order."""

    def broadcast(self, name: str, words: np.ndarray, root: int) -> Pending:
        """Gives every rank the root's int32 buffer. All pass one of the same length."""
        raise NotImplementedError

    def alltoall(self, name: str, words: np.ndarray) -> Pending:
        """Sends the i-th of `size` equal parts to rank i, and joins the parts that arrive in rank order."""
        raise NotImplementedError
