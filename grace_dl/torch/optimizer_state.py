"""One rank's own values in a PyTorch optimizer's state, such as Adam's moments."""

from __future__ import annotations

from typing import Any

import torch

from grace_dl.errors import CheckpointError
from grace_dl.torch.weights import local_part, parameters_of


def read_state(optimizer: Any) -> list[dict[str, Any]]:
    """For each parameter, copies on the host of its tensors and numbers."""

    def copied(state: dict[str, Any]) -> dict[str, Any]:
        tensors = {key: local_part(each) for key, each in state.items() if isinstance(each, torch.Tensor)}
        numbers = {key: each for key, each in state.items() if type(each) in (bool, int, float)}
        return {**numbers, **{key: each.detach().to("cpu", copy=True) for key, each in tensors.items()}}

    return [copied(optimizer.state.get(parameter, {})) for parameter in parameters_of(optimizer)]


@torch.no_grad()
def write_state(optimizer: Any, saved: list[dict[str, Any]]) -> None:
    """In place where it can, since a `state_dict()` that is yet to be loaded may share the optimizer's memory."""
    parameters = parameters_of(optimizer)
    if len(saved) != len(parameters):
        raise CheckpointError(
            f"The checkpoint's optimizer had {len(saved)} parameters, but this one has {len(parameters)}. Build it as "
            "it was then."
        )
    for parameter, entries in zip(parameters, saved):
        if not entries:
            optimizer.state.pop(parameter, None)
        for key, value in entries.items():
            state = optimizer.state[parameter]
            if not isinstance(value, torch.Tensor):
                state[key] = value
                continue
            if getattr(local_part(state.get(key)), "shape", None) != value.shape:
                state[key] = _room_for(value, parameter)
            local_part(state[key]).copy_(value)


def _room_for(value: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    if not value.ndim:
        # Optimizers count their steps on the host.
        return torch.empty_like(value)
    if value.shape == local_part(parameter).shape:
        return torch.empty_like(parameter, dtype=value.dtype)
    return torch.empty_like(value, device=parameter.device)
