import pytest

from programs.generator import FIRST_OF_UPDATES
from programs.run import by_launch, failures

#: Seeds 324, 1590 and 1690 resume with complex parameters on three ranks of DDP, where the order of a sum shows.
LAUNCHES = by_launch([*range(240), 324, 1590, 1690, *range(FIRST_OF_UPDATES, FIRST_OF_UPDATES + 60)])


@pytest.mark.parametrize("transport, ranks", LAUNCHES)
def test_generated_programs_give_the_right_weights(transport, ranks):
    reports = list(failures(LAUNCHES[transport, ranks]))
    assert not reports, "\n\n".join([*reports, "Replay one with: python tests/programs/run.py SEED"])
