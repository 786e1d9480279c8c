"""The docstrings of the built-in compressors and memories, whose classes are made from the catalogue."""

from __future__ import annotations

import dataclasses
from typing import Any

from grace_dl.methods.settings import SETTINGS, keys_of

_MEANINGS = {
    "compress_ratio": "The share of each tensor's values to send",
    "bits": "The width of each value that is sent. With it, the positions are packed too",
    "threshold": "The smallest magnitude to send",
    "lr": "The factor by which the memory multiplies each gradient. The result is divided by it again",
    "quantum_num": "The number of quantisation levels on each side of zero",
    "bucket_size": "The number of values that share one norm",
    "momentum": "The momentum factor",
    "compress_rank": "The rank of the approximation",
    "use_memory": "Whether to start from the last step's factors even without error feedback",
    "gradient_clipping": "Whether to clamp each value to the ranks' root-mean-square norm of its tensor",
    "quantiles": "The number of bins",
    "error_bound": "The largest error of a value",
    "beta": "The weight of the residual",
    "gamma": "The weight of the gradient",
}
_WITHOUT_EFFECT = "Accepted for scripts written for GRACE. It does not change the result."


def describe(method: Any, summary: str) -> str:
    """The summary, with the arguments and errors of a codec's or a memory's constructor."""
    keys, arguments = keys_of(method), ""
    for field in dataclasses.fields(method):
        key = keys[field.name]
        meaning = f"{_MEANINGS.get(key, 'A setting of this method')}. It must be {SETTINGS[key].range}."
        arguments += f"    {field.name}: {meaning if field.compare else _WITHOUT_EFFECT}\n"
    errors = "Raises:\n    SettingsError: An argument is out of range.\n"
    return f"{summary}\n\nArgs:\n{arguments}\n{errors}" if arguments else summary
