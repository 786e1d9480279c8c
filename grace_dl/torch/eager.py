"""Keeps torch.compile out of our code."""

from __future__ import annotations

from typing import Callable, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable)


def eager(function: _Function) -> _Function:
    """As `torch.compiler.disable`, which would import Dynamo at once. Before torch 2.1 it changes nothing."""
    return getattr(torch, "_disable_dynamo", lambda same: same)(function)
