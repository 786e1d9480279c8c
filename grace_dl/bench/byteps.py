"""`grace-dl bench byteps`: what an idle cluster costs, and what top-k saves on a slow link."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from grace_dl import cluster
from grace_dl.bench.shaped_link import shaped_hosts
from grace_dl.errors import GraceError, SettingsError

_WORKER = (sys.executable, "-m", "grace_dl.bench.byteps_worker")
_IDLE_SECONDS = 5
_WORKERS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        choices=("idle", "link"),
        help="run only the idle load or only the rate-limited link; `link` needs root",
    )
    parser.add_argument("--steps", metavar="N", type=int, default=20, help="timed steps of each kind (default: 20)")


def run(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise SettingsError(f"--steps must be 1 or more, not {args.steps}")
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "link":
            _idle(Path(folder, "idle"))
        if args.only != "idle":
            _link(Path(folder, "link"), args.steps)
    return 0


def _idle(ready: Path) -> None:
    with cluster.start([*_WORKER, str(ready), "0"], [cluster.Host()] * _WORKERS, [cluster.Host()]) as nodes:
        if cluster.wait(nodes, until=ready.exists):
            raise GraceError("the BytePS cluster did not start. See its output above, and run `grace-dl doctor`.")
        time.sleep(1)
        start, before = time.monotonic(), {name: _cpu_seconds(node.pid) for name, node in nodes.items()}
        time.sleep(_IDLE_SECONDS)
        used = {name: _cpu_seconds(node.pid) - before[name] for name, node in nodes.items()}
        seconds = time.monotonic() - start
    print(f"\nIdle for {_IDLE_SECONDS} s after a training step, share of one core:")
    for name, own in used.items():
        print(f"  {name:12}{own / seconds:6.1%}")


def _link(report: Path, steps: int) -> None:
    # With a server for each worker no link carries more than one gradient each way: the best case for dense BytePS.
    with shaped_hosts(2 * _WORKERS, gigabits=1) as shaped:
        hosts = [cluster.Host(*host) for host in shaped]
        with cluster.start([*_WORKER, str(report), str(steps)], hosts[:_WORKERS], hosts[_WORKERS:]) as nodes:
            if cluster.wait(nodes):
                raise GraceError("the BytePS cluster failed. See its output above, and run `grace-dl doctor`.")
    kinds = json.loads(report.read_text())
    dense = statistics.median(kinds["dense"]["seconds"])
    print(f"\nMLP 784-2048-2048-1024-10, batch 128 a rank; {_WORKERS} workers and {_WORKERS} servers, each on 1 Gb/s")
    print(f"Median of {steps} interleaved steps, and bytes that one worker sends in a step:")
    print(f"  {'':20}{'ms':>7}{'range':>12}{'speed-up':>10}{'stats()':>12}{'ps-lite':>12}{'interface':>12}")
    for name, kind in kinds.items():
        seconds = kind["seconds"]
        median, spread = statistics.median(seconds), f"{min(seconds) * 1e3:.0f}-{max(seconds) * 1e3:.0f}"
        counts = "".join(f"{count // steps:12,}" if count else f"{'-':>12}" for count in kind["bytes"])
        print(f"  {name:20}{median * 1e3:7.0f}{spread:>12}{dense / median:10.2f}{counts}")


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
