"""Checks the tensors and names that a script hands in, before anything changes."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

import numpy as np

from grace_dl.errors import GraceError
from grace_dl.framework import Framework, Tensor
from grace_dl.kernels.arrays import Array


def pairs_of(named_tensors: Any) -> list[tuple[str, Tensor]]:
    if isinstance(named_tensors, Mapping):
        named_tensors = named_tensors.items()
    pairs = list(named_tensors) if isinstance(named_tensors, Iterable) else [named_tensors]
    for index, pair in enumerate(pairs):
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[0], (str, int, tuple))):
            kinds = [type(each).__name__ for each in (pair[:4] if isinstance(pair, (tuple, list)) else [pair])]
            raise GraceError(
                f"Item {index} must be a pair (name, tensor), as named_parameters() gives, not ({', '.join(kinds)})."
            )
    return pairs


def refusal(name: str, cause: GraceError) -> GraceError:
    if not isinstance(name, (str, int, tuple)):
        return GraceError(f"The tensor comes first and its name second, but that is a {type(name).__name__}. {cause}")
    return GraceError(f"{name!r} cannot be exchanged. {cause}")


def locate(framework: Framework, tensor: Tensor, name: str) -> Array:
    try:
        return framework.locate(tensor)
    except GraceError as cause:
        raise refusal(name, cause) from None


def on_the_host(framework: Framework, tensor: Tensor, name: str) -> np.ndarray:
    try:
        return framework.to_array(tensor)
    except GraceError as cause:
        raise refusal(name, cause) from None


def describe(framework: Framework, tensor: Tensor, name: str) -> tuple[tuple[int, ...], np.dtype]:
    try:
        return framework.describe(tensor)
    except GraceError as cause:
        raise refusal(name, cause) from None
    except (AttributeError, TypeError):
        on_the_host(framework, tensor, name)
        raise
