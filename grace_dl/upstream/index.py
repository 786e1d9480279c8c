"""Downloads a file from where pip or uv is set to look. `pip download` would run the archive's setup.py."""

from __future__ import annotations

import contextlib
import html
import http.client
import netrc
import os
import re
import ssl
import urllib.request
from pathlib import Path
from typing import Iterator
from urllib.parse import unquote, urljoin, urlsplit

from grace_dl.upstream import UpstreamError, installer
from grace_dl.upstream.installer import Settings


def download(project: str, filename: str) -> bytes:
    settings = installer.settings()
    tried = []
    for page in _pages(project, settings):
        try:
            for link in _links(page, settings):
                if unquote(urlsplit(link).path).rpartition("/")[2] == filename:
                    return _read(link, page, settings)[1]
            reason = "it is not listed there"
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = str(error)
        tried.append(f"  {_without_login(page)}: {reason}")
    tool = "uv" if installer.uv() else "pip"
    lines = [f"cannot download {filename} from where {tool} is set to look:", *(tried or ["  no index is set"])]
    raise UpstreamError("\n".join([*lines, f"Check {tool}'s index settings, or pass a copy with --archive FILE."]))


def _pages(project: str, settings: Settings) -> Iterator[str]:
    for place in [*settings.find_links, *(f"{index.rstrip('/')}/{project}/" for index in settings.indexes)]:
        yield place if re.match(r"file:|\w+://", place) else Path(place).expanduser().resolve().as_uri()


def _links(page: str, settings: Settings) -> list[str]:
    if page.startswith("file:"):
        path = Path(unquote(urlsplit(page).path))
        if (path / "index.html").is_file():
            page = (path / "index.html").as_uri()
        elif path.is_dir():
            return [entry.as_uri() for entry in path.iterdir()]
    address, text = _read(page, page, settings)
    targets = re.findall(r"""href=["']([^"'#]+)""", text.decode(errors="replace"))
    return [urljoin(address, html.unescape(target)) for target in targets]


def _read(url: str, page: str, settings: Settings) -> tuple[str, bytes]:
    """The address after redirects, and what is there."""
    host = urlsplit(_without_login(url))
    context = ssl.create_default_context()
    authority = settings.cert or os.environ.get("REQUESTS_CA_BUNDLE")
    if authority:
        context.load_verify_locations(*((None, authority) if os.path.isdir(authority) else (authority,)))
    if settings.client_cert:
        context.load_cert_chain(settings.client_cert)
    if {host.hostname, host.netloc} & set(settings.trusted_hosts):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    proxies = dict.fromkeys(("http", "https"), settings.proxy) if settings.proxy else None
    opener = urllib.request.build_opener(
        urllib.request.HTTPSHandler(context=context),
        urllib.request.ProxyHandler(proxies),
        urllib.request.HTTPBasicAuthHandler(_login(page)),
    )
    with opener.open(host.geturl(), timeout=settings.timeout) as response:
        return response.geturl(), response.read()


def _login(page: str) -> urllib.request.HTTPPasswordMgr:
    """The index's login, from its address or from .netrc. It is sent to that host alone."""
    index = urlsplit(page)
    user, password = unquote(index.username or ""), unquote(index.password or "")
    if not (user or password):
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            entry = netrc.netrc(os.environ.get("NETRC")).authenticators(index.hostname or "")
            user, password = (entry[0], entry[2] or "") if entry else ("", "")
    logins = urllib.request.HTTPPasswordMgrWithPriorAuth()
    if user or password:
        logins.add_password(None, urljoin(_without_login(page), "/"), user, password, is_authenticated=True)
    return logins


def _without_login(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)
