"""The built-in methods as GRACE's classes. The engine reads their settings; users' parts call their methods."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, Collection, Iterator, MutableMapping, NamedTuple, Sequence

import numpy as np

from grace_dl.engine.attributes import warn_if_misplaced
from grace_dl.engine.framework import Framework, Tensor
from grace_dl.engine.ledger import Ledger
from grace_dl.engine.parts import Compressor, Memory, Part
from grace_dl.errors import GraceError
from grace_dl.kernels.arrays import on_host
from grace_dl.kernels.dtypes import FLOAT32, FLOATS, name_of
from grace_dl.kernels.host import load_floats, store_floats
from grace_dl.methods.base import Batch, Codec
from grace_dl.methods.casts import Dense, dense_codec
from grace_dl.methods.job import Job, Spec, State
from grace_dl.methods.kept import Kept
from grace_dl.methods.memories import DgcFeedback, Feedback
from grace_dl.methods.schemes.gathered import compensated
from grace_dl.methods.settings import KEY_OF_ARGUMENT, keys_of


def as_float32(array: np.ndarray) -> np.ndarray:
    """A contiguous copy."""
    copy = np.empty(array.shape, np.float32)
    load_floats(array, copy.ravel())
    return copy


def converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Contiguous float32 values in another float type."""
    if dtype == FLOAT32:
        return values
    result = np.empty(values.shape, dtype)
    store_floats(values.ravel(), result)
    return result


class KeptTensors(MutableMapping[str, Any]):
    """One kind of a built-in part's state, as the dict of tensors that GRACE's classes have."""

    def __init__(self, framework: Framework, arrays: dict[str, np.ndarray]) -> None:
        self._framework, self._arrays = framework, arrays

    def __getitem__(self, name: str) -> Tensor:
        return self._framework.to_tensor(self._arrays[name])

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        if not self._framework.is_tensor(tensor):
            raise GraceError(f"A built-in part's state holds tensors, not {type(tensor).__name__}. Use another dict.")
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


class Builtin(Part):
    """Its settings are plain attributes, so that scripts can change them between steps."""

    #: The dataclass, a Codec or a Feedback, that does the work.
    _method: ClassVar[Any]
    _state: State
    _ledger: Ledger
    #: The settings that the script has assigned since the last pairing, or None before the first.
    _assigned: set[str] | None = None
    #: The settings that its constructor was given.
    _given: Collection[str] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A subclass need not call __init__.
        part = super().__new__(cls)
        part._state = {kind: Kept() for kind in cls._method.keeps}
        part._ledger = Ledger()
        return part

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        method = self._method(*args, **kwargs)
        self._given = [name for name in keys_of(method) if getattr(method, name) is not None]
        for name in self._settings():
            setattr(self, name, getattr(method, name))

    def _settings(self) -> list[str]:
        is_stock, fields = type(self).__module__.startswith("grace_dl."), dataclasses.fields(self._method)
        return [
            each.name for each in fields if is_stock or each.name in self._given or "only_if_given" not in each.metadata
        ]

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute[:1] != "_":
            settings = list(keys_of(self._method)) if dataclasses.is_dataclass(self._method) else []
            key = KEY_OF_ARGUMENT.get(attribute, attribute)
            same = [setting for setting in settings if KEY_OF_ARGUMENT.get(setting, setting) == key]
            if same == [attribute] or (same and type(self).__module__.startswith("grace_dl.")):
                (attribute,) = same
                if self._assigned is not None:
                    self._assigned = {*self._assigned, attribute}
            else:
                warn_if_misplaced(self, attribute, settings)
        object.__setattr__(self, attribute, value)

    def _configured(self) -> Any:
        return self._method(**{name: getattr(self, name) for name in self._settings() if hasattr(self, name)})

    def _job(self, tensor: Tensor, name: str) -> Job:
        """For one tensor, on a copy of its state."""
        array, ledger = self.framework.to_array(tensor), self._ledger
        if array.dtype not in FLOATS:
            raise GraceError(f"{type(self).__name__} takes floats, but {name!r} holds {name_of(array.dtype)}.")
        spec = Spec(name, array.shape, array.dtype, ledger.places.setdefault(name, len(ledger.places)))
        state = {kind: {name: on_host(kept[name]).copy()} if name in kept else {} for kind, kept in self._state.items()}
        return Job([spec], [_ONLY], [array], [], state, [ledger.steps.get(name, 0)], ledger.seed, ledger.rank)

    def _commit(self, job: Job) -> None:
        for kind, kept in job.state.items():
            self._state[kind].update(kept)


_ONLY = slice(0, 1)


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
        if not self._method.votes:
            return total if self._gain == 1 else total * self._gain
        array = self.framework.to_array(total)
        signs = np.where(as_float32(array) < 0, np.float32(-1), np.float32(1))
        return self.framework.to_tensor(converted(signs, array.dtype), total)


def _as_field(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype != dtype:
        array = converted(as_float32(array), dtype) if dtype in FLOATS else array.astype(dtype)
    return array.ravel()


class BuiltinMemory(Builtin, Memory):
    #: The pairing's `unit` when it last looked at the residuals.
    _unit: float | None = None

    def compensate(self, tensor: Tensor, name: str) -> Tensor:
        feedback = self._configured()
        if not feedback.keeps:
            return tensor
        job = self._job(tensor, name)
        job.limits = [self._ledger.limits[name]] if name in self._ledger.limits else []
        (values,) = feedback.compensate(Batch(job, _ONLY, job.read(_ONLY), [np.zeros(1, np.float32)]))
        if isinstance(feedback, DgcFeedback):
            self._commit(job)
            values = values.copy()
        return self.framework.to_tensor(values.reshape(job.specs[0].shape), tensor)

    def update(
        self, tensor: Tensor, name: str, compressor: Compressor, tensor_compressed: Sequence[Tensor], ctx: Any
    ) -> None:
        if not self._state:
            return
        whole = as_float32(self.framework.to_array(tensor))
        sent = as_float32(decompressed(self.framework, compressor, tensor_compressed, ctx, whole.shape))
        if self._method is DgcFeedback:
            for kept in self._state.values():
                if name in kept:
                    kept[name] = np.where(sent == 0, on_host(kept[name]), np.float32(0))
        else:
            whole -= sent
            self._state["residuals"][name] = whole


def checked_array(framework: Framework, value: Any, shape: tuple[int, ...], source: str) -> np.ndarray:
    """What a user's method returned for a tensor of this shape. A flat tensor of the same size will do."""
    if not framework.is_tensor(value):
        raise GraceError(f"{source} must return a {framework.name} tensor, but returned {type(value).__name__}.")
    array = framework.to_array(value)
    if array.shape not in (shape, (Spec("", shape, FLOAT32, 0).size,)):
        raise GraceError(f"{source} must return a tensor of shape {shape}, but returned one of shape {array.shape}.")
    return array.reshape(shape)


def decompressed(framework: Framework, compressor: Any, payload: Any, ctx: Any, shape: tuple[int, ...]) -> np.ndarray:
    return checked_array(
        framework, compressor.decompress(payload, ctx), shape, f"{type(compressor).__name__}.decompress"
    )
