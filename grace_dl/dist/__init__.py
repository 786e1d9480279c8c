"""PyTorch on torch.distributed, with GRACE's module paths: `compressor`, `memory`, `communicator` and `helper`."""

from __future__ import annotations

from typing import Any, Mapping

from grace_dl.dist.registration import attach
from grace_dl.compat.front_end import FrontEnd
from grace_dl.torch.tensors import TorchOnUpstreams
from grace_dl.transports.base import Transport
from grace_dl.transports.torch_distributed import TorchDistributedTransport


class _TorchOnItsOwn(TorchOnUpstreams):
    def check_upstream(self) -> None:
        """It needs none."""

    def transport(self, upstream: str | None, **options: Any) -> Transport:
        return super().transport(upstream, **options) if upstream else TorchDistributedTransport(**options)


_front_end = FrontEnd(__name__, _TorchOnItsOwn())
Compressor = _front_end.Compressor
Memory = _front_end.Memory
Communicator = _front_end.Communicator
grace_from_params = _front_end.grace_from_params


def register_hook(ddp_model: Any, grace: Any) -> Any:
    """Compresses a DistributedDataParallel model's gradients during backward. Returns the grace object.

    `grace` is a grace object, or a string or dict that describes one. With None, "" or "off", the model is left as it
    is. Call it on all ranks of the model's process group. It raises SettingsError for a mode of DDP that takes no hook.
    """
    is_spec = grace is None or isinstance(grace, (str, Mapping))
    return attach(ddp_model, grace_from_params(grace) if is_spec else grace)


__all__ = ["Communicator", "Compressor", "Memory", "grace_from_params", "register_hook"]
