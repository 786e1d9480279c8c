"""Makes a site from pages that are written for a git host.

The README becomes the home page. A list item that links a name to its source becomes that name's docstring, and any
other linked file of the repository is copied in as text.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
_NAME = re.compile(r"^- \[`(grace_dl[\w.]*)`\]\(\.\./[\w/.]+\)$", re.MULTILINE)
_OUTSIDE = re.compile(r"\]\(\.\./([\w/.-]+)\)")
_OPTIONS = {"details.md": "{members: false, show_root_heading: false, show_root_toc_entry: false}"}


def on_files(files: Files, config: MkDocsConfig) -> None:
    readme = re.sub(r"\]\((?!\w+:|#)", "](../", (DOCS.parent / "README.md").read_text()).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    pages = [_NAME.sub("", page.content_string) for page in files.documentation_pages()]
    for path in set(_OUTSIDE.findall("".join(pages))) - {"README.md"}:
        files.append(File.generated(config, f"source/{path}.txt", abs_src_path=str(DOCS.parent / path)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    options = _OPTIONS.get(page.file.src_uri, "{}")
    markdown = _NAME.sub(rf"::: \1\n    options: {options}\n", markdown).replace("](../README.md", "](index.md")
    return _OUTSIDE.sub(r"](source/\1.txt)", markdown)
