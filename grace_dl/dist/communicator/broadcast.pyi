# Written by scripts/write_stubs.py.

from grace_dl.compat import bucketed
from grace_dl.dist._types import Communicator

class Broadcast(Communicator, bucketed.Broadcast): ...
