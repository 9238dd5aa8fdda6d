"""Windows contacts a network path's host as soon as the path is looked at, so a visitor's must never be looked at.

No test here lets such a path reach the system: the calls that would look at it are replaced.
"""

import asyncio
import os
from pathlib import Path
from types import SimpleNamespace

import gradio as gr
import pytest

from vlmdemo.core.errors import UserError
from vlmdemo.core.paths import is_network_path
from vlmdemo.core.settings import ModelEntry, Settings
from vlmdemo.engine.checkpoints import resolve, resolve_if_known, resolver
from vlmdemo.ui import app
from vlmdemo.ui.server import guard
from vlmdemo.ui.server.uploads import Uploads

HOST = "nas.invalid"
NETWORK_PATHS = [
    rf"\\{HOST}\share\a.png",
    f"//{HOST}/share/a.png",
    rf"/\{HOST}/share/a.png",
    rf"\/{HOST}/share/a.png",
    rf"\\?\UNC\{HOST}\share\a.png",
    rf"\\.\UNC\{HOST}\share\a.png",
    rf"\??\UNC\{HOST}\share\a.png",
    f"/./??/UNC/{HOST}/share/a.png",
]


@pytest.fixture
def looked_at(monkeypatch):
    """The paths with the host in them that were about to be looked at."""
    paths = []

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(path, *arguments, **options):
            if HOST in str(path):
                paths.append(str(path))
                raise FileNotFoundError(path)
            return original(path, *arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    for owner, name in ((os, "stat"), (os, "lstat"), (Path, "resolve"), (Path, "is_dir"), (Path, "is_file")):
        watch(owner, name)
    return paths


@pytest.fixture
def uploads(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    return Uploads()


def download(uploads, path, username):
    """Return the guard's status for a download, or None if it let Gradio have the request."""
    sent = [{"status": None}]

    async def gradio(scope, receive, send):
        pass

    async def send(message):
        sent.append(message)

    async def get_current_user(request):
        return username

    server = SimpleNamespace(get_current_user=get_current_user)
    scope = {"type": "http", "path": f"/gradio_api/file={path}", "app": server, "headers": []}
    asyncio.run(guard.OwnUploadsOnly(gradio, uploads)(scope, None, send))
    return [message["status"] for message in sent if "status" in message][-1]


def test_network_paths_are_told_from_local_ones():
    assert [path for path in NETWORK_PATHS if not is_network_path(path)] == []
    local_paths = [r"C:\models\a", "/models/a", r"\models", "owner/name", "~/a", "a//b", ""]
    assert [path for path in local_paths if is_network_path(path)] == []


@pytest.mark.parametrize("path", NETWORK_PATHS)
def test_an_attachment_is_refused_unseen(uploads, looked_at, path):
    with pytest.raises(gr.Error, match="Only uploaded files"):
        guard._check_nested_files([{"files": [{"path": path}]}], uploads, None)
    assert uploads.find_allowed(path, "a.png", None) is None
    assert looked_at == []


@pytest.mark.parametrize("username", [None, "me"])
def test_a_download_is_refused_unseen(uploads, looked_at, username):
    assert {download(uploads, path, username) for path in NETWORK_PATHS} == {403}
    assert looked_at == []
    assert download(uploads, uploads.folder / "digest" / "a.png", username) is None


def test_a_link_out_of_the_uploads_is_refused(uploads, tmp_path):
    (tmp_path / "private.png").touch()
    (uploads.folder / "link.png").symlink_to(tmp_path / "private.png")
    assert uploads.find_allowed(str(uploads.folder / "link.png"), "a.png", None) is None


def test_the_page_looks_only_at_the_network_folders_that_its_owner_listed(uploads, looked_at, monkeypatch):
    listed, adapter, named = (rf"\\{HOST}\models\{name}" for name in ("listed", "adapter", "named"))
    settings = Settings(models=(named,), entries=(ModelEntry("mine", listed, adapter=adapter),))
    monkeypatch.setattr(resolver, "_allowed_network_folders", None)  # so that the page's limit ends with this test
    monkeypatch.setattr(app, "Engine", lambda settings: pytest.fail("far enough"))
    with pytest.raises(pytest.fail.Exception, match="far enough"):
        app.build(settings, uploads)

    for path in NETWORK_PATHS:
        assert resolve_if_known(path) is None
        assert not resolver.needs_hub(f" {path}")
        with pytest.raises(UserError, match="network path"):
            resolve(path)
    assert looked_at == []
    for path in (listed, adapter, named):
        resolve_if_known(path)
    assert len(looked_at) == 3
