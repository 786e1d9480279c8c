"""Takes the gradients of DistributedDataParallel's buckets through a grace object."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, Iterator, NamedTuple

import torch
import torch.distributed as dist

from grace_dl.dist.autograd import after_backward, is_in_backward
from grace_dl.dist.discarded import DiscardWatch
from grace_dl.dist.pause import Pause
from grace_dl.dist.side_group import side_group_of
from grace_dl.dist.unused import UnusedParameters
from grace_dl.errors import GraceError
from grace_dl.transports.torch_distributed import TorchDistributedTransport


class _Gradient(NamedTuple):
    name: str
    parameter: torch.Tensor
    #: A view of DDP's bucket, into which the result goes too.
    values: torch.Tensor


@dataclass
class _Bucket:
    buffer: torch.Tensor
    gradients: list[_Gradient]
    #: What the grace object needs to send them all at once, as in the step before.
    bundle: Any = None


class _Pass:
    """What one backward pass has delivered so far."""

    def __init__(self) -> None:
        self.buckets: list[_Bucket] = []
        #: Gradients that are yet to be received, each with what sending it returned.
        self.sent: list[tuple[_Gradient, Any]] = []
        self.futures: list[tuple[torch.futures.Future, torch.Tensor]] = []
        #: The sparse buckets, by their index in `futures`.
        self.sparse: list[int] = []
        #: Each is summed alone, or its rounding would depend on DDP's buckets, which are others after a resume.
        self.complex: list[torch.Tensor] = []
        self.parameters = 0
        self.has_paused = self.has_passed_check = self.takes_bundles = False

    @property
    def gradients(self) -> Iterator[_Gradient]:
        return (gradient for bucket in self.buckets for gradient in bucket.gradients)


def _is_ours(member: Any) -> bool:
    return str(getattr(member, "__module__", "")).startswith("grace_dl.")


class Hook:
    """Sends gradients as their buckets arrive, and receives them when backward has ended, just before DDP waits.

    DDP's buckets only deliver gradients. Their indices mean nothing here: DDP regroups them after the first step, does
    not number them in a static graph's first step, and may skip some.
    """

    def __init__(self, model: Any, grace: Any) -> None:
        # DDP's reducer holds this object where the garbage collector cannot see it.
        self._model, self._grace = weakref.proxy(model), grace
        self._named = list(model.module.named_parameters())
        self._names = {id(parameter): name for name, parameter in self._named}
        self._parameter_count = model._get_ddp_logging_data()["num_parameter_tensors"]
        self._skips_buckets = getattr(model, "skip_all_reduce_unused_params", False)
        self._blocking = not hasattr(grace, "send_step") or (_is_ours(grace.send_step) and not _is_ours(grace.step))
        self._checks_ranks = getattr(grace, "checks_ranks", False)
        self._registered: set[str] | None = None
        #: The last pass's, by the identity of their buffers.
        self._known_buckets: dict[int, _Bucket] = {}
        self._unused = self._track_unused(watch=True)
        self._discards = DiscardWatch() if getattr(grace, "keeps_state", False) else None
        self._connect()

    def _connect(self) -> None:
        self._model_group, self._pass, self._pause = self._model.process_group, _Pass(), Pause()
        self._side = side_group_of(self._model_group, self._model.device)
        if hasattr(self._grace, "bind"):
            self._grace.bind(TorchDistributedTransport(self._side.group), framework="torch")

    def _track_unused(self, watch: bool) -> UnusedParameters | None:
        allowed = self._model.find_unused_parameters or self._model.static_graph
        return UnusedParameters([parameter for _, parameter in self._named], watch) if allowed else None

    @torch.no_grad()
    def take(self, bucket: dist.GradBucket) -> torch.futures.Future:
        if self._model.process_group is not self._model_group:
            self._connect()
        current, buffer = self._pass, bucket.buffer()
        known = self._known_buckets.get(id(buffer))
        parameters: list[Any] = known.gradients if known else bucket.parameters()
        future: torch.futures.Future = torch.futures.Future(devices=[buffer.device] if buffer.is_cuda else None)
        if buffer.is_sparse:
            current.sparse.append(len(current.futures))
        elif not known and parameters[0].is_complex():
            current.complex += buffer.view(parameters[0].dtype).split([each.numel() for each in parameters])
        else:
            current.buckets.append(known or _Bucket(buffer, list(map(self._gradient, parameters, bucket.gradients()))))
            if self._sends_early():
                self._side.waiting.append((self, current, current.buckets[-1]))
                self._send_waiting(wait=not (self._checks_ranks and self._side.is_exclusive))
        current.futures.append((future, buffer))
        current.parameters += len(parameters)
        is_complete = current.parameters == self._parameter_count
        if is_complete and self._must_finish_at_once():
            self._finish()
        elif (is_complete or self._skips_buckets) and is_in_backward():
            after_backward(self._finish, self._side.number)
        return future

    def _gradient(self, parameter: torch.Tensor, flat: torch.Tensor) -> _Gradient:
        if id(parameter) not in self._names:
            raise GraceError(
                "DDP exchanges a parameter that its module no longer has. After replacing parameters, wrap the module "
                "in DistributedDataParallel again."
            )
        return _Gradient(self._names[id(parameter)], parameter, _laid_out_like(parameter, flat))

    def _sends_early(self) -> bool:
        """The first pass shows which parameters DDP exchanges. If it skips buckets, every pass must show that anew."""
        return not (self._registered is None or self._skips_buckets or self._blocking or self._averages_active_ranks())

    def _averages_active_ranks(self) -> bool:
        return bool(self._model._join_config.enable and not self._model._divide_by_initial_world_size)

    def _must_finish_at_once(self) -> bool:
        """DDP waits right after the last bucket on a rank that has joined, and in a static graph's first step."""
        if not is_in_backward() or (self._model.static_graph and self._registered is None):
            return True
        # Collectives that share DDP's group must then come at the same point on the ranks that still train.
        return bool(self._model._join_config.enable and not (self._checks_ranks and self._side.is_exclusive))

    def _buckets_are_final(self) -> bool:
        """Holding on to buffers that DDP is about to replace would double their memory."""
        model = self._model
        return bool(model._has_rebuilt_buckets or (model.find_unused_parameters and not model.static_graph))

    def _send_waiting(self, wait: bool) -> None:
        """Those of all hooks on the side group, in order. Unless it may `wait`, as far as their checks have passed."""
        side = self._side
        while side.waiting:
            hook, current, bucket = side.waiting[0]
            try:
                if not hook._send(current, bucket, wait):
                    return
            except BaseException:
                side.waiting = deque(each for each in side.waiting if each[0] is not hook)
                raise
            side.waiting.popleft()

    def _send(self, current: _Pass, bucket: _Bucket, wait: bool, weight: float = 1.0) -> bool:
        grace, gradients = self._grace, bucket.gradients
        if self._checks_ranks and not current.has_passed_check:
            check = partial(grace.start_check, gradients[0].values, gradients[0].name)
            current.has_passed_check = check(None) if wait else check(0) if current.has_paused else self._pause(check)
            current.has_paused = True
            if not current.has_passed_check:
                return False
            current.takes_bundles = grace.checks_ranks and not self._blocking
        if self._unused:
            for gradient in gradients:
                self._unused.before_sending(gradient.parameter, gradient.values, gradient.name, grace)
        if weight != 1:
            for gradient in gradients:
                gradient.values.mul_(weight)
        as_one = current.takes_bundles and bucket.bundle and grace.send_bundle(bucket.bundle)
        if as_one:
            current.sent.append((gradients[0], as_one))
            return True
        sent = {each.name: None if self._blocking else grace.send_step(each.values, each.name) for each in gradients}
        current.sent += zip(gradients, sent.values())
        bucket.bundle = grace.bundle_of(sent) if current.takes_bundles else None
        return True

    @torch.no_grad()
    def _finish(self) -> None:
        current, sent_early, group = self._pass, self._sends_early(), self._side.group
        if not current.futures:
            return
        self._pass = _Pass()
        self._send_waiting(wait=True)
        ranks = self._count_active_ranks() if self._averages_active_ranks() else group.size()
        if self._registered is None:
            # _set_static_graph() may have been called after the hook was registered.
            self._unused = self._unused or self._track_unused(watch=False)
        if not sent_early:
            self._register(current.gradients)
            for bucket in current.buckets:
                self._send(current, bucket, wait=True, weight=group.size() / ranks)
        sums = self._start_uncompressed_means(current, ranks)
        if self._unused:
            self._unused.start_counting(group)
        for gradient, sent in current.sent:
            self._receive(gradient, sent)
        self._known_buckets = {id(each.buffer): each for each in current.buckets} if self._buckets_are_final() else {}
        if self._unused:
            self._unused.undo_their_exchange(self._model.static_graph)
        for work in sums:
            work.wait()
        if self._discards:
            self._discards.after_exchange((each.parameter, each.values) for each in current.gradients)
        for future, buffer in current.futures:
            future.set_result(buffer)

    def _receive(self, gradient: _Gradient, sent: Any) -> None:
        grace, values = self._grace, gradient.values
        mean = grace.step(values, gradient.name) if self._blocking else grace.receive_step(*sent)
        if mean is not values:
            values.copy_(mean.reshape(values.shape))

    def _count_active_ranks(self) -> int:
        active = torch.tensor([int(is_in_backward())], device=self._model.device)
        dist.all_reduce(active, group=self._side.group)
        return int(active)

    def _start_uncompressed_means(self, current: _Pass, ranks: int) -> list[Any]:
        shares = [torch.view_as_real(gradient).div_(ranks) for gradient in current.complex]
        for index in current.sparse:
            future, buffer = current.futures[index]
            shares.append(buffer.coalesce() / ranks)
            current.futures[index] = future, shares[-1]
        return [dist.all_reduce(share, group=self._side.group, async_op=True) for share in shares]

    def _register(self, gradients: Iterator[_Gradient]) -> None:
        names = {gradient.name for gradient in gradients}
        named = [(name, parameter) for name, parameter in self._named if name in names]
        if named and names != self._registered and hasattr(self._grace, "register"):
            self._grace.register(named)
        self._registered = names


def _laid_out_like(parameter: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    """DDP stores a gradient with its parameter's strides, if those leave no gaps, but shows it as contiguous."""
    if parameter.is_contiguous() or torch.empty_like(parameter, device="meta").stride() != parameter.stride():
        return flat
    return flat.as_strided(parameter.shape, parameter.stride())
