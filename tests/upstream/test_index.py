"""Downloads follow pip's or uv's settings. The indexes are folders and a server of the test's own."""

import base64
import functools
import http.server
import os
import sys
import threading
import venv

import pytest

from grace_dl.upstream import UpstreamError, index, installed

NAME = "horovod-1.tar.gz"


@pytest.fixture(autouse=True)
def only_the_tests_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_")) or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)


@pytest.fixture
def private_index(tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode():
                return super().do_GET()
            self.send_error(403)

    (tmp_path / "simple" / "horovod").mkdir(parents=True)
    (tmp_path / "simple" / "horovod" / "index.html").write_text(f'<a href="../../{NAME}#sha256=0">{NAME}</a>')
    (tmp_path / NAME).write_text("archive")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}/simple"
        server.shutdown()


def test_an_extra_index_with_a_login(private_index, monkeypatch, tmp_path):
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "missing").as_uri())
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"http://me:p%40ss@{private_index}")
    assert index.download("horovod", NAME) == b"archive"


def test_a_login_from_netrc(private_index, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password p@ss\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{private_index}")
    assert index.download("horovod", NAME) == b"archive"


def test_a_folder_without_an_index(monkeypatch, tmp_path):
    (tmp_path / NAME).write_text("archive")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert index.download("horovod", NAME) == b"archive"


def test_a_failure_names_the_index_but_not_its_password(private_index, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"http://me:secret@{private_index}")
    with pytest.raises(UpstreamError, match=f"(?s){private_index}.*403.*--archive") as caught:
        index.download("horovod", NAME)
    assert "secret" not in str(caught.value)


def test_a_quiet_pip_with_settings_for_the_user_and_for_the_environment(monkeypatch, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "pip").symlink_to(installed.folder("pip"))
    for name, folder in {"user": tmp_path / "config" / "pip", "environment": tmp_path / "env"}.items():
        (tmp_path / name / "horovod").mkdir(parents=True)
        (tmp_path / name / "horovod" / NAME).write_text(name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "pip.conf").write_text(f"[global]\nquiet = 1\nindex-url = {(tmp_path / name).as_uri()}\n")
    monkeypatch.delenv("PIP_CONFIG_FILE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("PIP_QUIET", "1")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "env" / "bin" / "python"))
    assert index.download("horovod", NAME) == b"environment"


def test_settings_that_pip_refuses(monkeypatch):
    monkeypatch.setenv("PIP_TIMEOUT", "soon")
    with pytest.raises(UpstreamError, match="(?s)pip could not say.*soon.*--archive"):
        index.download("horovod", NAME)


class TestUv:
    @pytest.fixture(autouse=True)
    def _made_by_uv(self, monkeypatch, tmp_path):
        self.project = tmp_path / "project"
        self.project.mkdir()
        (self.project / "pyvenv.cfg").write_text("uv = 0.9.0\n")
        monkeypatch.setattr(sys, "prefix", str(self.project))
        monkeypatch.chdir(self.project)
        monkeypatch.setenv("PIP_NO_INDEX", "1")
        monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "missing").as_uri())

    def test_an_index_with_its_login_in_the_address(self, private_index, monkeypatch):
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://me:p%40ss@{private_index}")
        assert index.download("horovod", NAME) == b"archive"

    def test_a_projects_index_with_its_login_in_variables(self, private_index, monkeypatch):
        settings = f"[[tool.uv.index]]\nname = 'our-index'\nurl = 'http://{private_index}'\n"
        (self.project / "pyproject.toml").write_text(settings)
        with pytest.raises(UpstreamError, match="(?s)where uv is set.*403"):
            index.download("horovod", NAME)
        monkeypatch.setenv("UV_INDEX_OUR_INDEX_USERNAME", "me")
        monkeypatch.setenv("UV_INDEX_OUR_INDEX_PASSWORD", "p@ss")
        assert index.download("horovod", NAME) == b"archive"

    def test_a_folder_as_an_index_and_no_file_of_the_users_is_written(self):
        (self.project / "files").mkdir()
        (self.project / "files" / NAME).write_text("archive")
        (self.project / "uv.toml").write_text(
            "[[index]]\nurl = './files'\nformat = 'flat'\n[pip]\noutput-file = 'mine'"
        )
        assert index.download("horovod", NAME) == b"archive"
        assert not (self.project / "mine").exists()
