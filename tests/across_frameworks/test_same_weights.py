"""Every framework's optimizer, on every transport, turns the same gradients into the same weights."""

import functools
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_equal

from support.byteps_cluster import cluster
from support.known_gradients import plain_means, top_k_means
from support.launch import horovodrun, run, run_cases, stack_python

WORKER = Path(__file__).with_name("worker.py")
SPECS = ["none", "fp16", "topk:0.25", "efsignsgd", "signsgd", "qsgd:15", "randomk:0.25", "threshold:1.0", "powersgd:2"]
#: By size, since each framework has its own names.
SPECS += ["topk:0.25,bits=4", 'topk:0.25,layers={"31": "fp16", "300": "efsignsgd", "1201": "powersgd:2"}']
REFERENCE = ("torch", "horovod")
OTHERS = [("torch", "ddp"), ("torch", "byteps")] + [
    (framework, upstream) for framework in ("tensorflow", "mxnet") for upstream in ("horovod", "byteps")
]


def torchrun(ranks, command):
    python, *script = command
    options = ["--nproc-per-node", ranks, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    return run([python, "-m", "torch.distributed.run", *options, "--local-addr", "127.0.0.1", *script])


@functools.lru_cache(maxsize=None)
def trained(framework, transport):
    launch = functools.partial({"horovod": horovodrun, "byteps": cluster, "ddp": torchrun}[transport], 2)
    return run_cases(launch, WORKER, framework, transport, *SPECS, python=stack_python(framework))


def test_the_reference_follows_the_definition():
    for index, weight in enumerate(trained(*REFERENCE)["topk:0.25"][0]):
        assert_allclose(weight, -0.5 * top_k_means(weight.shape, index).sum(axis=0), atol=1e-6)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(("framework", "transport"), OTHERS)
def test_the_same_weights(framework, transport, spec):
    first, second = trained(framework, transport)[spec]
    assert_equal(first, second)
    for weight, expected in zip(first, trained(*REFERENCE)[spec][0]):
        assert expected.any()
        assert_allclose(weight, expected, atol=1e-5)


@pytest.mark.parametrize(("framework", "transport"), [REFERENCE, *OTHERS])
def test_auto_agrees_on_a_choice_keeps_it_and_loses_nothing(framework, transport):
    first, second = trained(framework, transport)["auto"]
    assert_equal(first[:3], second[:3])
    (spec, _, steps), resumed, weights, _ = first
    assert resumed == first[0]
    for index, weight in enumerate(weights):
        held = sum(each for rank in (first, second) for each in rank[3].values() if each.shape == weight.shape) / 2
        expected = -0.5 * (plain_means(weight.shape, index, steps + 1).sum(axis=0) - held)
        # Once it has been chosen, qsgd has no memory for its noise, which grows with the residual that it takes over.
        assert_allclose(weight, expected, atol=0.25 if spec == "qsgd:127" else 1e-4)
