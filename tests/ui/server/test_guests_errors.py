"""Each way by which an error leaves the server names a variable to its owner, and never to a guest."""

from contextlib import closing

import httpx
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError

from tests.fake_server import FakeServer
from tests.scripted_engine import QWEN
from tests.serving import serving
from tests.support import CAT, write_settings
from tests.ui.server.test_access import PROXIED
from tests.ui.server.test_live import make_frame

LONG_PROMPT = "word " * 20


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guests")
    with closing(FakeServer()) as model_server:
        entry = model_server.entry(QWEN, name="free", api="openai")
        limits = {"max_prompt_chars": 50, "max_megapixels": 0.1, "max_uploads_gb": 0.001}
        settings = write_settings(folder / "settings.toml", entry, **limits)
        with serving(folder / "log", "--settings", settings, HF_HUB_OFFLINE="1") as address:
            yield address


@pytest.fixture(params=["owner", "guest"])
def headers(request):
    return PROXIED if request.param == "guest" else {}


def assert_worded_for(headers, message):
    assert "the limit is" in message or "at most" in message, message
    assert ("VLMDEMO_" in message) == (headers != PROXIED), message


def test_the_gradio_endpoints(connect, address, headers):
    client = connect(address, headers=headers)
    with pytest.raises(AppError) as refusal:
        client.predict(LONG_PROMPT, api_name="/chat")
    assert_worded_for(headers, str(refusal.value))
    with pytest.raises(AppError) as refusal:
        client.predict(handle_file(CAT), api_name="/inspect")
    assert_worded_for(headers, str(refusal.value))
    lines = client.predict("Hi", ["free", f"free,system={LONG_PROMPT}"], api_name="/compare")
    assert_worded_for(headers, lines[1]["error"])  # This one is stored in the answer.


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_routes(address, headers, stream):
    body = {"model": "free", "messages": [{"role": "user", "content": LONG_PROMPT}], "stream": stream}
    response = httpx.post(f"{address}/v1/chat/completions", json=body, headers=headers, timeout=60)
    assert_worded_for(headers, response.text)


@pytest.mark.parametrize("question", [LONG_PROMPT, "What?"], ids=["before the answer", "during it"])
def test_live_mode(address, headers, question):
    response = httpx.post(f"{address}/live", json=make_frame(question, login=None), headers=headers, timeout=60)
    assert_worded_for(headers, response.text)


def test_a_refused_upload(address, headers):
    files = {"files": ("a.png", bytes(1_100_000))}
    response = httpx.post(f"{address}/gradio_api/upload", files=files, headers=headers, timeout=60)
    assert_worded_for(headers, response.text)
