"""The bytes on each rank's link as the ranks grow in number, against the cost model, and what it says of more."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable

from grace_dl.auto.candidates import Candidate
from grace_dl.bench import links, options, outputs, resnet50
from grace_dl.bench.outputs import Row, Rows
from grace_dl.bench.shaped_link import INTERFACE, check_shaping, shaped_hosts
from grace_dl.compat.params import read_params
from grace_dl.engine.cost import Cost, Fabric, cost
from grace_dl.errors import GraceError, SettingsError
from grace_dl.kernels.arrays import size_of
from grace_dl.kernels.dtypes import FLOAT32
from grace_dl.local_ranks import positive, run_workers
from grace_dl.methods.catalogue import CODECS, default_communicator
from grace_dl.methods.job import Spec
from grace_dl.table import table

_METHODS = ["none", "powersgd:4"] + [
    spec + route for spec in ("topk:0.01", "efsignsgd") for route in ("", ",communicator=alltoall")
]
#: So fast that the shaping drops no packet.
_GIGABITS = 100
_REAL_WIDTH, _THREADS_WIDTH = 1024, 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, _METHODS)
    for flag, default, what in [
        ("--real", [2, 3, 4, 6, 8], "processes on Gloo, each in a network namespace, which needs root"),
        ("--threads", [2, 8, 16, 32, 64], "ranks in this process"),
        ("--predict", [2, 8, 64, 256], "ranks for which to print the model of ResNet-50's gradient"),
    ]:
        words = f"numbers of {what} (default: {' '.join(map(str, default))})"
        parser.add_argument(flag, nargs="*", type=positive, default=default, metavar="N", help=words)
    outputs.add_arguments(parser)


def layers(width: int) -> list[tuple[int, ...]]:
    return [(2 * width, width), (2 * width,), (width, 2 * width), (width,)]


def modelled(spec: str, shapes: list[tuple[int, ...]], fabric: Fabric) -> Cost:
    specs = [Spec(str(place), shape, FLOAT32, place) for place, shape in enumerate(shapes)]
    return cost(*Candidate.read(spec), specs, fabric)


def _check_modelled(spec: str) -> None:
    (name, _), _, (route, common) = read_params(spec)
    codec = CODECS.get(name)
    if not codec or codec.varying or common or route not in (default_communicator(codec), "alltoall"):
        raise SettingsError(
            f"The cost model does not cover {spec!r}. Name a method whose payloads have a fixed size, with its own "
            "settings only, on its default communicator or on alltoall."
        )


def _on_real_ranks(methods: list[str], counts: list[int]) -> Rows:
    with tempfile.TemporaryDirectory() as folder, shaped_hosts(max(counts), _GIGABITS) as hosts:
        shared = {links.MEETING_FILE: str(Path(folder, "meeting")), "GLOO_SOCKET_IFNAME": INTERFACE}
        shared["WORLD_SIZE"] = str(len(hosts))
        starts = {
            f"worker {rank}": ([*host.enter, sys.executable], {**shared, "RANK": str(rank)})
            for rank, host in enumerate(hosts)
        }
        arguments = {"methods": methods, "counts": counts, "width": _REAL_WIDTH}
        return run_workers(starts, "grace_dl.bench.ranks_worker", arguments)


def _predicted(spec: str, ranks: int) -> Row:
    # As torch.distributed does, it adds bfloat16.
    fabric = Fabric(ranks, Fabric(ranks).summable | {"bfloat16"})
    return {"method": spec, "ranks": ranks, **modelled(spec, resnet50.shapes(), fabric)._asdict()}


def _show(title: str, rows: Rows, cell: Callable[[Row], str]) -> None:
    by_ranks = outputs.grouped(rows, "ranks")
    methods = dict.fromkeys(row["method"] for row in rows)
    cells = [[f"`{method}`", *(cell(column[method]) for column in by_ranks.values())] for method in methods]
    if rows:
        print(f"\n{title}\n\n{table(['method', *(f'{ranks} ranks' for (ranks,) in by_ranks)], cells)}", flush=True)


def _against_the_model(direction: str) -> Callable[[Row], str]:
    return lambda row: f"{_digits(row[direction] / 1e3)} ({row[direction] / row['model'][direction] - 1:+.1%})"


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _values(width: int) -> str:
    return f"{sum(map(size_of, layers(width))):,} values"


def run(args: argparse.Namespace) -> int:
    options.check(args)
    for spec in args.methods:
        _check_modelled(spec)
    if 1 in [*args.real, *args.threads]:
        raise SettingsError("One rank has no traffic to measure. Give numbers from 2 up.")
    found: dict[str, Any] = {"real": [], "threads": []}
    if args.real:
        try:
            check_shaping()
        except GraceError as error:
            raise GraceError(f"{error} To do without real ranks, pass --real with no number.") from None
        found["real"] = rows = _on_real_ranks(args.methods, sorted(set(args.real)))
        _show(f"Real ranks, {_values(_REAL_WIDTH)}: kB by stats()", rows, lambda row: _digits(row["handed"] / 1e3))
        for direction in ("sent", "received"):
            _show(f"kB that the busiest interface {direction} (against the model)", rows, _against_the_model(direction))
    if args.threads:
        from grace_dl.bench.ranks_worker import in_process

        found["threads"] = rows = [in_process(spec, n, _THREADS_WIDTH) for n in args.threads for spec in args.methods]
        title = f"Ranks in one process, {_values(_THREADS_WIDTH)}: kB each way on a ring (against the model)"
        _show(title, rows, _against_the_model("received"))
    found["predicted"] = [_predicted(spec, ranks) for ranks in args.predict for spec in args.methods]
    _show(
        "The model of ResNet-50's gradient: MB each way, and gradients decoded",
        found["predicted"],
        lambda row: f"{_digits(row['received'] / 1e6)}, {row['decoded']}",
    )
    outputs.save(args, {"ranks": found})
    return 0
