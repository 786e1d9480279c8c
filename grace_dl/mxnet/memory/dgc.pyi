# Written by scripts/write_stubs.py.

from typing import MutableMapping, Optional

from grace_dl.mxnet._types import Memory, Tensor

class DgcMemory(Memory):
    """The memory `dgc`."""

    momentum: float
    gradient_clipping: bool
    world_size: Optional[int]
    residuals: MutableMapping[str, Tensor]
    gradients: MutableMapping[str, Tensor]
    def __init__(self, momentum: float, gradient_clipping: bool, world_size: Optional[int] = ...) -> None: ...
