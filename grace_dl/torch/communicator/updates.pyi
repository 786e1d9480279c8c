# Written by scripts/write_stubs.py.

from grace_dl.compat import updates
from grace_dl.torch._types import Communicator

class Updates(Communicator, updates.Updates): ...
