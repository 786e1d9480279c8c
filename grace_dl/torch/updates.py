"""Lets an exchange of updates follow PyTorch optimizers, through their step hooks."""

from __future__ import annotations

import itertools
import sys
import warnings
import weakref
from functools import lru_cache
from importlib import import_module
from typing import Any, Callable

import torch

from grace_dl.errors import GraceError
from grace_dl.torch.eager import eager
from grace_dl.torch.weights import TorchModel, parameters_of
from grace_dl.updates.exchange import Exchange

_SUPPORTS_SCALING, _IS_UNSCALED_HERE = "_step_supports_amp_scaling", "_grace_unscales"
#: A GAN's critic usually takes five steps for each of the generator's.
_MOST_STRAY_STEPS = 10
_followers: weakref.WeakSet[Follower] = weakref.WeakSet()
_numbers = itertools.count()


class Follower:
    """It lives as long as the optimizers or the model do. `check_wrapper` may object to a step."""

    def __init__(self, exchange: Exchange, model: TorchModel, check_wrapper: Callable[[], None] | None = None) -> None:
        self._exchange, self._model, self._check_wrapper = exchange, model, check_wrapper
        self._hidden: list[tuple[torch.Tensor, Any]] = []
        self._is_replaced, self._stray_steps, self.number = False, 0, next(_numbers)
        exchange.follow(model)
        for other in list(_followers):
            if other._exchange is exchange or any(map(other._is_trained_by, model.optimizers)):
                other._give_way(model)
        _followers.add(self)
        _watch_all_optimizers()
        model.on_load = self._on_load
        self._handles = [
            (each, each.register_step_pre_hook(self._before_step), each.register_step_post_hook(self._after_step))
            for each in model.optimizers
        ]
        for optimizer in model.optimizers:
            if not getattr(optimizer, _SUPPORTS_SCALING, False):
                # A GradScaler then calls step() after an overflow too, and leaves the skipping to `_unscale`.
                vars(optimizer).update({_SUPPORTS_SCALING: True, _IS_UNSCALED_HERE: True})

    def _on_load(self, tensors: list[torch.Tensor]) -> None:
        self._exchange.weights_were_replaced(tensors)

    def _is_trained_by(self, optimizer: Any) -> bool:
        trained = (each for each in self._model.parameters if each.requires_grad)
        return not set(map(id, parameters_of(optimizer))).isdisjoint(map(id, trained))

    def _give_way(self, successor: TorchModel) -> None:
        _followers.discard(self)
        self._is_replaced = True
        self._model.remove_hooks()
        for optimizer, *handles in self._handles:
            if _is_among(optimizer, successor.optimizers):
                for handle in handles:
                    handle.remove()
                if vars(optimizer).pop(_IS_UNSCALED_HERE, False):
                    del vars(optimizer)[_SUPPORTS_SCALING]

    def is_on(self, module: torch.nn.Module) -> bool:
        return not set(map(id, module.parameters())).isdisjoint(map(id, self._model.parameters))

    def is_between(self, exchange: Exchange, optimizers: list[Any]) -> bool:
        return exchange is self._exchange and optimizers == self._model.optimizers

    def end(self) -> None:
        self._exchange.end()
        self._give_way(self._model)

    def allow_other_optimizers(self) -> None:
        """Until its own takes a step again."""
        self._stray_steps = _MOST_STRAY_STEPS + 1

    def note_step_of(self, optimizer: Any) -> None:
        if _is_among(optimizer, self._model.optimizers[-1:]):
            self._stray_steps = 0
        elif self._stray_steps <= _MOST_STRAY_STEPS and self._is_trained_by(optimizer):
            self._stray_steps += 1
            if self._stray_steps > _MOST_STRAY_STEPS:
                warnings.warn(
                    f"This {type(optimizer).__name__} trains the model, but the setting every counts another "
                    "optimizer's steps, and that one takes none. So nothing is exchanged, and the ranks drift apart. "
                    "Pass this one to enable(), alone or as the last of a list, or to DistributedOptimizer.",
                    stacklevel=2,
                )

    @eager
    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if _is_inner_step(optimizer):
            return
        if self._is_replaced:
            raise GraceError(
                "A newer grace object exchanges this optimizer's parameters. With the setting every, pass all "
                "optimizers of a model in one call, as in enable(model, spec, optimizer=[first, second])."
            )
        if self._check_wrapper:
            self._check_wrapper()
        self._exchange.before_step()
        if getattr(optimizer, "found_inf", None) is not None and _IS_UNSCALED_HERE in vars(optimizer):
            self._unscale(optimizer)

    @eager
    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if _is_inner_step(optimizer):
            return
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient
        if _is_among(optimizer, self._model.optimizers[-1:]):
            self._exchange.after_step()

    @torch.no_grad()
    def _unscale(self, optimizer: Any) -> None:
        """An optimizer leaves a parameter that has no gradient alone, which is how a step is skipped here."""
        scale, overflowed = getattr(optimizer, "grad_scale", None), bool(optimizer.found_inf)
        optimizer.grad_scale = optimizer.found_inf = None
        gradients = [(each, each.grad) for each in parameters_of(optimizer) if each.grad is not None]
        if overflowed:
            self._hidden = gradients
            for parameter, _ in gradients:
                parameter.grad = None
        elif scale is not None:
            inverse = scale.double().reciprocal().float().reshape(())
            for _, gradient in gradients:
                gradient.mul_(inverse.to(gradient.device))


def leave_unscaling_to(scaler: Any, optimizers: list[Any]) -> None:
    """For Lightning, which will not clip for an optimizer that unscales. Ours then say so only in `scaler.step`."""
    ours = [each for each in optimizers if _IS_UNSCALED_HERE in vars(each)]

    def say(unscales: bool) -> None:
        for optimizer in ours:
            setattr(optimizer, _SUPPORTS_SCALING, unscales)

    def step(*args: Any, **kwargs: Any) -> Any:
        say(True)
        try:
            return type(scaler).step(scaler, *args, **kwargs)
        finally:
            say(False)

    say(False)
    if scaler and ours:
        scaler.step = step


def end_updates_of(module: torch.nn.Module) -> None:
    """Called on all ranks: settles an exchange of this module's updates, if there is one, and takes its hooks off."""
    for follower in sorted(_followers, key=lambda each: each.number):
        if follower.is_on(module):
            follower.end()


def allow_other_optimizers(module: torch.nn.Module) -> None:
    for follower in (each for each in _followers if each.is_on(module)):
        follower.allow_other_optimizers()


def follows(exchange: Exchange, optimizers: list[Any]) -> bool:
    return any(follower.is_between(exchange, optimizers) for follower in _followers)


@eager
def _note_step(optimizer: Any, *_: Any) -> None:
    for follower in _followers:
        follower.note_step_of(optimizer)


@lru_cache(maxsize=None)
def _watch_all_optimizers() -> None:
    """A script that replaces its optimizer would otherwise go on training with no exchange at all."""
    import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(_note_step)


def _is_among(optimizer: Any, optimizers: list[Any]) -> bool:
    """A DistributedOptimizer shares its attributes with the optimizer that it wraps."""
    return any(vars(optimizer) is vars(each) for each in optimizers)


def _is_inner_step(optimizer: Any) -> bool:
    """A subclass that calls its parent's step() runs the hooks twice."""
    frame: Any = sys._getframe()
    steps = 0
    while frame:
        code = frame.f_code
        if code.co_name == "wrapper" and "pre_hook" in code.co_varnames and frame.f_locals.get("self") is optimizer:
            steps += 1
        frame = frame.f_back
    return steps > 1
