# Written by scripts/write_stubs.py.

from grace_dl.tensorflow._types import Compressor

class FP16Compressor(Compressor):
    """The method `fp16`."""
    def __init__(self) -> None: ...
