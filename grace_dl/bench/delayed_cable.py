"""Two network interfaces, each of which receives what the other sent a while before. Many kernels lack netem."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import struct
import threading
import time
from collections import deque
from typing import Iterator

from grace_dl.errors import GraceError

#: Every packet passes through Python, so there should be few.
MTU = 9000
_TUNSETIFF, _IP_PACKETS_ALONE = 0x400454CA, 0x1001


@contextlib.contextmanager
def delayed_cable(seconds: float) -> Iterator[list[str]]:
    """Gives the names of two TUN devices, to be moved into network namespaces."""
    names, ends, is_over = [f"grace{os.getpid()}{side}" for side in "ab"], [], threading.Event()
    with contextlib.ExitStack() as undo:
        for name in names:
            try:
                ends.append(os.open("/dev/net/tun", os.O_RDWR))
                undo.callback(os.close, ends[-1])
                fcntl.ioctl(ends[-1], _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IP_PACKETS_ALONE))
            except OSError as error:
                raise GraceError(f"A link with a round trip needs root and /dev/net/tun: {error}.") from None
        relay = threading.Thread(target=_relay, args=(ends, seconds, is_over))
        relay.start()
        undo.callback(relay.join)
        undo.callback(is_over.set)
        yield names


def _relay(ends: list[int], seconds: float, is_over: threading.Event) -> None:
    under_way: deque[tuple[float, int, bytes]] = deque()
    while not is_over.is_set():
        wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.1
        # An interface that is down, or is being moved, drops its packets.
        with contextlib.suppress(OSError):
            for end in select.select(ends, [], [], wait)[0]:
                under_way.append((time.monotonic() + seconds, ends[1 - ends.index(end)], os.read(end, MTU)))
            while under_way and under_way[0][0] <= time.monotonic():
                os.write(*under_way.popleft()[1:])
