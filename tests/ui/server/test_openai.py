"""The OpenAI-compatible endpoint, through the `openai` client."""

import base64
import json

import openai
import pytest

from tests.serving import serving
from tests.support import CAT, ask, user
from vlmdemo.engine.engine import Engine
from vlmdemo.families.request import Turn
from vlmdemo.media import open_media

PICTURE = "data:image/png;base64," + base64.b64encode(CAT.read_bytes()).decode()


def question(url=PICTURE):
    return [
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}],
        }
    ]


@pytest.fixture(scope="module")
def url(tmp_path_factory, tiny_model):
    log = tmp_path_factory.mktemp("v1") / "log"
    with serving(
        log, "--model", tiny_model("qwen3_vl"), "--root-path", "/vlm", HF_HUB_OFFLINE="1", VLMDEMO_LOGIN="a:secret"
    ) as address:
        yield f"{address}/v1"


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=url, api_key="a:secret", max_retries=0)


@pytest.fixture
def create(client, tiny_model):
    usual = {"model": tiny_model("qwen3_vl"), "messages": question(), "max_tokens": 12, "extra_body": {"budget": 64}}
    return lambda **given: client.chat.completions.create(**usual | given)


def test_streamed_or_not_it_gives_the_engines_answer(client, create, engine, tiny_model):
    assert [each.id for each in client.models.list()] == [tiny_model("qwen3_vl")]
    wanted, reply = ask(engine, tiny_model("qwen3_vl"), user("What?", CAT), budget=64, max_new_tokens=12), create()
    assert reply.choices[0].message.content == wanted.text
    assert reply.choices[0].finish_reason == "length"
    assert reply.marks == []
    assert reply.usage.prompt_tokens == wanted.started.prompt_tokens
    assert reply.usage.completion_tokens == 12
    *parts, last = create(stream=True, stream_options={"include_usage": True})
    assert "".join(each.choices[0].delta.content or "" for each in parts) == wanted.text
    assert parts[0].choices[0].delta.role == "assistant"
    assert last.usage.completion_tokens == 12


def test_stop_and_response_format(create):
    text = create().choices[0].message.content
    stop = text[len(text) // 2 :][:7]
    parts = list(create(stream=True, stop=[stop]))
    assert "".join(each.choices[0].delta.content or "" for each in parts) == text.partition(stop)[0]
    assert parts[-1].choices[0].finish_reason == "stop"
    schema = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"]}
    reply = create(
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}, max_tokens=30
    )
    assert json.loads(reply.choices[0].message.content) == {"n": 7}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("given", "status", "said"),
    [
        ({"extra_headers": {"Authorization": "Bearer a:wrong"}}, 401, "name:password"),
        ({"extra_headers": {"Origin": "https://example.invalid"}}, 403, "web page"),
        ({"model": "a/b"}, 404, "only the models in the list"),
        ({"messages": question(str(CAT))}, 400, "must be a data URL"),
        ({"messages": question("data:image/png;base64,AAAA")}, 400, "input-1.png"),
        ({"messages": [{"role": "robot", "content": "a"}]}, 400, "messages.0.role"),
        ({"n": 2}, 400, "n above 1"),
        ({"temperature": -1}, 400, "temperature is -1"),
    ],
)
def test_refusals_come_in_openais_form(create, stream, given, status, said):
    with pytest.raises(openai.APIStatusError) as caught:
        create(stream=stream, **given)
    assert caught.value.status_code == status
    assert said in caught.value.body["message"]


@pytest.mark.parametrize("schema", [{"enum": ["cat", "dog"]}, {"type": "string", "enum": ["cat", "dog"]}])
def test_a_schema_may_be_a_choice(create, schema):
    reply = create(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})
    assert json.loads(reply.choices[0].message.content) in ("cat", "dog")
    assert reply.choices[0].finish_reason == "stop"


def test_pictures_stay_between_their_texts(create, engine, tiny_model):
    picture, text = question()[0]["content"]
    reply = create(messages=[{"role": "user", "content": [text, picture, text]}], top_p=0)
    turn = Turn(role="user", parts=("What?", *open_media(CAT), "What?"))
    wanted = ask(engine, tiny_model("qwen3_vl"), turn, budget=64, max_new_tokens=12)
    assert reply.choices[0].message.content == wanted.text
    assert reply.usage.prompt_tokens == wanted.started.prompt_tokens
    assert not any("chat template" in note for note in reply.notes)


def test_no_address_is_fetched(create, fake_server):
    with pytest.raises(openai.BadRequestError, match="No address is fetched"):
        create(messages=question(f"{fake_server.url}/models"))


def test_one_vlmdemo_serves_another(url, listing, tiny_model, monkeypatch):
    monkeypatch.setenv("FAR_KEY", "a:secret")
    engine = Engine(listing({"name": "far", "id": tiny_model("qwen3_vl"), "url": url, "key_env": "FAR_KEY"}))
    here, there = (ask(engine, model, user("What?", CAT)) for model in (tiny_model("qwen3_vl"), "far"))
    assert there.text == here.text
    assert there.started.prompt_tokens == here.started.prompt_tokens
