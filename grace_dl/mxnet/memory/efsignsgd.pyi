# Written by scripts/write_stubs.py.

from typing import MutableMapping

from grace_dl.mxnet._types import Memory, Tensor

class EFSignSGDMemory(Memory):
    """The memory `efsignsgd`."""

    lr: float
    residuals: MutableMapping[str, Tensor]
    def __init__(self, lr: float) -> None: ...
