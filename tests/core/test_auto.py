"""`auto` on a clock of the test's own, which runs by the bytes that are sent and by a price for each method."""

import io
import itertools
import pickle
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from grace_dl import GraceError
from grace_dl.auto import communicator, link
from grace_dl.auto.candidates import NONE, read_candidates
from grace_dl.auto.trials import Trials
from grace_dl.compat import params
from grace_dl.compat.communicator import session_of
from grace_dl.dist import grace_from_params
from support import promises
from support.promises import exchange, fingerprint
from support.threads import on_ranks

SHAPES = {"matrix": (96, 128), "bias": (300,), "conv": (16, 8, 3, 3), "scalar": (), "empty": (0, 3)}
DENSE_BYTES = 4 * sum(int(np.prod(shape)) for shape in SHAPES.values())
#: Seconds of local work for a whole gradient.
WORK = {"none": 0.0, "bf16": 1.0, "fp16": 1.0, "qsgd": 2.0, "powersgd": 3.0, "topk": 1.0, "efsignsgd": 1.0}
#: Seconds that a dense gradient takes on the link, and what wins there.
FAST, MIDDLING, SLOW = 0.5, 3.0, 300.0
WINNERS = {FAST: "none", MIDDLING: "bf16", SLOW: "powersgd:4"}
_here = threading.local()


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    for module in (communicator, link):
        monkeypatch.setattr(module, "perf_counter", lambda: _here.job.now())


class Job:
    """One rank's training, which notes the method of each step and sums the results."""

    def __init__(self, me, dense_seconds, spec="auto", compute=1.0, **work):
        self.me, self.grace, self.compute = me, me.make(spec), compute
        self.dense_seconds, self.work = dense_seconds, {**WORK, **work}
        self.seconds, self.counted, self.methods, self.results = 0.0, self.grace.stats(), [], []

    def now(self):
        before, self.counted = self.counted, self.grace.stats()
        sent, dense = (self.counted[key] - before[key] for key in ("sent_bytes", "dense_bytes"))
        work = self.work[self.grace.compressor.method.codec.name]
        self.seconds += (sent * self.dense_seconds + dense * work) / DENSE_BYTES
        return self.seconds

    def step(self, way=exchange, change=dict):
        _here.job, self.counted = self, self.grace.stats()
        self.seconds += self.compute
        method = self.grace.compressor.method.spec
        self.results.append(way(self.grace, change(gradients(self.counted["steps"], self.me.rank))))
        self.methods.append(method)
        return self.results[-1]

    def settle(self, way=exchange):
        while self.grace.choice is None:
            self.step(way)
            assert len(self.methods) < 60
        return self

    def until(self, method):
        """Up to the switch to it."""
        while self.grace.compressor.method.codec.name != method:
            self.step()
        return self


def gradients(step, rank):
    generator = np.random.RandomState([rank, step])
    return {name: torch.tensor(generator.standard_normal(shape), dtype=torch.float32) for name, shape in SHAPES.items()}


def one_by_one(grace, named):
    return {name: grace.step(gradient, name) for name, gradient in named.items()}


def unregistered(grace, named):
    sent = {name: grace.send_step(gradient, name) for name, gradient in named.items()}
    return {name: grace.receive_step(*sent[name]) for name in named}


def in_any_order(grace, named):
    if not grace.stats()["steps"]:
        grace.register(named.items())
    results = unregistered(grace, dict(list(named.items())[:: -1 if _here.job.me.rank % 2 else 1]))
    return {name: results[name] for name in named}


def assert_nothing_lost(results, worlds, atol=2e-4):
    """`worlds` holds the number of ranks in each step."""
    for name in SHAPES:
        inputs = sum(gradients(step, rank)[name] / world for step, world in enumerate(worlds) for rank in range(world))
        torch.testing.assert_close(sum(result[name] for result in results), inputs, rtol=0, atol=atol)


def through_a_file(state):
    saved = io.BytesIO()
    torch.save(state, saved)
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=True)


@pytest.mark.parametrize("way", [exchange, one_by_one, unregistered, in_any_order])
@pytest.mark.parametrize("dense_seconds", WINNERS)
def test_all_ranks_choose_what_suits_the_link_and_one_says_so(dense_seconds, way, caplog):
    def work(me):
        job = Job(me, dense_seconds, compute=1.0 + me.rank).settle(way)
        job.step(way), job.step(way)
        return job.grace.choice, job.methods, fingerprint(job.results)

    first, second = on_ranks(2, work, ordered=way is in_any_order)
    choice = first[0]
    assert first == second and choice.spec == WINNERS[dense_seconds] and choice.steps == len(first[1]) - 2
    assert caplog.messages == [f"grace_dl: auto chose {choice.spec}. {choice.reason}"]
    assert choice.reason.startswith("Compression would be slower" if dense_seconds == FAST else "It makes the fastest")


def test_a_slow_link_never_carries_a_dense_step():
    for job in on_ranks(2, lambda me: Job(me, SLOW).settle()):
        assert job.methods == ["powersgd:4"] * 3
        assert "Not tried, as their bytes alone would take: none 300" in job.grace.choice.reason


def test_the_gentler_method_wins_unless_the_whole_step_gains():
    for compute, winner in ((1.0, "bf16"), (20.0, "none")):
        choice, _ = on_ranks(2, lambda me, compute=compute: Job(me, MIDDLING, compute=compute).settle().grace.choice)
        assert choice.spec == winner
    assert choice.reason.startswith("No method that compresses more makes a step 5% faster")


def test_first_use_and_a_stray_delay_are_not_a_methods_cost():
    def work(me):
        job = Job(me, MIDDLING).until("bf16")
        for job.work["bf16"] in (5000.0, 50.0, 1.0):
            job.step()
        return job.settle().grace.choice.spec

    assert on_ranks(2, work) == ["bf16"] * 2


@pytest.mark.parametrize(
    ("jitter", "winner", "words"),
    [
        (0.1, "bf16", "Its gain over dense, 500 ms, exceeds the timings' spread of 200 ms."),
        (0.4, "none", "The gain of bf16, 500 ms, is within the timings' spread of 800 ms: "),
    ],
)
def test_dense_is_left_only_for_a_gain_beyond_the_spread_of_the_timings(jitter, winner, words):
    def work(me):
        job, delays = Job(me, MIDDLING, "auto,among=bf16"), itertools.cycle([-jitter, 0.0, jitter])
        while job.grace.choice is None:
            job.work["bf16"] = 1.0 + next(delays)
            job.step()
        return job.grace.choice

    first, second = on_ranks(2, work)
    assert first == second and first.spec == winner and words in first.reason


def tried(seconds_of, dense_on_the_wire=0.5):
    """Finished trials of dense and two methods. `seconds_of(spec)` is the time of that method's next exchange."""
    methods = read_candidates(["bf16", "qsgd:127"])
    costs = {each: SimpleNamespace(bytes=dense_on_the_wire / 2**place) for place, each in enumerate(methods)}
    trials = Trials(costs, SimpleNamespace(rate=1.0, latency=0.0), methods[-1])
    while not trials.finished:
        trials.record(seconds_of(trials.method.spec), 0.1)
    return trials


@pytest.mark.parametrize(("dense", "least", "most"), [(1.0, 0, 15), (3.0, 290, 300)])
def test_noise_alone_seldom_makes_it_leave_dense_and_hides_no_large_gain(dense, least, most):
    noise = np.random.RandomState(0)
    runs = [tried(lambda spec: (dense if spec == "none" else 1.0) + noise.uniform()) for _ in range(300)]
    assert least <= sum(trials.method != NONE for trials in runs) <= most


@pytest.mark.parametrize(("dense", "winner"), [(3.3, "none"), (9.0, "qsgd:127")])
def test_dense_is_timed_after_all_if_its_bytes_do_not_settle_the_matter(dense, winner):
    seconds = {"none": [dense], "bf16": [8.0], "qsgd:127": [2.0, 0.3, 3.0]}
    cycles = {spec: itertools.cycle(each) for spec, each in seconds.items()}
    trials = tried(lambda spec: next(cycles[spec]), dense_on_the_wire=3.2)
    assert trials.method.spec == winner and f"none {1000 * dense + 100:.0f} ms" in trials.reason()


@pytest.mark.parametrize("way", [exchange, one_by_one, in_any_order])
@pytest.mark.parametrize(
    ("world", "among"), [(2, "qsgd:127 powersgd:4"), (3, "efsignsgd powersgd:2 topk:0.01"), (5, "powersgd:1 topk:0.1")]
)
def test_switching_loses_no_gradient(world, among, way):
    def work(me):
        job = Job(me, FAST, ",".join(["auto", *(f"among={each}" for each in among.split())])).settle(way)
        job.step(way)
        assert not any(job.grace.state_dict()["ranks"][0]["state"].values())
        return job

    job = on_ranks(world, work)[0]
    assert job.grace.choice.spec == "none" and len(set(job.methods)) > 2
    assert world < 5 or "topk:0.1,communicator=alltoall" in job.methods
    assert_nothing_lost(job.results, [world] * len(job.results))


def test_the_residual_is_handed_over_at_the_current_loss_scale():
    def work(me):
        job, scales = Job(me, FAST, "auto,among=powersgd:4"), itertools.cycle([1024.0, 2.0, 64.0])
        while job.methods[-2:] != ["none"] * 2:
            scale = next(scales)
            job.grace.use_scaler(SimpleNamespace(get_scale=lambda scale=scale: scale))
            for result in job.step(change=lambda named, s=scale: {name: s * named[name] for name in named}).values():
                result /= scale
        return job.results

    results = on_ranks(2, work)[0]
    assert_nothing_lost(results, [2] * len(results))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_an_inf_shows_in_every_step_and_types_are_kept(dtype):
    def work(me):
        job = Job(me, FAST)

        def poisoned(named):
            named["conv"][0, 0, 0, 0] = float("inf") if me.rank and job.methods[-1:] != [method] else 0.0
            return {name: gradient.to(dtype) for name, gradient in named.items()}

        while job.methods[-2:] != ["none"] * 2:
            method = job.grace.compressor.method.spec
            result = job.step(change=poisoned)
            spoilt = [name for name in result if not torch.isfinite(result[name]).all()]
            assert spoilt == ([] if job.methods[-2:] == [method] * 2 else ["conv"])
            assert {each.dtype for each in result.values()} == {dtype}

    on_ranks(2, work)


def test_a_failed_step_keeps_the_residual_that_it_was_to_send():
    def work(me):
        job = Job(me, FAST, "auto,among=powersgd:4").until("none")
        job.grace.seed = me.rank
        with pytest.raises(GraceError, match="seed is 0 on rank 0, 1 on rank 1"):
            job.step()
        job.grace.seed = 0
        with pytest.raises(GraceError, match="'matrix' is float32 of shape .* but was registered as"):
            job.step(change=lambda named: {**named, "matrix": torch.zeros(3)})
        job.step()
        return job.results

    results = on_ranks(2, work)[0]
    assert_nothing_lost(results, [2] * len(results))


@pytest.mark.parametrize("dense_seconds", WINNERS)
def test_a_checkpoint_keeps_the_choice_bit_for_bit(dense_seconds, caplog):
    def work(me):
        job = Job(me, dense_seconds).settle()
        states = through_a_file([job.grace.state_dict(), job.grace.gather_state_dict()])
        expected = fingerprint([job.step(), job.step()])
        for state in states:
            resumed = Job(me, SLOW if dense_seconds == FAST else FAST)
            resumed.grace.load_state_dict(state)
            assert resumed.grace.choice == job.grace.choice
            assert fingerprint([resumed.step(), resumed.step()]) == expected
            assert resumed.grace.stats() == job.grace.stats()

    on_ranks(2, work)
    assert caplog.messages[-1].startswith(f"grace_dl: auto keeps its checkpoint's {WINNERS[dense_seconds]}. ")


@pytest.mark.parametrize("moment", ["powersgd", "qsgd", "none", "settled"])
def test_a_checkpoint_of_any_moment_loads_on_more_ranks_and_loses_nothing(moment):
    spec = "auto,among=qsgd:127,among=powersgd:4"

    def before(me):
        job = Job(me, FAST, spec)
        job.step()
        job.settle() if moment == "settled" else job.until(moment)
        return job.results, job.grace.gather_state_dict()

    def after(me):
        job, unbound = Job(me, FAST), grace_from_params(spec)
        unbound.load_state_dict(through_a_file(state))
        job.grace = me.bind(unbound)
        job.settle().step()
        return job.results

    earlier, state = on_ranks(2, before)[0]
    later = on_ranks(3, after)[0]
    assert (len(later) == 1) == (moment == "settled")
    assert_nothing_lost([*earlier, *later], [2] * len(earlier) + [3] * len(later))


def test_many_ranks_trade_slices_where_the_transport_can():
    def choose(me):
        job = Job(me, SLOW, "auto,among=efsignsgd").settle()
        job.step()
        return job.grace.choice.spec, job.grace.gather_state_dict()

    def move(me):
        job = Job(me, SLOW)
        session_of(job.grace).channel.transport.has_alltoall = False
        job.grace.load_state_dict(state)
        job.step()
        return job.grace.choice.spec

    assert on_ranks(2, choose)[0][0] == "efsignsgd:0.1"
    spec, state = on_ranks(6, choose)[0]
    assert spec == "efsignsgd:0.1,communicator=alltoall"
    assert on_ranks(6, move) == ["efsignsgd:0.1"] * 6


def test_once_settled_it_is_the_chosen_method_and_looks_at_no_clock():
    def work(me):
        job, fixed = Job(me, MIDDLING).settle(), me.make("bf16")
        job.step()
        before, _here.job = job.grace.stats()["sent_bytes"], None
        results = [exchange(grace, gradients(0, me.rank)) for grace in (job.grace, fixed)]
        assert fingerprint(results[:1]) == fingerprint(results[1:])
        assert job.grace.stats()["sent_bytes"] - before == fixed.stats()["sent_bytes"]

    on_ranks(2, work)


def test_it_chooses_again_on_request():
    def work(me):
        job = Job(me, SLOW).settle()
        job.dense_seconds = FAST
        job.grace.choose_again()
        return job.settle().grace.choice.spec

    assert on_ranks(2, work) == ["none"] * 2


def test_trials_start_over_if_one_rank_forgets_them():
    def work(me):
        job = Job(me, FAST).until("bf16")
        if me.rank:
            job.grace.load_state_dict(job.grace.state_dict())
        return job.settle().grace.choice

    first, second = on_ranks(2, work)
    assert first == second and first.spec == "none"


def test_the_common_settings_apply():
    def work(me):
        job = Job(me, SLOW, "auto,warmup_steps=4,skip=conv,seed=3,bucket_mb=0.01").settle()
        exact = [
            [
                name
                for name in ("matrix", "conv")
                if torch.allclose(2 * result[name] - own[name], other[name], atol=1e-5)
            ]
            for step, result in enumerate(job.results)
            for own, other in [(gradients(step, 0), gradients(step, 1))]
        ]
        assert exact[:4] == [["matrix", "conv"]] * 4 and exact[4:] == [["conv"]] * (len(exact) - 4) != []

    on_ranks(2, work)


@pytest.mark.parametrize(("world", "spec"), [(1, "auto"), (2, "auto,skip=1e9"), (2, "auto,among=none")])
def test_with_nothing_to_gain_it_tries_nothing(world, spec):
    job = on_ranks(world, lambda me: Job(me, SLOW, spec).settle())[0]
    assert job.grace.choice.spec == "none" and len(job.results) <= 2
    assert_nothing_lost(job.results, [world] * len(job.results))


@pytest.mark.parametrize("other", ["none", "powersgd:4", "auto,among=bf16,among=powersgd:4"])
def test_a_rank_with_another_method_is_named(other):
    def work(me):
        with pytest.raises(
            GraceError, match=r"compressor is auto \(trying none or bf16 or fp16.* on rank 0, .* rank 1"
        ):
            Job(me, FAST, other if me.rank else "auto").grace.step_all(gradients(0, 0).items())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(communicator, "perf_counter", float)
        on_ranks(2, work, ordered=True)


@pytest.mark.parametrize("promise", [promises.keeps_shape_type_and_input, promises.leaves_the_users_generators_alone])
def test_promises_of_the_first_step(promise, monkeypatch):
    monkeypatch.undo()
    first, second = on_ranks(2, lambda me: promise(me, "auto"))
    assert first == second


@pytest.mark.parametrize(
    "given",
    [
        "auto,among=topk:0.01,among=qsgd:15,warmup_steps=2",
        " AUTO , Among = Top-K:1% , among=QSGD:15, Warmup-Steps = 2,",
        "'auto:among=topk:ratio=1e-2,warmup_steps=2,among=qsgd:15'",
        {"compressor": "Auto", "among": ["topk:1%", "qsgd:15"], "warmup_steps": "2", "compress_ratio": 0.3},
        {"compressor": "auto", "memory": "auto", "among": ("none", "topk:1%", "qsgd:15"), "warmup_steps": 2},
    ],
)
@pytest.mark.filterwarnings("error")
def test_spellings(given):
    grace = pickle.loads(pickle.dumps(grace_from_params(given)))
    assert [each.spec for each in grace._candidates] == ["none", "topk:0.01", "qsgd:15"]
    assert (type(grace).__name__, grace.warmup_steps, grace.choice, grace.is_vote) == ("Auto", 2, None, False)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("atuo", "Did you mean 'auto'"),
        ("auto:0.01", "auto has no setting"),
        ("auto,memory=residual", "chooses the method, memory and communicator, has no setting memory. It takes: among"),
        ("auto,among=topq", "Did you mean 'topk'"),
        ("auto,among=auto", "auto itself"),
        ("auto,among=signsgd", "other settings of the optimizer"),
        ("auto,among=dgc:0.01", "other settings of the optimizer"),
        ("auto,among=threshold", "cannot be known ahead"),
        ("auto,timeout=0", "above 0"),
        ("topk,among=bf16", "has no setting among"),
        ({"compressor": "auto", "among": "topk,memory=none"}, "only the method's own settings"),
        ({"compressor": "auto", "among": 3}, "among takes strings"),
        ({"compressor": "auto", "memory": "residuals"}, "Did you mean 'residual'"),
    ],
)
def test_bad_input_names_cause_and_cure(given, message):
    with pytest.raises(GraceError, match=message):
        grace_from_params(given)


def test_a_dicts_memory_and_communicator_are_set_aside_with_one_warning(monkeypatch):
    monkeypatch.setattr(params, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            grace_from_params({"compressor": "auto", "memory": "residual", "communicator": "allgather"})
    assert [str(each.message).split(",")[0][-6:] for each in caught] == ["memory", "icator"]
