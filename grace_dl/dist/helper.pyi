# Written by scripts/write_stubs.py.

from typing import Any, Mapping

from grace_dl.dist._types import GraceObject

def grace_from_params(params: Mapping[str, Any] | str | None, layers: Mapping[Any, Any] | None = None) -> GraceObject:
    """Builds a grace object.

    Args:
        params: A spec such as "topk:0.01,skip=bias", or a dict with GRACE's keys. With None, "" or "off" the
            object's `is_off` is True, and its calls are harmless.
        layers: A dict from a pattern for tensors' names to the spec of their method. The first match wins, and
            other tensors take the method of `params`.

    Raises:
        SettingsError: A name or a setting is unknown or out of range, or the parts do not go together.

    Example:
        >>> grace = grace_from_params("topk:0.5", layers={"*.bias": "none"})
        >>> grace.step_all({"fc.weight": torch.tensor([1.0, -3.0]), "fc.bias": torch.tensor([1.0, -3.0])})
        [tensor([ 0., -3.]), tensor([ 1., -3.])]"""
