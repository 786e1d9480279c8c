# Written by scripts/write_stubs.py.

from grace_dl.mxnet._types import Compressor

class U8bitCompressor(Compressor):
    """The method `u8bit`."""
    def __init__(self) -> None: ...
