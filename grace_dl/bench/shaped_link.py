"""Hosts on one machine, on links of a given rate: network namespaces, veth pairs, tc, and a switch for over two."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Iterator, NamedTuple

from grace_dl.bench.delayed_cable import MTU, delayed_cable
from grace_dl.errors import GraceError

#: Every host's end of its link.
INTERFACE = "link0"
#: What passes at once after a pause: 2 ms of the link. A fixed size would let a whole payload skip a slow link's rate.
_BURST_OF_A_GIGABIT = 256 * 1024
_SMALLEST_BURST = 4096


class ShapedHost(NamedTuple):
    address: str
    #: The words that run a command on this host.
    enter: tuple[str, ...]


@contextlib.contextmanager
def shaped_hosts(count: int, gigabits: float, round_trip_ms: float = 0) -> Iterator[list[ShapedHost]]:
    """Each host sends and receives at that rate. The machine's own network is not touched. Needs root.

    Only the link between two hosts can have a round trip.
    """
    ip, tc = _find("ip"), _find("tc")
    switch, *names = [f"grace-{os.getpid()}-{index}" for index in range(count + 1)]
    burst = max(round(gigabits * _BURST_OF_A_GIGABIT), _SMALLEST_BURST, 2 * MTU * bool(round_trip_ms))
    shaping = f"root tbf rate {round(gigabits * 1e9)}bit burst {burst} latency 50ms".split()
    hosts = [ShapedHost(f"10.213.0.{index + 1}", (ip, "netns", "exec", name)) for index, name in enumerate(names)]

    def cable(name: str, device: str, host: str) -> None:
        if round_trip_ms and count == 2:
            for namespace, end in zip((name, host), undo.enter_context(delayed_cable(round_trip_ms / 2000))):
                _run(ip, *f"link set {end} netns {namespace} name {INTERFACE} mtu {MTU}".split())
        else:
            _run(ip, "-n", name, *f"link add {device} type veth peer name {INTERFACE} netns {host}".split())
        for namespace, end in ((name, device), (host, INTERFACE)):
            _run(ip, "-n", namespace, "link", "set", end, "up")
            _run(tc, "-n", namespace, "qdisc", "add", "dev", end, *shaping)

    with contextlib.ExitStack() as undo:
        undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda n, _: sys.exit(128 + n)))
        for name in names if count == 2 else (switch, *names):
            _run(ip, "netns", "add", name)
            undo.callback(_run, ip, "netns", "delete", name)
        if count == 2:
            cable(names[0], INTERFACE, names[1])
        else:
            _run(ip, "-n", switch, *"link add name switch up type bridge".split())
            for index, name in enumerate(names):
                cable(switch, f"port{index}", name)
                _run(ip, "-n", switch, "link", "set", f"port{index}", "master", "switch")
        for name, host in zip(names, hosts):
            _run(ip, "-n", name, "address", "add", f"{host.address}/24", "dev", INTERFACE)
            _run(ip, "-n", name, "link", "set", "lo", "up")
        yield hosts


def check_shaping() -> None:
    """Raises with the reason if this user, on this machine, cannot shape a link."""
    with shaped_hosts(2, 1):
        pass


def transmitted_bytes() -> int:
    """On a shaped host: what its interface has sent, by the kernel's count."""
    return int(Path("/sys/class/net", INTERFACE, "statistics/tx_bytes").read_text())


def _find(program: str) -> str:
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
    if not path:
        raise GraceError(f"a shaped link needs `{program}`. On Debian and Ubuntu: apt-get install iproute2.")
    return path


def _run(*command: str) -> None:
    outcome = subprocess.run(command, capture_output=True, text=True)
    if outcome.returncode:
        raise GraceError(
            f"`{' '.join(command)}` failed: {outcome.stderr.strip()}. A shaped link needs root, and a kernel with "
            "network namespaces, veth, bridge and tbf."
        )
