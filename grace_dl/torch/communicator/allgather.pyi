# Written by scripts/write_stubs.py.

from grace_dl.compat import bucketed
from grace_dl.torch._types import Communicator

class Allgather(Communicator, bucketed.Allgather): ...
