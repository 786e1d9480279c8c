"""The tool that installs packages in this environment, pip or uv, and where it is set to look for them."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from grace_dl.upstream import UpstreamError, installed, toolchain

# `pip config list` shows each file's entries, but not which of them wins. Only pip's own parser knows.
_ASK_PIP = """
import sys
sys.path = [entry for entry in sys.path if entry]
import json
from pip._internal.commands import create_command
print(json.dumps(vars(create_command("install").parse_args([])[0]), default=str))
"""


class Settings(NamedTuple):
    #: Folders or pages that list files.
    find_links: list[str]
    #: Package indexes, in the order that the tool tries them. An address may hold a login.
    indexes: list[str]
    trusted_hosts: list[str]
    cert: str | None = None
    client_cert: str | None = None
    proxy: str | None = None
    timeout: float = 60


def uv() -> str | None:
    """uv's path, if it made this environment or there is no pip."""
    marker = Path(sys.prefix, "pyvenv.cfg")
    made_by_uv = marker.is_file() and re.search(rb"^uv *=", marker.read_bytes(), re.MULTILINE)
    return toolchain.which(os.environ.get("UV") or "uv") if made_by_uv or not installed.folder("pip") else None


def install_command() -> list[str]:
    program = uv()
    if not program:
        return [_python_with_pip(), "-m", "pip", "install"]
    # With links, a damaged installation would damage uv's cache too, and installing again would not fix it.
    return [program, "pip", "install", "--python", sys.executable, "--link-mode=copy"]


def settings() -> Settings:
    program = uv()
    return _uv_settings(program) if program else _pip_settings()


def _python_with_pip() -> str:
    if not installed.folder("pip"):
        raise UpstreamError(
            "this environment has no pip, and uv is not on the path. "
            f"Put uv on the path, or add pip with: {sys.executable} -m ensurepip"
        )
    return sys.executable


def _pip_settings() -> Settings:
    options = json.loads(_ask("pip", [_python_with_pip(), "-c", _ASK_PIP]).splitlines()[-1])
    indexes = [] if options["no_index"] else [options["index_url"], *options["extra_index_urls"]]
    return Settings(**{name: options.get(name) for name in Settings._fields})._replace(indexes=indexes)


def _uv_settings(program: str) -> Settings:
    with tempfile.TemporaryDirectory() as scratch:
        # Locking no requirement at all prints the indexes. An output file of ours keeps uv from writing the user's.
        output = Path(scratch, "requirements.txt")
        options = ["--python", sys.executable, "--emit-index-url", "--emit-find-links", "--offline", "--no-cache"]
        _ask("uv", [program, "pip", "compile", *options, "--output-file", str(output), "-"])
        listed = output.read_text("utf-8")
    find_links, extra, default = (
        re.findall(rf"^--{option} (.+)", listed, re.MULTILINE)
        for option in ("find-links", "extra-index-url", "index-url")
    )
    # Only this dump has an index's name, which leads to its login, and says whether it is a plain list of files.
    dump = _ask("uv", [program, "pip", "install", "--show-settings", "grace-dl"])
    indexes: list[str] = []
    for url in extra + default:
        entry = next((part for part in dump.split(" Index {")[1:] if f'"{url}"' in part), "")
        name = re.search(r'IndexName\(\s*"(.+)"', entry)
        (find_links if "format: Flat" in entry else indexes).append(_with_uv_login(url, name.group(1)) if name else url)
    insecure = dump.partition("allow_insecure_host: [")[2].partition("]")[0]
    trusted_hosts = re.findall(r'host: "(.+)"', insecure)
    return Settings(find_links, indexes, trusted_hosts, client_cert=os.environ.get("SSL_CLIENT_CERT"))


def _with_uv_login(url: str, index_name: str) -> str:
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", index_name).upper()
    user, password = (quote(os.environ.get(f"{prefix}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD"))
    return re.sub(r"://([^/]*@)?", f"://{user}:{password}@", url, count=1) if user or password else url


def _ask(tool: str, command: list[str]) -> str:
    outcome = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if outcome.returncode:
        reason = "".join(f"\n  {line}" for line in (outcome.stdout + outcome.stderr).strip().splitlines()[-8:])
        raise UpstreamError(
            f"{tool} could not say which package index to use:{reason}\n"
            f"Correct {tool}'s settings, or pass a copy of the source archive with --archive FILE."
        )
    return outcome.stdout
