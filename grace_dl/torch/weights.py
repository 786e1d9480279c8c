"""A PyTorch model's tensors, as an exchange of updates sees them."""

from __future__ import annotations

import gc
import logging
import weakref
from functools import partial
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import nn

from grace_dl.errors import SettingsError
from grace_dl.framework import Framework
from grace_dl.kernels.arrays import Array
from grace_dl.updates.model import Model, Tensors

#: The settings by which Adam, RMSprop, Adagrad, Adafactor, Lion, Muon and their kin are known.
_OF_NORMALISING_OPTIMIZERS = {"eps", "betas"}
_STATISTICS = ("running_mean", "running_var")


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def local_part(tensor: Any) -> Any:
    """This rank's shard of a DTensor, in the same memory. Any other value as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def _values_of(parameter: torch.Tensor) -> torch.Tensor:
    """Real, and on this rank."""
    return torch.view_as_real(parameter.detach()) if parameter.is_complex() else local_part(parameter)


class ModuleHook:
    """A copy or a pickle of the module gets a function that does nothing instead, and loads without this package."""

    def __reduce__(self) -> Any:
        return partial, (logging.getLogger("grace_dl").log, logging.NOTSET)


class _LoadHook(ModuleHook):
    """Says which of a module's own tensors `load_state_dict` is about to replace."""

    def __init__(self, model: TorchModel, module: nn.Module) -> None:
        self._model, self._module = model, module

    def __call__(self, state_dict: Any, prefix: str, *_: Any) -> None:
        own: dict[str, Any] = {**self._module._parameters, **self._module._buffers}
        loaded = {key: state_dict[prefix + key] for key in own if prefix + key in state_dict}
        for key in _STATISTICS:
            # These are read at once, and load_state_dict has not written them yet.
            if own.get(key) is not None and getattr(loaded.get(key), "shape", None) == own[key].shape:
                own[key].detach().copy_(loaded[key])
        self._model.on_load([own[key] for key in loaded])


class TorchModel(Model):
    """With no `module`, it has the optimizers' parameters, and finds the modules that hold them.

    A sharded model comes with `reshard`, which frees the whole weights that FSDP has gathered.
    """

    def __init__(
        self,
        framework: Framework,
        optimizers: Sequence[Any],
        named_parameters: Iterable[tuple[str, torch.Tensor]] = (),
        module: nn.Module | None = None,
        reshard: Callable[[], None] | None = None,
    ) -> None:
        for optimizer in optimizers:
            _require_hooks(optimizer)
        self._framework, self.optimizers, self._module = framework, list(optimizers), module
        self._reshard = reshard
        self._names = {id(tensor): name for name, tensor in reversed(list(named_parameters))}
        self.normalises = all(_OF_NORMALISING_OPTIMIZERS & set(each.defaults) for each in optimizers)
        self.on_load: Callable[[list[torch.Tensor]], None] = lambda tensors: None
        self.parameters: list[torch.Tensor] = []
        #: The parameters whose values are exchanged through another tensor, and the others.
        self._viewed: list[torch.Tensor] = []
        self._plain: list[torch.Tensor] = []
        self._buffers: list[tuple[dict[str, Any], str]] = []
        self._owners: list[tuple[str, nn.Module]] = []
        #: Those of hooks on a wrapper around the model.
        self.handles: list[Any] = []
        self._load_hooks: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self._signature: Any = None
        self.tensors()

    def remove_hooks(self) -> None:
        for handle in [*self.handles, *self._load_hooks.values()]:
            handle.remove()

    def tensors(self) -> Tensors:
        if self._read_signature() != self._signature:
            self._tensors = self._find_tensors()
            self._signature = self._read_signature()
        return self._tensors

    def _read_signature(self) -> Any:
        counts = [len(group["params"]) for optimizer in self.optimizers for group in optimizer.param_groups]
        # Moving a model replaces its buffers, and leaves our views of parameters behind.
        places = [id(table.get(key)) for table, key in self._buffers]
        places += [local_part(each).data_ptr() for each in self._viewed]
        ties = len(set(map(torch.Tensor.data_ptr, self._plain)))
        return counts, [each.requires_grad for each in self.parameters], places, ties

    def drop_copies(self) -> None:
        if self._reshard:
            self._reshard()

    def _find_tensors(self) -> Tensors:
        self.drop_copies()
        own = self._module.named_parameters() if self._module is not None else ()
        named: dict[int, tuple[str, torch.Tensor]] = {id(tensor): (name, tensor) for name, tensor in own}
        for index, tensor in enumerate(each for optimizer in self.optimizers for each in parameters_of(optimizer)):
            named.setdefault(id(tensor), (self._names.get(id(tensor), f"optimizer.{index}"), tensor))
        found = Tensors({}, {}, {})
        for name, tensor in named.values():
            _require_whole(name, tensor, may_be_sharded=bool(self._reshard))
        for name, tensor in _once_each(list(named.values())):
            (found.parameters if tensor.requires_grad else found.others)[name] = _values_of(tensor)
        if self._module is not None:
            self._owners = list(self._module.named_modules())
        elif list(named) != list(map(id, self.parameters)):
            self._owners = _modules_holding(named)
        self.parameters, self._buffers, seen = [tensor for _, tensor in named.values()], [], set(named)
        self._viewed = [each for each in self.parameters if _values_of(each) is not each]
        self._plain = [each for each in self.parameters if _values_of(each) is each]
        for prefix, module in self._owners:
            if module not in self._load_hooks:
                self._load_hooks[module] = module._register_load_state_dict_pre_hook(_LoadHook(self, module))
            for key, buffer in module._buffers.items():
                is_saved = key not in module._non_persistent_buffers_set
                if buffer is not None and is_saved and id(buffer) not in seen and buffer.layout is torch.strided:
                    seen.add(id(buffer))
                    self._buffers.append((module._buffers, key))
                    is_statistic = key in _STATISTICS and buffer.is_floating_point()
                    (found.statistics if is_statistic else found.others)[f"{prefix}.{key}".lstrip(".")] = buffer
        return found

    def names_of(self, tensors: Iterable[Any]) -> list[str]:
        dense = (each for each in map(local_part, tensors) if isinstance(each, torch.Tensor) and not each.is_sparse)
        addresses = {each.data_ptr() for each in dense}
        groups = self._tensors if addresses else ()
        return [name for group in groups for name, tensor in group.items() if tensor.data_ptr() in addresses]

    def read(self, tensor: torch.Tensor, on_host: bool) -> Array:
        return self._framework.to_array(tensor) if on_host else self._framework.locate(tensor)

    def commit(self, array: Array, tensor: torch.Tensor) -> None:
        self._framework.write_back(array, tensor)


def _once_each(named: list[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
    """Two parameters in the same memory are tied too. Stepping it twice would make training diverge."""
    by_place: dict[Any, tuple[str, torch.Tensor, bool]] = {}
    for name, tensor in sorted(named, key=lambda pair: not pair[1].requires_grad):
        local = local_part(tensor)
        by_place.setdefault((local.data_ptr(), local.numel() or name), (name, local, tensor.requires_grad))
    trained = sorted(
        (local.data_ptr(), local.numel() * local.element_size(), name)
        for name, local, is_trained in by_place.values()
        if is_trained and local.is_contiguous() and local.numel()
    )
    for (start, length, name), (next_start, _, other) in zip(trained, trained[1:]):
        if next_start < start + length:
            raise SettingsError(
                f"The setting every does not support {name!r} and {other!r}, which share a part of their memory. Keep "
                "one parameter, and take the slice in forward()."
            )
    kept = {name for name, *_ in by_place.values()}
    return [pair for pair in named if pair[0] in kept]


def _modules_holding(named: dict[int, tuple[str, torch.Tensor]]) -> list[tuple[str, nn.Module]]:
    """DistributedOptimizer is given no model, and a parameter does not know its module. So this asks the collector."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    found = {}
    for module in modules:
        names = [named[id(each)][0] for each in module._parameters.values() if id(each) in named]
        if names:
            found[id(module)] = names[0] if names[0].startswith("optimizer.") else names[0].rpartition(".")[0], module
    # The smallest module around them all also has those without parameters, such as BatchNorm with affine=False.
    around = (each for each in modules if found and found.keys() <= set(map(id, each.modules())))
    for path, module in min((list(each.named_modules()) for each in around), key=len, default=[]):
        if all(each is None for each in module._parameters.values()):
            found[id(module)] = path, module
    return sorted(found.values(), key=lambda pair: pair[0])


def _require_hooks(optimizer: Any) -> None:
    kind = type(optimizer).__name__
    if not hasattr(torch.optim.Optimizer, "register_step_pre_hook"):
        raise SettingsError(
            f"The setting every needs torch 2.0 or later, and this is {torch.__version__}. Upgrade torch, or leave "
            "every out."
        )
    if kind in ("ZeroRedundancyOptimizer", "PostLocalSGDOptimizer"):
        raise SettingsError(
            f"The setting every cannot be combined with {kind}, which exchanges weights itself. Use a plain optimizer."
        )
    if not hasattr(optimizer, "_optimizer_step_pre_hooks") or "param_groups" not in vars(optimizer):
        raise SettingsError(
            f"The setting every needs a torch optimizer, and {kind} is not one. If it wraps one, pass that."
        )


def _require_whole(name: str, tensor: torch.Tensor, may_be_sharded: bool) -> None:
    if isinstance(tensor, nn.parameter.UninitializedParameter):
        raise SettingsError(f"{name!r} has no shape yet. Run one forward pass before compression is turned on.")
    if type(tensor).__name__ in ("DTensor", "FlatParameter") and not may_be_sharded:
        raise SettingsError(
            f"{name!r} is sharded. The setting every supports that only under fully_shard, through "
            "grace_dl.dist.enable with the replicas as its group."
        )
