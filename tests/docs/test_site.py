"""The manual builds as a site in strict mode, where a broken link or anchor is an error."""

import json
import shutil
import sys

import pytest

from support.launch import ROOT, run


def build(config, site, **options):
    return run([sys.executable, "-m", "mkdocs", "build", "--config-file", config, "--site-dir", site], **options)


def test_the_site_builds_and_its_search_covers_the_readme_and_the_docstrings(tmp_path):
    build(ROOT / "mkdocs.yml", tmp_path)
    index = json.loads((tmp_path / "search/search_index.json").read_text())["docs"]
    texts = {entry["location"]: entry["text"] for entry in index}
    assert "pip install" in texts[""]
    assert "GRACE_DL" in texts["api/#grace_dl.dist.enable"]
    assert "CRC-32" in texts["details/#checkpoint-format"]


@pytest.mark.parametrize("target", ["docs/page.md#absent", "docs/absent.md", "examples/absent.py"])
def test_a_broken_link_fails_the_build(tmp_path, target):
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/site_hooks.py", tmp_path / "docs")
    (tmp_path / "docs/page.md").write_text("# Page\n")
    (tmp_path / "README.md").write_text(f"[a link]({target})\n")
    config = f"INHERIT: {ROOT / 'mkdocs.yml'}\nnav: [index.md, page.md]\nwatch: []\nplugins: []\ntheme: mkdocs\n"
    (tmp_path / "mkdocs.yml").write_text(config)
    outcome = build(tmp_path / "mkdocs.yml", tmp_path / "site", check=False)
    assert outcome.returncode and "absent" in outcome.stdout, outcome.stdout
