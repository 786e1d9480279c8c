"""Methods that another package has given a name."""

import json
import runpy
import sys

import pytest
import torch

from grace_dl import GraceError, register_method, registry
from grace_dl.check import check_method
from grace_dl.dist import grace_from_params
from grace_dl.dist.compressor.efsignsgd import EFSignSGDCompressor
from support import promises
from support.launch import ROOT, TESTS, run
from support.layers import with_layers
from support.promises import exchange, fingerprint
from support.researchers import Rounding
from support.threads import on_ranks

EXAMPLE = ROOT / "examples/new_method.py"


@pytest.fixture(autouse=True)
def block_max(monkeypatch):
    monkeypatch.setattr(registry, "_methods", {})
    return runpy.run_path(str(EXAMPLE))["BlockMaxCompressor"]


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 60


@pytest.mark.parametrize(
    "spec", ["block_max:8", "Block-Max,block=8,seed=3", {"compressor": "block_max", "block": 8, "memory": "residual"}]
)
def test_a_spec_builds_it(spec, block_max):
    grace = grace_from_params(spec)
    assert (type(grace.compressor), grace.compressor.block) == (block_max, 8)
    assert (grace.route, type(grace.memory).__name__) == ("allgather", "ResidualMemory")


def test_its_settings_are_its_own_even_where_ours_have_the_same_name():
    @register_method("odd", memory="none", communicator="allreduce")
    class Odd(Rounding):
        def __init__(self, ratio=1, bits=1, mode="", exact=False):
            self.given = ratio, bits, mode, exact

    grace = grace_from_params("odd:7.5,bits=3,mode=fast,exact=true")
    assert (grace.compressor.given, grace.route) == ((7.5, 3, "fast", True), "allreduce")


def test_in_layers_it_gives_what_it_gives_alone_and_resumes():
    layers = {"matrix": "block_max:16", "conv": "block_max:4", "bias": "qsgd:3"}

    def work(me):
        grace, resumed = (with_layers(me, "topk:0.1", layers) for _ in range(2))
        alone = me.make("block_max:16")
        for step in range(2):
            assert torch.equal(*(exchange(each, me.gradients(step))["matrix"] for each in (grace, alone)))
        resumed.load_state_dict(grace.state_dict())
        return [fingerprint([exchange(each, me.gradients(2))]) for each in (grace, resumed)]

    assert len({digest for digests in on_ranks(2, work) for digest in digests}) == 1


def test_it_passes_the_public_check_and_resumes():
    assert check_method("block_max:16").nothing_lost
    first, second = on_ranks(2, lambda me: promises.resumes_bit_for_bit(me, "block_max:16"))
    assert first == second


def test_ranks_that_differ_in_its_settings_hear_of_it():
    def work(me):
        with pytest.raises(GraceError, match="block is 4 on rank 0, 5 on rank 1"):
            exchange(me.make(f"block_max:{4 + me.rank}"), me.gradients(0))

    on_ranks(2, work)


@pytest.mark.parametrize("first, second", [("(0,1)", "(0,3)"), ("{'k':1}", "{'k':2}"), ("None", "2")])
def test_settings_that_are_no_numbers_are_compared_too(first, second):
    @register_method("with-levels")
    class Levels(Rounding):
        def __init__(self, levels):
            self.levels = levels

    def work(me):
        with pytest.raises(GraceError, match="levels is .+ on rank 0, .+ on rank 1"):
            exchange(me.make(f"with-levels:{second if me.rank else first}"), me.gradients(0))

    on_ranks(2, work)


def test_a_setting_that_its_memory_has_too_goes_to_both():
    register_method("own_signs", memory="efsignsgd")(type("Own", (EFSignSGDCompressor,), {}))
    grace = grace_from_params("own_signs:0.3")
    assert grace.compressor.lr == grace.memory.lr == 0.3


class Seeded(Rounding):
    def __init__(self, seed=0):
        pass


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: grace_from_params("blockmux"), "Did you mean 'block_max'"),
        (lambda: grace_from_params("block_max,blok=3"), "Did you mean 'block'"),
        (lambda: grace_from_params("block_max:999"), "block_max cannot be built.*from 1 to 256"),
        (lambda: grace_from_params("auto,among=block_max"), "only a built-in method"),
        (lambda: register_method("top_k")(Rounding), "a method named 'top_k' already"),
        (lambda: register_method("block_max")(Rounding), "a method named 'block_max' already"),
        (lambda: register_method("seeded")(Seeded), "argument 'seed'.*another name"),
        (lambda: register_method("a:b"), "takes a name"),
        (lambda: register_method(Rounding), "takes a name"),
        (lambda: register_method("plain")(dict), "class with compress and decompress"),
    ],
)
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(GraceError, match=message):
        attempt()


def test_an_entry_point_makes_it_known_to_the_commands(tmp_path):
    (tmp_path / "own-1.dist-info").mkdir()
    (tmp_path / "own-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: own\nVersion: 1\n")
    points = "block_max = new_method:BlockMaxCompressor\nrounding = support.researchers:Rounding\nbroken = absent:Own"
    (tmp_path / "own-1.dist-info/entry_points.txt").write_text(f"[grace_dl.methods]\n{points}\n")

    def command(*words, check=True):
        path = f"{tmp_path}:{EXAMPLE.parent}:{TESTS}"
        return run([sys.executable, "-m", "grace_dl.cli", *words], env={"PYTHONPATH": path}, check=check).stdout

    assert "block_max  (from another package)" in command("methods")
    assert "'broken' cannot be loaded from absent:Own" in command("bench", "speed", "broken", check=False)
    command("bench", "speed", "block_max", "rounding", "--only", "local", "--steps", "1", "--json", tmp_path / "out")
    savings = [row["saving"] for row in json.loads((tmp_path / "out").read_text())["local"]]
    assert savings == pytest.approx([64 * 4 / 5, 2], rel=0.03)
