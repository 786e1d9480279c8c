"""Tensors that a script may hand in, but that are no plain gradients."""

import random
import subprocess
import sys

import pytest
import torch

from grace_dl import GraceError
from grace_dl.dist import grace_from_params
from grace_dl.dist.communicator.allgather import Allgather
from grace_dl.dist.compressor.topk import TopKCompressor
from grace_dl.dist.memory.residual import ResidualMemory
from grace_dl.engine.overlaps import Extents
from grace_dl.transports.in_process import Cluster
from support.threads import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated)")
VIEWS = {
    "unfold": lambda base: {"a": base.unfold(0, 12, 3)},
    "as_strided": lambda base: {"a": base.as_strided((10, 10), (2, 1))},
    "expand": lambda base: {"a": base[:10].expand(10, 10)},
    "the same twice": lambda base: {"a": base.view(10, 10), "b": base.view(10, 10)},
    "transposed": lambda base: {"a": base.view(10, 10), "b": base.view(10, 10).t()},
    "a chain": lambda base: {"a": base[:40], "b": base[60:], "c": base[30:70], "d": base[45:50]},
    "read-only first": lambda base: {"a": base.unfold(0, 12, 3), "b": base[50:]},
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("spec", ["none", "topk:0.3", "powersgd:1,memory=none,bucket_mb=1e-6"])
@pytest.mark.parametrize("registered", [True, False])
def test_gradients_that_overlap_get_the_results_of_step(views, spec, registered):
    def work(me):
        named = views(torch.randn(100, generator=torch.Generator().manual_seed(me.rank)))
        grace, expected = me.make(spec), me.make(spec).step_all(named.items())
        if registered:
            grace.register(named.items())
        sent = [grace.send_step(view, name) for name, view in named.items()]
        torch.testing.assert_close([grace.receive_step(*each) for each in sent], expected, rtol=0, atol=0)

    on_ranks(2, work, ordered=True)


def test_neighbours_in_one_buffer_are_still_written_in_place():
    def work(me):
        grace, views = me.make("topk:0.5"), torch.arange(12.0).split(4)
        for _ in range(2):
            sent = {index: grace.send_step(views[index], str(index)) for index in (1, 0, 2)}
            assert all(grace.receive_step(*ticket) is views[index] for index, ticket in sent.items())

    on_ranks(2, work)


def test_memory_that_is_being_summed_in_place_cannot_be_sent_again():
    def work(me):
        grace, gradient = me.make("none"), torch.full((2**19,), 2.0 * me.rank)
        sent = grace.send_step(gradient, "a")
        with pytest.raises(GraceError, match="'b' shares memory with 'a'"):
            grace.send_step(gradient[:5], "b")
        assert grace.receive_step(*sent).eq(1).all()
        assert grace.step(torch.ones(5), "b").eq(1).all()

    on_ranks(2, work)


class OwnAllgather(Allgather):
    def send_receive(self, *arguments):
        return super().send_receive(*arguments)


def alone(make):
    grace = grace_from_params(make) if isinstance(make, str) else make(TopKCompressor(0.5), ResidualMemory())
    grace.bind(Cluster(1).transports[0])
    return grace


UNFIT = {
    "NoneType": lambda: None,
    "list": lambda: [1.0],
    "sparse_csr": lambda: torch.eye(2).to_sparse_csr(),
    "sparse_bsc": lambda: torch.eye(2).to_sparse_bsc((1, 1)),
    "mkldnn": lambda: torch.eye(2).to_mkldnn(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "float8_e4m3fn": lambda: torch.eye(2).to(torch.float8_e4m3fn),
    "complex64": lambda: torch.eye(2).cfloat(),
    "complex128": lambda: torch.eye(2).cdouble().conj(),
    "qint8": lambda: torch.quantize_per_tensor(torch.eye(2), 1.0, 0, torch.qint8),
    "int64": lambda: torch.eye(2).long(),
    "meta": lambda: torch.eye(2, device="meta"),
    "negated": lambda: torch.eye(2).cfloat().conj().imag,
}


@pytest.mark.parametrize("cause", UNFIT)
@pytest.mark.parametrize("make", ["topk:0.5", "auto", OwnAllgather])
def test_an_unfit_tensor_is_named_and_nothing_is_lost(cause, make):
    grace, twin, good, bad = alone(make), alone(make), torch.tensor([1.0, 2]), UNFIT[cause]()
    grace.step_all([("good", good)]), twin.step_all([("good", good)])
    attempts = [
        lambda: grace.step(bad, "bad"),
        lambda: grace.send_step(bad, "bad"),
        lambda: grace.step_all([("good", good), ("bad", bad)]),
        lambda: grace.register([("good", good), ("bad", bad)]),
    ]
    # Registering reads no values.
    for attempt in attempts[:3] if cause in ("meta", "negated") else attempts:
        with pytest.raises(GraceError, match=f"'bad'.*{cause}"):
            attempt()
    assert torch.equal(*(each.receive_step(*each.send_step(good.clone(), "good")) for each in (grace, twin)))
    assert grace.state_dict()["ranks"][0]["tensors"] == twin.state_dict()["ranks"][0]["tensors"]


@pytest.mark.parametrize("call", ["step_all", "register"])
@pytest.mark.parametrize(
    "named", [None, [torch.ones(2)], [(torch.ones(2), "a")], [("a", torch.ones(2), 1)], ["ab"], [(None, torch.ones(2))]]
)
def test_malformed_pairs_are_named(call, named):
    with pytest.raises(GraceError, match=r"Item 0 must be a pair \(name, tensor\)"):
        getattr(alone("topk:0.5"), call)(named)


def test_a_dict_stands_for_its_items_and_swapped_arguments_are_named():
    assert alone("topk:0.5").step_all({"ab": torch.tensor([1.0, 2])})[0].tolist() == [0, 2]
    with pytest.raises(GraceError, match="The tensor comes first"):
        alone("topk:0.5").step("a", torch.ones(2))


@pytest.mark.parametrize("make", ["topk:0.5", "auto", OwnAllgather])
def test_steps_inside_a_compiled_function(make):
    def work(grace, values):
        (together,) = grace.step_all([("a", values * 2)])
        return together + grace.step(values + 1, "b") + grace.receive_step(*grace.send_step(values - 1, "c"))

    def backend(graph, _):
        operations.extend(node.target.__name__ for node in graph.graph.nodes if node.op == "call_function")
        return graph

    torch.compiler.reset()
    grace, twin, operations, compiled = alone(make), alone(make), [], torch.compile(work, backend=backend)
    for step in range(3):
        values = torch.arange(8.0).roll(step)
        assert torch.equal(compiled(grace, values), work(twin, values))
    assert set(operations) == {"mul", "add", "sub"}


def test_importing_does_not_load_dynamo():
    script = "import sys, grace_dl.torch; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == 0


def test_extents_find_exactly_the_overlaps():
    choices = random.Random(0)
    for _ in range(300):
        extents, claimed = Extents(), {}
        for name in "abcdefgh":
            start = choices.randrange(30)
            own = range(start, start + choices.randint(1, 6))
            assert list(extents.claim(name, own.start, own.stop)) == [key for key in claimed if claimed[key] & {*own}]
            claimed[name] = {*own}
