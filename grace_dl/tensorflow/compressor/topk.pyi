# Written by scripts/write_stubs.py.

from typing import Optional

from grace_dl.tensorflow._types import Compressor

class TopKCompressor(Compressor):
    """The method `topk`."""

    compress_ratio: float
    kernel: str
    bits: Optional[int]
    def __init__(self, compress_ratio: float, kernel: str = ..., bits: Optional[int] = ...) -> None: ...
