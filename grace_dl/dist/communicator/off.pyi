# Written by scripts/write_stubs.py.

from grace_dl.compat import off
from grace_dl.dist._types import Communicator

class Off(Communicator, off.Off): ...
