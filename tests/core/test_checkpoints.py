import copy
import io
import tracemalloc
from pathlib import Path

import pytest
import torch

from grace_dl.dist import grace_from_params
from grace_dl.dist.communicator.all_to_all import AllToAll
from grace_dl.dist.communicator.allgather import Allgather
from grace_dl.errors import CheckpointError, GraceError
from grace_dl.state.checkpoint import checksum_of, map_leaves
from grace_dl.transports.in_process import Cluster
from support.promises import exchange, fingerprint
from support.reference import Simulation, assert_matches
from support.researchers import OwnResidual, Rounding
from support.threads import on_ranks

#: Each holds gather_state_dict() of two ranks after two steps of `small_gradient`, for each spec.
SAVED = sorted(Path(__file__).with_name("checkpoints").glob("format*.pt"))


def small_gradient(step, rank):
    return torch.sin(torch.arange(48.0) ** 2 * (1 + step) + rank).view(6, 8)


def trained(spec, world=2):
    def work(me):
        grace = me.make(spec)
        for step in range(2):
            exchange(grace, me.gradients(step))
        return grace.state_dict(), grace.gather_state_dict()

    return on_ranks(world, work)


def test_a_checkpoint_of_every_released_format_resumes():
    assert [path.name for path in SAVED] == ["format1.pt"]
    for spec, state in [item for path in SAVED for item in torch.load(path, weights_only=True).items()]:

        def work(me, spec=spec, state=state):
            grace = me.make(spec)
            grace.load_state_dict(state)
            assert grace.stats()["steps"] == 2
            return grace.step(small_gradient(2, me.rank), "weight").numpy()

        simulation = Simulation(spec.split(",")[0], sliced="alltoall" in spec)
        expected = [simulation.step([small_gradient(step, rank).numpy() for rank in range(2)]) for step in range(3)]
        assert_matches(on_ranks(2, work)[0], expected[-1], spec)


@pytest.mark.parametrize("spec", ["topk:0.1", "topk:0.1,communicator=alltoall"])
@pytest.mark.parametrize("world", [1, 3])
def test_another_number_of_ranks_keeps_the_mean_of_the_residuals(spec, world):
    gathered = trained(spec)[0][1]
    states = [each["state"] for each in gathered["ranks"]]
    expected = sum(state["memory.residuals"]["matrix"] for state in states) / 2
    if "alltoall" in spec:
        expected += torch.cat([state["communicator.slice_residuals"]["matrix"] for state in states]).view(40, 129)

    def work(me):
        # Loaded before it is bound, as a script does before it builds its optimizer.
        grace = grace_from_params("topk:1")
        grace.load_state_dict(gathered)
        return me.bind(grace).step(torch.zeros(40, 129), "matrix")

    torch.testing.assert_close(on_ranks(world, work)[0], expected)


def test_another_ranks_memory_is_not_copied():
    of_rank_0 = trained("topk:0.1")[0][0]

    def work(me):
        grace = me.make("topk:1")
        grace.load_state_dict(of_rank_0)
        return grace.step(torch.zeros(9), "bias")

    with pytest.warns(UserWarning, match="Rank 1 loaded the grace state of rank 0.*gather_state_dict"):
        results = on_ranks(2, work)
    assert torch.equal(results[1], of_rank_0["ranks"][0]["state"]["memory.residuals"]["bias"] / 2)


def edited(state):
    state["ranks"][0]["state"]["memory.residuals"]["bias"][0] += 1
    return state


def cut_short(state):
    del state["ranks"][0]["state"]["memory.residuals"]["conv"]
    return state


def resealed(*path, value):
    """A change to one rank's state, under a checksum that is right for it."""

    def spoil(state):
        holder = state["ranks"][0]
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = value
        return {**state, "checksum": checksum_of(map_leaves(state, torch.Tensor.numpy))}

    return spoil


def holding_itself(state):
    state["ranks"].append(state["ranks"])
    return state


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (resealed("state", "memory.residuals", "bias", value=torch.ones(8)), r"'bias'\] must be of shape \(9,\), not"),
        (resealed("state", "memory.residuals", "bias", value=torch.ones(9).double()), "must be a float32 tensor"),
        (resealed("state", "memory.residuals", "other", value=torch.ones(9)), "a tensor that the checkpoint lists"),
        (resealed("state", "communicator.slice_residuals", "bias", value=torch.ones(4)), r"of shape \(9,\), not"),
        (resealed("state", value={"communicator.slice_residuals": {}}), "with the key 'memory.residuals'"),
        (resealed("tensors", "bias", "steps", value=-1), r"'bias'\].steps must be a whole number from 0"),
        (resealed("tensors", "bias", "place", value=0), "at different places"),
        (resealed("tensors", "bias", "shape", value=[2**16, 2**16]), "values at most"),
        (resealed("rank", value=1), "rank must be a whole number from 0 to 0"),
        (lambda state: {**state, "more": torch.empty(3, device="meta")}, "cannot be read"),
        (lambda state: {**state, "more": print}, "can hold only tensors, numbers, strings"),
        (lambda state: {**state, 1: 2}, "keys all strings or all numbers"),
        (holding_itself, "cannot be read"),
        (edited, "cut short or edited"),
        (cut_short, "cut short or edited"),
        (lambda state: {**state, "format": 2}, "has format 2.* Upgrade grace_dl"),
        (lambda state: {"weight": torch.ones(1)}, "not a grace checkpoint"),
        (lambda state: trained("onebit", 1)[0][0], "from the compressor onebit, but this object has topk"),
        (lambda state: trained("topk:0.1,memory=dgc", 1)[0][0], "from the memory dgc"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*meta")
def test_a_bad_checkpoint_is_refused_whole(spoil, message):
    bad = spoil(trained("topk:0.1", 1)[0][0])

    def work(me):
        grace = me.make("topk:0.1")
        exchange(grace, me.gradients(0))
        before = grace.state_dict()["checksum"]
        with pytest.raises(CheckpointError, match=message):
            grace.load_state_dict(bad)
        assert grace.state_dict()["checksum"] == before

    on_ranks(1, work)


@pytest.mark.parametrize("model", [{"bias": torch.ones(10)}, {"bias": torch.ones(9), "other": torch.ones(1)}])
def test_a_checkpoint_of_another_model_is_refused_before_or_after_registering(model):
    state, before, after = trained("topk:0.1", 1)[0][0], grace_from_params("topk"), grace_from_params("topk")
    before.load_state_dict(state)
    with pytest.raises(CheckpointError, match="another model"):
        before.register(model.items())
    after.register(model.items())
    with pytest.raises(CheckpointError, match="another model"):
        after.load_state_dict(state)


def test_wholly_other_names_are_noticed_without_registering():
    wrong = trained("topk:0.1", 1)[0][0]

    def work(me):
        grace = me.make("topk:0.1")
        grace.load_state_dict(wrong)
        for name in ("first", "second"):
            grace.step(torch.ones(20), name)
        with pytest.raises(GraceError, match="another model: it has 'bias', and none of this one's tensors"):
            grace.step(torch.ones(20), "first")
        other = me.make("topk:0.1")
        other.step(torch.ones(20), "first")
        grace.load_state_dict(other.state_dict())
        grace.step(torch.ones(20), "first")
        assert list(grace.state_dict()["ranks"][0]["tensors"]) == ["first", "second"]

    on_ranks(1, work)


def test_an_unfrozen_layer_that_comes_first_is_not_another_model():
    state = trained("topk:0.1", 1)[0][0]

    def work(me):
        grace = me.make("topk:0.1")
        grace.load_state_dict(state)
        for name in ("unfrozen", "bias") * 2:
            grace.step(torch.ones(9), name)
        return grace.stats()["steps"]

    assert on_ranks(1, work) == [4]


def test_checkpoints_of_different_steps_are_a_disagreement():
    states = trained("topk:0.1")

    def work(me):
        grace = me.make("topk:0.1")
        if me.rank:
            grace.load_state_dict(states[1][0])
        with pytest.raises(Exception, match="steps that 'conv' has taken is 0 on rank 0, 2 on rank 1"):
            exchange(grace, me.gradients(0))

    on_ranks(2, work)


def test_a_state_dict_is_a_copy_both_ways():
    def work(me):
        grace = me.make("topk:0.1")
        exchange(grace, me.gradients(0))
        state = grace.state_dict()
        untouched, results = copy.deepcopy(state), []
        for _ in range(3):
            results.append(fingerprint([exchange(grace, me.gradients(1))]))
            grace.load_state_dict(state)
        assert len(set(results)) == 1 and grace.state_dict()["checksum"] == untouched["checksum"]

    on_ranks(1, work)


def test_a_users_part_can_save_more_than_its_dicts():
    class Scheduled(Rounding):
        calls = 0

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    first, second = Allgather(Scheduled(), OwnResidual()), Allgather(Scheduled(), OwnResidual())
    first.compressor.calls = 7
    second.load_state_dict(first.state_dict())
    assert second.compressor.calls == 7
    first.compressor.calls = object()
    with pytest.raises(CheckpointError, match=r"compressor.state_dict\(\) holds a object"):
        first.state_dict()


class Counting(OwnResidual):
    def __init__(self, counts):
        super().__init__()
        self._counts = [counts]

    def state_dict(self):
        return self._counts[0]

    def load_state_dict(self, state):
        self._counts = [state]
        assert state[0] >= 0, "no negative counts"


def test_gathering_keeps_the_number_keys_of_a_users_state():
    def work(me):
        grace = me.bind(Allgather(Rounding(), Counting({0: me.rank})))
        return [own["parts"]["memory"] for own in grace.gather_state_dict()["ranks"]]

    assert on_ranks(2, work)[0] == [{0: 0}, {0: 1}]


def test_a_users_part_that_refuses_its_state_keeps_the_old_one():
    grace = Allgather(Rounding(), Counting({0: 5}))
    with pytest.raises(CheckpointError, match="does not fit your compressor or memory.*no negative counts"):
        grace.load_state_dict(Allgather(Rounding(), Counting({0: -1})).state_dict())
    assert grace.memory.state_dict() == {0: 5}


WRAPPINGS = ["net.{}", "_orig_mod.net.{}", "module.net._orig_mod.{}", "net._checkpoint_wrapped_module.{}"]


@pytest.mark.parametrize(("saved_as", "loaded_as"), list(zip(WRAPPINGS, [*WRAPPINGS[1:], WRAPPINGS[0]])))
@pytest.mark.parametrize("order", ["load, register", "register, load", "never register"])
@pytest.mark.parametrize("spec", ["randomk:0.1", "powersgd:1", "a user's parts"])
def test_names_may_differ_in_a_models_wrappers(saved_as, loaded_as, order, spec):
    def work(me):
        def make():
            return me.bind(AllToAll(Rounding(), OwnResidual())) if "user" in spec else me.make(spec)

        def named(wrapping, step):
            return {wrapping.format(name): gradient for name, gradient in me.gradients(step).items()}

        grace, resumed = make(), make()
        exchange(grace, named(saved_as, 0))
        if order == "register, load":
            resumed.register(named(loaded_as, 0).items())
        resumed.load_state_dict(grace.gather_state_dict())
        for step in (1, 2):
            if order == "never register":
                results = {name: resumed.step(gradient, name) for name, gradient in named(loaded_as, step).items()}
                expected = {name: grace.step(gradient, name) for name, gradient in named(saved_as, step).items()}
            else:
                results, expected = exchange(resumed, named(loaded_as, step)), exchange(grace, named(saved_as, step))
            assert fingerprint([results]) == fingerprint([expected])
        assert len(resumed.state_dict()["ranks"][0]["tensors"]) == len(grace.state_dict()["ranks"][0]["tensors"])

    on_ranks(2, work)


def test_a_released_checkpoint_loads_under_wrapped_names_before_the_object_is_bound():
    for spec, state in torch.load(SAVED[0], weights_only=True).items():

        def work(me, spec=spec, state=state):
            plain, wrapped = grace_from_params(spec), grace_from_params(spec)
            plain.load_state_dict(state), wrapped.load_state_dict(state)
            gradient = small_gradient(2, me.rank)
            assert torch.equal(
                me.bind(plain).step(gradient, "weight"), me.bind(wrapped).step(gradient, "_orig_mod.weight")
            )

        on_ranks(2, work)


def test_a_layer_that_is_called_module_keeps_its_own_state():
    def work(me):
        grace, resumed = me.make("topk:0.5"), me.make("topk:1")
        grace.step_all([("weight", torch.tensor([1.0, 9])), ("module.weight", torch.tensor([2.0, 9]))])
        resumed.load_state_dict(grace.state_dict())
        return resumed.step_all([(name, torch.zeros(2)) for name in ("module.module.weight", "module.weight")])

    assert [mean.tolist() for mean in on_ranks(1, work)[0]] == [[2, 0], [1, 0]]


@pytest.mark.parametrize("world", [1, 2, 4])
def test_gathering_needs_room_for_the_ranks_states_and_one_more(world):
    graces = [grace_from_params("topk:0.01") for _ in range(world)]
    cluster = Cluster(world)

    def step(rank):
        graces[rank].bind(cluster.transports[rank])
        graces[rank].step_all(
            [(str(index), torch.full((2**17,), 1.0 + rank)) for index in range(8)] + [("e", torch.ones(0))]
        )

    cluster.run(step)
    tracemalloc.start()
    states = cluster.run(lambda rank: graces[rank].gather_state_dict())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The ranks are threads of one process.
    assert world < peak / world / (4 * 2**20) < world + 1
    torch.save(states[0], io.BytesIO())
    assert [float(own["state"]["memory.residuals"]["7"][-1]) for own in states[0]["ranks"]] == [*range(1, world + 1)]
