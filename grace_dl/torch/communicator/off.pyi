# Written by scripts/write_stubs.py.

from grace_dl.compat import off
from grace_dl.torch._types import Communicator

class Off(Communicator, off.Off): ...
