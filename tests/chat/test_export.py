"""The scripts that repeat an answer are run, and held to the app's own tokens."""

import ast
import io
import shutil
from contextlib import redirect_stdout
from dataclasses import replace

import pytest

from tests.support import CAT, COFFEE, DATA, conversation_of, talk, user
from vlmdemo.chat.column import Column
from vlmdemo.chat.export.pieces import write_mark_parser
from vlmdemo.chat.export.script import make_script
from vlmdemo.cli import main
from vlmdemo.engine.answer import Token
from vlmdemo.engine.engine import Engine
from vlmdemo.media import cut_region, parse_region

AWKWARD = 'Say """hi"""\n\\ it\'s {x} # \u2028 größe'


def answered(engine, model, *questions, **options):
    conversation = conversation_of(model, **{"max_new_tokens": 6, "budget": 600} | options)
    talk(conversation, engine, *questions)
    return conversation.threads[0][-1]


def run(kind, exchange, url=""):
    text = make_script(kind, exchange, [str(media.path) for media in exchange.request.media])
    assert "vlmdemo" not in text.partition("import ")[2].replace(str(CAT.parent), "")
    exec(text.replace("http://127.0.0.1:8000/v1", url), names := {})
    return text, names


def region(turn, box):
    return turn.with_media((cut_region(turn.media[0], parse_region(box, None)),))


@pytest.mark.parametrize("case", ["image", "clip", "follow-up"])
@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2", "idefics3", "smolvlm2", "gemma3"])
def test_the_transformers_script_gives_the_same_tokens(engine, tiny_model, clip_path, name, case):
    questions = {
        "image": [replace(region(user("", CAT), "20,10,400,280"), task="describe")],
        "clip": [user("What moves?", clip_path)],
        "follow-up": [user(AWKWARD, COFFEE), user("Why?")],
    }[case]
    exchange = answered(engine, tiny_model(name), *questions, system="Be brief.")
    text, names = run("transformers", exchange)
    assert names["inputs"]["input_ids"].shape[1] == exchange.answer.started.prompt_tokens
    assert names["tokens"].tolist() == exchange.answer.token_ids
    assert text.startswith("# pip install")


def test_a_page_of_a_pdf_is_rendered_at_the_same_size(engine, tiny_model):
    turn = user("What?", DATA / "inputs/two_pages.pdf")
    _, names = run("transformers", answered(engine, tiny_model("qwen3_vl"), turn.with_media(turn.media[1:])))
    assert names["image_1"].size == turn.media[1].size


@pytest.mark.parametrize(
    ("name", "column", "why"),
    [
        ("isaac", {}, "transformers has no Isaac"),
        ("molmo2", {"four_bit": True}, "int4"),
        ("qwen3_vl", {"pruning": 0.5}, "pruned"),
    ],
)
def test_the_first_comment_says_why_it_cannot(engine, tiny_model, clip_path, name, column, why):
    text = make_script("transformers", answered(engine, Column(tiny_model(name), **column), user("What?", clip_path)))
    assert why in " ".join(text.partition("# pip install")[0].replace("# ", "").split())
    ast.parse(text)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("qwen3_vl", '[{"bbox_2d": [100, 200, 500, 900], "label": "cat"}]'),
        ("molmo2", '<points coords="1 1 100 200 2 500 900">cats</points>'),
        ("isaac", '<point_box mention="cat"> (100,200) (500,900) </point_box>'),
    ],
)
def test_coordinates_become_the_same_pixels(engine, tiny_model, name, said):
    exchange = answered(engine, tiny_model(name), region(user("cat", CAT), "50,100,450,300"))
    exchange.answer.tokens[:] = [Token(1, said, 0)]
    with redirect_stdout(printed := io.StringIO()):
        exec("import re\n" + write_mark_parser(exchange), {"answer": said})
    assert ast.literal_eval(printed.getvalue()) == [point for mark in exchange.marks for point in mark.points]


@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2", "idefics3"])
def test_the_openai_script_sends_what_the_app_sends_to_vllm(fake_server, listing, tiny_model, clip_path, name):
    engine = Engine(listing(fake_server.entry(tiny_model(name), served_as=tiny_model(name))))
    for turn in (user(AWKWARD, CAT), user("What moves?", clip_path)):
        answered(engine, "far", turn)
        text, _ = run("openai", answered(engine, tiny_model(name), turn), fake_server.url)
        ours, scripts = fake_server.bodies[-2:]
        for body in (ours, scripts):
            body["messages"] = [part.get("text", part["type"]) for part in body["messages"][0]["content"]]
        assert scripts == {name: value for name, value in ours.items() if not name.startswith("stream")}
        assert f"# vllm serve {tiny_model(name)} --max-model-len" in text


def test_ask_prints_the_script_alone(tiny_model, capsys, tmp_path):
    path = shutil.copy(CAT, tmp_path / "it's.png")
    flags = "--model", tiny_model("qwen3_vl"), "--max-new-tokens=3", "--device=cpu", "--code=transformers"
    assert main(["ask", "What?", str(path), *flags]) == 0
    said = capsys.readouterr()
    exec(said.out, names := {})
    assert names["answer"] in said.err
