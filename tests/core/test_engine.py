import random
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from grace_dl import GraceError
from grace_dl.compat.communicator import session_of
from grace_dl.dist import grace_from_params
from grace_dl.dist.communicator.allreduce import Allreduce
from grace_dl.dist.communicator.broadcast import Broadcast
from grace_dl.dist.compressor.powersgd import PowerSGDCompressor
from grace_dl.dist.memory.powersgd import PowerSGDMemory
from grace_dl.errors import TransportError
from grace_dl.kernels.host import HOST
from grace_dl.transports.in_process import Cluster, InProcessTransport
from support.copies import deep_copied, pickled
from support.promises import SPECS, exchange, fingerprint
from support.reference import Simulation, assert_matches
from support.threads import on_ranks


def alone(spec):
    grace = grace_from_params(spec)
    grace.bind(Cluster(1).transports[0])
    return grace


@pytest.mark.parametrize("copy_of", [deep_copied, pickled])
@pytest.mark.parametrize("is_registered", [False, True])
@pytest.mark.parametrize("spec", SPECS)
def test_a_copy_between_two_steps_goes_on_as_the_original_does(spec, is_registered, copy_of):
    grace, transport = grace_from_params(spec), Cluster(1).transports[0]
    grace.bind(transport)
    first, *later = torch.randn(3, 40, 50, generator=torch.Generator().manual_seed(0))
    if is_registered:
        grace.register([("w", first)])
    grace.step(first, "w")
    other = copy_of(grace, transport)
    assert session_of(other).ledger.device is session_of(other).devices[None] is HOST
    for gradient in later:
        assert torch.equal(other.step(gradient, "w"), grace.step(gradient, "w"))


@pytest.mark.parametrize("seed", range(12))
def test_random_models_orders_and_buckets(seed):
    choose = random.Random(seed)
    spec, world = choose.choice(SPECS), choose.randint(2, 5)
    shapes = [tuple(choose.choice([1, 2, 7, 31, 64]) for _ in range(choose.randint(0, 2))) for _ in range(9)]
    gradients = [
        np.random.default_rng([seed, index]).normal(0, 0.02, (3, world, *shape)).astype(np.float32)
        for index, shape in enumerate(shapes)
    ]
    bucket_mb = choose.choice([1e-6, 0.002, 1])

    def work(me):
        grace, shuffle, results = me.make(spec, f"bucket_mb={bucket_mb}"), random.Random(me.rank), []
        grace.register([(str(index), torch.empty(shape)) for index, shape in enumerate(shapes)])
        for step in range(3):
            sent = {
                i: grace.send_step(torch.tensor(gradients[i][step, me.rank]), str(i))
                for i in shuffle.sample(range(9), 9)
            }
            results.append({index: grace.receive_step(*sent[index]) for index in sorted(sent)})
        return results

    first, *others = on_ranks(world, work, ordered=bool(seed % 2))
    assert {fingerprint(other) for other in others} == {fingerprint(first)}
    for index, steps in enumerate(gradients):
        simulation = Simulation(spec, index)
        for result, step in zip(first, steps):
            assert_matches(result[index].numpy(), simulation.step(step), spec)


@pytest.mark.parametrize(
    ("skip", "dense"),
    [
        ("skip=100", {"bias", "seven"}),
        ("skip=mat", {"matrix"}),
        ("skip=*v", {"conv"}),
        ("skip=^(conv|bias)$", {"conv", "bias"}),
        ("skip=8,skip=^.{4,4}$", {"seven", "conv", "bias"}),
    ],
)
def test_skipped_tensors_go_dense(skip, dense):
    def work(me):
        results = exchange(me.make("topk:0.01", skip), me.gradients(0))
        return {
            name
            for name in ("conv", "bias", "matrix", "seven")
            if np.allclose(results[name], np.mean(me.everyones(0, name), 0))
        }

    assert on_ranks(2, work) == [dense] * 2


def test_warmup_is_dense_and_then_the_ratio_can_change_with_memory_kept():
    grace, gradient = alone("topk:0.5,warmup_steps=2"), torch.arange(1.0, 9)
    assert all(torch.equal(grace.step(gradient, "x"), gradient) for _ in range(2))
    assert grace.step(gradient, "x").tolist() == [0, 0, 0, 0, 5, 6, 7, 8]
    grace.compressor.compress_ratio = 0.25
    assert grace.step(torch.zeros(8), "x").tolist() == [0, 0, 3, 4, 0, 0, 0, 0]
    assert grace.memory.residuals["x"].tolist() == [1, 2, 0, 0, 0, 0, 0, 0]


def test_residual_beta_and_gamma():
    grace = alone("topk:0.5,beta=0.5,gamma=2")
    assert grace.step(torch.tensor([1.0, 3]), "x").tolist() == [0, 6]
    assert grace.step(torch.tensor([1.0, 0]), "x").tolist() == [3, 0]


def test_dgc_clips_at_the_root_mean_square_norm():
    def work(me):
        return me.make("dgc:1,gradient_clipping=true").step(torch.tensor([[7.0, 0], [0.0, -1]][me.rank]), "x").tolist()

    assert on_ranks(2, work) == [[2.5, -0.5]] * 2


@pytest.mark.parametrize("spec", SPECS)
def test_a_changing_loss_scale_changes_only_the_units(spec):
    def work(me):
        scaled, plain, scaler = me.make(spec), me.make(spec), SimpleNamespace()
        scaled.use_scaler(SimpleNamespace(get_scale=lambda: scaler.scale))
        for step, scaler.scale in enumerate([1024.0, 256.0, 512.0]):
            result = exchange(scaled, {name: each * scaler.scale for name, each in me.gradients(step).items()})
            for name, expected in exchange(plain, me.gradients(step)).items():
                assert_matches(result[name].numpy() / scaler.scale, expected.numpy(), spec, name)

    on_ranks(2, work)


def test_faults_of_grace_that_we_do_not_have():
    negative, constant = -torch.tensor([0.001, 0.5]), torch.full((8,), 0.25)
    assert alone("threshold:0.01").step(negative, "x").tolist() == [0, -0.5]
    assert not alone("threshold:1").step(negative, "x").any()
    assert torch.equal(alone("terngrad").step(constant, "x"), constant)
    assert on_ranks(2, lambda me: me.make("efsignsgd").step(constant, "x").tolist()) == [pytest.approx([0.25] * 8)] * 2
    grace = alone("randomk:0.5,memory=none")
    first, second = (grace.step(torch.ones(1000), "x") for _ in range(2))
    assert first.sum() == second.sum() == 500 and not torch.equal(first, second)


def test_powersgd_keeps_its_warm_start_and_recovers_from_a_zero_gradient():
    compressor = PowerSGDCompressor()
    grace = Allreduce(compressor, PowerSGDMemory(compressor.q_memory, compress_rank=2))
    grace.bind(Cluster(1).transports[0])
    assert not grace.step(torch.zeros(30, 20), "x").any()
    of_rank_two = torch.randn(30, 2, generator=torch.Generator().manual_seed(0)) @ torch.eye(2, 20)
    torch.testing.assert_close(grace.step(of_rank_two, "x"), of_rank_two, atol=1e-4, rtol=0)
    assert compressor.q_memory["x"].shape == (2, 20) and compressor.q_memory["x"].any()


def test_float64_goes_dense_exactly():
    mean = torch.tensor([1 + 2.0**-40, 2.0**1000], dtype=torch.float64)
    results = on_ranks(2, lambda me: me.make("none").step(mean * (0.5 + me.rank), "x"))
    assert all(torch.equal(result, mean) for result in results)


def test_bfloat16_sums_on_many_ranks_of_a_transport_without_them():
    results = on_ranks(6, lambda me: me.make("bf16").step(torch.full((5,), 6.0 * me.rank), "x").tolist())
    assert results == [[15.0] * 5] * 6


def test_threads_do_not_change_the_result(monkeypatch):
    gradients = {str(index): torch.randn(600_000, generator=torch.Generator().manual_seed(index)) for index in range(4)}
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append([exchange(alone(spec), gradients) for spec in ("topk:0.01", "threshold:2")])
    assert fingerprint(results[0]) == fingerprint(results[1])
    assert any(thread.name.startswith("grace_dl") for thread in threading.enumerate())


def test_more_unregistered_tensors_than_checks_in_flight():
    def work(me):
        grace = me.make("powersgd:1")
        sent = [grace.send_step(torch.full((8, 8), float(index + me.rank)), str(index)) for index in range(70)]
        return [float(grace.receive_step(*each).mean()) for each in sent]

    for ordered in (False, True):
        assert on_ranks(2, work, ordered)[0] == pytest.approx([index + 0.5 for index in range(70)], rel=1e-5)


def test_a_changed_shape_is_refused_and_nothing_is_lost():
    def work(me):
        grace = me.make("topk:0.5")
        grace.step(torch.tensor([1.0, 2]), "x")
        for odd in (True, me.rank == 1):
            with pytest.raises(GraceError, match=r"'x' has shape \(3,\), but .* shape \(2,\)"):
                grace.step(torch.ones(3 if odd else 2), "x")
        with pytest.raises(GraceError, match="has shape"):
            grace.register([("y", torch.ones(1)), ("x", torch.ones(3))])
        return grace.step(torch.zeros(2), "x").tolist(), grace.stats()["steps"]

    assert on_ranks(2, work) == [([1, 0], 2)] * 2


def test_misuse_is_named():
    grace = alone("topk:0.5")
    with pytest.raises(GraceError, match="int64, but only floats"):
        grace.step(torch.arange(3), "x")
    with pytest.raises(GraceError, match="takes torch tensors, not ndarray"):
        grace.step(np.ones(3), "x")
    with pytest.raises(GraceError, match="Two tensors are named 'a'"):
        grace.register([("a", torch.ones(1)), ("a", torch.ones(1))])
    with pytest.raises(GraceError, match="above the limit"):
        grace.register([("a", torch.empty(2**31, device="meta"))])
    with pytest.raises(GraceError, match="is for torch, but was given to mxnet"):
        grace.bind("horovod", framework="mxnet")
    grace.register([("a", torch.ones(2)), ("b", torch.ones(2))])
    sent = grace.send_step(torch.ones(2), "a")
    for attempt, message in [
        (lambda: grace.send_step(torch.ones(2), "a"), "sent again"),
        (lambda: grace.send_step(torch.ones(3), "b"), "was registered as float32 of shape"),
        (lambda: grace.receive_step(*sent), "such as 'b'"),
        (grace.state_dict, "while gradients were being exchanged"),
    ]:
        with pytest.raises(GraceError, match=message):
            attempt()
    grace.send_step(torch.ones(2), "b")
    assert grace.receive_step(*sent).tolist() == [1, 0]


def test_a_wrong_world_size_or_rank_reaches_every_rank():
    def work(me):
        with pytest.raises(GraceError, match="world_size=3 was given, but there are 2 ranks"):
            me.make("none", f"world_size={2 + me.rank}").step(torch.ones(1), "x")
        parts = me.make("none")
        with pytest.raises(GraceError, match="rank=0 was given, but this is rank 1"):
            me.bind(Broadcast(parts.compressor, parts.memory, 2, rank=0)).step(torch.ones(1), "x")

    on_ranks(2, work)


def test_without_a_started_transport_it_says_so():
    with pytest.raises(GraceError, match="init_process_group"):
        grace_from_params("none").step(torch.ones(1), "x")


def test_a_silent_rank_is_a_timeout():
    grace = grace_from_params("topk:0.5,timeout=0.05")
    grace.bind(Cluster(2).transports[0])
    with pytest.raises(TransportError, match="No answer from the other ranks within 0.05 s"):
        grace.step(torch.ones(2), "x")


class Damaging(InProcessTransport):
    """Overwrites one word of every payload."""

    generator = None

    def gather(self, name, words):
        if self.generator and "check" not in name:
            words = words.copy()
            words[self.generator.randrange(min(len(words), 24))] = self.generator.choice([-1, 0, 3, 999, 2**31 - 1])
        return super().gather(name, words)


@pytest.mark.parametrize("spec", ["topk:0.1", "threshold:0.01", "adaq:0.1", "inceptionn", "sketch:5"])
def test_damaged_payloads_are_refused_or_harmless_and_a_checkpoint_recovers(spec):
    transport, grace, refused = Damaging(Cluster(1), 0), grace_from_params(f"{spec},memory=residual"), 0
    grace.bind(transport)
    saved, transport.generator = grace.state_dict(), random.Random(0)
    for _ in range(60):
        try:
            assert grace.step(torch.linspace(-2, 2, 70) ** 5, "x").shape == (70,)
        except TransportError:
            refused += 1
            with pytest.raises(GraceError, match="cannot be trusted .* Load a checkpoint"):
                grace.step(torch.ones(70), "x")
            grace.load_state_dict(saved)
    assert refused or spec.startswith("sketch")


def test_gathered_payloads_are_decoded_into_one_buffer():
    gradients, peaks = {world: [torch.ones(2**19) for _ in range(world)] for world in (2, 8)}, {}
    for world, own in gradients.items():
        graces = [grace_from_params("efsignsgd") for _ in own]
        for grace, transport in zip(graces, Cluster(world).transports):
            grace.bind(transport)
        sent = [grace.send_step(gradient, "x") for grace, gradient in zip(graces, own)]
        for ticket, _ in sent:
            ticket.step.start_full_buckets()
        tracemalloc.start()
        assert graces[0].receive_step(*sent[0]) is own[0]
        peaks[world] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peaks[8] < 4 * 2**19 / 2


def test_memory_is_float32_for_halves():
    grace = alone("topk:0.1")
    for small in (1, 2.0**-12):
        grace.step(torch.tensor([8, small], dtype=torch.bfloat16), "x")
    assert grace.memory.residuals["x"].tolist() == [0, 1 + 2.0**-12]


@pytest.mark.parametrize("spec", ["topk:0.1", "powersgd:2"])
def test_an_exchange_stays_in_flight_while_others_are_made_and_polling_completes_it(spec):
    graces = [[grace_from_params(spec) for _ in range(2)] for _ in range(2)]
    for rank, transport in enumerate(Cluster(2).transports):
        for grace in graces[rank]:
            grace.bind(transport)
    gradients = [torch.randn(20, 30, generator=torch.Generator().manual_seed(rank)) for rank in range(2)]

    def send(which):
        return [own[which].send_step(gradient.clone(), "x") for own, gradient in zip(graces, gradients)]

    def receive(which, sent):
        # One thread plays both ranks, so no call may have to wait.
        for _ in range(4):
            is_done = [session_of(own[which]).poll() for own in graces]
        assert is_done == [True, True]
        return [own[which].receive_step(*each) for own, each in zip(graces, sent)]

    early = [graces[0][0].send_step(gradients[0].clone(), "x")]
    assert not session_of(graces[0][0]).poll()
    early.append(graces[1][0].send_step(gradients[1].clone(), "x"))
    expected = receive(1, send(1))
    receive(1, send(1))
    torch.testing.assert_close(receive(0, early), expected, rtol=0, atol=0)
