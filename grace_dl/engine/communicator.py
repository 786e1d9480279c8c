"""The base of every grace object: its settings, state and counters, and GRACE's tensor-by-tensor flow."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any, Callable, ClassVar, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from grace_dl.engine import checkpoint, inputs
from grace_dl.engine import plain_calls as calls
from grace_dl.engine.attributes import warn_if_misplaced
from grace_dl.engine.builtin import BuiltinMemory, as_float32, checked_array, converted
from grace_dl.engine.elastic import ElasticMemory
from grace_dl.engine.exchange import gather_values
from grace_dl.engine.framework import Framework, Tensor, warn_of_copies
from grace_dl.engine.gather_state import gather_trees
from grace_dl.engine.giving_up import SharedTask
from grace_dl.engine.handover import Handover, Unread, change_unit, merge_second_residuals
from grace_dl.engine.ledger import MOST_RANKS, Ledger
from grace_dl.engine.names import SavedNames
from grace_dl.engine.pairing import Pairing
from grace_dl.engine.parts import defined_by_user, walk
from grace_dl.engine.plain import PlainSliced
from grace_dl.engine.resizing import state_for, what_is_missing
from grace_dl.engine.routes import Router
from grace_dl.engine.snapshot import Snapshot
from grace_dl.errors import GraceError, SettingsError
from grace_dl.kernels.arrays import on_host, place_of
from grace_dl.kernels.dtypes import FLOAT32
from grace_dl.methods.job import Spec, State
from grace_dl.methods.schemes.sliced import SLICE_RESIDUALS
from grace_dl.methods.settings import COMMON_KEYS, SETTINGS, read_setting
from grace_dl.transports.base import Transport


class _Deferred(NamedTuple):
    tensors: Sequence[Tensor]
    name: str


class Communicator:
    """A grace object. A subclass defines `async_send` and `wait_receive`, or `send_receive`."""

    framework: ClassVar[Framework]
    seed: int = SETTINGS["seed"].default
    timeout: float = SETTINGS["timeout"].default
    _ledger: Ledger
    _own_state: State

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A subclass need not call __init__.
        grace = super().__new__(cls)
        grace._set_up()
        return grace

    def _set_up(self) -> None:
        self._ledger, self._own_state = Ledger(), {SLICE_RESIDUALS: {}}
        self._bound: Router | None = None
        self._binding: Any = None
        self._channel: int | None = None
        self._world_size: int | None = None
        self._scaler: Any = None
        #: A checkpoint, and the rank and size for which it was applied, until a step shows the real ones.
        self._loaded: tuple[checkpoint.Tree, tuple[int, int]] | None = None

    def __init__(self, compressor: Any, memory: Any, world_size: int | None = None) -> None:
        self.framework.check_upstream()
        self.compressor, self.memory = compressor, memory
        self.world_size = world_size
        self._pair()

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute[:1] != "_":
            if attribute == "memory":
                self._warn_of_replaced_memory(value)
            elif attribute == "skip" and isinstance(value, Iterator):
                # It is read anew at every step.
                value = list(value)
            elif attribute != "compressor":
                warn_if_misplaced(self, attribute, COMMON_KEYS)
        super().__setattr__(attribute, value)

    def _warn_of_replaced_memory(self, new: Any) -> None:
        old = vars(self).get("memory")
        if not isinstance(old, BuiltinMemory) or any(part is old for _, part in walk("", new, set())):
            return
        taken_over = getattr(new, "residuals", None) or ()
        for name, kept in (item for store in old._state.values() for item in store.items()):
            if name not in taken_over and on_host(kept).any():
                warnings.warn(
                    f"The memory that was replaced holds gradient that has not been sent, such as that of {name!r}, "
                    "which is dropped. To apply it, take one step with skip='*' first.",
                    stacklevel=3,
                )
                return

    def __iter__(self) -> Iterator[Any]:
        # Stock Horovod and BytePS take their second argument for named_parameters.
        self.framework.check_upstream()
        raise TypeError(f"{type(self).__name__} is not iterable")

    @property
    def world_size(self) -> int:
        return self._world_size or self._router().transport.size

    @world_size.setter
    def world_size(self, value: int | None) -> None:
        self._world_size = read_setting("world_size", value)

    @property
    def is_off(self) -> bool:
        """Whether it stands for no compression, so that a wrapper installs nothing."""
        return False

    @property
    def is_vote(self) -> bool:
        """Whether the result is a majority's sign, which has no sum."""
        codec = self._pair().codec
        return bool(codec and codec.votes)

    @property
    def keeps_state(self) -> bool:
        """Whether it must be able to tell tensors apart by name."""
        return self._pair().keeps_state

    def bind(self, upstream: str | Transport | None, framework: str | None = None, **options: Any) -> None:
        """Chooses the transport. The patched wrappers call it; without it, the one that is running is used."""
        if framework not in (None, self.framework.name):
            raise SettingsError(
                f"This grace object is for {self.framework.name}, but was given to {framework}. "
                f"Build it from grace_dl.{framework}."
            )
        if self._bound and self._binding == (upstream, options) and not self._bound.transport.is_outdated():
            return
        transport = upstream if isinstance(upstream, Transport) else self.framework.transport(upstream, **options)
        if transport.size > MOST_RANKS:
            raise SettingsError(f"There are {transport.size} ranks, above the limit of {MOST_RANKS}.")
        self._bound, self._binding, self._channel = Router(transport, self._ledger), (upstream, options), None

    def register(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Announces the tensors that every step will send, in the same order on all ranks."""
        named = inputs.pairs_of(named_tensors)
        described = [(name, *inputs.describe(self.framework, tensor, name)) for name, tensor in named]
        shapes = {name: shape for name, shape, _ in described}
        if len(shapes) < len(described):
            ((name, _),) = Counter(name for name, _, _ in described).most_common(1)
            raise SettingsError(f"Two tensors are named {name!r}. Give each its own name.")
        self._claim_saved_state(shapes, is_whole_model=not self._has_groups())
        self._register(self._ledger.enter_all(described))

    def use_scaler(self, scaler: Any) -> None:
        """Compresses gradients divided by `scaler.get_scale()`, so that the memory stays right as the scale changes."""
        if scaler is not None and not callable(getattr(scaler, "get_scale", None)):
            raise SettingsError(f"use_scaler takes an object with get_scale(), such as a GradScaler, not {scaler!r}.")
        self._scaler = scaler

    def stats(self) -> dict[str, int]:
        """This rank's steps, the bytes of its gradients, and the bytes that it handed to the transport."""
        ledger = self._ledger
        steps = max(ledger.steps.values(), default=0)
        return {"steps": steps, "dense_bytes": ledger.dense_bytes, "sent_bytes": ledger.sent_bytes}

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's memory and counters."""
        self._require_rest("state_dict()")
        pairing = self._pair()
        return checkpoint.seal(pairing, [checkpoint.capture(pairing)])

    def gather_state_dict(self) -> dict[str, Any]:
        """Called on all ranks: every rank's state, which loads on any number of ranks."""
        self._require_rest("gather_state_dict()")
        pairing = self._begin()
        router = Router(self._router().transport, Ledger())
        steps = gather_trees(router, f"{self._prefix()}.state", checkpoint.capture(pairing))
        gathering = SharedTask("gather_state_dict()", steps, router.transport)
        return checkpoint.seal(pairing, gathering.complete(self._seconds()))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes what `state_dict` or `gather_state_dict` returned. If it raises, nothing has changed."""
        pairing, ledger = self._pair(), self._ledger
        loaded = checkpoint.unseal(pairing, state)
        model, saved = ledger.model(), SavedNames(checkpoint.shapes_in(loaded["ranks"][0]))
        loaded = checkpoint.with_new_names(loaded, saved.new_names(model))
        checkpoint.check_model(loaded, model)
        if self._bound and not self._bound.transport.is_outdated():
            ledger.rank, ledger.world = self._bound.transport.rank, self._bound.transport.size
        else:
            ledger.rank, ledger.world = loaded["ranks"][0]["rank"], loaded["world_size"]
        checkpoint.apply(pairing, state_for(loaded, ledger.rank, ledger.world))
        self._loaded = loaded, (ledger.rank, ledger.world)
        self._after_loading()

    def elastic_memory(self) -> ElasticMemory:
        """What an `hvd.elastic` state commits and rolls back. The patched Horovod calls it."""
        return ElasticMemory(self)

    def gather_objects(self, value: Any) -> list[Any]:
        """Every rank's JSON value, within `timeout`. The patched optimizers call it before their first step."""
        router = Router(self._router().transport, Ledger())
        return gather_values(router, "grace.objects", value, "the optimizer's first step", self._seconds())

    def undo_for(self, name: str) -> Callable[[], None]:
        """Call it before a tensor is sent. What it returns takes the tensor's state back there, once the step is over.

        All ranks must undo the same tensors. The DDP hook does so where DDP drops the result.
        """
        pairing = self._begin() if self._loaded else self._pair()
        worlds = self._ledger.sliced_among if pairing.fused else {*self._ledger.sliced_among, self.world_size}
        names = list({name}.union(*(PlainSliced.names(Spec(name, (), FLOAT32, 0), world) for world in worlds)))
        return Snapshot(pairing, self._router(), names).restore

    def step(self, tensor: Tensor, name: str) -> Tensor:
        """The ranks' mean as a new tensor. Waits for them, so all must call it in the same order."""
        source = inputs.on_the_host(self.framework, tensor, name)
        result = self.receive_step(*self.send_step(self.framework.to_tensor(source.copy(), tensor), name))
        array = checked_array(self.framework, result, source.shape, f"{type(self).__name__}'s exchange")
        if array.dtype != source.dtype:
            array = converted(as_float32(array), source.dtype)
        return self.framework.to_tensor(array, tensor)

    def step_all(self, named_tensors: Iterable[tuple[str, Tensor]]) -> list[Tensor]:
        """`step` for many tensors at once."""
        named = inputs.pairs_of(named_tensors)
        for name, tensor in named:
            source = inputs.locate(self.framework, tensor, name)
            self._ledger.check(name, source.shape, source.dtype)
        return [Communicator.step(self, tensor, name) for name, tensor in named]

    def send_step(self, tensor: Tensor, name: str) -> tuple[Any, Any]:
        """Starts a gradient's exchange. Leave the gradient alone until `receive_step`."""
        source = inputs.locate(self.framework, tensor, name)
        pairing, ledger = self._begin(), self._ledger
        if place_of(source) is not None:
            warn_of_copies("A communicator with methods of your own is served from the CPU")
            source = self.framework.to_array(tensor)
        self._check_job(pairing)
        if getattr(pairing.feedback, "gradient_clipping", False):
            raise SettingsError(f"{type(self).__name__} cannot do DgcMemory's gradient_clipping. Use Allgather.")
        if name not in ledger.met:
            self._claim_saved_state({name: source.shape})
        spec = ledger.enter(name, source.shape, source.dtype)
        handover = Handover.if_needed(pairing, [spec], Unread(frozenset(), frozenset([name])))
        remembered = pairing.remember([name])
        values = calls.working_copy(handover.with_unsent(spec, source, ledger.scale) if handover else source)
        values /= ledger.scale
        finite = np.isfinite(values).all()
        try:
            compressed = calls.compress_with_memory(pairing, values, name, tensor)
            handles = self.async_send(compressed.tensors, name)
        except BaseException:
            pairing.restore([name], remembered)
            raise
        if handover:
            handover.forget_what_was_sent()
        if not finite:
            pairing.forget([name])
        ledger.sent_bytes += sum(array.nbytes for array in calls.arrays_of(pairing, compressed))
        ledger.dense_bytes += source.nbytes
        ledger.steps[name] += 1
        return handles, compressed.ctx

    def receive_step(self, handles: Any, ctx: Any) -> Tensor:
        """The ranks' mean. It may have been written into the gradient."""
        result = self.wait_receive(handles, ctx)
        return result if self._ledger.scale == 1 else result * self._ledger.scale

    def async_send(self, tensors: Sequence[Tensor], name: str) -> Any:
        """Starts sending a payload, and returns what `wait_receive` needs."""
        return _Deferred(tensors, name)

    def wait_receive(self, handles: Any, ctx: Any) -> Tensor:
        """The decompressed and aggregated result."""
        if not (isinstance(handles, _Deferred) and defined_by_user(self, Communicator, ["send_receive"])):
            raise GraceError(f"{type(self).__name__} must define async_send and wait_receive, or send_receive.")
        return self._send_receive(handles.tensors, handles.name, ctx)

    def send_receive(self, tensors: Sequence[Tensor], name: str, ctx: Any) -> Tensor:
        """Exchanges a payload, and returns the decompressed and aggregated result."""
        return self.wait_receive(self.async_send(tensors, name), ctx)

    def _send_receive(self, tensors: Sequence[Tensor], name: str, ctx: Any) -> Tensor:
        """A front end whose `send_receive` has another signature adapts it here."""
        return self.send_receive(tensors, name, ctx)

    def _pair(self) -> Pairing:
        pairing = Pairing(self.framework, self.compressor, self.memory, self._ledger, self._own_state)
        unit = pairing.unit
        if unit and unit != self.memory._unit:
            change_unit(pairing, unit / (self.memory._unit or unit), self._bound)
            self.memory._unit = unit
        return pairing

    def _claim_saved_state(self, shapes: dict[str, tuple[int, ...]], is_whole_model: bool = False) -> None:
        """Tensors that are new to this object take over what a checkpoint has under their names with other wrappers."""
        ledger = self._ledger
        new = {name: shape for name, shape in shapes.items() if name not in ledger.met} if ledger.unclaimed else {}
        new_names = {old: name for old, name in ledger.unclaimed.new_names(new).items() if old not in ledger.met}
        if self._loaded:
            loaded = checkpoint.with_new_names(self._loaded[0], new_names)
            if is_whole_model:
                checkpoint.check_model(loaded, shapes)
            self._loaded = loaded, self._loaded[1]
        old_names = {name: old for old, name in new_names.items()}
        ledger.unclaimed.remove({old_names.get(name, name): shape for name, shape in new.items()})
        if new_names:
            checkpoint.rename(self._pair(), new_names)

    def _router(self) -> Router:
        if not self._bound:
            self.bind(None)
        elif self._bound.transport.is_outdated() and not isinstance(self._binding[0], Transport):
            self.bind(self._binding[0], **self._binding[1])
        assert self._bound
        return self._bound

    def _prefix(self) -> str:
        """What the names of its collectives start with, apart from those of registered tensors."""
        transport = self._router().transport
        if self._channel is None:
            self._channel = transport.new_channel()
        return f"grace{self._channel}"

    def _seconds(self) -> float:
        return read_setting("timeout", self.timeout)

    def _begin(self) -> Pairing:
        """Reads all that may have changed since the last step."""
        transport, ledger, pairing = self._router().transport, self._ledger, self._pair()
        if (ledger.rank, ledger.world) != (transport.rank, transport.size) and pairing.fused and not self._loaded:
            # The slices are now other ranks'.
            merge_second_residuals(pairing, list(ledger.shapes))
        ledger.rank, ledger.world, ledger.seed = transport.rank, transport.size, read_setting("seed", self.seed)
        ledger.draws.clear()
        ledger.limits.clear()
        # A scale that overflows have driven to zero has nothing left to undo.
        ledger.scale = (float(self._scaler.get_scale()) or 1.0) if self._scaler else 1.0
        if self._loaded:
            (loaded, applied_for), self._loaded = self._loaded, None
            if applied_for != (ledger.rank, ledger.world):
                checkpoint.apply(pairing, state_for(loaded, ledger.rank, ledger.world))
            missing = what_is_missing(loaded, ledger.rank, ledger.world)
            if missing and pairing.keeps_state:
                warnings.warn(missing, stacklevel=2)
        return pairing

    def _check_job(self, pairing: Pairing) -> None:
        world, of_powersgd = self._ledger.world, getattr(pairing.codec, "world_size", 1)
        for given in (self._world_size, getattr(pairing.feedback, "world_size", None), of_powersgd > 1 and of_powersgd):
            if given and given != world:
                raise SettingsError(f"world_size={given} was given, but there are {world} ranks. Leave it out.")

    def _register(self, specs: list[Any]) -> None:
        """Only the built-in communicators use the news."""

    def _has_groups(self) -> bool:
        return False

    def _require_rest(self, call: str) -> None:
        """Raises if the state is not that between two steps."""

    def _after_loading(self) -> None:
        """Called when a checkpoint has replaced the state."""

    def _after_sync(self) -> None:
        """Called when an elastic state has given all ranks the same counters."""
