"""Turns the interpreter on before any test here imports Triton."""

import support.gpus  # noqa: F401
