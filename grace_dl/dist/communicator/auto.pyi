# Written by scripts/write_stubs.py.

from grace_dl.auto import communicator as auto
from grace_dl.dist._types import Communicator

class Auto(Communicator, auto.Auto): ...
