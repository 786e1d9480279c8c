"""`grace-dl compile`: fills Numba's cache, so that no job waits for a CPU kernel to compile.

A kernel is compiled for the types of its arguments, so this runs the real methods on all kinds of gradient.
"""

from __future__ import annotations

import argparse
import itertools
import time
from typing import Any, Iterable, Iterator, NoReturn

import numpy as np

from grace_dl.compat.front_end import FrontEnd
from grace_dl.compat.updates import exchange_of
from grace_dl.errors import GraceError, SettingsError
from grace_dl.framework import Framework
from grace_dl.kernels.arrays import size_of
from grace_dl.kernels.dtypes import FLOATS, name_of
from grace_dl.kernels.host import converted
from grace_dl.methods.base import SparseCodec
from grace_dl.methods.catalogue import CODECS, example_spec
from grace_dl.methods.settings import choose
from grace_dl.transports.in_process import Cluster
from grace_dl.updates.model import Model, Tensors

_SHAPES = ((300, 257), (9,), ())
_ROUTES = ("allreduce", "allgather", "alltoall")


class _Arrays(Framework):
    """Arrays as tensors. TensorFlow and MXNet lend theirs read-only, which to Numba is another type."""

    name = "numpy"
    writeable = exchanges_updates = True

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, (np.ndarray, np.generic))

    def to_array(self, tensor: Any) -> np.ndarray:
        view = np.asarray(tensor).view()
        view.flags.writeable = self.writeable
        return view

    def to_tensor(self, array: np.ndarray, like: Any = None) -> np.ndarray:
        return np.array(array)

    def transport(self, upstream: str | None, **options: Any) -> NoReturn:
        raise GraceError("Arrays travel only between threads.")


class _Weights(Model):
    normalises = True

    def __init__(self, framework: _Arrays) -> None:
        self._framework, self._tensors = framework, Tensors(dict(_samples()), {}, {})

    def tensors(self) -> Tensors:
        return self._tensors

    def names_of(self, tensors: Iterable[Any]) -> list[str]:
        return []

    def read(self, tensor: np.ndarray, on_host: bool) -> np.ndarray:
        return self._framework.to_array(tensor)

    def open(self, tensor: np.ndarray, on_host: bool) -> np.ndarray:
        return tensor

    def commit(self, array: np.ndarray, tensor: np.ndarray) -> None:
        """It was written in place."""


class _Scaler:
    def get_scale(self) -> float:
        return 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "methods",
        metavar="METHOD",
        nargs="*",
        help="the methods whose kernels to compile, such as topk (default: all of them)",
    )


def run(args: argparse.Namespace) -> int:
    names = [choose("method", word, CODECS) for word in args.methods] or list(CODECS)
    framework = _Arrays()
    front_end = FrontEnd(__name__, framework)
    for name in names:
        start = time.monotonic()
        for spec, framework.writeable, plain in itertools.product(_specs(name), (True, False), (False, True)):
            _exercise(front_end, spec, plain)
        for spec, framework.writeable in itertools.product(_update_specs(name), (True, False)):
            _exercise_updates(front_end, spec, framework)
        print(f"{name:12}{time.monotonic() - start:6.1f} s", flush=True)
    return 0


def _specs(name: str) -> Iterator[str]:
    codec = CODECS[name]
    memories = dict.fromkeys([codec.default_memory, "none", "residual"])
    if issubclass(codec, SparseCodec):
        memories["dgc,gradient_clipping=true"] = None
    for spec, memory, route in itertools.product([example_spec(codec), *codec.variants], memories, _ROUTES):
        yield f"{spec},memory={memory},communicator={route}"


def _update_specs(name: str) -> Iterator[str]:
    """The other methods' own kernels meet the same types as they do in gradients."""
    if name in ("none", "topk"):
        yield from (f"{example_spec(CODECS[name])},every=1,outer_momentum={momentum}" for momentum in (0, 0.5))


def _samples() -> list[tuple[str, np.ndarray]]:
    values = np.random.default_rng(0).standard_normal(size_of(_SHAPES[0]), np.float32)
    return [
        (f"{name_of(dtype)} {shape}", converted(values[: size_of(shape)].reshape(shape).copy(), dtype))
        for dtype, shape in itertools.product(FLOATS, _SHAPES)
    ]


def _exercise_updates(front_end: FrontEnd, spec: str, framework: _Arrays) -> None:
    # Small buckets keep float64, which has no sparse kernels, apart from the other types.
    grace = front_end.grace_from_params(f"{spec},bucket_mb=0.1")
    grace.bind(Cluster(1).transports[0])
    exchange = exchange_of(grace)
    exchange.follow(_Weights(framework))
    exchange.before_step()
    exchange.after_step()


def _exercise(front_end: FrontEnd, spec: str, plain: bool) -> None:
    """A step without a loss scale and one with. `plain` takes the path of a user's subclass."""
    try:
        graces = [front_end.grace_from_params(spec) for _ in range(2)]
    except SettingsError:
        return  # This memory or communicator does not go with the method.
    gradients = _samples()
    cluster = Cluster(len(graces))

    def work(rank: int) -> None:
        grace = graces[rank]
        if plain:
            stock = type(grace.memory)
            grace.memory.__class__ = type("Own", (stock,), {"update": lambda *given: stock.update(*given)})
        grace.bind(cluster.transports[rank])
        for scaler in (None, _Scaler()):
            grace.use_scaler(scaler)
            grace.step_all(gradients)

    cluster.run(work)
