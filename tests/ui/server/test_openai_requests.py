"""What clients send to `/v1`, and what a served model then gets. No weights are needed."""

import base64
import io
import json

import anyio
import pytest
from PIL import Image
from starlette.applications import Starlette
from starlette.testclient import TestClient

from tests.scripted_engine import ISAAC, MOLMO, QWEN
from tests.support import DATA
from vlmdemo.api import messages
from vlmdemo.engine.engine import Engine
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.server.call_limiter import CallLimiter
from vlmdemo.ui.server.openai_routes import OpenAIRoutes

REQUESTS = DATA / "requests"
EXPECTED = json.loads((REQUESTS / "expected.json").read_text())
HELLO = {"role": "user", "content": "Hello"}
TOOL = {"type": "function", "function": {"name": "get_current_timestamp", "parameters": {"type": "object"}}}


def encode(file_format, page_count=1):
    page = Image.new("RGB", (64, 64), "red")
    buffer = io.BytesIO()
    more_pages = {"save_all": True, "append_images": [page] * (page_count - 1)} if page_count > 1 else {}
    page.save(buffer, file_format, **more_pages)
    return base64.b64encode(buffer.getvalue()).decode()


PICTURE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encode('png')}"}}


def said(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def file_part(**file):
    return {"type": "file", "file": file}


def read_request(name):
    return json.loads((REQUESTS / name).read_text())


@pytest.fixture
def served_model():
    return "gemma3:4b"


@pytest.fixture
def app(fake_server, listing, served_model):
    settings = listing(fake_server.entry(served_model), max_attachments=3, max_pages=3, max_answer_tokens=5000)
    engine = Engine(settings)
    return Starlette(routes=OpenAIRoutes(engine, ModelPicker(settings, engine.pool), settings, CallLimiter(4)).routes)


@pytest.fixture
def post(app):
    def post(status=200, **fields):
        response = TestClient(app).post("/v1/chat/completions", json={"messages": [HELLO]} | fields | {"model": "far"})
        assert response.status_code == status, response.text
        return response.json() if status == 200 else response.json()["error"]["message"]

    return post


def list_sent_parts(server):
    """Return the parts of each message that the server last got, with None for a picture."""
    return [[part.get("text") for part in message["content"]] for message in server.bodies[-1]["messages"]]


@pytest.mark.parametrize("served_model", ["gemma3:4b", QWEN, ISAAC])
@pytest.mark.parametrize("name", EXPECTED)
def test_the_model_gets_the_parts_in_the_order_sent(post, fake_server, name):
    reply = post(**read_request(name))
    assert [part for parts in list_sent_parts(fake_server) for part in parts] == EXPECTED[name]["order"]
    assert not any("chat template" in note for note in reply["notes"])


@pytest.mark.parametrize("served_model", [MOLMO])
def test_a_template_that_moves_the_pictures_gets_a_note(post, fake_server):
    reply = post(**read_request("request_interleaved.json"))
    assert list_sent_parts(fake_server) == [[None, None, "Before:\nImage 1\nAfter:\nImage 2\nWhat changed?"]]
    assert any("chat template" in note for note in reply["notes"])
    usual_reply = post(messages=[said(PICTURE, "What?")])
    assert not any("chat template" in note for note in usual_reply["notes"])


def test_neighbouring_texts_are_joined_and_earlier_turns_keep_their_order(post, fake_server):
    answered = {"role": "assistant", "content": "A"}
    post(messages=[said("One", "", "Two ", PICTURE, " Three"), answered, said("Four", PICTURE)])
    assert list_sent_parts(fake_server) == [["One\nTwo ", None, " Three"], ["A"], ["Four", None]]


@pytest.mark.parametrize("prefix", ["", "data:application/pdf;base64,"])
@pytest.mark.parametrize("filename", [None, "a.pdf", "reports/2026\\Größe: 写真?.pdf", "写" * 300])
def test_a_document_stands_for_its_pages(post, fake_server, prefix, filename):
    document = file_part(file_data=prefix + encode("pdf", 2), filename=filename)
    post(messages=[said("Read", document, "Well?")])
    assert list_sent_parts(fake_server) == [["Read", None, None, "Well?"]]


def test_a_long_document_needs_a_page_range(post, fake_server):
    long_messages = [said(file_part(file_data=encode("pdf", 4), filename="long.pdf"))]
    assert "long.pdf has 4 pages; the limit is 3" in post(400, messages=long_messages)
    post(messages=long_messages, pages="2-3")
    assert list_sent_parts(fake_server) == [[None, None]]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [said(file_part(file_id="file-1"))]}, "cannot take a file_id"),
        ({"messages": [said(file_part(filename="a.pdf"))]}, "has no data"),
        ({"messages": [said(file_part(file_data="my scans/a.pdf"))]}, "not valid base64"),
        ({"messages": [HELLO, {"role": "user", "content": " "}]}, "nothing to ask"),
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice demands a call"),
        ({"tools": [TOOL], "tool_choice": TOOL}, "tool_choice demands a call"),
        ({"function_call": {"name": "a"}}, "function_call demands a call"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"min_p": 0.1}, "min_p"),
        ({"logprobs": True}, "logprobs"),
        ({"max_tokens": -2}, "at least 1 token"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(post, fake_server, fields, cause):
    assert cause in post(400, **fields)
    assert not fake_server.bodies


@pytest.mark.parametrize(
    ("many", "cause"),
    [
        ([said(PICTURE), said(*[PICTURE] * 4)], "has 4 attachments; the limit is 3"),
        ([said(PICTURE)] * 31, "31 attachments in all; the limit is 30"),
    ],
)
def test_pictures_are_counted_before_any_is_decoded(post, monkeypatch, many, cause):
    monkeypatch.delattr(messages, "base64")
    assert cause in post(400, messages=many)


@pytest.mark.parametrize("choice", [None, "auto", "none", {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}])
def test_a_client_that_offers_tools_gets_text(post, fake_server, choice):
    reply = post(tools=[TOOL], tool_choice=choice)
    assert reply["choices"][0]["message"]["content"] == "A cat."
    assert any("calls no tools" in note for note in reply["notes"]) == (choice != "none")
    assert "tools" not in fake_server.bodies[0]


def test_a_chat_may_hold_another_models_tool_calls(post, fake_server):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"} | TOOL]}
    reply = post(messages=[HELLO, call, {"role": "tool", "tool_call_id": "1", "content": "12:00"}])
    assert list_sent_parts(fake_server) == [["Hello"], [""], ["12:00"]]
    assert any("tool calls were left out" in note for note in reply["notes"])


@pytest.mark.parametrize("content", ["", None, []])
def test_an_earlier_message_may_be_empty(post, fake_server, content):
    post(messages=[*({"role": role, "content": content} for role in ("system", "user", "assistant")), HELLO])
    assert list_sent_parts(fake_server) == [[""], [""], ["Hello"]]


def test_settings_that_are_off_pass_and_unknown_ones_get_a_note(post):
    off = {"repetition_penalty": 1.0, "min_p": 0, "logit_bias": {}, "logprobs": False, "n": 1, "user": "ann"}
    assert post(**off)["notes"] == []
    (note,) = post(reasoning_effort="high", closer=True)["notes"]
    assert "closer, reasoning_effort" in note


def test_the_special_values_of_other_servers(post, fake_server):
    post(top_p=0, temperature=0.7)
    assert fake_server.bodies[-1]["temperature"] == 0
    post(seed=-1, temperature=0.7, max_tokens=-1)
    assert fake_server.bodies[-1]["seed"] >= 0
    assert fake_server.bodies[-1]["max_tokens"] == 5000


@pytest.mark.parametrize("schema", [{"type": "object"}, {"enum": ["cat", "dog"]}, {"type": "boolean"}])
def test_a_schema_needs_no_properties(post, fake_server, schema):
    post(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})
    assert fake_server.bodies[0]["response_format"]["json_schema"]["schema"] == schema


@pytest.mark.parametrize(("stop", "content"), [("cat", "A "), ("A c", ""), (".!", "A cat."), (["t", " c"], "A")])
def test_the_text_ends_before_the_first_stop_string(post, stop, content):
    assert post(stop=stop)["choices"][0]["message"]["content"] == content


def test_a_client_that_leaves_during_its_upload_is_not_logged(app, caplog):
    received = [{"type": "http.request", "body": b'{"model": ', "more_body": True}, {"type": "http.disconnect"}]
    sent = []

    async def receive():
        return received.pop(0)

    async def send(message):
        sent.append(message)

    anyio.run(app, {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}, receive, send)
    assert sent[0]["status"] == 499
    assert not caplog.records
