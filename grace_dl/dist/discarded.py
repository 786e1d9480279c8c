"""Notices a loop that throws exchanged gradients away, as a GAN does with its critic's."""

from __future__ import annotations

import warnings
from typing import Iterable

import torch

from grace_dl.dist.autograd import before_accumulating

#: After a first discard, so many exchanges are checked for overflows, which a loss scaler rightly skips.
_EXCHANGES_CHECKED = 32


class DiscardWatch:
    """Watches one parameter. Its gradient was discarded if it has been cleared while the parameter stayed as it was."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter
        self._version: int | None = None
        #: Until then, the loop may be one that updates `.data`, which has no version.
        self._has_seen_update = False
        self._checks_left = 0
        self._was_usable: torch.Tensor | bool = False
        self._has_warned = False
        before_accumulating(parameter, self._before_gradient)

    def after_exchange(self, results: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Takes each parameter with the ranks' mean of its gradient."""
        self._version, self._was_usable = None if self._has_warned else self._parameter._version, False
        if self._checks_left:
            self._checks_left -= 1
            # A result of zeros would look cleared.
            usable = [
                mean.sum(dtype=torch.float32).isfinite() & (parameter is not self._parameter or mean.any())
                for parameter, mean in results
            ]
            self._was_usable = torch.stack([each.to(self._parameter.device) for each in usable]).all()

    def _before_gradient(self, _: object) -> None:
        version, self._version = self._version, None
        if version is None:
            return
        gradient = self._parameter.grad
        if version != self._parameter._version:
            self._has_seen_update = True
        elif self._has_seen_update and (gradient is None or not gradient.any()):
            self._has_warned = bool(self._was_usable)
            self._checks_left = 0 if self._has_warned else _EXCHANGES_CHECKED
            if self._has_warned:
                warnings.warn(
                    "This model's gradients were exchanged, and then cleared without an optimizer's step. Error "
                    "feedback carries a part of them into later steps. Run such a pass, like a generator's through "
                    "its critic, inside `with model.no_sync():`.",
                    stacklevel=2,
                )
