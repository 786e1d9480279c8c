# Written by scripts/write_stubs.py.

from typing import Any, MutableMapping

from grace_dl.tensorflow._types import Compressor, Tensor

class PowerSGDCompressor(Compressor):
    """The method `powersgd`."""

    rank: int
    use_memory: bool
    world_size: int
    q_memory: MutableMapping[str, Tensor]
    def __init__(self, momentum_factor: float = ..., world_size: int = ..., **settings: Any) -> None: ...
