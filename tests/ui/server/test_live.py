"""Live mode's route, with a stand-in for the model's server."""

import base64
import hashlib
import io
import json
from contextlib import closing

import httpx
import pytest
from PIL import Image

from tests.fake_server import WAIT, FakeServer
from tests.scripted_engine import QWEN
from tests.serving import eventually, serving
from tests.support import write_settings
from vlmdemo.engine.local.devices import Device
from vlmdemo.ui.parts.camera.camera import explain_no_live_mode


def make_picture(format="JPEG"):
    Image.new("RGB", (640, 480), "teal").save(file := io.BytesIO(), format)
    return file.getvalue()


def make_frame(question="What is it?", model="free", page="one", jpeg=None, login="ann", **controls):
    visitor = hashlib.sha256(repr((login, "browser")).encode()).hexdigest()
    address = {"token": "browser", "visitor": visitor, "model": model, "controls": controls}
    encoded = base64.b64encode(jpeg or make_picture()).decode()
    return {"address": address, "page": page, "question": question, "jpeg": encoded}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("live")).joinpath("temporary").mkdir()
    return folder


@pytest.fixture(scope="module")
def model_server():
    with closing(FakeServer()) as server:
        yield server


@pytest.fixture(scope="module")
def web(folder, model_server):
    settings = write_settings(
        folder / "settings.toml",
        model_server.entry(QWEN, name="free", api="openai"),
        model_server.entry(QWEN, name="priced", api="openai", price_in=1.0, price_out=2.0),
        model_server.entry(QWEN, name="keyed", api="openai", key_env="LIVE_TEST_KEY"),
        max_file_mb=1,
    )
    environment = {"HF_HUB_OFFLINE": "1", "TMPDIR": str(folder / "temporary"), "LIVE_TEST_KEY": "made-up"}
    with (
        serving(folder / "log", "--settings", settings, VLMDEMO_LOGIN="ann:password", **environment) as address,
        httpx.Client(base_url=address, timeout=60) as client,
    ):
        client.post("/login", data={"username": "ann", "password": "password"}).raise_for_status()
        yield client


def ask(web, **frame):
    response = web.post("/live", json=make_frame(**frame))
    assert response.status_code == 200, response.text
    return json.loads(response.text.splitlines()[-1])


def list_frames(folder):
    """Return every JPEG file among the server's uploads, history and temporary files."""
    return [path for path in folder.rglob("*") if path.is_file() and b"JFIF" in path.read_bytes()]


def test_a_frame_is_answered_with_its_tiles_and_boxes_and_is_not_kept(web, model_server, folder):
    model_server.scripts = [[{"content": '```json\n[{"bbox_2d": [0, 0, 500, 500], "label": "mug"}]\n```'}]]
    answer = ask(web, question="mugs", task="detect", budget="100")
    layers = {layer["name"]: layer for layer in answer["scene"]["layers"]}
    assert [list(point) for point in layers["mug"]["shapes"][0]["points"]] == [[0, 0], [320, 240]]
    assert layers["Tokens"]["on"]
    assert answer["scene"]["groupTokens"] <= 100
    assert "view" not in answer["scene"]
    assert list_frames(folder) == []


@pytest.mark.parametrize(
    ("controls", "length"), [({}, 64), ({"task": "read"}, 512), ({"max_new_tokens": "900"}, 900)], ids=str
)
def test_answers_are_short_unless_a_length_is_set(web, model_server, controls, length):
    assert ask(web, **controls)["text"] == "A cat."
    body = model_server.bodies[-1]
    assert body.get("max_tokens", body.get("max_completion_tokens")) == length


def test_a_page_has_one_frame_in_flight_and_hanging_up_ends_it(web, model_server, folder):
    model_server.scripts = [[{"content": "So far "}, WAIT]]
    with web.stream("POST", "/live", json=make_frame()) as first:
        lines = first.iter_lines()
        assert "progress" in json.loads(next(lines))
        eventually(lambda: not model_server.scripts)
        assert len(list_frames(folder)) == 1
        assert web.post("/live", json=make_frame()).status_code == 409
        assert ask(web, page="two")["text"] == "A cat."
    assert model_server.hung_up.wait(30)
    eventually(lambda: web.post("/live", json=make_frame()).status_code == 200)
    assert list_frames(folder) == []


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        ({"jpeg": b"\xff\xd8\xff JFIF and no more"}, "frame.jpg"),
        ({"jpeg": make_picture() + bytes(1_000_000)}, "the limit is 1"),
        ({"task": "when"}, "video"),
    ],
    ids=["damaged", "large", "a task for clips"],
)
def test_a_frame_that_cannot_be_answered_is_not_kept_either(web, folder, frame, cause):
    assert cause in ask(web, **frame)["error"]
    assert list_frames(folder) == []


@pytest.mark.parametrize(
    ("frame", "status", "cause"),
    [
        ({"model": "priced"}, 400, "with a price"),
        ({"model": "keyed"}, 400, "API key"),
        ({"model": QWEN}, 400, "only the models in the list"),
        ({"login": "bob"}, 401, "another login's"),
        ({"jpeg": make_picture("PNG")}, 400, "must be a JPEG"),
        ({"jpeg": bytes(12_100_000)}, 413, "too large"),
        ({"task": "dance"}, 400, "no task 'dance'"),
        ({"system": 3.0}, 400, "system cannot be"),
        ({"temperature": "warm"}, 400, "warm"),
        ({"page": "x" * 65}, 400, "not a frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(web, model_server, frame, status, cause):
    asked_before = len(model_server.bodies)
    response = web.post("/live", json=make_frame(**frame), headers={"X-Forwarded-For": "127.0.0.1"})  # as a guest
    assert (response.status_code, cause in response.text) == (status, True), response.text
    assert len(model_server.bodies) == asked_before


def test_it_needs_the_login_and_the_apps_own_page(web):
    assert httpx.post(web.base_url.join("/live"), json=make_frame()).status_code == 401
    assert web.post("/live", json=make_frame(), headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403


def test_it_is_not_offered_on_zerogpu():
    assert explain_no_live_mode(QWEN, Device("cpu")) == ""
    assert "ZeroGPU" in explain_no_live_mode(QWEN, Device("cuda", zero_gpu=True))
