"""Gradient compression for distributed training. Importing this package loads no framework."""

from grace_dl.errors import GraceError
from grace_dl.registry import register_method

__version__ = "0.1.0"
__all__ = ["GraceError", "__version__", "register_method"]
