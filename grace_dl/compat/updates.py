"""The grace object of a spec with `every`. It exchanges the optimizer's weight updates, and no gradients.

**Weights.**

- The shared weights are float32 for a half-precision model, and a further float32 copy keeps what rounding removed from
  the outer steps. For a float64 model they are float64, but updates are sent as float32.
- A weight that is not finite is sent as no change, and never reaches the shared weights. It stays so on its rank until
  `settle()` or a load. On the CPU that rank warns.
- After `load_state_dict` or `broadcast_parameters`, the shared weights and the outer momentum restart from the loaded
  tensors, unless you also load the grace object's state. If the ranks load different weights, or only some load any,
  the first of those ranks prevails within two rounds. Loading other weights and then your own again, between two steps,
  changes nothing.
- Any other change, including a bare `dist.broadcast`, counts as that rank's update.
- A frozen parameter is not sent until it is unfrozen on all ranks. A tied parameter is sent once. Two parameters that
  share only part of their storage are refused.

**Wrappers.**

- A DDP wrapper that was given to `enable` averages no gradients and broadcasts no buffers. A copy of it is plain DDP.
  `join()`, `delay_all_reduce_named_params` and `ZeroRedundancyOptimizer` are refused.
- `synchronize()` on a wrapped optimizer does nothing. On Horovod and BytePS, each optimizer needs its own grace object.
- With `overlap`, on a GPU or with PyTorch on Horovod, a round waits until all ranks have reached it. Only its payload
  travels while training continues.
- `enable` with `"off"`, or with a spec for gradients, calls `settle()` and ends the exchange of updates.
- A copy or a pickle of the grace object has the state, but follows no optimizer until you pass it to `enable`.
- Ranks may call `settle()` after different steps of one round. `state_dict()` waits for a round that is in flight, and
  one rank may call it alone.

**Methods.** `powersgd` gathers each rank's own factors here, so its traffic grows with the number of ranks. These are
refused:

| refused | reason |
|---|---|
| `signsgd`, `signum` | A majority vote is not the mean update. |
| `terngrad`, and `qsgd` with `quantum_num` up to the root of `bucket_size` | Their noise would grow each round. |
| the `dgc` memory, `beta`, `gamma`, a memory of your own | There is no residual for them to act on. |
| `communicator=alltoall` | No rank's weights could keep the error of its second compression. |
| the method `auto` | It chooses among methods for gradients. |
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ContextManager, Iterable, NoReturn, Sequence

from grace_dl.auto.trials import Decision
from grace_dl.compat.bucketed import Bucketed
from grace_dl.compat.users_updates import UsersUpdates
from grace_dl.engine.plan import Plan
from grace_dl.engine.policy import Policy
from grace_dl.errors import SettingsError
from grace_dl.framework import Tensor
from grace_dl.methods.catalogue import COMMUNICATOR_NAMES, default_communicator
from grace_dl.methods.job import Spec
from grace_dl.methods.method import Method
from grace_dl.methods.settings import choose
from grace_dl.state.store import StateStore
from grace_dl.updates.elastic import ElasticUpdates
from grace_dl.updates.exchange import Exchange
from grace_dl.updates.rule import Schedule, require_suited
from grace_dl.updates.schemes import UpdateScheme, builtin_scheme

_WHERE_IT_WORKS = (
    "The setting every exchanges an optimizer's updates, so it works only through grace_dl.dist.enable(model, spec, "
    "optimizer), or through the DistributedOptimizer of Horovod 0.28.1 or BytePS for PyTorch and Keras 3"
)


def _scheme_of(method: Method, specs: Sequence[Spec], rank: int, world: int) -> UpdateScheme:
    return UsersUpdates() if method.users_scheme else builtin_scheme(method, specs)


class Updates(Bucketed):
    """The grace object of a spec with `every`, which exchanges weight updates instead of gradients.

    Each rank steps its own optimizer on its own gradients. Every `every` steps, in a round, the ranks compress and
    average the changes to their weights. Pass the object to `enable` with the optimizer, or to `DistributedOptimizer`.
    The calls that exchange gradients, such as `step`, raise a `SettingsError`.

    Args:
        compressor: An object with `compress` and `decompress`.
        memory: A built-in memory. It is not used, because what is not sent stays in the rank's weights.
        world_size: Optional. If given, it is checked against the real number of ranks.
        every: The number of optimizer steps between two rounds, or "auto" to choose it from the network's speed.
        outer_lr: The factor by which the ranks' mean update is multiplied. The default depends on the optimizer and the
            number of ranks.
        outer_momentum: Nesterov momentum on the mean update. There is none by default.
        overlap: Whether training continues while a round is being sent. Its result is then applied one round later.
        communicator: "allreduce", "allgather" or "broadcast". The default suits the compressor.
        settings: The settings of every method, such as `skip` and `timeout`. See `Bucketed`.

    Raises:
        SettingsError: A setting is out of range, or the method or the framework does not support `every`.

    Examples:
        >>> grace_from_params("topk:0.01,bits=2,every=10").every
        10
    """

    exchanges_updates = True
    every: int | str = 1
    outer_lr: float | None = None
    outer_momentum: float | None = None
    overlap = False
    _route = "allgather"

    def __init__(
        self,
        compressor: Any,
        memory: Any,
        world_size: int | None = None,
        *,
        every: int | str,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        overlap: bool = False,
        communicator: str | None = None,
        **settings: Any,
    ) -> None:
        if not self.framework.exchanges_updates:
            raise SettingsError(f"{_WHERE_IT_WORKS}, and not on {self.framework.name}. Leave every out of the spec.")
        for name, value in Schedule(every, outer_lr, outer_momentum, overlap).settings().items():
            setattr(self, name, value)
        self.compressor, self.memory = compressor, memory
        codec = self._read_store().method.codec
        default = default_communicator(type(codec)) if codec else "allgather"
        self._route = choose("communicator", communicator or default, COMMUNICATOR_NAMES)
        super().__init__(compressor, memory, world_size, **settings)
        self._exchange = Exchange(self._grace_session, self._read_all, self._read_store, _scheme_of)

    @property
    def route(self) -> str:  # type: ignore[override]
        return self._route

    @property
    def keeps_state(self) -> bool:
        return True

    @property
    def choice(self) -> Decision | None:
        """The interval that `every=auto` chose, with a `spec` such as "every=4". None until it has chosen."""
        choice = self._exchange.state.choice
        return Decision(f"every={choice[0]}", *choice[1:]) if choice and self.every == "auto" else None

    def choose_again(self) -> None:
        """Makes `every=auto` measure and choose again. Call it on all ranks between the same two steps.

        Examples:
            >>> grace_from_params("topk:0.01,every=auto").choose_again()
        """
        self._exchange.choose_again()

    def follow(self, optimizer: Any, named_parameters: Any = ()) -> None:
        """For the patched wrappers: has this object count an optimizer's steps, and exchange its parameters."""
        self.framework.follow(self._exchange, optimizer, named_parameters)

    def weights_were_replaced(self, tensors: Iterable[Tensor]) -> None:
        """For the patched broadcasts: the shared weights start anew from these tensors, if they are the model's."""
        self._exchange.weights_were_replaced(tensors)

    def shared_weights(self) -> ContextManager[None]:
        return self._exchange.shared_weights()

    def settle(self) -> None:
        self._exchange.settle()

    def stats(self) -> dict[str, int]:
        return {**super().stats(), "steps": self._exchange.steps}

    def state_dict(self) -> dict[str, Any]:
        return self._exchange.state_dict()

    def gather_state_dict(self) -> dict[str, Any]:
        return self._exchange.state_dict(of_all_ranks=True)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._exchange.load_state_dict(state)

    def elastic_memory(self) -> Any:
        return ElasticUpdates(self._grace_session, self._exchange)

    def _refuse_gradients(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SettingsError(
            f"{_WHERE_IT_WORKS}. This call exchanges gradients, so leave every out. If it came from such an "
            "optimizer, Horovod or BytePS was built with older patches: run `grace-dl build` again."
        )

    if not TYPE_CHECKING:
        step = step_all = send_step = register = start_check = _refuse_gradients

    def _read_store(self) -> StateStore:
        """The label keeps its checkpoints apart from those of the same method for gradients."""
        store = super()._read_store()
        store.method = store.method._replace(memory="'weights' of every")
        return store

    def _read_policy(self, store: StateStore) -> Policy:
        for each in store.all():
            require_suited(each)
        return super()._read_policy(store)

    def _plans(self) -> list[Plan]:
        store = self._read_store()
        return self._exchange.plans(self._read_policy(store), store, self._schedule())

    def _schedule(self) -> Schedule:
        if self.every is None:
            raise SettingsError(
                "The setting every cannot be taken off a grace object. Call settle(), and build a new one."
            )
        return Schedule(self.every, self.outer_lr, self.outer_momentum, self.overlap)

    def _read_all(self) -> tuple[Policy, StateStore, Schedule]:
        schedule = self._schedule()
        return (*self._read_settings(), schedule)


def exchange_of(grace: Updates) -> Exchange:
    """For the package's own front ends, tools and tests."""
    return grace._exchange
