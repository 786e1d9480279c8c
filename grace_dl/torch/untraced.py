"""Keeps torch.compile out of a grace object's steps, at no cost to a script that does not compile."""

from __future__ import annotations

from typing import Any, Iterable

import torch


def keep_from_dynamo(functions: Iterable[Any]) -> None:
    """As `torch.compiler.disable`, which would import Dynamo and slow every call. An old torch has no such switch."""
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if frames is not None and hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in functions:
            function._torchdynamo_disable = True
            frames.set_code_exec_strategy(function.__code__, skip)
