"""The body that a server gets: strict schemas, and what is left out once it has been refused."""

import json

import pytest

from tests.support import CAT, ask, request, user
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.remote.backend import build_job_body
from vlmdemo.engine.remote.strict import allows_strict_mode

TEXT = {"type": "string"}


@pytest.fixture
def served_engine(fake_server, listing):
    return Engine(listing(fake_server.entry("gpt-5")))


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def refusal(message):
    return 400, {}, {"error": {"message": message}}


def list_strict(server):
    return [body["response_format"]["json_schema"].get("strict") for body in server.bodies]


def test_a_jobs_body_is_what_was_last_sent(served_engine, fake_server):
    fake_server.replies = [
        refusal("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
        refusal("Unsupported value: 'temperature' does not support 0 with this model."),
    ]
    ask(served_engine, "far", user("Hi", CAT))
    body = build_job_body(served_engine._make_answer_job(request("far", user("Hi", CAT))))
    assert body | {"stream": True} == fake_server.bodies[-1]
    assert body.keys() == {"model", "messages", "max_completion_tokens", "stream_options"}


@pytest.mark.parametrize(
    ("schema", "is_allowed"),
    [
        (closed(a=TEXT, b={"type": "array", "items": closed(c={"type": ["number", "null"]})}), True),
        (closed(a={"anyOf": [TEXT, {"$ref": "#/$defs/b"}]}) | {"$defs": {"b": closed(c=TEXT)}}, True),
        (closed(**{"not": TEXT}), True),
        (closed(a=TEXT) | {"required": []}, False),
        (closed(a=TEXT) | {"additionalProperties": True}, False),
        (closed(a={"type": "array", "items": {"type": "object", "properties": {"b": TEXT}}}), False),
        (closed(a={"allOf": [TEXT]}), False),
        (closed(a={}), False),
        (closed(a=TEXT) | {"$defs": 3}, False),
        ({"type": "array", "items": TEXT}, False),
    ],
)
def test_strict_mode_needs_closed_objects_that_require_everything(schema, is_allowed):
    assert allows_strict_mode(schema) == is_allowed


def test_a_server_is_not_sent_what_cannot_be_enforced(served_engine, fake_server):
    tags = {"type": "array", "items": TEXT}
    fields = json.dumps({"properties": {"tags": tags | {"uniqueItems": True}}})
    answer = ask(served_engine, "far", user("Hi"), fields=fields)
    (body,) = fake_server.bodies
    assert body["response_format"]["json_schema"]["schema"]["properties"] == {"tags": tags}
    assert "uniqueItems" in json.dumps(body["messages"])
    assert any("uniqueItems in tags" in str(note) for note in answer.started.notes)


def test_named_fields_are_strict_and_a_loose_schema_is_not(served_engine, fake_server):
    ask(served_engine, "far", user("Hi"), fields="a, b")
    ask(served_engine, "far", user("Hi"), fields=json.dumps({"type": "object", "properties": {"a": TEXT}}))
    assert list_strict(fake_server) == [True, None]


@pytest.mark.parametrize(
    "message", ['Unknown name "strict"', "Invalid schema for response_format 'fields': 'maxLength' is not permitted."]
)
def test_a_server_that_refuses_strict_mode_is_asked_without_it_from_then_on(served_engine, fake_server, message):
    fake_server.replies = [refusal(message)]
    answers = [ask(served_engine, "far", user("Hi"), fields="a, b") for _ in range(2)]
    assert list_strict(fake_server) == [True, None, None]
    assert all("strict mode" in str(answer.started.notes[-1]) for answer in answers)
