"""`grace-dl bench keys`: the memory that one BytePS key for each MXNet parameter saves, against two."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from grace_dl import cluster
from grace_dl.errors import GraceError, SettingsError
from grace_dl.upstream import installed

_STEPS = 3
_SECONDS_TO_TRAIN = 600
_MIB = 2**20
_COMPRESSION = {"none": None, "onebit": {"compressor": "onebit", "scaling": True, "ef": "vanilla"}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="resnet50_v1", help="a model from Gluon's model zoo (default: resnet50_v1)")
    parser.add_argument("--workers", metavar="N", type=int, default=2, help="worker processes (default: 2)")
    parser.add_argument(
        "--compressor",
        choices=list(_COMPRESSION),
        default="none",
        help="one of BytePS's own compressors (default: none)",
    )


def run(args: argparse.Namespace) -> int:
    if not installed.folder("mxnet"):
        raise SettingsError("this suite trains with MXNet. Run it in an environment that has MXNet: make env-mxnet")
    if args.workers < 1:
        raise SettingsError(f"--workers must be 1 or more, not {args.workers}")
    (weights, two), (_, one) = _measure(2, args), _measure(1, args)
    print(f"{args.model}, {weights / _MIB:.1f} MiB of parameters, {args.workers} workers, compressor {args.compressor}")
    print(f"Resident memory in MiB, private and shared, without mapped files, after {_STEPS} steps")
    print(f"{'':8}{'two keys':>10}{'one key':>10}{'saved':>10}{'share':>8}{'copies of the model':>21}")
    for role in two:
        saved = two[role] - one[role]
        sizes = "".join(f"{size / _MIB:10.1f}" for size in (two[role], one[role], saved))
        print(f"{role:8}{sizes}{saved / two[role]:8.0%}{saved / weights:21.2f}")
    return 0


def _measure(keys: int, args: argparse.Namespace) -> tuple[int, dict[str, float]]:
    """The bytes of the model, and those that the mean worker and the server hold."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, str(keys), args.model, args.compressor, folder]
        with cluster.start(command, [cluster.Host()] * args.workers, [cluster.Host()]) as nodes:
            deadline = time.monotonic() + _SECONDS_TO_TRAIN
            while len(os.listdir(folder)) < args.workers:
                if time.monotonic() > deadline or not all(_resident(node.pid) for node in nodes.values()):
                    raise GraceError(f"the workers did not finish {_STEPS} steps of {args.model}: see their output")
                time.sleep(0.2)
            workers = sum(_resident(node.pid) for name, node in nodes.items() if name.startswith("worker"))
            memory = {"worker": workers / args.workers, "server": _resident(nodes["server 0"].pid)}
        return int(os.listdir(folder)[0].partition("-")[0]), memory


def _resident(group: int) -> int:
    """The bytes of a node's processes, or 0 once they have ended."""
    total = 0
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(status.parent.name)) == group:
                total += 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status.read_text())))
    return total


def _train(keys: str, model: str, compressor: str, folder: str) -> None:
    import byteps.mxnet as bps
    import mxnet as mx

    class TwoKeyTrainer(bps.DistributedTrainer):
        """As in stock BytePS, the weights go through keys of their own, parameter_<i>."""

        def _init_params(self) -> None:
            bps.broadcast_parameters({param.name: param.data() for param in self._params_to_init}, self.root_rank)
            self._params_to_init: list[mx.gluon.Parameter] = []

    bps.init()
    net = mx.gluon.model_zoo.vision.get_model(model)
    net.initialize()
    params = net.collect_params()
    trainer_class = TwoKeyTrainer if keys == "2" else bps.DistributedTrainer
    trainer = trainer_class(params, "sgd", {"learning_rate": 1e-6}, compression_params=_COMPRESSION[compressor])
    for _ in range(_STEPS):
        with mx.autograd.record():
            loss = net(mx.nd.random.normal(shape=(1, 3, 224, 224))).square().mean()
        loss.backward()
        trainer.step(1)
        mx.nd.waitall()
    Path(folder, f"{sum(4 * param.data().size for param in params.values())}-{bps.rank()}").touch()
    # The parent reads this process's memory, and then ends it.
    time.sleep(_SECONDS_TO_TRAIN)


if __name__ == "__main__":
    _train(*sys.argv[1:])
