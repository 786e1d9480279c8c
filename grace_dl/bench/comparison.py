"""The options of a comparison of how well contenders learn, and the runs that it needs."""

from __future__ import annotations

import argparse
from pathlib import Path

from grace_dl.bench import gcide, kept_runs, links, outputs, rivals
from grace_dl.bench.kept_runs import Setup
from grace_dl.bench.rate_search import Search
from grace_dl.bench.turns import progress
from grace_dl.compat.params import read_params
from grace_dl.errors import SettingsError
from grace_dl.local_ranks import positive, require, under_torchrun

EVERY_STEP = "topk:0.01,bits=2,every=1"
EVERY_TENTH = "topk:0.03,bits=2,every=10"
OVERLAP = ",overlap=true"
STEPS, SEEDS = 2000, 3
_QUICK_STEPS = 200
_PEERS = {
    "torch-powersgd": rivals.TORCH_POWERSGD,
    **{f"post-local-{period}": name for name, period in rivals.POST_LOCAL.items()},
}
_WORDS = {
    "dense": [rivals.DDP],
    **{word: [name] for word, name in _PEERS.items()},
    "peers": list(_PEERS.values()),
    "ours": ["topk:0.01", EVERY_STEP, EVERY_TENTH, EVERY_TENTH + OVERLAP],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "contenders",
        nargs="*",
        metavar="CONTENDER",
        default=["peers", "ours"],
        help=f"a spec, or one of {', '.join(_WORDS)}. An uncompressed run is always included (default: peers ours)",
    )
    parser.add_argument("--steps", type=positive, help=f"training steps in each run (default: {STEPS})")
    parser.add_argument(
        "--seeds", type=positive, help=f"runs of each contender, each with another seed (default: {SEEDS})"
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help=f"{_QUICK_STEPS} steps, one seed, one learning rate: a trial, not a measurement",
    )
    parser.add_argument(
        "--data", default=gcide.DEBIAN_FILE, metavar="FILE", help="the text to train on, plain or in gzip"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("grace-dl-bench"),
        metavar="FOLDER",
        help="where each run's results, the JSON and the plot go (default: %(default)s)",
    )
    kept = parser.add_mutually_exclusive_group()
    kept.add_argument(
        "--resume", action="store_true", help="reuse the runs that --out holds, and train the missing ones"
    )
    kept.add_argument("--resume-rivals", action="store_true", help="as --resume, but train grace_dl's specs again")
    kept.add_argument(
        "--no-training", action="store_true", help="train nothing, and report only the runs that --out holds"
    )


def names(words: list[str]) -> list[str]:
    return list(dict.fromkeys(name for word in words for name in _WORDS.get(word, [word])))


def contenders(args: argparse.Namespace) -> list[str]:
    return names(["dense", *args.contenders])


def check(args: argparse.Namespace) -> None:
    if links.launcher():
        raise SettingsError("This suite starts its own processes, so run it without a launcher.")
    require("torch")
    for name in contenders(args):
        if name not in rivals.ALL:
            read_params(name)
    outputs.make_folder(args.out)


def steps(args: argparse.Namespace) -> int:
    return args.steps or (_QUICK_STEPS if args.quick else STEPS)


def train(args: argparse.Namespace, setup: Setup, data: str) -> Search:
    """Trains whatever is missing, in one launch of the ranks."""
    folder, methods = kept_runs.folder_of(args.out, setup), contenders(args)
    seeds = args.seeds or (1 if args.quick else SEEDS)
    runs = kept_runs.load(folder) if args.resume or args.resume_rivals or args.no_training else []
    runs = [run for run in runs if run["method"] in rivals.ALL or not args.resume_rivals]
    if not args.no_training and Search(setup.workload, runs, seeds, args.quick).next_run(methods):
        outputs.make_folder(folder)
        progress(f"{setup}: starting, with {len(runs)} runs kept from before")
        arguments = {"setup": setup, "data": data, "methods": methods, "seeds": seeds, "fixed_rate": args.quick}
        arguments.update(runs=runs, folder=str(folder))
        runs = under_torchrun(setup.ranks, "grace_dl.bench.quality_worker", arguments)
    return Search(setup.workload, runs, seeds, args.quick)
