"""The ways to exchange gradients that ours are compared with, by the names that tables use."""

from __future__ import annotations

import argparse

from grace_dl.bench import links
from grace_dl.errors import SettingsError

NOTHING = "nothing sent"
#: Without even DDP's wrapper, which copies gradients into its buckets.
PLAIN_MODEL = "plain model"
DDP = "plain DDP"
TORCH_FP16 = "PyTorch fp16"
TORCH_POWERSGD = "PyTorch PowerSGD"
HOROVOD = "stock Horovod"
HOROVOD_FP16 = "Horovod fp16"
#: With the steps between two averages of the weights.
POST_LOCAL = {f"PyTorch post-local SGD {period}": period for period in (10, 30)}

SILENT = (NOTHING, PLAIN_MODEL)
DENSE = (DDP, HOROVOD)
TORCH_HOOKS = (TORCH_FP16, TORCH_POWERSGD)
ALL = (*SILENT, *DENSE, *TORCH_HOOKS, HOROVOD_FP16, *POST_LOCAL)

_ON_DDP = {"nothing": NOTHING, "dense": DDP, "fp16": TORCH_FP16, "powersgd": TORCH_POWERSGD}
_ON_HOROVOD = {"nothing": NOTHING, "dense": HOROVOD, "fp16": HOROVOD_FP16}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--against",
        nargs="*",
        choices=list(_ON_DDP),
        help="PyTorch's or Horovod's own compression to compare with (default: all)",
    )


def asked(args: argparse.Namespace) -> list[str]:
    known = _ON_HOROVOD if links.launcher() == "horovod" else _ON_DDP
    for word in set(args.against or ()) - known.keys():
        raise SettingsError(f"Horovod has no {word} of its own. Leave it out of --against, or launch with torchrun.")
    words = known if args.against is None else args.against
    return list(dict.fromkeys(known[word] for word in words))


def with_ours(args: argparse.Namespace) -> list[str]:
    """The rivals that were asked for, and then our specs."""
    return list(dict.fromkeys([*asked(args), *args.methods]))
