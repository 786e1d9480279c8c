import json
from pathlib import Path

import pytest
from core.released import SPECS, digests

#: From the release 6d39d5c.
RECORDED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.mark.parametrize("spec", SPECS)
def test_results_and_state_are_those_of_the_release_bit_for_bit(spec):
    assert digests(spec) == RECORDED[spec]
