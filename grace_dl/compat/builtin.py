"""The built-in methods as GRACE's classes. The engine reads their settings; users' parts call their methods."""

from __future__ import annotations

import dataclasses
from functools import lru_cache
from typing import Any, ClassVar, Collection, Iterator, MutableMapping, NamedTuple, Sequence

import numpy as np

from grace_dl.compat.attributes import warn_if_misplaced
from grace_dl.compat.parts import Compressor, Memory, Part
from grace_dl.errors import GraceError, SettingsError
from grace_dl.framework import Framework, Tensor
from grace_dl.kernels.arrays import on_host
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import FLOATS, name_of
from grace_dl.kernels.host import HOST, as_float32, converted
from grace_dl.methods.base import Batch, Codec
from grace_dl.methods.casts import Dense, dense_codec
from grace_dl.methods.catalogue import check_memory
from grace_dl.methods.job import Job, Spec
from grace_dl.methods.memories import DgcFeedback, Feedback, PowerSGDFeedback
from grace_dl.methods.powersgd import PowerSGD
from grace_dl.methods.schemes.gathered import compensated
from grace_dl.methods.settings import KEY_OF_ARGUMENT, keys_of, read_setting
from grace_dl.methods.table import StateTable
from grace_dl.state.ledger import Ledger

_ONLY = slice(0, 1)
_PLAIN_TYPES = frozenset([bool, int, float, str, type(None)])
#: By compressor and memory, the attribute of each that holds the same setting.
_SHARED = {("powersgd", "powersgd"): ("rank", "compress_rank"), ("efsignsgd", "efsignsgd"): ("lr", "lr")}


class KeptTensors(MutableMapping[str, Any]):
    """One kind of a built-in part's state, as the dict of tensors that GRACE's classes have."""

    def __init__(self, framework: Framework, arrays: StateTable) -> None:
        self._framework, self._arrays = framework, arrays

    def __getitem__(self, name: str) -> Tensor:
        return self._framework.to_tensor(self._arrays.lend(name))

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        if not self._framework.is_tensor(tensor):
            raise GraceError(
                f"The state of a built-in compressor or memory holds tensors, not {type(tensor).__name__}. Keep other "
                "values in a dict of your own."
            )
        self._arrays[name] = as_float32(self._framework.to_array(tensor))

    def __delitem__(self, name: str) -> None:
        del self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def kept_tensors(kind: str) -> property:
    def read(part: Builtin) -> KeptTensors:
        return KeptTensors(part.framework, part._state[kind])

    def replace(part: Builtin, tensors: Any) -> None:
        tensors = dict(tensors)
        part._state[kind].clear()
        read(part).update(tensors)

    return property(read, replace)


def _is_stock(part: Part) -> bool:
    return type(part).__module__.startswith("grace_dl.")


@lru_cache(maxsize=None)
def _settings_of(method: Any, given_to_subclass: tuple[str, ...] | None) -> list[str]:
    fields = dataclasses.fields(method)
    always = [each.name for each in fields if given_to_subclass is None or "only_if_given" not in each.metadata]
    return list(dict.fromkeys([*always, *(given_to_subclass or ())]))


@lru_cache(maxsize=256, typed=True)
def _made_once(method: Any, **settings: Any) -> Any:
    """Checking the same settings at every step would be a tenth of a small model's exchange."""
    return method(**settings)


class Builtin(Part):
    """Its settings are plain attributes, so that scripts can change them between steps."""

    #: The dataclass, a Codec or a Feedback, that does the work. None if that changes, as under `auto`.
    _method: ClassVar[Any] = None
    _catalogue_name: ClassVar[str]
    _kinds_of_state: ClassVar[tuple[str, ...]]
    _state: dict[str, StateTable]
    _ledger: Ledger
    #: The settings that the script has assigned since `read_pair` last looked, or None before it has.
    _assigned: set[str] | None = None
    #: The settings that its constructor was given.
    _given: Collection[str] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A subclass need not call __init__.
        part = super().__new__(cls)
        part._state = {kind: StateTable() for kind in cls._kinds_of_state}
        part._ledger = Ledger()
        return part

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        method = self._method(*args, **kwargs)
        self._given = [name for name in keys_of(method) if getattr(method, name) is not None]
        for name in self._settings():
            setattr(self, name, getattr(method, name))

    def _settings(self) -> Sequence[str]:
        return _settings_of(self._method, None if _is_stock(self) else tuple(self._given))

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute[:1] != "_":
            settings = list(keys_of(self._method)) if self._method else []
            key = KEY_OF_ARGUMENT.get(attribute, attribute)
            same = [setting for setting in settings if KEY_OF_ARGUMENT.get(setting, setting) == key]
            if same == [attribute] or (same and _is_stock(self)):
                (attribute,) = same
                if self._assigned is not None:
                    self._assigned = {*self._assigned, attribute}
            else:
                warn_if_misplaced(self, attribute, settings)
        object.__setattr__(self, attribute, value)

    def _configured(self) -> Any:
        given = {name: getattr(self, name) for name in self._settings() if hasattr(self, name)}
        is_plain = _PLAIN_TYPES.issuperset(map(type, given.values()))
        return _made_once(self._method, **given) if is_plain else self._method(**given)

    def _job(self, tensor: Tensor, name: str, device: Device = HOST) -> Job:
        """For one tensor, on a copy of its state."""
        framework, ledger = self.framework, self._ledger
        array = framework.to_array(tensor) if device is HOST else framework.locate(tensor)
        if array.dtype not in FLOATS:
            raise GraceError(
                f"{type(self).__name__} takes floats, but {name!r} holds {name_of(array.dtype)}. Convert it first."
            )
        spec = Spec(name, array.shape, array.dtype, ledger.numbers.setdefault(name, len(ledger.numbers)), device)
        state = {
            kind: {name: framework.working_copy(kept[name], device)} if name in kept else {}
            for kind, kept in self._state.items()
        }
        steps = [ledger.steps.get(name, 0)]
        return Job([spec], [_ONLY], [device.adopt(array)], [], state, steps, seed=ledger.seed, rank=ledger.rank)

    def _commit(self, job: Job) -> None:
        for kind, kept in job.state.items():
            self._state[kind].update(kept)


class Context(NamedTuple):
    codec: Codec
    job: Job
    draw: int


class BuiltinCompressor(Builtin, Compressor):
    #: What its memory decides for it: settings, and what `aggregate` multiplies by.
    _from_memory: dict[str, Any] = {}
    _gain = 1.0

    def _configured(self) -> Codec:
        codec = super()._configured()
        return dataclasses.replace(codec, **self._from_memory) if self._from_memory else codec

    def compress(self, tensor: Tensor, name: str) -> tuple[Sequence[Tensor], Any]:
        job, codec = self._job(tensor, name), self._configured()
        (spec,) = job.specs
        if type(codec) is Dense or not codec.compresses(spec):
            codec = dense_codec(spec.dtype)
        lengths = codec.lengths(spec.shape, spec.size)
        fields = [np.zeros(length, dtype) for length, dtype in zip(lengths, codec.field_types)]
        draw = self._ledger.draws.get(name, 0)
        self._ledger.draws[name] = draw + 1
        batch = compensated(codec, Feedback(), job, _ONLY, [np.zeros(1, np.float32)])._replace(part=draw)
        used = codec.encode(batch, [[field] for field in fields])
        if used:
            fields = [field[:length].copy() for field, length in zip(fields, used[0])]
        if isinstance(codec, Dense):
            fields = [fields[0].reshape(spec.shape)]
        self._commit(job)
        context = Context(codec, dataclasses.replace(job, sources=[], state={}), draw)
        return [self.framework.to_tensor(field, tensor) for field in fields], context

    def decompress(self, tensors: Sequence[Tensor], ctx: Any) -> Tensor:
        if not isinstance(ctx, Context):
            raise GraceError(f"{type(self).__name__}.decompress needs the ctx that the built-in compress returned.")
        codec, job, draw = ctx
        (spec,) = job.specs
        fields = [_as_field(self.framework.to_array(each), dtype) for each, dtype in zip(tensors, codec.field_types)]
        lengths, allowed = tuple(map(len, fields)), codec.lengths(spec.shape, spec.size)
        if len(tensors) != len(allowed) or not (codec.checks_lengths or lengths == allowed):
            raise GraceError(
                f"{type(self).__name__}.decompress needs tensors of the lengths {allowed} for {spec.name!r}, as its "
                f"compress returned them, but got {len(tensors)} of the lengths {lengths}."
            )
        values = np.empty(spec.shape, np.float32)
        codec.decode([[field] for field in fields], Batch(job, _ONLY, [values.ravel()], part=draw), 1.0, False)
        return self.framework.to_tensor(converted(values, spec.dtype), tensors[0])

    def aggregate(self, tensors: Sequence[Tensor]) -> Tensor:
        total = super().aggregate(tensors)
        if not (self._method and self._method.votes):
            return total if self._gain == 1 else total * self._gain
        array = self.framework.to_array(total)
        signs = np.where(as_float32(array) < 0, np.float32(-1), np.float32(1))
        return self.framework.to_tensor(converted(signs, array.dtype), total)


def _as_field(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype != dtype:
        array = converted(as_float32(array), dtype) if dtype in FLOATS else array.astype(dtype)
    return array.ravel()


class BuiltinMemory(Builtin, Memory):
    #: The `lr` by which the residuals are multiplied, as of the last look at them.
    _unit: float | None = None

    def compensate(self, tensor: Tensor, name: str) -> Tensor:
        feedback = self._configured()
        if not feedback.keeps:
            return tensor
        job = self._job(tensor, name, self._ledger.device)
        job.limits = [self._ledger.limits[name]] if name in self._ledger.limits else []
        (values,) = feedback.compensate(Batch(job, _ONLY, job.read(_ONLY), [job.device.empty((1,), np.float32)]))
        if isinstance(feedback, DgcFeedback):
            self._commit(job)
            values = self.framework.working_copy(values, job.device)
        return self.framework.to_tensor(values.reshape(job.specs[0].shape), tensor)

    def update(
        self, tensor: Tensor, name: str, compressor: Compressor, tensor_compressed: Sequence[Tensor], ctx: Any
    ) -> None:
        if not self._state:
            return
        framework, device, source = self.framework, self._ledger.device, f"{type(compressor).__name__}.decompress"
        shape, decoded = tuple(map(int, tensor.shape)), compressor.decompress(tensor_compressed, ctx)
        sent = framework.operand(framework.copy_of_result(decoded, shape, source, device, keeps_float64=False))
        if self._method is DgcFeedback:
            for kept in self._state.values():
                if name in kept:
                    kept[name] = framework.working_copy(kept[name], device)
                    framework.operand(kept[name])[sent.reshape(kept[name].shape) != 0] = 0
        else:
            residual = framework.copy_of_result(tensor, shape, "compensate", device, keeps_float64=False)
            values = framework.operand(residual)
            values -= sent
            self._state["residuals"][name] = residual


def label(part: Any) -> str:
    """What messages and checkpoints call a part."""
    return part._catalogue_name if isinstance(part, Builtin) and _is_stock(part) else type(part).__name__


def attach(part: Builtin, ledger: Ledger) -> dict[str, StateTable]:
    """Has a part count its steps with a grace object, and returns its tables."""
    vars(part)["_ledger"] = ledger
    return part._state


def read_pair(compressor: Any, memory: Any) -> tuple[Codec | None, Feedback | None]:
    """The settings of those two parts that are built in, after each has taken what the other decides for it."""
    if isinstance(compressor, BuiltinCompressor) and isinstance(memory, BuiltinMemory):
        _share_settings(compressor, memory)
    feedback = memory._configured() if isinstance(memory, BuiltinMemory) else None
    if not isinstance(compressor, BuiltinCompressor):
        return None, feedback
    vars(compressor).update(_from_memory={}, _gain=feedback.gain if feedback else 1.0)
    codec = compressor._configured()
    if feedback:
        check_memory(codec, feedback)
    if not isinstance(codec, PowerSGD):
        return codec, feedback
    rank = feedback.compress_rank if isinstance(feedback, PowerSGDFeedback) else 1
    if 1 not in (rank, codec.rank) and rank != codec.rank:
        raise SettingsError(f"powersgd has rank={codec.rank} but its memory has compress_rank={rank}. Set one only.")
    warm = codec.use_memory or feedback is None or bool(feedback.keeps)
    compressor._from_memory = {"rank": max(rank, codec.rank), "use_memory": warm}
    return _made_once(PowerSGD, **{**vars(codec), **compressor._from_memory}), feedback


def swap_unit(memory: BuiltinMemory, unit: float) -> float:
    """Notes the unit of efsignsgd's residuals, and returns the factor that takes them there from the last one."""
    before, vars(memory)["_unit"] = memory._unit or unit, unit
    return unit / before


def first_unsent(memory: Any, taken_over: Collection[str]) -> str | None:
    """A tensor of which a built-in memory holds something."""
    entries = (
        [item for table in memory._state.values() for item in table.items()] if isinstance(memory, Builtin) else []
    )
    return next((name for name, kept in entries if name not in taken_over and on_host(kept).any()), None)


def _share_settings(compressor: Builtin, memory: Builtin) -> None:
    """A setting that both parts have is one setting: assigning it on either changes it on both."""
    attributes = _SHARED.get((compressor._catalogue_name, memory._catalogue_name))
    if attributes:
        places = list(zip((compressor, memory), attributes))
        values = {read_setting(name, getattr(part, name)) for part, name in places if name in (part._assigned or ())}
        if len(values) > 1:
            raise SettingsError(
                f"The compressor has {attributes[0]}={getattr(compressor, attributes[0])}, but its memory has "
                f"{attributes[1]}={getattr(memory, attributes[1])}. Set one only, or both alike."
            )
        for part, name in places:
            vars(part)["_assigned"] = set()
            if values:
                vars(part)[name] = min(values)
