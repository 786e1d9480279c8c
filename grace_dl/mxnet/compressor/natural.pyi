# Written by scripts/write_stubs.py.

from grace_dl.mxnet._types import Compressor

class NaturalCompressor(Compressor):
    """The method `natural`."""
    def __init__(self) -> None: ...

NaturalCompressor_CUDA = NaturalCompressor
