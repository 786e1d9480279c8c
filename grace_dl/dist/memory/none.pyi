# Written by scripts/write_stubs.py.

from grace_dl.dist._types import Memory

class NoneMemory(Memory):
    """The memory `none`."""
    def __init__(self) -> None: ...
