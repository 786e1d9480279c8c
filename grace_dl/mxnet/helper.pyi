# Written by scripts/write_stubs.py.

from typing import Any, Mapping

from grace_dl.mxnet._types import GraceObject

def grace_from_params(params: Mapping[str, Any] | str | None, layers: Mapping[Any, Any] | None = None) -> GraceObject:
    """Builds a grace object from a spec or a dict of settings.

    Args:
        params: A spec of the form `name[:value][,key=value]...`, such as "topk:0.01,skip=bias". Or a dict with
            GRACE's keys, such as `{"compressor": "topk", "compress_ratio": 0.01, "memory": "residual"}`. None, ""
            and "off" mean no compression: the object's `is_off` is then True, and its calls are harmless.
        layers: Other methods for some tensors, as a dict from a name pattern to a spec. The first pattern that
            matches wins, and the remaining tensors use the method of `params`.

    Returns:
        The grace object, to pass to `DistributedOptimizer`, `enable` or `register_hook`.

    Raises:
        SettingsError: A method or setting is unknown or out of range, or the compressor, memory and communicator do
            not work together.

    Examples:
        >>> from grace_dl.dist import grace_from_params
        >>> grace = grace_from_params("topk:0.5", layers={"*.bias": "none"})
        >>> grace.step_all({"fc.weight": torch.tensor([1.0, -3.0]), "fc.bias": torch.tensor([1.0, -3.0])})
        [tensor([ 0., -3.]), tensor([ 1., -3.])]"""
