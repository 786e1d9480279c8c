# Written by scripts/write_stubs.py.

from typing import MutableMapping

from grace_dl.dist._types import Compressor, Tensor

class PowerSGDCompressor(Compressor):
    """The method `powersgd`."""

    rank: int
    use_memory: bool
    world_size: int
    q_memory: MutableMapping[str, Tensor]
    def __init__(self, rank: int = ..., use_memory: bool = ..., world_size: int = ...) -> None: ...
