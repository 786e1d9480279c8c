"""Runs generated training programs on real processes, and judges them.

.venv/torch/bin/python tests/programs/run.py 0 2000     # the seeds from 0 to 1999
.venv/torch/bin/python tests/programs/run.py 417        # one seed

The seeds from 1000000 on exchange updates. `make test` runs the seeds below 240, and 60 of those that exchange updates.
"""

import argparse
import pickle
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))

from programs.generator import generate  # noqa: E402
from programs.oracles import judge  # noqa: E402
from support.launch import run  # noqa: E402
from support.real_job import TRANSPORTS, launcher  # noqa: E402


def by_launch(seeds):
    """The programs, by their transport and number of ranks."""
    launches = defaultdict(list)
    for program in map(generate, seeds):
        launches[program.transport, program.ranks].append(program)
    return dict(sorted(launches.items()))


def failures(programs):
    """Yields a report on each that fails. They share one launch, or another after each that ends it."""
    waiting = list(programs)
    while waiting:
        with tempfile.TemporaryDirectory() as folder:
            transport, ranks = waiting[0].transport, waiting[0].ranks
            worker = [sys.executable, HERE / "worker.py", transport, folder, *(each.seed for each in waiting)]
            log = run([*launcher(transport, ranks), *worker], timeout=600 + 30 * len(waiting), check=False).stdout
            while waiting:
                program = waiting.pop(0)
                paths = [Path(folder, f"{program.seed}.{rank}") for rank in range(ranks)]
                if not all(path.exists() for path in paths):
                    yield f"{program}\ndid not finish:\n{log[-10000:]}"
                    break
                try:
                    judge(program, [pickle.loads(path.read_bytes()) for path in paths])
                except AssertionError as verdict:
                    yield f"{program}\n{verdict}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seed", type=int)
    parser.add_argument("end", type=int, nargs="?")
    parser.add_argument("--transport", choices=TRANSPORTS, help="leave out the programs of the others")
    arguments = parser.parse_args()
    passed = failed = 0
    for (transport, _), programs in by_launch(range(arguments.seed, arguments.end or arguments.seed + 1)).items():
        if arguments.transport in (None, transport):
            passed += len(programs)
            for report in failures(programs):
                print(report, end="\n\n", flush=True)
                passed, failed = passed - 1, failed + 1
    print(f"{passed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
