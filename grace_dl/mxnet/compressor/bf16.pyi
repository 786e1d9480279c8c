# Written by scripts/write_stubs.py.

from grace_dl.mxnet._types import Compressor

class BF16Compressor(Compressor):
    """The method `bf16`."""
    def __init__(self) -> None: ...
