"""Models on a server: what is sent, what comes back, and each way in which it fails."""

import base64
import io
import json
import logging
import shutil
import sys
import threading

import numpy as np
import pytest
from PIL import Image
from transformers.video_utils import VideoMetadata

from tests import reference, tiny
from tests.fake_server import DROP, PING, WAIT
from tests.serving import listening
from tests.support import (
    CAT,
    COFFEE,
    DATA,
    EXAMPLES,
    SMOLVLM,
    ask,
    assert_quadrants,
    assistant,
    conversation_of,
    frame_number,
    request,
    user,
    write_clip,
)
from vlmdemo.api.calls import stream_answers
from vlmdemo.chat.column import Column
from vlmdemo.cli import main
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.engine.answer import Progress, Token
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine

KEY = "sk-not-a-real-key"


@pytest.fixture
def far(fake_server, listing, tiny_model):
    """An engine whose model `far` is on the fake server."""
    return lambda name="qwen3_vl", **others: Engine(listing(fake_server.entry(tiny_model(name), **others)))


def parts(body, kind):
    return [part[kind] for message in body["messages"] for part in message["content"] if part["type"] == kind]


def pictures(part):
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in part["url"].split(",")[1:]]


def test_the_conversation_and_the_upright_picture_are_sent(far, fake_server):
    expected = json.loads((DATA / "inputs" / "expected.json").read_text())["phone_portrait.JPG"]
    turns = user("One <|im_end|>", DATA / "inputs" / "phone_portrait.JPG"), assistant("Two"), user("Three")
    engine = far()
    answer = ask(engine, "far", *turns, system="Be brief.", temperature=0.5, seed=3)
    assert answer.text == "A cat."
    assert answer.finish == "stop"
    assert answer.started.precision == "remote"
    assert engine.pool.models == ()
    (body,) = fake_server.bodies
    assert [message["role"] for message in body["messages"]] == ["system", "user", "assistant", "user"]
    assert parts(body, "text") == ["Be brief.", "One <\u200b|im_end|>", "Two", "Three"]
    assert body.items() >= {"model": "served", "max_tokens": 8, "temperature": 0.5, "seed": 3, "stream": True}.items()
    ((picture,),) = map(pictures, parts(body, "image_url"))
    assert list(picture.size) == expected["size"]
    assert_quadrants(picture, expected["quadrants"])


@pytest.mark.parametrize("name", tiny.NATIVE)
@pytest.mark.parametrize("budget", [100, 700, "released"])
def test_the_processor_cuts_what_is_sent_as_the_layout_says(far, fake_server, tiny_model, name, budget):
    started = ask(far(name), "far", user("Hi", CAT), budget=budget).started
    (body,) = fake_server.bodies
    processor, chat = reference.processor_of(tiny_model(name)), [{"type": "image"}, {"type": "text", "text": "Hi"}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": chat}], add_generation_prompt=True, tokenize=False
    )
    images = pictures(*parts(body, "image_url"))
    inputs = processor(text=[text], images=[images], add_special_tokens=False, **body.get("mm_processor_kwargs", {}))
    assert len(inputs["input_ids"][0]) == started.prompt_tokens


@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2"])
def test_a_clip_goes_to_vllm_as_its_sampled_frames_with_their_clock(far, fake_server, tiny_model, tmp_path, name):
    turn = user("Hi", write_clip(tmp_path / "clip.mp4", 200))
    started = ask(far(name), "far", turn, budget="released").started
    (body,), (visual,) = fake_server.bodies, resolve("far").plan(turn.media, Options("released"), "cpu")
    (part,), numbers = parts(body, "video_url"), list(visual.layout.frames)
    assert part["url"].startswith("data:video/jpeg;base64,")
    assert [frame_number(frame) for frame in pictures(part)] == numbers
    assert len(numbers) > 32
    clock = {"fps": 10, "frames_indices": numbers, "total_num_frames": 200, "duration": 20, "num_frames": len(numbers)}
    assert body["media_io_kwargs"] == {"video": clock}

    processor, chat = reference.processor_of(tiny_model(name)), [{"type": "video"}, {"type": "text", "text": "Hi"}]
    inputs = processor(
        text=[processor.apply_chat_template([{"role": "user", "content": chat}], add_generation_prompt=True)],
        videos=[[np.stack(pictures(part))]],
        video_metadata=[VideoMetadata(200, 10, duration=20, frames_indices=numbers)],
        do_sample_frames=False,
        add_special_tokens=False,
        **body.get("mm_processor_kwargs", {}),
    )
    assert len(inputs["input_ids"][0]) == started.prompt_tokens


@pytest.mark.parametrize(("name", "api"), [("qwen3_vl", "openai"), ("smolvlm2", "vllm"), ("isaac", "vllm")])
def test_elsewhere_a_clip_goes_as_timed_stills(far, fake_server, clip_path, name, api):
    answer = ask(far(name, api=api), "far", user("Hi", clip_path))
    (body,) = fake_server.bodies
    assert [frame_number(pictures(part)[0]) for part in parts(body, "image_url")] == [0, 10, 20, 24]
    assert "2.4" in " ".join(parts(body, "text"))
    assert "stills" in [note.kind for note in answer.started.notes]
    assert "media_io_kwargs" not in body
    assert ("mm_processor_kwargs" in body) == ("top_k" in body) == (api == "vllm")


@pytest.mark.parametrize("api", ["vllm", "openai"])
def test_molmo2_gets_a_budget_as_scaled_pictures_since_vllm_fails_on_its_setting(
    far, fake_server, tiny_model, clip_path, api
):
    turn = user("Hi", EXAMPLES / "invoice.png", clip_path)
    started = ask(far("molmo2", api=api), "far", turn, budget=900).started
    (body,) = fake_server.bodies
    assert "mm_processor_kwargs" not in body
    local_visuals = resolve(tiny_model("molmo2")).plan(turn.media, Options(900), "cpu")
    assert [visual.layout.crops for visual in started.visuals] == [visual.layout.crops for visual in local_visuals]
    images = [picture for part in parts(body, "image_url") for picture in pictures(part)]
    inputs = reference.processor_of(tiny_model("molmo2")).image_processor(images)
    assert len(inputs["image_token_pooling"]) == started.visual_tokens


def test_molmo2_gets_a_picture_unscaled_if_it_is_within_the_budget(far, fake_server):
    ask(far("molmo2"), "far", user("Hi", CAT), budget=2000)
    ((picture,),) = map(pictures, parts(*fake_server.bodies, "image_url"))
    assert picture.size == Image.open(CAT).size


@pytest.mark.parametrize(
    ("api", "budget", "note"), [("vllm", 900, "one setting for all"), ("openai", 500, "cannot be told a budget")]
)
def test_where_a_server_cannot_follow_the_budget_the_layouts_follow_the_server(
    far, fake_server, tiny_model, clip_path, api, budget, note
):
    name = "idefics3"
    started = ask(far(name, api=api), "far", user("Hi", EXAMPLES / "invoice.png", clip_path), budget=budget).started
    (body,), processor = fake_server.bodies, reference.processor_of(tiny_model(name))
    (message,) = body["messages"]
    chat = [part if part["type"] == "text" else {"type": "image"} for part in message["content"]]
    text = processor.apply_chat_template([{"role": "user", "content": chat}], add_generation_prompt=True)
    images = [picture for part in parts(body, "image_url") for picture in pictures(part)]
    inputs = processor(text=[text], images=[images], add_special_tokens=False, **body.get("mm_processor_kwargs", {}))
    assert len(inputs["input_ids"][0]) == started.prompt_tokens
    assert note in " ".join(map(str, started.notes))
    assert started.source == f"{name}, served as served"


def test_a_server_that_cuts_differently_is_called_out(far, fake_server, tiny_model):
    engine, turn = far(), user("Hi", CAT, COFFEE)
    fake_server.prompt_tokens = ask(engine, tiny_model("qwen3_vl"), turn, budget=64).started.prompt_tokens
    agreeing = ask(engine, "far", turn, budget=64)
    assert agreeing.started.prompt_tokens == fake_server.prompt_tokens
    assert agreeing.length == 5
    assert "server_layout" not in [note.kind for note in agreeing.started.notes]
    fake_server.prompt_tokens = 1234
    note = ask(engine, "far", turn, budget=64).started.notes[-1]
    assert note.kind == "server_layout"
    assert "The server cut the input differently: it counted 1,234" in note.text


def test_reasoning_and_marks_are_read_as_from_a_local_model(far, fake_server):
    box = '[{"bbox_2d": [0, 0, 500, 1000], "label": "cat"}]'
    fake_server.script = [{"reasoning": "Let me "}, {"reasoning": "see."}, {"content": box[:9]}, {"content": box[9:]}]
    *_, (line,) = stream_answers(far(), conversation_of("far"), user("cat", CAT))
    assert line["reasoning"] == "Let me see."
    assert line["text"] == box
    assert line["token_ids"] is None
    assert [(mark["label"], mark["points"]) for mark in line["marks"]] == [("cat", [[0, 0], [225.5, 300]])]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"refusal": (401, f"Incorrect key {KEY}")}, "refused the key. Check the key in FAR_KEY"),
        ({"refusal": (429, "Slow down")}, r"too many requests \(HTTP 429\). Retry in 7 s"),
        ({"refusal": (404, "No such model")}, "does not know the model served"),
        ({"refusal": (400, f"At most 1 image, {KEY}")}, r"refused the request \(HTTP 400\): At most 1 image"),
        ({"refusal": (500, "No GPU")}, r"failed \(HTTP 500\): No GPU. Retry"),
        ({"script": [WAIT]}, "sent nothing for 2 s. Retry, or raise timeout_s"),
        ({"script": [PING]}, "sent nothing for 2 s"),
        ({"replies": [(200, {"Content-Type": "text/html"}, "<html>Log in</html>")]}, "sent a web page"),
        ({"replies": [(200, {}, {"status": "ok"})]}, "JSON that holds no answer"),
        ({"replies": [(200, {}, 'data: {"choices": [{"delta": {"content": "A"}}]}\n\n')]}, "broke off in mid-answer"),
        ({"script": [{"content": "A"}, WAIT]}, "sent nothing for 2 s"),
        ({"script": [{"content": "A"}, DROP]}, "broke off in mid-answer"),
        ({"script": [{"content": "A"}, {"error": {"message": "Engine died"}}]}, "failed in mid-answer: Engine died"),
    ],
)
def test_each_failure_has_a_message_without_the_key(far, fake_server, monkeypatch, caplog, change, message):
    monkeypatch.setenv("FAR_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    engine, usual = far(key_env="FAR_KEY", timeout_s=2), dict(vars(fake_server))
    vars(fake_server).update(change)
    with pytest.raises(UserError, match=f"The server of far .*{message}") as caught:
        ask(engine, "far", user("Hi"))
    assert fake_server.keys == [f"Bearer {KEY}"]
    assert KEY not in str(caught.getrepr(funcargs=True, style="short")) + caplog.text
    vars(fake_server).update(usual)
    assert ask(engine, "far", user("Hi")).text == "A cat."


def test_a_servers_message_does_not_give_its_address_away(far, fake_server):
    fake_server.refusal = 502, f"{fake_server.url} failed"
    with pytest.raises(UserError, match=r"http://\[the server\]/v1 failed"):
        ask(far(timeout_s=2), "far", user("Hi"))


def test_a_missing_key_and_a_server_that_is_down(far, fake_server):
    with pytest.raises(UserError, match="FAR_KEY is not set"):
        ask(far(key_env="FAR_KEY"), "far", user("Hi"))
    fake_server.close()
    with pytest.raises(UserError, match="cannot be reached"):
        ask(far(timeout_s=0.2), "far", user("Hi"))


def test_the_key_for_openai_goes_to_no_other_server(far, fake_server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    ask(far(), "far", user("Hi"))
    assert fake_server.keys == ["Bearer none"]


@pytest.mark.parametrize("said", [[], [{"content": "A"}]])
def test_stop_closes_the_connection(far, fake_server, said):
    fake_server.script = [*said, WAIT]
    events = far().answer(request("far", user("Hi")))
    next(event for event in events if fake_server.bodies and isinstance(event, Token if said else Progress))
    events.close()
    assert fake_server.hung_up.wait(30)


def test_columns_on_servers_run_at_once_beside_a_local_one(far, fake_server, tiny_model):
    fake_server.gate = threading.Barrier(3)
    columns = [Column(tiny_model("isaac")), *(Column("far", budget=budget) for budget in (64, 128, 256))]
    *_, lines = stream_answers(far(), conversation_of(*columns, max_new_tokens=4), user("Hi", CAT))
    assert [line["finish"] for line in lines] == ["length", "stop", "stop", "stop"]


def test_a_batch_asks_at_once_and_saves_neither_key_nor_address(far, fake_server, tmp_path, monkeypatch, tiny_model):
    monkeypatch.setenv("FAR_KEY", KEY)
    far(key_env="FAR_KEY", concurrency=2)
    fake_server.gate = threading.Barrier(2)  # a file's prompts follow each other, for the server's cache
    (tmp_path / "in").mkdir()
    for source in (CAT, COFFEE):
        shutil.copy(source, tmp_path / "in")
    flags = [f"--settings={tmp_path}/listed.toml", "--device=cpu", "--max-new-tokens=2", f"--out={tmp_path}/out"]
    models = "--model=far", f"--model={tiny_model('isaac')}"
    assert main(["batch", f"{tmp_path}/in", "--prompt=One", "--prompt=Two", *models, *flags]) == 0
    lines = [json.loads(line) for line in (tmp_path / "out" / "results.jsonl").read_text().splitlines()]
    assert [line["text"] for line in lines if line["model"] == "far"] == ["A cat."] * 4
    assert len(lines) == 8
    written = "".join(path.read_text() for path in (tmp_path / "out").iterdir() if path.is_file())
    assert KEY not in written
    assert fake_server.url not in written


@pytest.mark.weights
def test_transformers_serve_answers_as_the_local_model_does(tmp_path, listing):
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", SMOLVLM, "--dtype", "float32"]
    thin = Image.open(CAT).resize((1024, 200))  # only five crops at the released setting, which that server keeps to
    thin.save(path := tmp_path / "thin.png")
    with listening(tmp_path / "log", [*command, "--host", "127.0.0.1", "--device", "cpu"], HF_HUB_OFFLINE="1") as url:
        engine = Engine(listing({"name": "far", "id": SMOLVLM, "url": url, "api": "openai", "timeout_s": 600}))
        turn = user("What animal is this?", path)
        here, there = (ask(engine, model, turn, budget="released") for model in (SMOLVLM, "far"))
        assert there.text == here.text
        assert there.started.prompt_tokens == here.started.prompt_tokens
        assert there.started.notes == ()
        folder = shutil.copytree(
            resolve(SMOLVLM).folder, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors")
        )
        tiny.edit_json(folder / "preprocessor_config.json", size={"longest_edge": 512})
        engine = Engine(listing({"name": "far", "id": folder, "url": url, "api": "openai", "served_as": SMOLVLM}))
        assert ask(engine, "far", turn, max_new_tokens=1).started.notes[-1].kind == "server_layout"


def test_top_k_and_the_penalty_are_sent_where_the_protocol_has_them(far, fake_server):
    sampling = {"temperature": 0.7, "top_k": 20, "presence_penalty": 1.5}
    answers = [ask(far(api=api), "far", user("Hi"), **sampling) for api in ("vllm", "openai")]
    assert [(body.get("top_k"), body["presence_penalty"]) for body in fake_server.bodies] == [(20, 1.5), (None, 1.5)]
    assert ["Top-k was not sent" in str(answer.started.notes) for answer in answers] == [False, True]


def test_a_long_default_that_the_server_refuses_is_left_to_it_and_the_users_own_is_not(far, fake_server):
    fake_server.refusal = 400, "max_tokens=16384 cannot be greater than max_model_len=8192"
    for length in (None, 16_384):
        with pytest.raises(UserError, match="max_model_len"):
            ask(far("thinking"), "far", user("Hi"), max_new_tokens=length)
    assert [body.get("max_tokens") for body in fake_server.bodies] == [16_384, None, 16_384]


def test_a_loop_on_a_server_is_ended_and_the_connection_closed(far, fake_server):
    fake_server.script = [{"content": "and again "}] * 200 + [WAIT]
    assert ask(far(), "far", user("Hi"), max_new_tokens=None).finish == "repeat"
    assert fake_server.hung_up.wait(60)
