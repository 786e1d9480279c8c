import functools
import os
from pathlib import Path

import pytest

from support.launch import ROOT, TESTS, run, run_cases

CAPABILITIES = [80, 90]
BOTH = "copy load store add_in_rank_order _compensate _add_scaled _share _clip _majority _expand".split()
BOTH += ["_subtract", "_add_momentum", "_outer_step"]
READ_A_GRADIENT = (
    BOTH
    + (
        "_find_peak _square_norm _pack_signs _side_means _block_norms _clipped_peak _round_to_levels _round_to_powers "
        "_bin_by_table _bin_by_edges _classify _encode _narrow_cuts _count_chosen _write_chosen"
    ).split()
)
WRITE_A_GRADIENT = (
    BOTH + "_decode_signs _decode_levels _decode_powers _decode_bins _decode _zero _scatter_rising".split()
)


@pytest.fixture(scope="module")
def outcomes():
    # `make test-tritons` puts another Triton first on the path.
    path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    launch = functools.partial(run, timeout=1500, env={"TRITON_INTERPRET": "0", "PYTHONPATH": path})
    return run_cases(launch, Path(__file__).parent / "compile_worker.py", *CAPABILITIES)


@pytest.mark.parametrize("target", [f"sm_{capability}" for capability in CAPABILITIES])
def test_every_kernel_compiles_and_its_arguments_reach_the_driver(outcomes, target):
    (kernels,) = outcomes[target]
    sources = (ROOT / "grace_dl/kernels/cuda").glob("*.py")
    assert len(kernels) == sum(path.read_text().count("@kernel\n") for path in sources)
    for name, facts in kernels.items():
        assert facts["target"].startswith(target), name
        assert facts["assumptions"] == facts["inexact"] == [], name
        assert all(given == arrived for given, arrived in facts["launches"]), name
        # A float64 square root calls a subroutine, which takes a few.
        assert facts["stack_bytes"] <= 32, f"{name} spills registers"


def test_passes_over_a_gradient_move_four_values_at_a_time(outcomes):
    (kernels,) = outcomes[f"sm_{CAPABILITIES[-1]}"]
    assert [name for name in READ_A_GRADIENT if "ld" not in kernels[name]["vectorised"]] == []
    assert [name for name in WRITE_A_GRADIENT if "st" not in kernels[name]["vectorised"]] == []
