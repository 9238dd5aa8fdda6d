"""Models that are known only by their server, and servers that stray from the protocol."""

import json
import os
import shutil

import pytest

from tests.engine.test_remote import parts, pictures
from tests.serving import listening
from tests.support import CAT, EXAMPLES, ask, user
from vlmdemo.cli import main
from vlmdemo.core.errors import ModelUnable
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine


@pytest.fixture
def engine(fake_server, listing):
    return Engine(listing(fake_server.entry("gemma3:4b", price_in=2, price_out=10)))


def events(*chunks):
    return (
        200,
        {"Content-Type": "text/event-stream"},
        "".join(f"data: {json.dumps(each)}\n\n" for each in chunks) + "data: [DONE]\n\n",
    )


def delta(content, finish=None):
    return {"choices": [{"delta": {"content": content}, "finish_reason": finish}]}


def test_it_gets_the_picture_whole_or_within_the_budget_and_a_clip_as_stills(engine, fake_server, clip_path):
    fake_server.prompt_tokens = 1000
    started = ask(engine, "far", user("Hi", CAT, clip_path)).started
    ask(engine, "far", user("Hi", CAT), budget=64)
    whole, small = ([pictures(part)[0].size for part in parts(body, "image_url")] for body in fake_server.bodies)
    assert whole == [(451, 300), *[(160, 96)] * 4]
    assert small == [(313, 208)]
    assert "Frame at 2.4 s:" in parts(fake_server.bodies[0], "text")
    assert fake_server.bodies[0].keys() == {
        "model",
        "messages",
        "max_tokens",
        "temperature",
        "stream",
        "stream_options",
    }
    assert started.prompt_tokens == 1000
    assert started.visual_tokens == 0
    assert started.cost == 0.00205
    assert {note.kind for note in started.notes} == {"layout", "stills"}


@pytest.mark.parametrize(("owner", "api", "kind"), [("vllm", "vllm", "png"), ("llamacpp", "openai", "jpeg")])
def test_the_server_is_asked_whether_it_is_vllm(fake_server, listing, tiny_model, owner, api, kind):
    fake_server.owner = owner
    ask(Engine(listing(fake_server.entry(tiny_model("molmo2")))), "far", user("Hi", EXAMPLES / "invoice.png"))
    (body,) = fake_server.bodies
    assert resolve("far").server.api == api
    assert body.get("top_k") == (-1 if api == "vllm" else None)
    assert parts(body, "image_url")[0]["url"].startswith(f"data:image/{kind}")


@pytest.mark.parametrize(
    "reply",
    [
        (200, {}, {"choices": [{"message": {"content": "A cat."}}], "usage": {"prompt_tokens": "7"}}),
        events(delta("A cat."), {"usage": {"prompt_tokens": 7, "completion_tokens": "3"}}),
        events(
            delta([{"type": "text", "text": "A "}, {"type": "text", "text": "cat."}], "eos")
            | {"usage": {"prompt_tokens": 7}}
        ),
        events(*map(delta, ["<th", "ink>Hm</th", "ink>A", " cat."]), {"usage": {"prompt_tokens": 7}}),
    ],
)
def test_odd_replies_give_the_answer(engine, fake_server, reply):
    fake_server.replies = [reply]
    answer = ask(engine, "far", user("Hi"))
    assert answer.text == "A cat."
    assert answer.finish == "stop"
    assert answer.started.prompt_tokens == 7


def test_what_a_hosted_model_refuses_is_left_out_and_said(engine, fake_server):
    said = (
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
        "Unsupported value: 'temperature' does not support 0 with this model. Only the default (1) value is supported.",
    )
    fake_server.replies = [(400, {}, {"error": {"message": each}}) for each in said]
    answers = [ask(engine, "far", user("Hi")) for _ in range(2)]
    assert all("refuses the setting temperature" in str(each.started.notes) for each in answers)
    assert [body.get("max_completion_tokens") for body in fake_server.bodies] == [None, 8, 8, 8]
    assert not fake_server.bodies[-1].keys() & {"max_tokens", "temperature"}


def test_a_batch_waits_out_a_busy_server_and_shows_the_money(engine, fake_server, tmp_path, capsys):
    fake_server.prompt_tokens = 1000
    fake_server.replies = [
        (status, {"Retry-After": "0"}, {"error": {"message": "Busy"}}) for status in (502, 429, 503, 429)
    ]
    shutil.copy(CAT, tmp_path)
    (tmp_path / "t.csv").write_text("file,prompt,expected\n" + "".join(f"chelsea.png,{at},cat\n" for at in range(3)))
    flags = f"--settings={tmp_path}/listed.toml", "--device=cpu", "--model=far", f"--out={tmp_path}/out"
    assert main(["batch", str(tmp_path / "t.csv"), *flags]) == 0
    assert "Correct 100%" in (said := " ".join(capsys.readouterr().out.split()))
    assert "Cost of 1,000 $2.05" in said
    assert "<td>$2.05</td>" in (tmp_path / "out/report.html").read_text()


def test_fields_go_as_a_response_format(engine, fake_server):
    ask(engine, "far", user("Hi"), fields="a, b")
    assert fake_server.bodies[0]["response_format"]["json_schema"]["schema"]["required"] == ["a", "b"]


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_SERVER" not in os.environ, reason="LLAMA_SERVER is the command that serves a SmolVLM GGUF")
def test_llama_cpp(tmp_path, listing):
    with listening(tmp_path / "log", os.environ["LLAMA_SERVER"].split()) as url:
        engine = Engine(listing({"name": "far", "id": "smolvlm", "url": url, "timeout_s": 600}))
        answer = ask(engine, "far", user("What animal is this?", CAT), fields="animal", max_new_tokens=40)
    assert "cat" in json.loads(answer.text)["animal"].lower()
    assert answer.started.prompt_tokens > 64


@pytest.mark.parametrize(
    "reply",
    [events(delta("", "content_filter")), (400, {}, {"error": {"message": "'response_format' is not supported"}})],
)
def test_what_a_model_will_never_do_counts_against_it(engine, fake_server, reply):
    fake_server.replies = [reply, reply]  # A refused schema is sent once more, without strict mode.
    with pytest.raises(ModelUnable):
        ask(engine, "far", user("Hi"), fields="a")
