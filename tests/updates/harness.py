"""What the cases share: a rank's place in a real job, two models, and one rank's training."""

import contextlib
import io
import pickle
import time
import warnings
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from grace_dl import GraceError
from support.update_rule import Rule

#: Each way of turning the mode on, and its transport.
WAYS = {"ddp": "distributed", "plain": "distributed", "horovod": "horovod", "byteps": "byteps"}
SHAPES = {"matrix": (24, 40), "bias": (130,), "conv": (6, 4, 3, 3), "scalar": (), "empty": (0, 3)}
SECONDS = 90
ADAMW = partial(torch.optim.AdamW, lr=0.02, weight_decay=0.1)
UNIT_SGD = partial(torch.optim.SGD, lr=1.0)


class Cases(dict):
    """Functions of a `Site`, by their way and name."""

    def on(self, *ways, each=((),)):
        """A decorator. Without `ways` the case runs on all, and it runs once with `each` tuple of arguments."""

        def add(case):
            for arguments in each:
                arguments = arguments if isinstance(arguments, tuple) else (arguments,)
                for way in ways or WAYS:
                    name = " ".join([way, case.__name__, *map(str, arguments)])
                    self[name] = way, lambda site, arguments=arguments: case(site, *arguments)
            return case

        return add


class Site:
    def __init__(self, job, way, folder):
        self.job, self.way, self.rank, self.size = job, way, job.rank, job.size
        self.is_upstream, self._folder = WAYS[way] != "distributed", Path(folder)

    def gather(self, value):
        return [pickle.loads(bytes.fromhex(each)) for each in self.job.gather(pickle.dumps(value).hex())]

    def assert_agreed(self, tensors):
        first, *others = self.gather(tensors)
        for other in others:
            assert_identical(other, first)

    def broadcast(self, module):
        """As a script on this transport does."""
        if self.is_upstream:
            self.job.upstream.broadcast_parameters(module.state_dict(prefix=type(module).__name__), root_rank=0)
        else:
            for tensor in module.state_dict().values():
                torch.distributed.broadcast(tensor, 0)

    def announce(self, event):
        """Tells the other ranks by a file, so that no collective is involved."""
        (self._folder / event).touch()

    def wait_for(self, event):
        deadline = time.monotonic() + SECONDS
        while not (self._folder / event).exists():
            assert time.monotonic() < deadline, f"no rank got as far as {event!r}"
            time.sleep(0.005)


def noise(*key, shapes=SHAPES):
    """The same arrays for the same key, on every rank."""
    generator = np.random.RandomState(zlib.crc32(repr(key).encode()))
    return {name: np.array(generator.standard_normal(shape), np.float32) for name, shape in shapes.items()}


def tensors(arrays):
    return {name: torch.tensor(each) for name, each in arrays.items()}


def arrays(named):
    """Copies, in a type that holds every value exactly."""
    real = {
        name: torch.view_as_real(each.detach()) if each.is_complex() else each for name, each in dict(named).items()
    }
    return {name: each.detach().double().numpy().copy() for name, each in real.items()}


class Driven(nn.Module):
    """Its gradients are `noise(step, rank)`, so that plain SGD at a rate of 1 moves it by known amounts."""

    def __init__(self, start=None):
        super().__init__()
        for name, value in tensors(start or noise("start")).items():
            self.register_parameter(name, nn.Parameter(value))

    def forward(self, step, rank):
        gradients = tensors(noise(step, rank))
        return sum((each * gradients[name]).sum() for name, each in self.named_parameters())


class Net(nn.Module):
    """With tied, frozen and unused parameters, a buffer that counts, and optionally BatchNorm."""

    def __init__(self, normalises=True, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.tied, self.frozen, self.unused, self.last = (nn.Linear(12, 12) for _ in range(5))
        self.norm = nn.BatchNorm1d(12) if normalises else nn.Identity()
        self.bare_norm = nn.BatchNorm1d(12, affine=False) if normalises else nn.Identity()
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("seen", torch.randint(1000, (2,)))

    def forward(self, step, rank):
        self.seen += rank + 1
        batch = tensors(noise(step, rank, shapes={"inputs": (8, 12), "targets": (8, 12)}))
        hidden = self.norm(self.first((batch["inputs"] + rank).to(self.first.weight.dtype))).tanh()
        return (self.last(self.frozen(self.bare_norm(self.tied(hidden)).tanh())) - batch["targets"]).square().mean()


class Run:
    """One rank's training. `spec` may be a grace object, and `options` go to `enable`."""

    def __init__(self, site, spec, module=None, optimizer=UNIT_SGD, **options):
        self.site, self.steps = site, 0
        self.model = self.module = Driven() if module is None else module
        self.optimizer = optimizer(self.module.parameters())
        if isinstance(spec, str) and spec != "off" and "timeout" not in spec:
            spec += f",timeout={SECONDS}"
        if site.is_upstream:
            self.optimizer = site.job.upstream.DistributedOptimizer(
                self.optimizer, spec, self.module.named_parameters()
            )
            self.grace = self.optimizer.grace
            return
        from grace_dl.dist import enable

        if site.way == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.module, process_group=options.pop("group", None))
        self.grace = enable(self.model, spec, optimizer=self.optimizer, **options)

    def loss(self):
        """Of the next step, which it counts."""
        self.optimizer.zero_grad()
        self.steps += 1
        return self.model(self.steps - 1, self.site.rank)

    def train(self, steps=1):
        for _ in range(steps):
            self.loss().backward()
            self.optimizer.step()
        return self

    def weights(self):
        return arrays(self.module.named_parameters())

    def everything(self):
        return arrays(self.module.state_dict())

    def shared(self):
        with self.grace.shared_weights():
            return self.weights()

    def settled(self):
        self.grace.settle()
        return self.weights()

    def save(self, gathered=False):
        grace = self.grace.gather_state_dict() if gathered else self.grace.state_dict()
        parts = {"model": self.module.state_dict(), "optimizer": self.optimizer.state_dict(), "grace": grace}
        file = io.BytesIO()
        torch.save({**parts, "steps": self.steps}, file)
        return file.getvalue()

    def load(self, file, order=("model", "optimizer", "grace")):
        saved = read(file) if isinstance(file, bytes) else file
        parts = {"model": self.module, "optimizer": self.optimizer, "grace": self.grace}
        for key in order:
            parts[key].load_state_dict(saved[key])
        self.steps = saved["steps"]
        return self


def read(file):
    return torch.load(io.BytesIO(file), weights_only=True)


class Expected:
    """What the rule makes of `Driven` on all ranks."""

    def __init__(self, spec, world, start=None):
        start, self.steps = start or noise("start"), 0
        self.rules = {name: Rule(spec, start[name], place) for place, name in enumerate(start)}
        #: For each name, a list over the ranks.
        self.held = {name: [start[name].astype(float)] * world for name in start}

    def train(self, steps=1, skipped=()):
        """`skipped` holds the (step, rank) pairs at which an optimizer does nothing."""
        for step in range(self.steps, self.steps + steps):
            for name, held in self.held.items():
                stepped = [
                    own - noise(step, rank)[name] * ((step, rank) not in skipped) for rank, own in enumerate(held)
                ]
                self.held[name] = self.rules[name].after_step(stepped)
        self.steps += steps
        return self

    def continue_from(self, rank, world):
        """So many ranks become copies of that one. What the others had not sent is lost, but not a round in flight."""
        for name, rule in self.rules.items():
            self.held[name] = [self.held[name][rank]] * world
            rule.sent = rule.sent and [rule.sent[rank]] * world
        return self

    def settle(self):
        self.held = {name: self.rules[name].settle(held) for name, held in self.held.items()}
        return self

    def assert_met_by(self, run):
        """Gathers first, so that a failure on one rank is one on all."""
        self.assert_met(run.site.gather((run.weights(), run.shared())))

    def assert_met(self, by_rank):
        for rank, (weights, shared) in enumerate(by_rank):
            assert_identical(shared, by_rank[0][1])
            assert_close(shared, {name: rule.shared for name, rule in self.rules.items()}, f"rank {rank}'s shared")
            assert_close(weights, {name: held[rank] for name, held in self.held.items()}, f"rank {rank}'s")


def assert_close(actual, expected, whose="", tolerance=2e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(
            actual[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=f"{whose} {name}"
        )


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    differing = [name for name in expected if not np.array_equal(actual[name], expected[name])]
    assert not differing, f"{differing} differ, or are not finite"


def mean(by_rank):
    return {name: np.mean([each[name] for each in by_rank], 0) for name in by_rank[0]}


def error_of(action):
    """The class and message of the GraceError that it raises, as one string."""
    try:
        action()
    except GraceError as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


@contextlib.contextmanager
def warnings_given():
    """Yields a list, which holds their messages afterwards."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if issubclass(each.category, (UserWarning, RuntimeWarning))]
