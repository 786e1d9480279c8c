# Written by scripts/write_stubs.py.

from typing import MutableMapping

from grace_dl.tensorflow._types import Memory, Tensor

class ResidualMemory(Memory):
    """The memory `residual`."""

    beta: float
    gamma: float
    residuals: MutableMapping[str, Tensor]
    def __init__(self, beta: float = ..., gamma: float = ...) -> None: ...
