"""Runs a worker's ranks: two of them on a link of this machine, or those that the user's launcher has started."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import re
import sys
import tempfile
from typing import Any, Iterator

from grace_dl.bench.shaped_link import INTERFACE, check_shaping, shaped_hosts
from grace_dl.errors import GraceError, SettingsError
from grace_dl.local_ranks import run_workers

LOOPBACK = "loopback"
#: What the tables call the network between the ranks of the user's launcher.
OWN_LINK = "this cluster"
#: A file through which the two ranks find each other, so that they need neither a port nor a host name.
MEETING_FILE = "GRACE_BENCH_MEETING_FILE"
_HOROVOD_RANKS = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_RATE = re.compile(r"(\d+\.?\d*) *([mg])(?:b/s|bps|bit|bit/s|b)?(?: *\+ *(\d+) *ms)?")


def link(text: str) -> str:
    """The name that tables use, such as '1 Gb/s' for 1gbit or 1000M."""
    if text.strip().lower() == LOOPBACK:
        return LOOPBACK
    rate, round_trip = _read(text)
    return (f"{rate:g} Gb/s" if rate >= 1 else f"{1000 * rate:g} Mb/s") + f" + {round_trip} ms" * bool(round_trip)


def _read(text: str) -> tuple[float, int]:
    """The gigabits a second, and the milliseconds of a round trip."""
    match = _RATE.fullmatch(text.strip().lower())
    if not match or not float(match[1]) or re.search("B(/s|ps)", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a link. Write {LOOPBACK}, or a rate in bits such as 100Mb/s, or 1Gb/s+40ms with a delay."
        )
    return float(match[1]) / (1000 if match[2] == "m" else 1), int(match[3] or 0)


def add_arguments(parser: argparse.ArgumentParser, default: list[str] | None) -> None:
    names = " ".join(name.replace(" ", "") for name in default) if default else "each suite's own"
    parser.add_argument(
        "--links",
        nargs="+",
        type=link,
        metavar="LINK",
        help="the links to measure on: loopback, a rate such as 100Mb/s, or a rate and a round trip such as "
        f"1Gb/s+40ms. A rate needs root (default: {names})",
    )


def launcher() -> str | None:
    """'horovod' or 'torch' if this process is one rank of many already."""
    if os.environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR"} or MEETING_FILE in os.environ:
        return "torch"
    return "horovod" if os.environ.keys() & set(_HOROVOD_RANKS) else None


def own_rank() -> int:
    names = {"torch": ("RANK",), "horovod": _HOROVOD_RANKS}.get(launcher() or "", ())
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def chosen(asked: list[str] | None, default: list[str]) -> list[str]:
    """Raises now if a link cannot be made, rather than after the others have been measured."""
    if launcher():
        if asked:
            raise SettingsError("Under a launcher the link is the one between its ranks. Leave out --links.")
        return [OWN_LINK]
    links = list(dict.fromkeys(asked or default))
    if links != [LOOPBACK]:
        try:
            check_shaping()
        except GraceError as error:
            raise GraceError(f"{error} Without one, pass --links {LOOPBACK}, or launch this with torchrun.") from None
    return links


def on_each(
    asked: list[str] | None, default: list[str], module: str, arguments: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Each link, and what was found on it. Under a launcher, only rank 0 gets any."""
    for name in chosen(asked, default):
        found = on_link(name, module, {**arguments, "link": name})
        if found is not None:
            yield name, found


def on_link(name: str, module: str, arguments: dict[str, Any], ranks_a_host: int = 1) -> Any:
    """What the module's `work` returns on rank 0. Under a launcher, the other ranks get None."""
    if name == OWN_LINK:
        return importlib.import_module(module).work(**arguments)
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, _hosts(name) as hosts:
        shared = {MEETING_FILE: os.path.join(folder, "meeting"), "WORLD_SIZE": str(2 * ranks_a_host)}
        shared["GLOO_SOCKET_IFNAME"] = "lo" if name == LOOPBACK else INTERFACE
        # Neighbouring numbers are often two threads of one core.
        pinned = [[*enter, "taskset", "-c", str(core)] for enter, core in zip(hosts, (cores[0], cores[-1]))]
        starts = {
            f"worker {rank}": ([*words, sys.executable], {**shared, "RANK": str(rank)})
            for rank, words in enumerate(each for each in pinned for _ in range(ranks_a_host))
        }
        return run_workers(starts, module, arguments)


@contextlib.contextmanager
def _hosts(name: str) -> Iterator[list[tuple[str, ...]]]:
    if name == LOOPBACK:
        yield [(), ()]
    else:
        with shaped_hosts(2, *_read(name)) as hosts:
            yield [host.enter for host in hosts]
