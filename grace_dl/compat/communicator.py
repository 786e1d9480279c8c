"""The base of every grace object: its public calls, and GRACE's tensor-by-tensor flow for a user's communicator.

The examples assume `import torch`, `from grace_dl.dist import grace_from_params`, and a process group of one rank.
"""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    ClassVar,
    ContextManager,
    Iterable,
    Iterator,
    Mapping,
    NamedTuple,
    Sequence,
    Tuple,
    TypeVar,
    Union,
)

from grace_dl.compat import users_calls as calls
from grace_dl.compat.attributes import warn_if_misplaced
from grace_dl.compat.builtin import first_unsent
from grace_dl.compat.pairing import read_parts
from grace_dl.compat.parts import defined_by_user, walk
from grace_dl.engine import inputs
from grace_dl.engine.agreement import gather_values
from grace_dl.engine.elastic import ElasticMemory
from grace_dl.engine.gather_state import gather_trees
from grace_dl.engine.plan import Plan
from grace_dl.engine.report import Report, report_of
from grace_dl.engine.session import Session
from grace_dl.errors import GraceError, SettingsError
from grace_dl.framework import Framework, Tensor, warn_of_copies
from grace_dl.kernels.arrays import place_of
from grace_dl.kernels.host import HOST, as_float32, converted
from grace_dl.methods.settings import COMMON_KEYS, SETTINGS, read_setting
from grace_dl.state import checkpoint, loading
from grace_dl.state.store import StateStore
from grace_dl.state.unsent import Handover, Unread
from grace_dl.transports.base import Transport

if TYPE_CHECKING:
    from torch.distributed.checkpoint.stateful import Stateful

NamedTensors = Union[Iterable[Tuple[str, Tensor]], Mapping[str, Tensor]]
_Self = TypeVar("_Self", bound="Communicator")


class _Deferred(NamedTuple):
    tensors: Sequence[Tensor]
    name: str


class Communicator:
    """The base class of grace objects, which compress each rank's gradients and return the mean over all ranks.

    `enable`, `register_hook` and `grace_from_params` build a grace object for you. Subclass this only to send payloads
    in a way of your own, by defining either `async_send` and `wait_receive`, or `send_receive`.

    Gradients may be views, even overlapping ones. A tensor that cannot be exchanged, such as None, a CSR tensor or
    float8, raises a `GraceError` with its name before anything is sent. Under `torch.compile`, the graph breaks at this
    object's calls.

    Args:
        compressor: An object with `compress` and `decompress`.
        memory: The error feedback: an object with `compensate` and `update`.
        world_size: Optional. If given, it is checked against the real number of ranks.

    Attributes:
        compressor: The compressor. Its settings are attributes, which you can change between steps on all ranks.
        memory: The error feedback, which holds this rank's residuals.

    Raises:
        SettingsError: The compressor and memory do not work together, or Horovod or BytePS is not patched.

    Examples:
        >>> from grace_dl.dist import Communicator
        >>> class Alone(Communicator):
        ...     def send_receive(self, tensors, name, ctx):
        ...         return self.compressor.decompress(tensors, ctx)
        >>> parts = grace_from_params("topk:0.5")
        >>> Alone(parts.compressor, parts.memory).step(torch.tensor([1.0, -3.0]), "weight")
        tensor([ 0., -3.])
    """

    framework: ClassVar[Framework]
    #: Whether it exchanges the optimizer's updates instead of gradients, as a spec with `every` does.
    exchanges_updates: ClassVar[bool] = False
    compressor: Any
    memory: Any
    seed: int = SETTINGS["seed"].default
    timeout: float = SETTINGS["timeout"].default
    #: Not `_session`, which a subclass for TensorFlow may well have.
    _grace_session: Session
    _world_size: int | None = None
    _scaler: Any = None

    def __new__(cls: type[_Self], *args: Any, **kwargs: Any) -> _Self:
        # A subclass need not call __init__.
        grace = super().__new__(cls)
        grace._grace_session = Session(cls.framework)
        return grace

    def __init__(self, compressor: Any, memory: Any, world_size: int | None = None) -> None:
        self.framework.check_upstream()
        self.compressor, self.memory = compressor, memory
        self.world_size = world_size
        self._read_store()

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
        is_kept = old is None or any(part is old for _, part in walk("", new, set()))
        name = None if is_kept else first_unsent(old, getattr(new, "residuals", None) or ())
        if name is not None:
            warnings.warn(
                "The memory that was replaced holds gradient that has not been sent (its residuals), such as that of "
                f"{name!r}, which is dropped. To apply it, take one step with skip='*' before you replace the memory.",
                stacklevel=3,
            )

    def __iter__(self) -> Iterator[Any]:
        # Stock Horovod and BytePS take their second argument for named_parameters.
        self.framework.check_upstream()
        raise TypeError(f"{type(self).__name__} is not iterable")

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._world_size or self._grace_session.channel.transport.size

    @world_size.setter
    def world_size(self, value: int | None) -> None:
        self._world_size = read_setting("world_size", value)

    @property
    def is_off(self) -> bool:
        """Whether compression is off. If so, `step` returns the plain mean, and the state is empty."""
        return False

    @property
    def is_vote(self) -> bool:
        """Whether the result is a majority vote on signs, as with signSGD, and so cannot be scaled into a sum."""
        return any(each.method.codec and each.method.codec.votes for each in self._read_store().all())

    @property
    def keeps_state(self) -> bool:
        """Whether it keeps state for each tensor, such as a residual, and so needs a lasting name for each."""
        store = self._read_store()
        return store.method.keeps_state or bool(store.layers)

    def bind(self, upstream: str | Transport | None, framework: str | None = None, **options: Any) -> None:
        """Chooses the library and the ranks that this object communicates with.

        You rarely need it: `enable`, `register_hook` and `DistributedOptimizer` call it. Without it, the object uses
        the library that your script has initialised.

        Args:
            upstream: "horovod" or "byteps". None means `torch.distributed` for an object from `grace_dl.dist`, and
                otherwise whichever of the two is running.
            framework: Optional: "torch", "tensorflow" or "mxnet". It must be the framework that this object is for.
            options: Options of that library, such as `process_set` or `process_group`.

        Raises:
            SettingsError: The object is for another framework, or the library has not been initialised.

        Examples:
            >>> grace_from_params("fp16").bind(None, process_group=torch.distributed.new_group([0]))
        """
        if framework not in (None, self.framework.name):
            raise SettingsError(
                f"This grace object is for {self.framework.name}, but was given to {framework}. "
                f"Build it from grace_dl.{framework}."
            )
        self._grace_session.bind(upstream, **options)

    def register(self, named_tensors: NamedTensors) -> None:
        """Declares the tensors that every step will send, so that they can share buckets and be sent in any order.

        Args:
            named_tensors: `(name, tensor)` pairs or a dict, in the same order on all ranks. Each tensor has the shape
                of its gradient, so `model.named_parameters()` works.

        Raises:
            GraceError: A name is given twice, a tensor cannot be exchanged, or a step is under way. Nothing changes.

        Examples:
            >>> grace_from_params("topk:0.5").register(torch.nn.Linear(4, 2).named_parameters())
        """
        self._grace_session.register(inputs.pairs_of(named_tensors), self._read_store)

    def use_scaler(self, scaler: Any) -> None:
        """Tells this object about loss scaling, so that the residuals stay correct when the scale changes.

        Gradients are then divided by the loss scale before they are compressed. The results are scaled as before.

        Args:
            scaler: An object with `get_scale()`, such as a `GradScaler`. None turns this off.

        Raises:
            SettingsError: `scaler` has no `get_scale()`.

        Examples:
            >>> grace_from_params("topk:0.5").use_scaler(torch.amp.GradScaler("cpu"))
        """
        if scaler is not None and not callable(getattr(scaler, "get_scale", None)):
            raise SettingsError(f"use_scaler takes an object with get_scale(), such as a GradScaler, not {scaler!r}.")
        self._scaler = scaler

    def stats(self) -> dict[str, int]:
        """Returns this rank's totals so far. It does not communicate.

        With `every`, `steps` and `dense_bytes` grow at each optimizer step, and the first broadcast of the weights is
        not counted.

        Returns:
            A dict with the number of `steps`, the `dense_bytes` of the uncompressed gradients, and the `sent_bytes`
            that were handed to the communication library, including headers and padding.

        Examples:
            >>> grace = grace_from_params("topk:0.01")
            >>> mean = grace.step(torch.ones(1000), "weight")
            >>> grace.stats()
            {'steps': 1, 'dense_bytes': 4000, 'sent_bytes': 100}
        """
        return self._grace_session.ledger.stats()

    def report(self) -> Report:
        """Shows how much each tensor is compressed, and with what error. One rank may call it alone.

        The error is measured only on request, so call this once, take a step, and call it again. Until then the error
        is None. For gradients on Horovod and BytePS, the list is empty before the first backward pass.

        Returns:
            A list that prints as a table. It has a dict for each tensor, with its `name`, its `method`, the
            `dense_bytes` and `sent_bytes` of one exchange, and the `error` on this rank, which is `norm(input -
            decompressed) / norm(input)`.

        Examples:
            >>> grace = grace_from_params("topk:0.5")
            >>> asked = grace.report()
            >>> mean = grace.step(torch.tensor([3.0, -4.0]), "weight")
            >>> grace.report()
            | tensor | method   | dense bytes | sent bytes | times less | error |
            | ------ | -------- | ----------- | ---------- | ---------- | ----- |
            | weight | topk:0.5 | 8           | 12         | 0.7        | 0.6   |
            | all    |          | 8           | 12         | 0.7        |       |
        """
        session = self._grace_session
        return report_of(session.ledger, session.specs(), self._plans(), self._read_store().method)

    def stateful(self) -> Stateful:
        """Returns an object through which `torch.distributed.checkpoint` saves and loads the compression state.

        Put it in the outermost dict, under the same key on all ranks. The checkpoint loads on any number of ranks.

        Raises:
            SettingsError: This grace object is not from `grace_dl.dist`.

        Examples:
            >>> import tempfile, torch.distributed.checkpoint as dcp
            >>> grace, resumed = grace_from_params("topk:0.5"), grace_from_params("topk:0.5")
            >>> mean = grace.step(torch.tensor([1.0, -3.0]), "weight")
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     saved = dcp.save({"grace": grace.stateful()}, checkpoint_id=folder)
            ...     dcp.load({"grace": resumed.stateful()}, checkpoint_id=folder)
            >>> resumed.memory.residuals["weight"]
            tensor([1., 0.])
        """
        return self.framework.stateful(self)

    def shared_weights(self) -> ContextManager[None]:
        """Returns a context manager in which the model holds the weights that all ranks share.

        With `every`, each rank's weights differ a little from the others'. Evaluate or export inside this context. On
        exit the rank gets its own weights back. It does not communicate, so one rank may use it alone. Without `every`
        it does nothing.

        Raises:
            GraceError: An optimizer step or `settle()` was called inside the context.

        Examples:
            >>> from grace_dl.dist import enable
            >>> model = torch.nn.Linear(100, 10)
            >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            >>> grace = enable(model, "topk:0.01,every=10", optimizer)
            >>> model(torch.ones(100)).sum().backward()
            >>> optimizer.step()
            >>> with grace.shared_weights():
            ...     exported = model.weight.clone()
            >>> torch.equal(exported, model.weight)  # This rank's step has not been exchanged yet.
            False
        """
        return nullcontext()

    def settle(self) -> None:
        """Sends all updates that are still unsent, which makes the weights identical on all ranks.

        With `every`, call it on all ranks when training ends. It costs one uncompressed exchange. Without `every` it
        does nothing.

        Raises:
            DisagreementError: Another rank has taken more steps, and is exchanging updates instead.
            TransportError: Another rank did not answer within `timeout`.

        Examples:
            >>> from grace_dl.dist import enable
            >>> model = torch.nn.Linear(100, 10)
            >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            >>> grace = enable(model, "topk:0.01,every=10", optimizer)
            >>> model(torch.ones(100)).sum().backward()
            >>> optimizer.step()
            >>> grace.settle()
            >>> with grace.shared_weights():
            ...     shared = model.weight.clone()
            >>> torch.equal(shared, model.weight)
            True
        """

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of this rank's compression state, such as its residuals and counters.

        Call it between steps. One rank may call it alone. To save all ranks' state, use `gather_state_dict`.

        Raises:
            GraceError: A step is under way, or an earlier step failed halfway.

        Examples:
            >>> grace_from_params("topk:0.5").state_dict()["compressor"]
            'topk'
        """
        self._grace_session.require_rest("state_dict()")
        store = self._read_store()
        return checkpoint.seal(store, [checkpoint.capture(store)])

    def gather_state_dict(self) -> dict[str, Any]:
        """Returns the compression state of all ranks, which loads on any number of ranks.

        Call it on all ranks, between steps. Each gets the whole state, so only one needs to save it.

        Raises:
            GraceError: A step is under way, or an earlier step failed halfway.
            TransportError: Another rank did not answer within `timeout`.

        Examples:
            >>> len(grace_from_params("topk:0.5").gather_state_dict()["ranks"])
            1
        """
        session = self._grace_session
        session.require_rest("gather_state_dict()")
        store, name = self._begin(), f"{session.prefix()}.state"
        ranks = gather_trees(
            session.channel, name, lambda: checkpoint.capture(store), "gather_state_dict()", session.timeout
        )
        return checkpoint.seal(store, ranks)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the compression state. Settings are not restored, so build the object as in the saved run.

        Args:
            state: What `state_dict` or `gather_state_dict` returned.

        Raises:
            CheckpointError: The state is damaged, or was saved with another method or model. Nothing changes.

        Examples:
            >>> grace, resumed = grace_from_params("topk:0.5"), grace_from_params("topk:0.5")
            >>> mean = grace.step(torch.tensor([1.0, -3.0]), "weight")
            >>> resumed.load_state_dict(grace.state_dict())
            >>> resumed.memory.residuals["weight"]
            tensor([1., 0.])
        """
        if self._grace_session.steps:
            self._grace_session.require_rest("load_state_dict()")
        store = self._read_store()
        loading.load(store, checkpoint.unseal(store, state), self._grace_session.transport)
        self._grace_session.damage = None

    def step(self, tensor: Tensor, name: str) -> Tensor:
        """Compresses and exchanges one gradient, and returns the mean over all ranks as a new tensor.

        It waits for the other ranks, so all ranks must make these calls in the same order.

        Args:
            tensor: This rank's gradient. It is not modified.
            name: The tensor's name, the same in every step and on every rank. Its residual is kept under this name.

        Raises:
            DisagreementError: The ranks differ in their settings or tensors.
            TransportError: Another rank did not answer within `timeout`.
            GraceError: The tensor cannot be exchanged, as when it does not hold floats.

        Examples:
            >>> grace_from_params("topk:0.5").step(torch.tensor([1.0, -3.0]), "weight")
            tensor([ 0., -3.])
        """
        source = inputs.on_the_host(self.framework, tensor, name)
        result = self.receive_step(*self.send_step(self.framework.to_tensor(source.copy(), tensor), name))
        array = self.framework.checked_array(result, source.shape, f"{type(self).__name__}'s exchange")
        if array.dtype != source.dtype:
            array = converted(as_float32(array), source.dtype)
        return self.framework.to_tensor(array, tensor)

    def step_all(self, named_tensors: NamedTensors) -> list[Tensor]:
        """Like `step`, for many gradients at once. They are sent together in buckets, which is faster.

        Args:
            named_tensors: `(name, gradient)` pairs or a dict, in the same order on all ranks.

        Returns:
            The means over all ranks, in the same order.

        Raises:
            GraceError: As for `step`.

        Examples:
            >>> grace_from_params("signsgd").step_all({"weight": torch.tensor([0.2, -3.0]), "bias": torch.tensor(5.0)})
            [tensor([ 1., -1.]), tensor(1.)]
        """
        named = inputs.pairs_of(named_tensors)
        for name, tensor in named:
            source = inputs.locate(self.framework, tensor, name)
            self._grace_session.ledger.check(name, source.shape, source.dtype)
        return [Communicator.step(self, tensor, name) for name, tensor in named]

    def send_step(self, tensor: Tensor, name: str) -> tuple[Any, Any]:
        """Starts the exchange of one gradient. Finish it with `receive_step`.

        Args:
            tensor: This rank's gradient. Do not change it until `receive_step`, which may write the mean into it.
            name: The tensor's name, the same in every step and on every rank.

        Returns:
            The two arguments for `receive_step`.

        Raises:
            GraceError: As for `step`, or this name was sent before and its result has not been received.

        Examples:
            >>> grace = grace_from_params("topk:0.5")
            >>> sent = grace.send_step(torch.tensor([1.0, -3.0]), "weight")
            >>> grace.receive_step(*sent)
            tensor([ 0., -3.])
        """
        source = inputs.locate(self.framework, tensor, name)
        store, ledger = self._begin(), self._grace_session.ledger
        if place_of(source) is not None:
            warn_of_copies("A communicator with methods of your own runs on the CPU")
            source = self.framework.to_array(tensor)
        self._check_world_size(store)
        if getattr(store.method.feedback, "gradient_clipping", False):
            raise SettingsError(f"{type(self).__name__} cannot do DgcMemory's gradient_clipping. Use Allgather.")
        loading.claim(ledger, {name: source.shape}, lambda: store)
        spec = ledger.enter(name, source.shape, source.dtype)
        handover = Handover.if_needed(store, [spec], Unread(frozenset(), frozenset([name])))
        save_point = store.save_point([name], copied=())
        with_unsent = handover.with_unsent(spec, source, ledger.scale) if handover else source
        values, is_finite = calls.unscaled(store, with_unsent, HOST, ledger.scale)
        try:
            measure = calls.measuring(ledger.gauge.start([spec]), name)
            compressed = calls.compress_with_memory(store, values, name, tensor, measure)
            handles = self.async_send(compressed.tensors, name)
        except BaseException:
            save_point.restore()
            raise
        if handover:
            handover.forget_what_was_sent()
        if not is_finite:
            store.forget([name])
        ledger.sent_bytes += sum(array.nbytes for array in calls.arrays_of(store, compressed))
        ledger.dense_bytes += source.nbytes
        ledger.steps[name] += 1
        return handles, compressed.ctx

    def receive_step(self, handles: Any, ctx: Any) -> Tensor:
        """Waits for an exchange that `send_step` started, and returns the mean over all ranks.

        Args:
            handles: The first value that `send_step` returned.
            ctx: The second value that `send_step` returned.

        Raises:
            GraceError: As for `step`, or a registered tensor has not been sent in this step.

        Examples:
            >>> grace = grace_from_params("fp16")
            >>> grace.receive_step(*grace.send_step(torch.ones(2), "weight"))
            tensor([1., 1.])
        """
        result, scale = self.wait_receive(handles, ctx), self._grace_session.ledger.scale
        return result if scale == 1 else result * scale

    def async_send(self, tensors: Sequence[Tensor], name: str) -> Any:
        """For a subclass to define: starts sending one gradient's payload.

        Args:
            tensors: The payload that `compress` returned.
            name: The gradient's name.

        Returns:
            Any value. It is passed to `wait_receive` as `handles`.
        """
        return _Deferred(tensors, name)

    def wait_receive(self, handles: Any, ctx: Any) -> Tensor:
        """For a subclass to define: waits for all ranks' payloads, and returns their decompressed mean.

        Args:
            handles: What `async_send` returned.
            ctx: The context that `compress` returned, to pass to `decompress`.
        """
        if not (isinstance(handles, _Deferred) and defined_by_user(self, Communicator, ["send_receive"])):
            raise GraceError(f"{type(self).__name__} must define async_send and wait_receive, or send_receive.")
        return self._send_receive(handles.tensors, handles.name, ctx)

    def send_receive(self, tensors: Sequence[Tensor], name: str, ctx: Any) -> Tensor:
        """For a subclass to define instead of `async_send` and `wait_receive`: does both in one blocking call.

        Args:
            tensors: The payload that `compress` returned.
            name: The gradient's name. In TensorFlow this method has no such argument.
            ctx: The context that `compress` returned, to pass to `decompress`.

        Returns:
            The mean of all ranks' decompressed payloads.
        """
        return self.wait_receive(self.async_send(tensors, name), ctx)

    def elastic_memory(self) -> ElasticMemory:
        """For the patched Horovod: what an `hvd.elastic` state commits and rolls back."""
        return ElasticMemory(self._grace_session, self._read_store)

    def gather_objects(self, value: Any) -> list[Any]:
        """For the patched optimizers, before their first step: every rank's JSON value, within `timeout`."""
        channel, timeout = self._grace_session.channel.uncounted(), read_setting("timeout", self.timeout)
        return gather_values(channel, "grace.objects", value, "the optimizer's first step", timeout)

    def undo_for(self, name: str) -> Callable[[], None]:
        """For the DDP hook, before a tensor is sent whose result DDP may drop.

        What it returns takes the tensor's state back there, once the step is over. All ranks must undo the same ones.
        """
        ledger = self._grace_session.ledger
        knows_job = not ledger.loaded and ledger.world == self._grace_session.channel.transport.size
        return (self._read_store() if knows_job else self._begin()).save_point([name], copied=object).restore

    def _send_receive(self, tensors: Sequence[Tensor], name: str, ctx: Any) -> Tensor:
        """A front end whose `send_receive` has another signature adapts it here."""
        return self.send_receive(tensors, name, ctx)

    def _read_store(self) -> StateStore:
        return read_parts(self._grace_session, self.compressor, self.memory, route="")

    def _plans(self) -> list[Plan]:
        """For a report: those of the tensors' last exchanges, or else of their next."""
        return []

    def _begin(self) -> StateStore:
        """Hands the engine all that the script may have changed since the last step."""
        session, ledger = self._grace_session, self._grace_session.ledger
        session.timeout = read_setting("timeout", self.timeout)
        transport, store = session.channel.transport, self._read_store()
        # A scale that overflows have driven to zero has nothing left to undo.
        scale = (float(self._scaler.get_scale()) or 1.0) if self._scaler else 1.0
        ledger.seed, ledger.scale, ledger.draws, ledger.limits = read_setting("seed", self.seed), scale, {}, {}
        loading.fit_to_job(store, transport.rank, transport.size)
        return store

    def _check_world_size(self, store: StateStore) -> None:
        of_powersgd = getattr(store.method.codec, "world_size", 1)
        of_memory, world = getattr(store.method.feedback, "world_size", None), store.ledger.world
        for given in (self._world_size, of_memory, of_powersgd > 1 and of_powersgd):
            if given and given != world:
                raise SettingsError(f"world_size={given} was given, but there are {world} ranks. Leave it out.")


def session_of(grace: Communicator) -> Session:
    """For the package's own tools and tests."""
    return grace._grace_session


def store_of(grace: Communicator) -> StateStore:
    return grace._read_store()


def scaler_of(grace: Communicator) -> Any:
    return grace._scaler
