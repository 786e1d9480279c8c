"""scripts/apply_patches.sh on the real releases."""

import shutil
import sys
from pathlib import Path

import pytest

from grace_dl.upstream import pins, series
from support.launch import ROOT, run

RELEASES = [f"{release.name}=={release.version}" for release in pins.releases()]
BARE_PYTHON = Path(sys.base_prefix, "bin", "python3")


def script(*arguments, code=0):
    outcome = run([ROOT / "scripts" / "apply_patches.sh", *arguments], env={"PYTHON": BARE_PYTHON}, check=False)
    assert outcome.returncode == code and "Traceback" not in outcome.stdout, outcome.stdout
    return outcome.stdout


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("release", RELEASES)
def test_check_apply_again_and_reverse(release, stock_tree, snapshot):
    name, tree = release.partition("=")[0], stock_tree(release)
    stock = snapshot(tree)
    assert "can be applied" in script(name, tree, "--check")
    assert snapshot(tree) == stock
    script(name, tree)
    patched = snapshot(tree)
    assert patched != stock
    assert "already applied" in script(name, tree)
    assert "can be reversed" in script("--check", "--reverse", name, tree)
    assert snapshot(tree) == patched
    script("--reverse", name, tree)
    assert "nothing to reverse" in script("--reverse", name, tree)
    assert snapshot(tree) == stock


@pytest.mark.parametrize("tool", ["git apply", "patch -p1 --fuzz=0 --no-backup-if-mismatch --input"])
@pytest.mark.parametrize("release", RELEASES)
def test_git_and_patch_give_the_same_tree(release, tool, stock_tree, snapshot, tmp_path):
    ours, theirs = stock_tree(release, "ours"), stock_tree(release, "theirs")
    location = pins.find(release).patches
    series.apply(series.load(location), ours)
    for patch in series.load(location):
        file, old, new = series.split_name(patch.name)
        path = location / file if location.is_dir() else location
        if old:
            (tmp_path / "renamed").write_bytes(path.read_bytes().replace(old, new))
            path = tmp_path / "renamed"
        run([*tool.split(), path], cwd=theirs, env={"GIT_CEILING_DIRECTORIES": theirs.parent})
    assert snapshot(theirs) == snapshot(ours)


@pytest.mark.parametrize("release", RELEASES)
def test_every_patch_is_listed_and_says_why(release):
    location = pins.find(release).patches
    patches = series.load(location)
    assert [patch.name for patch in patches if "\n\n" not in patch.header] == []
    if location.is_dir():
        files = {(location / series.split_name(patch.name)[0]).resolve() for patch in patches}
        assert files == {*location.glob("*.patch"), *pins.PATCHES.glob("common/*.patch")}


def test_another_version_gets_the_supported_ones(stock_tree, snapshot):
    tree = stock_tree()
    edit(tree / "horovod" / "__init__.py", "0.28.1", "0.27.0")
    before = snapshot(tree)
    assert "0.27.0. Supported versions: 0.28.1, 0.18.2" in script("horovod", tree, code=1)
    assert snapshot(tree) == before


@pytest.mark.parametrize("patched", [False, True])
def test_a_conflicting_edit_names_its_file_alone(patched, stock_tree, snapshot):
    tree = stock_tree()
    if patched:
        script("horovod", tree)
    edit(tree / "horovod" / "torch" / "optimizer.py", "if op != Adasum or size() == 1:", "if op != Adasum:")
    before = snapshot(tree)
    for options in ([], ["--check"], ["--reverse"]):
        faults = [line for line in script("horovod", tree, *options, code=1).splitlines() if "does not fit" in line]
        assert len(faults) == 1 and "horovod/torch/optimizer.py" in faults[0]
    assert snapshot(tree) == before


def test_edits_elsewhere_in_a_file_are_kept(stock_tree, snapshot):
    tree = stock_tree()
    path = tree / "horovod" / "torch" / "optimizer.py"
    edit(path, "        seen = set()\n", "        # mine\n        seen = set()\n")
    before = snapshot(tree)
    script("horovod", tree)
    assert "# mine" in path.read_text() and "grace=None" in path.read_text()
    assert "already applied" in script("horovod", tree)
    script("horovod", tree, "--reverse")
    assert snapshot(tree) == before


def test_a_tree_with_part_of_the_series_gets_the_rest(stock_tree, snapshot):
    partly, wholly = stock_tree(name="partly"), stock_tree(name="wholly")
    series.apply(series.load(pins.find("horovod").patches)[:5], partly)
    for tree in (partly, wholly):
        script("horovod", tree)
    assert snapshot(partly) == snapshot(wholly)


def test_windows_line_ends_in_tree_and_series(stock_tree, snapshot, tmp_path):
    unix, windows = stock_tree(name="unix"), stock_tree(name="windows")
    location = shutil.copytree(pins.PATCHES, tmp_path / "patches") / pins.find("horovod").patches.name
    for path in [*windows.rglob("*.*"), *location.parent.glob("*/*")]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    script("horovod", unix)
    series.apply(series.load(location), windows)
    assert (windows / "setup.py").read_bytes() == (unix / "setup.py").read_bytes().replace(b"\n", b"\r\n")
    assert "already applied" in script("horovod", windows)


def test_wrong_arguments(stock_tree, tmp_path):
    assert "byteps or horovod" in script("horovd", tmp_path, code=1)
    assert "not a byteps source tree" in script("byteps", stock_tree(), code=1)
    assert "not a horovod source tree" in script("horovod", tmp_path / "missing", code=1)
    assert "not horovod 0.18.2" in script("horovod==0.18.2", stock_tree(), code=1)
    assert "usage" in script(code=2)
