import re
from itertools import islice

import httpx
import psutil
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError

from tests.serving import eventually, serving
from tests.support import CAT, COFFEE, DATA, ROOT, SMOLVLM, ask, assistant, token_ids, user
from tests.ui.server.test_guards import call, list_arguments

ENDLESS = {"max_new_tokens": 30_000, "api_name": "/chat"}


def test_only_four_endpoints_are_public_and_each_is_typed_and_described(server):
    info = httpx.get(f"{server}/gradio_api/info").json()
    arguments = {
        name: " ".join(each["parameter_name"] for each in about["parameters"])
        for name, about in info["named_endpoints"].items()
    }
    assert arguments == {
        "/models": "",
        "/inspect": "file model budget pages region span trim task frames",
        "/chat": "prompt files history model four_bit budget task pages system temperature top_p seed max_new_tokens "
        "top_k presence_penalty pruning region span trim closer fields box_format frames",
        "/compare": "prompt columns files task pages system max_new_tokens "
        "budget temperature top_p top_k presence_penalty seed pruning region span trim closer fields box_format "
        "frames",
    }
    assert not info["unnamed_endpoints"]
    for about in info["named_endpoints"].values():
        assert about["description"]
        assert all(each["python_type"]["type"] != "Any" for each in about["parameters"] + about["returns"])


def test_models(client):
    lines = client.predict(api_name="/models")
    assert [line["model"] for line in lines if line["default"]] == ["qwen3_vl"]


def test_inspect(client):
    (line,) = client.predict(handle_file(CAT), SMOLVLM, "released", api_name="/inspect")
    assert line.items() >= {"file": CAT.name, "resized": [2048, 1536], "visual_tokens": 832}.items()
    document = next((DATA / "inputs").glob("*.pdf"))
    assert [line["page"] for line in client.predict(handle_file(document), pages="2", api_name="/inspect")] == [2] * 4


def test_chat_streams_and_a_follow_up_reuses_the_picture(client, engine, tiny_model):
    job = client.submit("One", [handle_file(CAT)], model="molmo2", max_new_tokens=400, api_name="/chat")
    *growing, first = job
    assert {each["finish"] for each in growing} == {None}
    assert any(each["text"] for each in growing)
    assert all(first["text"].startswith(each["text"]) for each in growing)
    history = [
        {"role": "user", "text": "One", "files": [handle_file(CAT)]},
        {"role": "assistant", "text": first["text"]},
    ]
    second = client.predict("Two", history=history, model="molmo2", max_new_tokens=8, api_name="/chat")
    turns = user("One", CAT), assistant(first["text"]), user("Two")
    assert second["token_ids"] == token_ids(ask(engine, tiny_model("molmo2"), *turns))
    assert second["reused_tokens"] > second["visual_tokens"]


def test_a_conversion_is_one_record_for_each_column(client):
    files = [handle_file(CAT), handle_file(COFFEE)]
    columns = ["qwen3_vl,budget=64", "idefics3,budget=64"]
    lines = client.predict("", columns, files, "markdown", max_new_tokens=4, api_name="/compare")
    assert [len(line["pages"]) for line in lines] == [2, 2]
    assert [line["markdown"].count("is cut off") for line in lines] == [2, 2]


def test_compare_lets_a_column_fail_alone(client):
    columns = ["isaac,4bit", "idefics3", "qwen3_vl,budget=64"]
    lines = client.predict("cats", columns, [handle_file(CAT)], "point", max_new_tokens=4, api_name="/compare")
    assert [line["finish"] for line in lines] == ["length", "error", "length"]
    assert "cannot point" in lines[1]["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": ""}, "nothing to ask"),
        ({"prompt": ["Hi"]}, "argument prompt"),
        ({"budget": "lots"}, "The budget is 'lots'"),
        ({"temperature": "hot"}, "argument temperature"),
        ({"max_new_tokens": 10**6}, "the limit is 32,768"),
        ({"model": "nothing"}, "neither a folder"),
        ({"task": "dance"}, "The task is 'dance'"),
        ({"history": [{"role": "robot"}]}, "a role is user or assistant"),
        ({"history": [{"role": "user", "content": "Hi"}]}, "history cannot be used"),
        ({"files": [handle_file(CAT)] * 4}, "4 attachments; the limit is 3"),
        ({"files": [handle_file(DATA / "README.md")]}, "README.md is not an image"),
        ({"prompt": "word " * 20_000, "model": "isaac"}, r"takes at least [\d,]+ tokens .* has room for .* Shorten"),
    ],
)
def test_a_bad_argument_is_named(client, arguments, message):
    with pytest.raises(AppError, match=message):
        client.predict(**{"prompt": "Hi"} | arguments, api_name="/chat")


def test_nobody_gains_from_anothers_upload(connect, server, tmp_path):
    (path := tmp_path / "mine.png").write_bytes(COFFEE.read_bytes() + b"mine")
    one, other = connect(server), connect(server)
    reused = [
        each.predict("Hi", [handle_file(path)], max_new_tokens=1, api_name="/chat")["reused_tokens"]
        for each in (one, other, one)
    ]
    assert reused[0] == reused[1] == 0 < reused[2]


def latest(job):
    return ([{}, *job.outputs()])[-1]


@pytest.mark.slow
def test_a_queue_tells_places_refuses_when_full_and_moves_on_after_a_cancel(connect, server):
    jobs = [connect(server).submit("Hi", **ENDLESS)]
    eventually(lambda: latest(jobs[0]).get("text"))
    for place in ("1 earlier request", "2 earlier requests"):
        jobs.append(connect(server).submit("Hi", max_new_tokens=2, api_name="/chat"))
        eventually(lambda place=place: latest(jobs[-1]).get("progress") == f"Waiting for {place}")
    late = connect(server)
    with pytest.raises(AppError, match="busy, with 2 requests waiting"):
        late.predict("Hi", api_name="/chat")
    assert len(late.predict(handle_file(CAT), api_name="/inspect")) == 4
    assert not jobs[0].done()
    jobs[0].cancel()
    assert [job.result(120)["finish"] for job in jobs[1:]] == ["length"] * 2
    assert latest(jobs[0]).get("finish") is None


def test_a_client_that_disconnects_frees_the_device(server, client):
    data = list_arguments(server, "chat", prompt="Hi", temperature=0, max_new_tokens=ENDLESS["max_new_tokens"])
    event = httpx.post(f"{server}/gradio_api/call/chat", json={"data": data}).json()["event_id"]
    with httpx.stream("GET", f"{server}/gradio_api/call/chat/{event}", timeout=120) as response:
        lines = response.iter_lines()
        next(line for line in lines if line.startswith("data:") and '"text": ""' not in line)
        job = client.submit("Hi", max_new_tokens=2, api_name="/chat")
        eventually(lambda: latest(job).get("progress") == "Waiting for 1 earlier request")
    assert job.result(60)["finish"] == "length"


@pytest.mark.slow
def test_a_flood_of_calls_that_are_never_read_shuts_nobody_out_and_comes_to_rest(tiny_model, tmp_path, connect):
    with serving(tmp_path / "log", "--model", tiny_model("qwen3_vl")) as address:
        data = list_arguments(address, "chat", prompt="Hi", temperature=0, max_new_tokens=ENDLESS["max_new_tokens"])
        events = [
            httpx.post(f"{address}/gradio_api/call/chat", json={"data": data}).json()["event_id"] for _ in range(34)
        ]
        assert connect(address).submit("Hi", max_new_tokens=2, api_name="/chat").result(120)["finish"] == "length"
        eventually(lambda: psutil.Process(address.process.pid).cpu_percent(2) < 25)
        with httpx.stream("GET", f"{address}/gradio_api/call/chat/{events[0]}", timeout=120) as response:
            updates = (line for line in response.iter_lines() if line.startswith("event:"))
            assert set(islice(updates, 60)) == {"event: generating"}  # more than were waiting, so it has gone on


def test_a_plain_http_call_gives_every_argument_by_position(server):
    assert '"finish": "length"' in call(server, "chat", prompt="Hi", max_new_tokens=2)


def test_the_manual_is_served_with_its_anchors(server):
    assert '<h2 id="the-budget">' in httpx.get(f"{server}/manual/options.md").text
    assert httpx.get(f"{server}/manual/missing.md").status_code == 404


def test_the_manual_shows_every_picture_that_the_docs_have(server):
    for page in (ROOT / "docs").glob("*.md"):
        sources = re.findall(r'<img src="([^"]+)"', httpx.get(f"{server}/manual/{page.name}").text)
        kinds = [httpx.get(f"{server}/manual/{source}").headers["content-type"][:6] for source in sources]
        assert kinds == ["image/"] * page.read_text().count("![")
