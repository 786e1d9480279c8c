"""Python's share of a step on a GPU: the real hook, engine and launcher, with launches counted instead of run."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Iterator

from grace_dl.bench import options, outputs, resnet50
from grace_dl.bench.outputs import Row, Rows
from grace_dl.bench.turns import progress
from grace_dl.compat.bucketed import COMMUNICATORS
from grace_dl.compat.params import UPDATES, read_params
from grace_dl.errors import GraceError, SettingsError
from grace_dl.methods.catalogue import CODECS
from grace_dl.table import table

_WORKER = Path(__file__).resolve().with_name("host_worker.py")
_OWN_TREE = _WORKER.parents[2]
_FEW, _MANY = 8, 64
_MOST_LAUNCHES = 64
#: As a share of the time of the checkout that `--against` names.
_MOST_TIME = 1 / 3
#: For a bucket of the transformer, in buckets of ResNet-50.
_MOST_GROWTH = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, ["fp16", *options.LEADING_METHODS, "topk:0.01,bits=2,every=1", "threshold:0.01"])
    parser.add_argument("--against", type=Path, metavar="PATH", help="another checkout of grace_dl, to time as well")
    options.add_steps(parser, 30)
    outputs.add_arguments(parser)


def transformer_shapes(layers: int = 24, width: int = 2048, vocabulary: int = 50257) -> list[tuple[int, ...]]:
    """Those of GPT-3 XL, which has 1.3 billion parameters."""
    norm = [(width,), (width,)]
    attention = [(3 * width, width), (3 * width,), (width, width), (width,)]
    mlp = [(4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    return [(vocabulary, width), (width, width), *(norm + attention + norm + mlp) * layers, *norm]


def _measure(tree: Path, rows: Rows, settings: dict[str, Row]) -> None:
    """Runs our worker on that tree's package, and adds each setting's figures to each row."""
    progress(f"Timing {tree}")
    pairs = list(itertools.product(rows, settings))
    cases = json.dumps([{"spec": row["method"], **settings[key]} for row, key in pairs])
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({str(_WORKER)!r}, run_name='__main__')"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, input=cases, cwd=tree, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise GraceError(f"The steps on {tree} failed; see above.")
    for (row, key), figures in zip(pairs, json.loads(done.stdout.splitlines()[-1])):
        row[key] = figures


def _targets(row: Row) -> Iterator[tuple[str, float, float]]:
    """What is measured, its value, and the most that it may be."""
    few, many, large = row["few"], row["many"], row["large"]
    if row["varying"]:
        yield "blocking downloads", few["downloads"], few["buckets"]
        return
    if "against" in row:
        yield "Python's time, in the other checkout's", few["ms"] / row["against"]["ms"], _MOST_TIME
    yield "launches", few["launches"], _MOST_LAUNCHES
    yield f"launches on {_MANY} ranks", many["launches"], few["launches"]
    yield "blocking downloads", few["downloads"], 0
    growth = large["ms"] / large["buckets"] / (few["ms"] / few["buckets"])
    yield "a transformer's bucket, in ResNet-50's", growth, _MOST_GROWTH


def _print(rows: Rows) -> None:
    columns = {"few": f"{_FEW} ranks", "against": "the other checkout", "many": f"{_MANY} ranks"}
    columns = {key: f"ResNet-50, {words}" for key, words in columns.items() if key in rows[0]}
    columns["large"] = f"transformer, {_MANY} ranks"
    cells = [[row["method"], *("{ms:.2f} ({launches})".format(**row[key]) for key in columns)] for row in rows]
    print("\nPython's ms in the fastest steady step, and its launches\n")
    print(table(["method", *columns.values()], cells))
    for row in [row for row in rows if "against" in row and row["against"]["spec"] != row["method"]]:
        print(f"The other checkout has no {row['method']}, so it ran {row['against']['spec']}.")
    verdicts = [
        [row["method"], measure, f"{value:.3g}", f"{most:.3g}", "met" if value <= most else "missed"]
        for row in rows
        for measure, value, most in _targets(row)
    ]
    print(f"\nTargets, for ResNet-50 on {_FEW} ranks unless they say otherwise\n")
    print(table(["method", "measure", "value", "at most", "target"], verdicts))


def _varies(spec: str) -> bool:
    (name, _), _, (route, _) = read_params(spec)
    # Of the payloads whose size varies, only that one may be empty.
    if route not in (*COMMUNICATORS, UPDATES) or name not in CODECS or (CODECS[name].varying and name != "threshold"):
        raise SettingsError(
            f"{spec!r} cannot be timed without running its kernels on a GPU. Use `grace-dl bench cuda`."
        )
    from grace_dl.dist import grace_from_params

    # Built here, or the worker would take a fault in it for an older checkout's.
    if getattr(grace_from_params(spec), "every", None) == "auto":
        raise SettingsError(f"{spec!r} measures the network, and this suite uses none. Give every a number.")
    return CODECS[name].varying


def run(args: argparse.Namespace) -> int:
    options.check(args, ("torch", "triton"))
    if args.against and not (args.against / "grace_dl/kernels/cuda").is_dir():
        raise SettingsError(f"{args.against} is not a checkout of grace_dl. `git worktree add PATH COMMIT` makes one.")
    rows: Rows = [{"method": spec, "varying": _varies(spec)} for spec in args.methods]
    small = {"shapes": resnet50.shapes(), "ranks": _FEW, "steps": args.steps}
    large = {"shapes": transformer_shapes(), "ranks": _MANY, "steps": -(-args.steps // 10)}
    if args.against:
        _measure(args.against, rows, {"against": small})
    _measure(_OWN_TREE, rows, {"few": small, "many": {**small, "ranks": _MANY}, "large": large})
    _print(rows)
    outputs.save(args, {"host": rows})
    return 0
