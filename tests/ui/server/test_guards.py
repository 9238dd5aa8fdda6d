"""What a visitor cannot make the server do. Every address here is a server of the test's own, on loopback."""

import json
import os
import time
from pathlib import Path

import httpx
import psutil
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError

from tests.serving import eventually, serving
from tests.support import CAT, SMOLVLM, noise
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.server.uploads import Uploads
from vlmdemo.ui.visitor import Visitor


@pytest.fixture
def bait(fake_hub):
    """The address of a picture, which nothing may ask for."""
    fake_hub.folders["some/pictures"] = CAT.parent
    yield f"{fake_hub.url}/some/pictures/resolve/main/{CAT.name}"
    assert not fake_hub.revisions


def list_arguments(server, endpoint, **arguments):
    """Return all of an endpoint's arguments by position, as plain HTTP takes them. Those not given have defaults."""
    parameters = httpx.get(f"{server}/gradio_api/info").json()["named_endpoints"][f"/{endpoint}"]["parameters"]
    defaults = {parameter["parameter_name"]: parameter["parameter_default"] for parameter in parameters}
    assert arguments.keys() <= defaults.keys()
    return list((defaults | arguments).values())


def call(server, endpoint, **arguments):
    """Call an endpoint without the client, which would upload a file that it is given."""
    data = list_arguments(server, endpoint, **arguments)
    event = httpx.post(f"{server}/gradio_api/call/{endpoint}", json={"data": data}).json()["event_id"]
    return httpx.get(f"{server}/gradio_api/call/{endpoint}/{event}", timeout=120).text


@pytest.mark.parametrize("meta", [{"meta": {"_type": "gradio.FileData"}}, {}])
def test_a_path_or_a_url_is_not_a_file(server, bait, tmp_path, meta):
    noise((64, 64)).save(private := tmp_path / "private.png")
    (uploaded,) = httpx.post(f"{server}/gradio_api/upload", files={"files": ("a.png", CAT.read_bytes())}).json()
    assert '"width": 451' in call(server, "inspect", file={"path": uploaded, "url": bait} | meta)
    for path in (str(private), bait, f"{Path(uploaded).parent}/{os.path.relpath(private, Path(uploaded).parent)}"):
        file = {"path": path} | meta
        history = [{"role": "user", "files": [file]}]
        assert "Only uploaded files are read" in call(server, "inspect", file=file)
        assert "Only uploaded files are read" in call(server, "chat", prompt="Hi", history=history, max_new_tokens=1)
    assert "argument file cannot be used" in call(server, "inspect", file=str(private))
    assert httpx.get(f"{server}/gradio_api/file={private}").status_code == 403


def test_gradio_relays_nothing(server, bait):
    for route in (f"file={bait}", f"proxy={bait}", f"file/{bait}"):
        assert httpx.get(f"{server}/gradio_api/{route}").status_code == 403


def test_an_uploaded_playlist_opens_nothing(client, bait, clip_path, tmp_path):
    for at, text in enumerate(
        [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{bait}\n#EXT-X-ENDLIST\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{clip_path}\n#EXT-X-ENDLIST\n",
            f"ffconcat version 1.0\nfile '{clip_path}'\n",
        ]
    ):
        (path := tmp_path / f"{at}.m3u8").write_text(text)
        with pytest.raises(AppError, match="not an image, a PDF or a video"):
            client.predict(handle_file(path), api_name="/inspect")


def test_an_upload_over_the_limit_is_refused(server):
    response = httpx.post(f"{server}/gradio_api/upload", files={"files": ("big.png", bytes(2_100_000))})
    assert response.status_code == 413


def test_it_listens_on_loopback_alone_with_telemetry_off(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert httpx.get(f"{server}/config").json()["analytics_enabled"] is False


def test_off_loopback_only_the_owners_models_are_offered(engine, tiny_model):
    listed, other = tiny_model("isaac"), tiny_model("molmo2")
    for models, offered in (((listed,), listed), ((), SMOLVLM)):
        picker = ModelPicker(Settings(host="0.0.0.0", models=models), engine.pool)
        assert [each.model for each in picker.list_models()] == [offered]
        for model in (other, "Qwen/Qwen3-VL-2B-Instruct"):
            with pytest.raises(UserError, match="only the models in the list"):
                picker.add_typed_model(Visitor(), model)


@pytest.mark.slow
def test_a_login_guards_everything_and_uploads_expire(connect, tiny_model, tmp_path):
    settings = {"VLMDEMO_LOGIN": "team:hunter2", "VLMDEMO_KEEP_HOURS": "0.001"}
    with serving(tmp_path / "log", "--model", tiny_model("isaac"), **settings) as address:
        for route in ("config", "gradio_api/info", "pictures/a/0", f"gradio_api/file={CAT}"):
            assert httpx.get(f"{address}/{route}").status_code == 401
        assert httpx.post(f"{address}/gradio_api/call/models", json={"data": []}).status_code == 401
        with pytest.raises(ValueError, match="Could not login"):
            connect(address, auth=("team", "wrong"))
        client = connect(address, auth=("team", "hunter2"))
        assert client.predict(handle_file(CAT), api_name="/inspect")[0]["width"] == 451
        assert "hunter2" not in json.dumps(client.config) + (tmp_path / "log").read_text()
        eventually(lambda: not list((tmp_path / "uploads").rglob(CAT.name)))
        client.close()
        address.process.terminate()
        eventually(lambda: not list((tmp_path / "uploads").glob("vlmdemo-*")))


def test_an_upload_stays_while_a_chat_holds_it_and_a_dead_servers_are_removed(tmp_path, monkeypatch):
    (tmp_path / "vlmdemo-uploads-dead").mkdir()
    (tmp_path / "vlmdemo-uploads-dead" / "lock").touch()
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    uploads = Uploads()
    assert list(tmp_path.iterdir()) == [uploads.folder.parent]
    for name, age in (("held", 100), ("old", 100), ("new", 0)):
        (uploads.folder / name).mkdir()
        os.utime(uploads.folder / name, (time.time() - age,) * 2)
    uploads.expire(50, [uploads.folder / "held" / "a.png"])
    assert {path.name for path in uploads.folder.iterdir()} == {"held", "new"}
