"""patches/common/: the modules that every upstream gets are written once."""

import collections
import shutil

import pytest

from grace_dl.upstream import UpstreamError, maintain, pins, series, source
from support.launch import run

LEGACY = "horovod_0.18.2.patch"


def test_the_single_patch_has_current_copies():
    shared = [path.read_bytes() for path in pins.PATCHES.glob("common/*.patch")]
    text = (pins.PATCHES / LEGACY).read_bytes()
    assert maintain.with_shared_files(text, shared) == text


def test_no_series_adds_or_changes_a_module_of_the_other():
    added = collections.Counter()
    for release in map(pins.find, ("horovod", "byteps")):
        for path, chain in series.diffs_by_file(series.load(release.patches)).items():
            if chain[0].patch.startswith("../common/"):
                assert len(chain) == 1, f"{chain[-1].patch} changes the shared {path}"
            elif chain[0].creates:
                added[path.partition("/")[2]] += 1
    assert max(added.values()) == 1


def test_shared_patches_are_written_for_horovod():
    assert [path.name for path in pins.PATCHES.glob("common/*") if b"byteps" in path.read_bytes()] == []


def test_the_fingerprint_follows_the_changes_and_not_their_filing(tmp_path):
    patches = series.load(pins.find("byteps").patches)
    whole = b"Other words\n\n" + b"".join(patch.text[patch.text.index(b"diff --git") :] for patch in patches)

    def fingerprint(text):
        (tmp_path / "one.patch").write_bytes(text)
        return series.fingerprint(series.load(tmp_path / "one.patch"))

    assert fingerprint(whole) == series.fingerprint(patches)
    for old, new in [(b"+import json", b"+import math"), (b"new file mode 100644", b"new file mode 100755")]:
        assert fingerprint(whole.replace(old, new, 1)) != series.fingerprint(patches)


class TestSaving:
    @pytest.fixture(autouse=True)
    def _copy(self, tmp_path, stock_tree, monkeypatch):
        self.patches, self.tree = shutil.copytree(pins.PATCHES, tmp_path / "patches"), tmp_path / "tree"
        self.stock_tree = stock_tree
        monkeypatch.setattr(source, "unpack", lambda stock, tree: shutil.copytree(stock, tree))

    def edit(self, release, location, module, line):
        """Appends a line to a module, in the series' last commit."""
        self.location = self.patches / location
        maintain.edit(self.stock_tree(release), self.location, self.tree)
        with (self.tree / module).open("a") as stream:
            stream.write(line)
        self.git("commit", "--all", "--amend", "--no-edit")

    def git(self, *arguments):
        run(["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments], cwd=self.tree)

    def edit_byteps(self, line):
        (self.patches / "byteps" / "series").write_text(
            "0001-return-the-ready-count.patch\n../common/0010-grace-arguments.patch horovod=byteps\n"
        )
        self.edit("byteps", "byteps", "byteps/common/grace.py", line)

    def test_an_edit_in_one_upstream_reaches_all(self):
        self.edit_byteps("import byteps.more\n")
        assert maintain.save(self.tree, self.location) == ["../common/0010-grace-arguments.patch horovod=byteps"]
        assert maintain.save(self.tree, self.location) == []
        for release in pins.releases():
            tree = self.stock_tree(f"{release.name}=={release.version}", str(release))
            series.apply(series.load(self.patches / release.patches.name), tree)
            assert (tree / release.name / "common/grace.py").read_text().endswith(f"import {release.name}.more\n")

    def test_an_edit_that_would_not_come_back_is_refused(self, snapshot):
        self.edit_byteps("import horovod\n")
        before = snapshot(self.patches)
        with pytest.raises(UpstreamError, match="cannot name both horovod and byteps"):
            maintain.save(self.tree, self.location)
        assert snapshot(self.patches) == before

    def test_a_dropped_patch_stays_for_the_other_series(self):
        self.edit_byteps("\n")
        self.git("reset", "--hard", "HEAD^")
        maintain.save(self.tree, self.location)
        assert len(series.load(self.location)) == 1
        assert (self.patches / "common" / "0010-grace-arguments.patch").exists()

    def test_a_copy_is_not_edited(self):
        self.edit("horovod==0.18.2", LEGACY, "horovod/common/grace.py", "import more\n")
        with pytest.raises(UpstreamError, match="only copies"):
            maintain.save(self.tree, self.location)
