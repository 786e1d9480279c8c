"""How ci/upstream_tests.py judges results. `make test-upstreams` runs the real suites."""

import runpy

from support.launch import ROOT

RUNNER = runpy.run_path(str(ROOT / "ci" / "upstream_tests.py"))


def result(folder, *ranks):
    """Each rank is a dict from a test's name to its JUnit element."""
    for rank, cases in enumerate(ranks):
        rows = "".join(f'<testcase classname="file.T" name="{name}">{body}</testcase>' for name, body in cases.items())
        (folder / f"{rank}.xml").write_text(f"<testsuite>{rows}</testsuite>")
    return RUNNER["read_reports"](folder / f"{rank}.xml" for rank in range(len(ranks)))


def test_a_failure_on_any_rank_counts(tmp_path):
    first = {"a": "", "b": "", "c": "<skipped/>", "d": "<skipped/>"}
    assert result(tmp_path, first, {**first, "b": "<failure/>", "d": "<error/>"}) == (1, 1, {"T.b", "T.d"})


def test_equal_counts_do_not_hide_another_failure(tmp_path):
    known, found = result(tmp_path, {"a": "<failure/>", "b": ""}), result(tmp_path, {"a": "", "b": "<failure/>"})
    assert RUNNER["differences"](known, known) == []
    assert RUNNER["differences"](found, known)[1:] == ["now fails: T.b", "no longer fails: T.a"]
