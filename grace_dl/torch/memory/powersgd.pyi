# Written by scripts/write_stubs.py.

from typing import Any, MutableMapping

from grace_dl.torch._types import Memory, Tensor

class PowerSGDMemory(Memory):
    """The memory `powersgd`."""

    compress_rank: int
    residuals: MutableMapping[str, Tensor]
    def __init__(self, q_memory: Any = ..., compress_rank: int = ...) -> None: ...
