"""Runs Horovod's and BytePS's own tests on the patched builds, and compares with ci/upstream_results.ini.

    python -m ci.upstream_tests [SUITE]...

`make test-upstreams` builds the stacks first. Each suite runs in a network namespace that has only loopback.
"""

from __future__ import annotations

import argparse
import configparser
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Iterable, NamedTuple
from xml.etree import ElementTree

from grace_dl.upstream import UpstreamError, pins, source

ROOT = Path(__file__).resolve().parents[1]
KNOWN_RESULTS = Path(__file__).with_name("upstream_results.ini")
SECONDS_FOR_A_SUITE = 1800
#: Horovod's source archives lack the tests or their helpers, so those come from the commits of its release tags.
HOROVOD_COMMITS = {
    "0.28.1": "1d217b59949986d025f6db93c49943fb6b6cc78f",
    "0.18.2": "bb2134b427e0e0c5a83624d02fafa4f14de623d9",
}
#: Every process of a suite ends with this command, since they have a namespace of process ids to themselves.
_ISOLATED = [
    *"unshare --map-root-user --net --pid --fork --kill-child --mount-proc sh -c".split(),
    'ip link set lo up && exec "$@"',
    "sh",
]


class Result(NamedTuple):
    passed: int
    skipped: int
    failed: frozenset[str]

    def __str__(self) -> str:
        return f"{self.passed} passed, {len(self.failed)} failed, {self.skipped} skipped"


def read_reports(reports: Iterable[Path]) -> Result:
    """Merges the ranks' JUnit reports. A test that fails on any rank has failed."""
    seen, skipped, failed = set(), set(), set()
    for report in reports:
        for case in ElementTree.parse(report).iter("testcase"):
            name = f"{case.get('classname', '').rpartition('.')[2]}.{case.get('name')}"
            seen.add(name)
            if case.find("skipped") is not None:
                skipped.add(name)
            if case.find("failure") is not None or case.find("error") is not None:
                failed.add(name)
    return Result(len(seen - skipped - failed), len(skipped - failed), frozenset(failed))


def differences(found: Result, known: Result) -> list[str]:
    lines = [f"now fails: {name}" for name in sorted(found.failed - known.failed)]
    lines += [f"no longer fails: {name}" for name in sorted(known.failed - found.failed)]
    return [] if found == known else [f"expected {known}", *lines]


def fetch_tests(release: pins.Release, horovod_git: str, tree: Path) -> None:
    """Leaves the upstream's package out of `tree`, where it would hide the installed build."""
    if release.name == "horovod":
        commit = HOROVOD_COMMITS[release.version]
        subprocess.run(["git", "init", "--quiet", tree], check=True)
        subprocess.run(["git", "-C", tree, "fetch", "--quiet", "--depth=1", horovod_git, commit], check=True)
        subprocess.run(["git", "-C", tree, "checkout", "--quiet", commit, "--", "test"], check=True)
    else:
        source.unpack(source.fetch(release), tree)
        shutil.rmtree(tree / release.name)


def run_suite(suite: configparser.SectionProxy, tree: Path, work: Path) -> list[Path]:
    """Returns the reports of the ranks that finished."""
    programs, ranks, file = ROOT / ".venv" / suite["stack"] / "bin", suite.getint("ranks", 1), tree / suite["file"]
    helpers, reports = work / f"helpers-{suite['stack']}", work / suite.name
    if not helpers.exists():
        install = [f"{programs}/python", *"-m pip install --quiet mock parameterized --target".split(), str(helpers)]
        subprocess.run(install, check=True)
    # Only pytest's status is dropped: horovodrun would end the other ranks before they had written their reports.
    pytest = 'python -m pytest -v -p no:cacheprovider --junit-xml="$0/${HOROVOD_RANK:-0}.xml" "$1" || true'
    launcher = ["horovodrun", "--gloo", "-np", str(ranks), "-H", f"localhost:{ranks}"] if ranks > 1 else []
    variables = {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": str(helpers), "OMP_NUM_THREADS": "1"}
    variables.update(setting.partition("=")[::2] for setting in suite.get("variables", "").split())
    with (work / f"{suite.name}.log").open("w") as log:
        try:
            subprocess.run(
                [*_ISOLATED, *launcher, "sh", "-c", pytest, str(reports), file.name],
                cwd=file.parent,
                env={**os.environ, **variables, "HOROVOD_START_TIMEOUT": "300"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                timeout=SECONDS_FOR_A_SUITE,
            )
        except subprocess.TimeoutExpired:
            print(f"{suite.name} was stopped after {SECONDS_FOR_A_SUITE} s", flush=True)
    return sorted(reports.glob("*.xml"))


def check(suite: configparser.SectionProxy, horovod_git: str, work: Path) -> bool:
    release = pins.find(suite["upstream"])
    tree = work / f"{release.name}-{release.version}"
    if not tree.exists():
        fetch_tests(release, horovod_git, tree)
    reports = run_suite(suite, tree, work)
    found = read_reports(reports)
    known = Result(int(suite["passed"]), int(suite["skipped"]), frozenset(suite.get("failed", "").split()))
    finished = len(reports) == suite.getint("ranks", 1)
    problems = differences(found, known) if finished else ["a rank crashed or hung before it wrote its report"]
    print(f"{'DIFFERS' if problems else 'ok':8}{suite.name}: {found}", *problems, sep="\n        ", flush=True)
    return not problems


def main() -> None:
    suites = configparser.ConfigParser()
    suites.read_string(KNOWN_RESULTS.read_text())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", metavar="SUITE", nargs="*", help=f"{', '.join(suites.sections())} (default: all)")
    parser.add_argument(
        "--horovod-git",
        metavar="URL",
        default="https://github.com/horovod/horovod",
        help="the repository, or the absolute path of a clone, to take Horovod's tests from (default: %(default)s)",
    )
    args = parser.parse_args()
    names = args.names or suites.sections()
    for name in names:
        if not suites.has_section(name):
            parser.error(f"there is no suite {name}. Choose from {', '.join(suites.sections())}")
        if not (ROOT / ".venv" / suites[name]["stack"]).exists():
            parser.error(f"{name} needs a stack that is missing. Run `make env-{suites[name]['stack']}`")
    work = Path(tempfile.mkdtemp(prefix="upstream-tests-"))
    print(f"The logs are in {work}, which stays if a result differs", flush=True)
    try:
        as_known = [check(suites[name], args.horovod_git, work) for name in names]
    except (subprocess.CalledProcessError, UpstreamError) as error:
        sys.exit(f"Cannot get the tests: {error}\nWithout access to GitHub, pass a clone of Horovod as --horovod-git.")
    if not all(as_known):
        sys.exit(1)
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
