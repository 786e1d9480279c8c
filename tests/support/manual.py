"""Reads the code out of README.md and docs/."""

import re
import textwrap
from typing import NamedTuple

from support.launch import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: Its code is one script with edits, which has a test of its own.
TUTORIAL = ROOT / "docs/tutorial.md"
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    page: str
    line: int
    code: str

    @property
    def needs_a_gpu(self):
        return bool(re.search(r"\.cuda\b|\"cuda|\"nccl\"", self.code))

    def __str__(self):
        return f"{self.page}:{self.line}"


def blocks(language):
    for page in PAGES:
        text = page.read_text()
        for found in _FENCED.finditer(text):
            if found[1] == language:
                yield Block(page.name, text.count("\n", 0, found.start(2)) + 1, textwrap.dedent(found[2]))


def prose(page):
    return _FENCED.sub("", page.read_text())


def python_blocks():
    """Each with its framework and upstream: those that it imports, or else those of the block above it."""
    page = None
    for block in blocks("python"):
        if block.page == TUTORIAL.name:
            continue
        if block.page != page:
            page, framework, upstream = block.page, "torch", "horovod"
        imports = " ".join(re.findall(r"^(?:from|import) ([\w.]+)", block.code, re.MULTILINE))
        imports = imports.replace("keras", "tensorflow").replace("grace_dl.dist", "torch")
        framework = next(iter(re.findall("torch|tensorflow|mxnet", imports)), framework)
        upstream = next(iter(re.findall("horovod|byteps", imports)), upstream)
        yield block, framework, upstream


def tutorial_scripts():
    """The tutorial's script as it stands at the end of each numbered section."""
    scripts, script = {}, None
    for number, section in re.findall(r"^## (\d+)\.(.*?)(?=^## |\Z)", TUTORIAL.read_text(), re.DOTALL | re.MULTILINE):
        for language, code in _FENCED.findall(section):
            if language == "python":
                script = code
            elif language == "diff":
                lines = code.splitlines(keepends=True)
                old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
                assert script.count(old) == 1, f"the script does not hold this exactly once:\n{old}"
                script = script.replace(old, new)
        scripts[int(number)] = script
    return scripts
