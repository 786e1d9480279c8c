"""`grace-dl bench`: each suite measures ratios within one run."""

from __future__ import annotations

import argparse
import importlib

#: Name: (module with `add_arguments(parser)` and `run(args) -> int`, summary). The first is the default.
SUITES = {
    "all": ("grace_dl.bench.everything", "every suite that has a target, and then which targets are met"),
    "speed": (
        "grace_dl.bench.speed",
        "time the methods on the ResNet-50 gradient, against plain passes over its memory",
    ),
    "step": ("grace_dl.bench.step", "a training step on each link, beside PyTorch's hooks"),
    "race": ("grace_dl.bench.race", "the time to a target accuracy on a slow link, beside PyTorch's hooks"),
    "threads": ("grace_dl.bench.threads", "the time to compress on two threads against one"),
    "growth": ("grace_dl.bench.growth", "time and memory for ten times the parameters, and ten times the tensors"),
    "start": ("grace_dl.bench.start", "the seconds to the first step, at a first and at a second start"),
    "targets": ("grace_dl.bench.targets", "which speed targets the suites' JSON files meet"),
    "learn": ("grace_dl.bench.learn", "train on Fashion-MNIST with each method"),
    "quality": ("grace_dl.bench.quality", "loss or accuracy against bytes, under AdamW and momentum SGD"),
    "time-to-loss": (
        "grace_dl.bench.time_to_loss",
        "a transformer's time to nearly the uncompressed loss, on slow links",
    ),
    "fine-tune": ("grace_dl.bench.fine_tune", "a pretrained model's loss under Trainer, in full and with LoRA"),
    "sharded": ("grace_dl.bench.sharded", "a hybrid-sharded transformer's step, with a slow link between replicas"),
    "forecast": ("grace_dl.bench.forecast", "what will_it_pay expects of a step, against real steps"),
    "frameworks": ("grace_dl.bench.frameworks", "a whole exchange from TensorFlow and MXNet, against PyTorch"),
    "byteps": ("grace_dl.bench.byteps", "BytePS's idle load, and top-k against dense on a shaped link"),
    "keys": ("grace_dl.bench.keys", "the memory that one key per parameter saves in BytePS's MXNet trainer"),
    "ranks": ("grace_dl.bench.ranks", "bytes for each rank as their number grows, against the cost model"),
    "cuda": ("grace_dl.bench.cuda", "on a GPU: the local work on the ResNet-50 gradient, and a DDP step of that model"),
    "host": ("grace_dl.bench.host", "Python's time and the launches in a step on a GPU; it needs none"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "suites:\n" + "\n".join(f"  {name:14}{summary}" for name, (_, summary) in SUITES.items())
    parser.add_argument("suite", nargs="?", choices=SUITES, default=next(iter(SUITES)))
    parser.add_argument(
        "options", nargs=argparse.REMAINDER, help="the suite's options; see `grace-dl bench SUITE --help`"
    )


def with_defaults(words: list[str]) -> list[str]:
    """Options with no suite before them are the default suite's, which argparse cannot be told."""
    bare = words and words[0].startswith("-") and words[0] not in ("-h", "--help")
    return [next(iter(SUITES)), *words] if bare else words


def run(args: argparse.Namespace) -> int:
    return run_suite(args.suite, args.options)


def run_suite(name: str, words: list[str]) -> int:
    module, summary = SUITES[name]
    suite = importlib.import_module(module)
    parser = argparse.ArgumentParser(prog=f"grace-dl bench {name}", description=summary)
    suite.add_arguments(parser)
    return suite.run(parser.parse_args(words))
