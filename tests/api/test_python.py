import inspect
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import pytest
from PIL import Image

import vlmdemo
from tests.support import CAT, COFFEE, DATA, ask, assistant, token_ids, user
from vlmdemo.api import python
from vlmdemo.cli.arguments import parse_arguments
from vlmdemo.core.options import Options
from vlmdemo.engine.engine import Engine


@pytest.fixture(autouse=True)
def _on_the_shared_engine(monkeypatch, engine):
    monkeypatch.setattr(python, "_get_engine", lambda: engine)


def test_the_public_names():
    assert vlmdemo.__all__ == ["Chat", "UserError", "batch", "inspect", "models", "side_by_side"]
    assert all(getattr(vlmdemo, name).__doc__ for name in vlmdemo.__all__)


def test_a_chat_keeps_its_history(engine, tiny_model):
    chat = vlmdemo.Chat(model := tiny_model("molmo2"), max_new_tokens=8)
    first, second = chat.ask("One", CAT), chat.ask("Two")
    assert second["token_ids"] == token_ids(ask(engine, model, user("One", CAT), assistant(first["text"]), user("Two")))
    assert chat.answers == [first, second]


def test_streamed_pieces_add_up_and_leaving_the_loop_stops(tiny_model):
    chat = vlmdemo.Chat(tiny_model("isaac"), max_new_tokens=30)
    assert "".join(chat.stream("One")) == chat.answers[0]["text"]
    for _ in chat.stream("Two"):
        break
    assert chat.answers[1]["finish"] == "stopped"
    assert chat.ask("Three")["finish"] == "length"


def test_a_failure_raises_and_leaves_the_chat_as_it_was(tiny_model):
    chat = vlmdemo.Chat(tiny_model("idefics3"), max_new_tokens=2)
    for arguments, options, message in [
        (("Hi", "absent.png"), {}, "no such file"),
        (("Hi", 7), {}, "not a int"),
        (("cats", CAT), {"task": "point"}, "cannot point"),
        (("",), {}, "nothing to ask"),
        ((None, CAT), {}, "argument prompt"),
    ]:
        with pytest.raises(vlmdemo.UserError, match=message):
            chat.ask(*arguments, **options)
    assert chat.answers == []


def test_a_bad_setting_is_named(tiny_model):
    for name, value in (("temperature", "hot"), ("system", None), ("max_new_tokens", 2.5)):
        with pytest.raises(vlmdemo.UserError, match=f"argument {name}"):
            vlmdemo.Chat(tiny_model("isaac"), **{name: value})


def test_inspect_takes_a_pillow_image_as_it_takes_its_file():
    path = DATA / "inputs" / "phone_portrait.JPG"
    sizes = [
        [(each["resized"], each["visual_tokens"]) for each in vlmdemo.inspect(file)]
        for file in (path, Image.open(path))
    ]
    assert sizes[0] == sizes[1]
    assert len(sizes[0]) == 4


def test_a_column_fails_alone(tiny_model):
    columns = [tiny_model("isaac"), "nothing", f"{tiny_model('qwen3_vl')},4bit,budget=64"]
    lines = vlmdemo.side_by_side("Hi", CAT, columns=columns, max_new_tokens=2)
    assert [(line["column"], line["finish"]) for line in lines] == list(
        zip(columns, ["length", "error", "length"], strict=True)
    )
    assert lines[2]["precision"] == "4bit-int4"
    assert lines[2]["budget"] == 64


def test_models_lists_the_catalog():
    assert {each["family"] for each in vlmdemo.models()} == {"Qwen3-VL", "Molmo2", "Idefics3 and SmolVLM", "Isaac"}


def test_a_half_read_stream_does_not_block_the_next_question(tiny_model):
    chat = vlmdemo.Chat(tiny_model("isaac"), max_new_tokens=30)
    next(stream := chat.stream("One"))
    assert [each["finish"] for each in (chat.ask("Two"), chat.answers[0])] == ["length", "stopped"]
    assert list(stream) == []


@pytest.mark.parametrize(
    ("model", "pieces"),
    [("qwen3_vl", ["<th", "ink>Hm", "</th", "ink>The total", " is 368"]), ("thinking", ["The total", " is 368"])],
    ids=["a split tag", "no reasoning"],
)
def test_splitting_off_a_servers_reasoning_loses_no_text(monkeypatch, listing, fake_server, tiny_model, model, pieces):
    settings = listing(fake_server.entry(tiny_model(model)))
    monkeypatch.setattr(python, "_get_settings", lambda: settings)
    monkeypatch.setattr(python, "_get_engine", lambda: Engine(settings))
    fake_server.script = [{"content": piece} for piece in pieces]
    assert "".join(vlmdemo.Chat("far").stream("Total?")) == "The total is 368"


def test_one_pillow_image_serves_several_threads():
    with Image.open(COFFEE) as image, ThreadPoolExecutor(8) as pool:
        assert {lines[0]["width"] for lines in pool.map(vlmdemo.inspect, [image] * 24)} == {image.width}


def test_every_front_end_takes_every_option():
    """This does not trust the options table to say which options are shared."""
    names = {field.name for field in fields(Options)} - {"prompt_template"}  # Only a column sets that one.
    for function in (vlmdemo.Chat, vlmdemo.side_by_side):
        assert names <= inspect.signature(function).parameters.keys()
    for command in (["ask", "Hi"], ["batch", "a", "--out", "b"]):
        assert names <= vars(parse_arguments(command)[0]).keys()
