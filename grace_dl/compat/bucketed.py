"""The built-in communicators. They read the script's settings into a policy, and hand its gradients to the session."""

from __future__ import annotations

from typing import Any, Callable, ClassVar, Mapping, Sequence

import numpy as np

from grace_dl.compat.communicator import Communicator, NamedTensors
from grace_dl.compat.layers import Layer, read_layers
from grace_dl.compat.pairing import read_parts
from grace_dl.compat.parts import defined_by_user
from grace_dl.compat.users_calls import Compressed
from grace_dl.compat.users_scheme import transfer
from grace_dl.engine import inputs
from grace_dl.engine.plan import Plan
from grace_dl.engine.policy import Policy
from grace_dl.engine.selector import Selector
from grace_dl.engine.session import Bundle, Ticket
from grace_dl.errors import GraceError, SettingsError
from grace_dl.framework import Tensor
from grace_dl.kernels.host import HOST
from grace_dl.methods.catalogue import check_communicator
from grace_dl.methods.memories import DgcFeedback
from grace_dl.methods.settings import SETTINGS, read_setting
from grace_dl.state.store import StateStore

_PAYLOAD_CALLS = ("async_send", "wait_receive", "send_receive")
_STEP_CALLS = ("send_step", "receive_step", *_PAYLOAD_CALLS)


class Bucketed(Communicator):
    r"""The base class of the built-in communicators, which check that the ranks agree and send gradients in buckets.

    The settings from `world_size` on work with every method, as keyword arguments here or as keys of a spec, such as
    "topk:0.01,skip=bias,warmup_steps=100".

    A pattern, in `skip` and `layers`, is a part of a name (`bias`) or a glob (`*.bn?.*`). It is a regular expression if
    it starts with `.*` or contains any of `^$|+(){}\`. Prefixes that wrappers add to names, such as `module.`, are
    ignored unless the pattern mentions one. `register_hook` uses the names of the module inside DDP. A pattern that
    matches no tensor gives a warning.

    Args:
        compressor: An object with `compress` and `decompress`.
        memory: The error feedback: an object with `compensate` and `update`.
        world_size: Optional. If given, it is checked against the real number of ranks.
        skip: The tensors to send uncompressed. A number selects those with fewer values, a pattern selects by name, and
            a list combines both. In a spec, write `skip=[bias,1k]` or repeat the key.
        layers: Other methods for some tensors, as a dict from a pattern to a spec. The first pattern that matches wins.
        warmup_steps: The number of steps at the start that are sent uncompressed.
        seed: The seed of the methods that use random numbers.
        timeout: The seconds to wait for the other ranks before raising a `TransportError`, 1800 by default. The limit
            of Horovod, BytePS or `torch.distributed` itself may be shorter.
        bucket_mb: The size of a bucket, in MiB of float32 gradients that are sent together, 16 by default.

    Raises:
        SettingsError: A setting is out of range, or this communicator does not work with the compressor or memory.

    Examples:
        >>> from grace_dl.dist.communicator.allgather import Allgather
        >>> from grace_dl.dist.compressor.topk import TopKCompressor
        >>> from grace_dl.dist.memory.residual import ResidualMemory
        >>> grace = Allgather(TopKCompressor(0.5), ResidualMemory(), skip="bias")
        >>> grace.step(torch.tensor([1.0, -3.0]), "bias")
        tensor([ 1., -3.])
    """

    route: ClassVar[str]
    #: The front end's way from a spec to a compressor, a memory and a communicator's name.
    _make_parts: ClassVar[Callable[[Any], tuple[Any, Any, str]]]
    skip: Any = None
    warmup_steps: int = 0
    bucket_mb: float = SETTINGS["bucket_mb"].default
    _method_layers: Sequence[Layer] = ()

    def __init__(
        self,
        compressor: Any,
        memory: Any,
        world_size: int | None = None,
        *,
        skip: Any = None,
        layers: Mapping[Any, Any] | None = None,
        warmup_steps: int = 0,
        seed: int = Communicator.seed,
        timeout: float = Communicator.timeout,
        bucket_mb: float = bucket_mb,
    ) -> None:
        super().__init__(compressor, memory, world_size)
        self.skip, self.warmup_steps = skip, read_setting("warmup_steps", warmup_steps)
        self.seed, self.timeout = read_setting("seed", seed), read_setting("timeout", timeout)
        self.bucket_mb = read_setting("bucket_mb", bucket_mb)
        self._method_layers = read_layers(layers, type(self)._make_parts)
        self._read_policy(self._read_store())

    def bind(self, upstream: Any, framework: str | None = None, **options: Any) -> None:
        super().bind(upstream, framework, **options)
        self._require_routes()

    def step(self, tensor: Tensor, name: str) -> Tensor:
        if self._overrides(*_STEP_CALLS):
            return super().step(tensor, name)
        session = self._grace_session
        with session.guard(harmless=(GraceError,)):
            ticket = session.send(None, tensor, name, self._read_settings, in_place=False)
            session.finish([ticket.step])
        return session.receive(ticket)

    def step_all(self, named_tensors: NamedTensors) -> list[Tensor]:
        named, session = inputs.pairs_of(named_tensors), self._grace_session
        if not named or self._overrides(*_STEP_CALLS):
            return super().step_all(named)
        sources = [inputs.locate(self.framework, tensor, name) for name, tensor in named]
        group = session.registered.get(named[0][0])
        if group is None or list(group.index) != [name for name, _ in named]:
            self.register(named)
            group = session.registered[named[0][0]]
        for (name, _), source in zip(named, sources):
            group.check_entry(name, source)
        pairs, read = reversed(list(zip(named, sources))), self._read_settings
        with session.guard(harmless=(GraceError,)):
            tickets = [session.take(group, tensor, name, read, False, source) for (name, tensor), source in pairs]
            return [session.receive(ticket) for ticket in reversed(tickets)]

    def send_step(self, tensor: Tensor, name: str) -> tuple[Any, Any]:
        session = self._grace_session
        group = session.registered.get(name)
        if not (group and group.step) and self._overrides(*_PAYLOAD_CALLS):
            if self.warmup_steps or self._method_layers or Selector.read(self.skip) != Selector():
                unused = "layers, skip and warmup_steps are not used"
                session.warn_once(
                    f"{type(self).__name__} sends the payloads itself, so {unused}. To use them, do not override "
                    "async_send, wait_receive or send_receive."
                )
            return super().send_step(tensor, name)
        return session.send(group, tensor, name, self._read_settings, in_place=True), None

    def receive_step(self, handles: Any, ctx: Any) -> Tensor:
        return (
            self._grace_session.receive(handles) if isinstance(handles, Ticket) else super().receive_step(handles, ctx)
        )

    def wait_receive(self, handles: Any, ctx: Any) -> Tensor:
        tensors, name = handles
        if self._overrides("send_receive"):
            return self._send_receive(tensors, name, ctx)
        return Bucketed.send_receive(self, tensors, name, ctx)

    def send_receive(self, tensors: Sequence[Tensor], name: str, ctx: Any) -> Tensor:
        if self.route == "alltoall":
            raise SettingsError(
                "alltoall compresses slices of a tensor, so it has no payload to send through send_receive. Subclass "
                "Allgather instead."
            )
        session, like, results = self._grace_session, tensors[0] if tensors else None, []
        compressed = Compressed(tensors, ctx, session.ledger.shapes.get(name), like)
        rounds = transfer(self._read_store(), [compressed], [True], lambda _, result: results.append(result))
        # send_step has counted the payload.
        channel = session.channel.uncounted()
        collectives = channel.run(f"{session.prefix()}.direct", next(rounds), rounds, self.route)
        channel.start(f"the exchange of {name!r}", collectives).complete(read_setting("timeout", self.timeout))
        return self.framework.to_tensor(np.asarray(results[0]), like)

    @property
    def checks_ranks(self) -> bool:
        """Whether a step starts with the check that the ranks agree. It does not if a subclass takes over the step."""
        return not self._overrides(*_STEP_CALLS)

    def start_check(self, tensor: Tensor, name: str, seconds: float | None) -> bool:
        """For the DDP hook: starts the check of the step in which a registered tensor is about to be sent.

        Says whether it has passed within `seconds`, after which `send_step` never waits. With None it waits for the
        outcome, and raises if the ranks disagree.
        """
        return self._grace_session.start_check(tensor, name, seconds, self._read_settings)

    def bundle_of(self, sent: Mapping[str, tuple[Any, Any]]) -> Bundle | None:
        """For the DDP hook: takes what `send_step` has returned for tensors that will hold the next gradients too."""
        return self._grace_session.bundle_of({name: ticket for name, (ticket, _) in sent.items()})

    def send_bundle(self, bundle: Bundle) -> tuple[Any, Any] | None:
        """For the DDP hook: `send_step` for all of a bundle. One `receive_step` fills them all. None if it is stale."""
        ticket = self._grace_session.send_bundle(bundle)
        return (ticket, None) if ticket else None

    def _overrides(self, *calls: str) -> bool:
        # The nearest class of ours: a front end's may differ from this one in its signatures.
        stock = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("grace_dl."))
        return defined_by_user(self, stock, calls)

    def _require_routes(self) -> None:
        transport = self._grace_session.channel.transport
        if not transport.has_alltoall and "alltoall" in (self.route, *(each.route for each in self._method_layers)):
            raise SettingsError(f"This {transport.name} has no alltoall. Use the communicator 'allgather'.")

    def _read_store(self) -> StateStore:
        store = read_parts(self._grace_session, self.compressor, self.memory, self.route)
        for layer in self._method_layers:
            store.layers[layer.name] = read_parts(
                self._grace_session, layer.compressor, layer.memory, layer.route, layer.name
            )
        return store

    def _read_policy(self, store: StateStore) -> Policy:
        _check_route(store)
        for pattern, each in store.layers.items():
            try:
                _check_route(each)
            except SettingsError as cause:
                raise SettingsError(f"In layers[{pattern!r}], {cause}") from None
        return Policy(
            store.method,
            layers=tuple((layer.selector, store.layers[layer.name].method) for layer in self._method_layers),
            skip=Selector.read(self.skip),
            warmup_steps=read_setting("warmup_steps", self.warmup_steps),
            bucket_mb=read_setting("bucket_mb", self.bucket_mb),
            seed=store.ledger.seed,
            scatters=self._grace_session.scatters,
        )

    def _plans(self) -> list[Plan]:
        if self._overrides(*_PAYLOAD_CALLS):
            return []
        session, plans = self._grace_session, self._grace_session.plans()
        planned = {name for plan in plans for name in plan.names}
        others = [spec for spec in session.specs() if spec.name not in planned]
        policy = self._read_policy(self._read_store()).at_step(self.stats()["steps"])
        return [*plans, Plan(others, policy, HOST, session.ledger.rank, session.ledger.world)]

    def _read_settings(self) -> tuple[Policy, StateStore]:
        store = self._begin()
        self._check_world_size(store)
        self._require_routes()
        return self._read_policy(store), store


def _check_route(store: StateStore) -> None:
    method = store.method
    if method.codec:
        check_communicator(type(method.codec), method.route)
    if method.route == "allreduce" and not getattr(store.compressor, "tensors_size_are_same", True):
        raise SettingsError(f"allreduce cannot carry {method.compressor}: its payloads differ in size. Use Allgather.")
    if method.route == "alltoall" and isinstance(method.feedback, DgcFeedback):
        raise SettingsError(
            "alltoall cannot carry the dgc memory, whose momentum would be cleared for entries that the second "
            "compression drops. Use the communicator 'allgather', or the memory 'residual'."
        )


class Allreduce(Bucketed):
    """Sums the ranks' payloads with an all-reduce, so a rank's traffic does not grow with the number of ranks.

    It needs payloads that can be added up, as those of `none`, `fp16`, `bf16`, `randomk` and `powersgd` can. Its
    arguments and errors are those of `Bucketed`.
    """

    route = "allreduce"


class Allgather(Bucketed):
    """Sends each rank's payload to all ranks with an all-gather. Each rank decompresses and averages them.

    It works with every compressor, but a rank's traffic grows with the number of ranks. Its arguments and errors are
    those of `Bucketed`.
    """

    route = "allgather"


class Broadcast(Bucketed):
    """Gives the same result as `Allgather`, with one broadcast from each rank.

    Its arguments and errors are those of `Bucketed`. It also takes an optional `rank`, which is checked against the
    real one.
    """

    route = "broadcast"

    def __init__(
        self, compressor: Any, memory: Any, world_size: int | None = None, rank: int | None = None, **settings: Any
    ) -> None:
        super().__init__(compressor, memory, world_size, **settings)
        self.rank = rank

    def _check_world_size(self, store: StateStore) -> None:
        super()._check_world_size(store)
        if getattr(self, "rank", None) not in (None, store.ledger.rank):
            raise SettingsError(f"rank={self.rank} was given, but this is rank {store.ledger.rank}. Leave it out.")


class AllToAll(Bucketed):
    """Has each rank average one slice of every tensor, so its traffic does not grow with the number of ranks.

    The averaged slices are compressed again and sent to all ranks. It needs payloads of a fixed size that an all-reduce
    cannot add up, and is not available on BytePS or Horovod 0.18.2. Its arguments and errors are those of `Bucketed`.
    """

    route = "alltoall"


COMMUNICATORS = {kind.route: kind for kind in (Allreduce, Allgather, Broadcast, AllToAll)}
