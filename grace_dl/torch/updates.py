"""Lets an exchange of updates follow PyTorch optimizers, through their step hooks."""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any, Iterable, Iterator, Sequence

import torch
from torch import nn

from grace_dl.errors import GraceError, SettingsError
from grace_dl.framework import Framework
from grace_dl.kernels.arrays import Array
from grace_dl.torch.eager import eager
from grace_dl.updates.exchange import Exchange
from grace_dl.updates.model import Model, Tensors

_SUPPORTS_SCALING = "_step_supports_amp_scaling"
#: The settings by which Adam, RMSprop, Adagrad, Adafactor, Lion, Muon and their kin are known.
_OF_NORMALISING_OPTIMIZERS = {"eps", "betas"}
_STATISTICS = ("running_mean", "running_var")
_models: weakref.WeakSet[TorchModel] = weakref.WeakSet()


class _LoadHook:
    """Says which of a module's own tensors `load_state_dict` is about to replace."""

    def __init__(self, model: TorchModel, module: nn.Module) -> None:
        self._model, self._module = weakref.ref(model), weakref.ref(module)

    def __call__(self, state_dict: Any, prefix: str, *_: Any) -> None:
        model, module = self._model(), self._module()
        if model and module is not None:
            own: dict[str, Any] = {**module._parameters, **module._buffers}
            loaded = {key: state_dict[prefix + key] for key in own if prefix + key in state_dict}
            for key in _STATISTICS:
                # These are read at once, and load_state_dict has not written them yet.
                if own.get(key) is not None and getattr(loaded.get(key), "shape", None) == own[key].shape:
                    own[key].detach().copy_(loaded[key])
            model.exchange.weights_were_replaced([own[key] for key in loaded])

    def __reduce__(self) -> Any:
        """A copy or a pickle of the model gets a function that does nothing, and that loads without this package."""
        return getattr, ("", "format")


class TorchModel(Model):
    """With no `module`, it has the optimizer's parameters, and finds the modules that hold them."""

    def __init__(
        self,
        framework: Framework,
        exchange: Exchange,
        optimizers: Sequence[Any],
        named_parameters: Iterable[tuple[str, torch.Tensor]] = (),
        module: nn.Module | None = None,
    ) -> None:
        for optimizer in optimizers:
            _require_hooks(optimizer)
        self._framework, self.exchange, self._module = framework, exchange, module
        self._optimizers = list(optimizers)
        self._names = {id(tensor): name for name, tensor in reversed(list(named_parameters))}
        self.normalises = all(_OF_NORMALISING_OPTIMIZERS & set(each.defaults) for each in optimizers)
        self._parameters: list[torch.Tensor] = []
        self._buffers: list[tuple[dict[str, Any], str]] = []
        self._signature: Any = None
        self._watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._hidden: list[tuple[torch.Tensor, Any]] = []
        self._is_replaced = False
        #: What the wrapper around the model has to object to, if anything.
        self.check_wrapper: Any = None

    def attach(self) -> None:
        self.exchange.follow(self)
        own = set(map(id, self._optimized()))
        for other in list(_models):
            if other.exchange is self.exchange or not own.isdisjoint(map(id, other._trained())):
                other._give_way(self)
        _models.add(self)
        self._handles = []
        for optimizer in self._optimizers:
            self._handles += [
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_step_post_hook(self._after_step),
            ]
            if not getattr(optimizer, _SUPPORTS_SCALING, False):
                # A GradScaler then calls step() after an overflow too, and leaves the skipping to `_unscale`.
                vars(optimizer).update({_SUPPORTS_SCALING: True, "_grace_unscales": True})

    def _give_way(self, successor: TorchModel) -> None:
        _models.discard(self)
        self._is_replaced = True
        for index, optimizer in enumerate(self._optimizers):
            if any(vars(optimizer) is vars(each) for each in successor._optimizers):
                for handle in self._handles[2 * index : 2 * index + 2]:
                    handle.remove()

    @eager
    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if _is_inner_step(optimizer):
            return
        if self._is_replaced:
            raise GraceError(
                "A newer grace object exchanges this optimizer's parameters. With every, several optimizers of one "
                "model go to one call, as in enable(model, spec, optimizer=[first, second])."
            )
        if self.check_wrapper:
            self.check_wrapper()
        self.exchange.before_step()
        if getattr(optimizer, "found_inf", None) is not None and "_grace_unscales" in vars(optimizer):
            self._unscale(optimizer)

    @eager
    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if _is_inner_step(optimizer):
            return
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient
        if vars(optimizer) is vars(self._optimizers[-1]):
            self.exchange.after_step()

    @torch.no_grad()
    def _unscale(self, optimizer: Any) -> None:
        """An optimizer leaves a parameter that has no gradient alone, which is how a step is skipped here."""
        scale, overflowed = getattr(optimizer, "grad_scale", None), bool(optimizer.found_inf)
        optimizer.grad_scale = optimizer.found_inf = None
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        if overflowed:
            self._hidden = [(parameter, parameter.grad) for parameter in parameters]
            for parameter in parameters:
                parameter.grad = None
        elif scale is not None:
            inverse = scale.double().reciprocal().float().reshape(())
            for parameter in parameters:
                parameter.grad.mul_(inverse.to(parameter.device))

    def _optimized(self) -> list[torch.Tensor]:
        return [each for optimizer in self._optimizers for group in optimizer.param_groups for each in group["params"]]

    def _trained(self) -> Iterator[torch.Tensor]:
        return (each for each in self._parameters if each.requires_grad)

    def _read_signature(self) -> Any:
        counts = [len(group["params"]) for optimizer in self._optimizers for group in optimizer.param_groups]
        # Moving a model replaces its buffers.
        buffers = [id(table.get(key)) for table, key in self._buffers]
        return counts, [each.requires_grad for each in self._parameters], buffers

    def tensors(self) -> Tensors:
        if self._read_signature() != self._signature:
            self._tensors = self._find_tensors()
            self._signature = self._read_signature()
        return self._tensors

    def _find_tensors(self) -> Tensors:
        own = self._module.named_parameters() if self._module is not None else ()
        named: dict[int, tuple[str, torch.Tensor]] = {id(tensor): (name, tensor) for name, tensor in own}
        for index, tensor in enumerate(self._optimized()):
            named.setdefault(id(tensor), (self._names.get(id(tensor), f"optimizer.{index}"), tensor))
        found = Tensors({}, {}, {})
        for name, tensor in named.values():
            _require_plain(name, tensor)
            (found.parameters if tensor.requires_grad else found.others)[name] = _as_real(tensor)
        is_same = list(named) == list(map(id, self._parameters))
        self._parameters, self._buffers = [tensor for _, tensor in named.values()], []
        if self._module is not None:
            self._owners = list(self._module.named_modules())
        elif not is_same:
            self._owners = _modules_holding(named)
        seen = set(named)
        for prefix, module in self._owners:
            if module not in self._watched:
                self._watched.add(module)
                module._register_load_state_dict_pre_hook(_LoadHook(self, module))
            for key, buffer in module._buffers.items():
                is_saved = key not in module._non_persistent_buffers_set
                if buffer is not None and is_saved and id(buffer) not in seen and buffer.layout is torch.strided:
                    seen.add(id(buffer))
                    self._buffers.append((module._buffers, key))
                    is_statistic = key in _STATISTICS and buffer.is_floating_point()
                    (found.statistics if is_statistic else found.others)[f"{prefix}.{key}".lstrip(".")] = buffer
        return found

    def names_of(self, tensors: Iterable[Any]) -> list[str]:
        addresses = {each.data_ptr() for each in tensors if isinstance(each, torch.Tensor) and not each.is_sparse}
        groups = self._tensors if addresses else ()
        return [name for group in groups for name, tensor in group.items() if tensor.data_ptr() in addresses]

    def read(self, tensor: torch.Tensor, on_host: bool) -> Array:
        return self._framework.to_array(tensor) if on_host else self._framework.locate(tensor)

    def commit(self, array: Array, tensor: torch.Tensor) -> None:
        self._framework.write_back(array, tensor)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def _modules_holding(named: dict[int, tuple[str, torch.Tensor]]) -> list[tuple[str, nn.Module]]:
    """DistributedOptimizer is given no model, and a parameter does not know its module. So this asks the collector."""
    found = {}
    for module in gc.get_objects():
        if issubclass(type(module), nn.Module):
            names = [named[id(each)][0] for each in vars(module).get("_parameters", {}).values() if id(each) in named]
            if names:
                prefix = names[0] if names[0].startswith("optimizer.") else names[0].rpartition(".")[0]
                found[id(module)] = prefix, module
    return sorted(found.values(), key=lambda pair: pair[0])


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


def _require_hooks(optimizer: Any) -> None:
    kind = type(optimizer).__name__
    if not hasattr(torch.optim.Optimizer, "register_step_pre_hook"):
        raise SettingsError(f"every needs torch 2.0 or later, and this is {torch.__version__}. Leave it out.")
    if not hasattr(optimizer, "_optimizer_step_pre_hooks") or "param_groups" not in vars(optimizer):
        raise SettingsError(f"every follows a torch optimizer, and {kind} is none. If it wraps one, pass that.")
    if kind in ("ZeroRedundancyOptimizer", "PostLocalSGDOptimizer"):
        raise SettingsError(f"every cannot be combined with {kind}, which exchanges weights itself. Use a plain one.")


def _require_plain(name: str, tensor: torch.Tensor) -> None:
    if isinstance(tensor, nn.parameter.UninitializedParameter):
        raise SettingsError(f"{name!r} has no shape yet. Run one forward pass before compression is turned on.")
    if type(tensor).__name__ in ("DTensor", "FlatParameter"):
        raise SettingsError(f"every needs whole parameters on each rank, but {name!r} is sharded.")
