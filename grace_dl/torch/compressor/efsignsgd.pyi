# Written by scripts/write_stubs.py.

from grace_dl.torch._types import Compressor

class EFSignSGDCompressor(Compressor):
    """The method `efsignsgd`."""

    lr: float
    def __init__(self, lr: float) -> None: ...
