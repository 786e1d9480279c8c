"""Notices a loop that throws exchanged gradients away, as a GAN does with its critic's."""

from __future__ import annotations

import warnings
from typing import Iterable

import torch

from grace_dl.dist.autograd import before_accumulating

#: Looking at values makes the host wait for a GPU, so only a model's first exchanges are watched.
_EXCHANGES_WATCHED = 200
_SMALL = 4096


class DiscardWatch:
    """Watches one parameter. Its gradient was discarded if it has been cleared while the parameter stayed as it was."""

    def __init__(self) -> None:
        self._parameter: torch.Tensor | None = None
        self._exchanges_left = _EXCHANGES_WATCHED
        #: The parameter's version and values after the last exchange. A fused optimizer changes only the values.
        self._before: tuple[int, torch.Tensor] | None = None
        #: Until then, the rate may be too low to show.
        self._has_seen_update = False
        self._is_suspected = self._was_usable = False

    def after_exchange(self, results: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Takes each parameter with the ranks' mean of its gradient."""
        if not self._exchanges_left:
            return
        self._exchanges_left -= 1
        means = dict(results)
        if self._parameter is None:
            small_first = sorted(means, key=lambda parameter: max(parameter.numel(), _SMALL))
            self._parameter = next((each for each in small_first if each.requires_grad and means[each].any()), None)
            if self._parameter is None:
                return
            before_accumulating(self._parameter, self._before_gradient)
        self._before = self._parameter._version, self._parameter.detach().clone()
        # A result of zeros would look cleared, and a loss scaler rightly skips an overflow.
        self._was_usable = (
            self._is_suspected
            and self._parameter in means
            and bool(means[self._parameter].any())
            and all(mean.sum(dtype=torch.float32).isfinite() for mean in means.values())
        )

    def _before_gradient(self, _: object) -> None:
        parameter, before, self._before = self._parameter, self._before, None
        if parameter is None or before is None:
            return
        # An update of a 16-bit parameter is often rounded away.
        if before[0] != parameter._version or (parameter.element_size() > 2 and not torch.equal(before[1], parameter)):
            self._has_seen_update = True
        elif self._has_seen_update and (parameter.grad is None or not parameter.grad.any()):
            self._is_suspected = True
            if self._was_usable:
                self._exchanges_left = 0
                warnings.warn(
                    "This model's gradients were exchanged, and then cleared without an optimizer's step. Error "
                    "feedback carries a part of them into later steps. Run such a pass, like a generator's through "
                    "its critic, inside `with model.no_sync():`.",
                    stacklevel=2,
                )
