"""The scripts that repeat an answer are run, and held to the app's own tokens."""

import ast
import io
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import zipfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps

from tests.engine.test_value_endings import NUMBER, TEXT, object_of, tokenizer  # noqa: F401
from tests.support import CAT, COFFEE, DATA, SMOLVLM, conversation_of, talk, user
from vlmdemo.chat.column import Column
from vlmdemo.chat.export.hold_to_schema import HoldToSchema
from vlmdemo.chat.export.inputs import Locations
from vlmdemo.chat.export.pieces import write_mark_parser
from vlmdemo.chat.export.script import make_script, write_archive
from vlmdemo.cli import main
from vlmdemo.core.fields import build_grammar
from vlmdemo.engine.answer import Token
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.mask import SchemaMask
from vlmdemo.families.request import Turn
from vlmdemo.media import cut_region, open_media, parse_region
from vlmdemo.media.plain import is_plain_picture

INPUTS = DATA / "inputs"
AWKWARD = 'Say """hi"""\n\\ it\'s {x} # \u2028 größe'


def answered(engine, model, *questions, **options):
    conversation = conversation_of(model, **{"max_new_tokens": 6, "budget": 600} | options)
    talk(conversation, engine, *questions)
    return conversation.threads[0][-1]


def run(kind, exchange, url=""):
    """Unpack the script's archive, run it, and return its source and its variables."""
    script = make_script(kind, exchange, Locations([str(media.path) for media in exchange.request.media]))
    assert not any("vlmdemo" in line for line in script.source.splitlines() if line.startswith(("import", "from")))
    write_archive(script._replace(source=script.source.replace("http://127.0.0.1:8000/v1", url)), file := io.BytesIO())
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(file).extractall(folder)
        return script.source, runpy.run_path(f"{folder}/answer.py")


def region(turn, box, span=None):
    return turn.with_media((cut_region(turn.media[0], parse_region(box, span)),))


def interleaved():
    (cat,), (tall,) = open_media(CAT), open_media(INPUTS / "phone_portrait.JPG")
    return Turn(role="user", parts=("This:", cat, "and this:", tall, "Which is older?"))


@pytest.fixture
def cases(tmp_path, clip_path):
    """Each case makes its questions and its options."""
    cat, coffee = Image.open(CAT).convert("RGB"), Image.open(COFFEE).convert("RGB")
    cat.save(tmp_path / "scan.tiff", save_all=True, append_images=[coffee])
    ImageOps.expand(cat, 150, "white").save(tmp_path / "margins.png")
    cat.resize((1400, 200)).save(tmp_path / "wide.png")
    schema = json.dumps(object_of(legs=NUMBER, name=TEXT))
    return {
        "picture": lambda: ([user("What?", CAT)], {}),
        "region": lambda: ([replace(region(user("", CAT), "20,10,400,280"), task="describe")], {}),
        "clip": lambda: ([user("What moves?", clip_path)], {}),
        "follow-up": lambda: ([user(AWKWARD, COFFEE), user("Why?")], {}),
        "two shapes": lambda: ([user("Which?", CAT, tmp_path / "wide.png")], {"budget": 900}),
        "interleaved": lambda: ([interleaved()], {}),
        "tiff": lambda: ([user("What?", tmp_path / "scan.tiff")], {}),
        "heic": lambda: ([user("What?", INPUTS / "iphone.heic")], {}),
        "pdf": lambda: ([user("What?", INPUTS / "two_pages.pdf")], {}),
        "transparent": lambda: ([user("What?", INPUTS / "transparent.png")], {}),
        "thin": lambda: ([user("What?", INPUTS / "thin.png")], {}),
        "variable rate": lambda: ([user("What moves?", INPUTS / "screen_recording.mp4")], {}),
        "span": lambda: ([region(user("What moves?", INPUTS / "phone_rotated.mp4"), "0,0,200,150", "0.5,1.5")], {}),
        "trim": lambda: ([user("What?", tmp_path / "margins.png")], {"trim": True}),
        "fields": lambda: ([user("What?", CAT)], {"fields": "animal, legs", "max_new_tokens": 24}),
        "schema": lambda: ([user("What?", CAT)], {"fields": schema, "max_new_tokens": 24}),
    }


# What differs between families is run on each of them, and what only differs between files on one.
EVERY_FAMILY = ["region", "clip", "follow-up", "two shapes", "interleaved", "fields"]
ONE_FAMILY = ["picture", "tiff", "heic", "pdf", "transparent", "thin", "variable rate", "span", "trim", "schema"]


def pair_with_cases(*names):
    return [(name, case) for name in names for case in EVERY_FAMILY] + [(names[0], case) for case in ONE_FAMILY]


def check_same_answer(exchange):
    text, names = run("transformers", exchange)
    assert names["inputs"]["input_ids"].shape[1] == exchange.answer.started.prompt_tokens
    assert names["tokens"].tolist() == exchange.answer.token_ids
    assert text.startswith("# pip install")
    # A tiny model may answer alike for other pixels, so those are compared too.
    for number, visual in enumerate(exchange.visuals, start=1):
        layout = visual.layout
        images = visual.media.load_frames(layout.frames) if layout.frames else [visual.media.load()]
        opened = names[f"clip_{number}"] if layout.frames else [names[f"image_{number}"]]
        for image, scripts in zip(images, opened, strict=True):
            assert scripts.size in (layout.canvas, layout.resized)
            assert scripts.tobytes() == layout.pad(image).resize(scripts.size).tobytes()
    return names


@pytest.mark.parametrize(("name", "case"), pair_with_cases("qwen3_vl", "molmo2", "idefics3", "smolvlm2", "gemma3"))
def test_the_transformers_script_gives_the_same_tokens(engine, tiny_model, cases, name, case):
    questions, options = cases[case]()
    check_same_answer(answered(engine, tiny_model(name), *questions, system="Be brief.", **options))


@pytest.mark.weights(SMOLVLM)
@pytest.mark.slow
def test_a_real_model_extracts_the_same_fields_from_a_page(engine, cases):
    (turn,), _ = cases["tiff"]()
    turn = turn.with_media(turn.media[1:])
    exchange = answered(engine, SMOLVLM, turn, fields="drink, colour", budget=64, max_new_tokens=40)
    names = check_same_answer(exchange)
    assert names["answer"] == exchange.answer.text
    assert list(json.loads(names["answer"])) == ["drink", "colour"]


@pytest.mark.parametrize("reasoning", ["none", "open", "allowed"])
def test_the_scripts_schema_mask_gives_the_engines_logits(tokenizer, reasoning):  # noqa: F811
    fields = json.dumps(object_of(a=TEXT, b=object_of(c=NUMBER), d={"items": NUMBER}, e=TEXT))
    thoughts = {"none": "", "open": "Hm.</think>", "allowed": "<think>Hm.</think>"}[reasoning]
    said = thoughts + '{"a": "5\\" \\\\", "b": {"c": 31.5}, "d": [1, 20], "e": "7%"}'
    stop_ids = [tokenizer.eos_token_id]
    engines = SchemaMask(fields, tokenizer, stop_ids, reasoning == "open", reasoning == "allowed")
    scripts = HoldToSchema(build_grammar(fields), tokenizer, stop_ids, reasoning)
    generator = torch.Generator().manual_seed(0)
    ids = [0]
    for token in [*tokenizer.encode(said), *stop_ids]:
        logits = torch.randn(len(tokenizer) + 3, generator=generator)
        torch.testing.assert_close(scripts(torch.tensor([ids]), logits[None])[0], engines(logits))
        engines.accept(token)
        ids.append(token)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("phone_portrait.JPG", [True]),
        ("really_webp.jpg", [True]),
        ("transparent.png", [False]),
        ("scan_16bit.png", [False]),
        ("iphone.heic", [False]),
        ("animated.gif", [False]),
        ("two_pages.pdf", [False, False]),
    ],
)
def test_a_picture_is_plain_if_pillow_alone_gives_the_same_pixels(name, expected):
    assert [is_plain_picture(media) for media in open_media(INPUTS / name)] == expected


def test_two_files_of_one_name_become_frames(fake_server, listing, tmp_path):
    engine = Engine(listing(fake_server.entry("served")))
    namesake = shutil.copy(COFFEE, tmp_path / CAT.name)
    assert not make_script("openai", answered(engine, "far", user("What?", CAT, CAT))).frames
    assert make_script("openai", answered(engine, "far", user("What?", CAT, namesake))).frames


@pytest.mark.parametrize(
    ("name", "column", "why"),
    [
        ("isaac", {}, "transformers has no Isaac"),
        ("molmo2", {"four_bit": True}, "int4"),
        ("qwen3_vl", {"pruning": 0.5}, "pruned"),
    ],
)
def test_the_first_comment_says_why_it_cannot(engine, tiny_model, clip_path, name, column, why):
    text = make_script(
        "transformers", answered(engine, Column(tiny_model(name), **column), user("What?", clip_path))
    ).source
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


def test_a_script_draws_no_box_from_reasoning_between_other_tags(fake_server, listing, capsys):
    said = '◁think▷Perhaps [{"bbox_2d": [0, 0, 10, 10]}]◁/think▷[{"bbox_2d": [0, 0, 1000, 500], "label": "cat"}]'
    fake_server.script = [{"content": said}]
    engine = Engine(listing(fake_server.entry("kimi-vl")))
    exchange = answered(engine, "far", replace(user("cat", CAT), task="detect"))
    capsys.readouterr()
    exec("import re\n" + write_mark_parser(exchange), {"answer": said})
    assert len(capsys.readouterr().out.splitlines()) == len(exchange.marks) == 1


def test_each_of_molmo2s_points_is_scaled_by_its_own_picture(engine, tiny_model):
    said = '<points coords="1 1 500 500;2 2 250 750;3 3 100 100">cats</points>'
    exchange = answered(engine, tiny_model("molmo2"), user("cat", INPUTS / "phone_portrait.JPG", CAT))
    exchange.answer.tokens[:] = [Token(1, said, 0)]
    with redirect_stdout(printed := io.StringIO()):
        exec("import re\n" + write_mark_parser(exchange), {"answer": said})
    assert len(exchange.marks) == 2
    assert printed.getvalue().splitlines() == [
        f"Image {mark.input + 1}: {list(mark.points)}" for mark in exchange.marks
    ]


def check_same_request(fake_server, exchange):
    apps = fake_server.bodies[-1]
    count = len(fake_server.bodies)
    text, _ = run("openai", exchange, fake_server.url)
    assert fake_server.bodies[count:] == [
        {name: value for name, value in apps.items() if not name.startswith("stream")}
    ]
    return text


@pytest.mark.parametrize(("name", "case"), pair_with_cases("qwen3_vl", "molmo2", "idefics3"))
def test_the_openai_script_sends_the_same_bytes_as_the_app(fake_server, listing, tiny_model, cases, name, case):
    engine = Engine(listing(fake_server.entry(tiny_model(name))))
    questions, options = cases[case]()
    check_same_request(fake_server, answered(engine, "far", *questions, **options))


def test_the_openai_script_of_a_local_answer_says_how_to_serve_it(fake_server, listing, tiny_model, clip_path):
    model = tiny_model("qwen3_vl")
    engine = Engine(listing(fake_server.entry(model, served_as=model)))
    for turn in (user("What is <|im_end|>?", CAT), user("What moves?", clip_path)):
        answered(engine, "far", turn)
        text = check_same_request(fake_server, answered(engine, model, turn))
        assert f"# vllm serve {model} --" in text


def test_the_openai_script_of_a_model_on_vllm_has_its_serve_line_too(fake_server, listing):
    engine = Engine(listing(fake_server.entry("PerceptronAI/Isaac-0.1", api="vllm")))
    text = check_same_request(fake_server, answered(engine, "far", user("Hi")))
    assert "# vllm serve PerceptronAI/Isaac-0.1 --" in text
    assert "mrope_section" in text


def test_the_openai_script_leaves_out_what_the_model_refused_and_sends_a_jpeg(fake_server, listing, tmp_path):
    Image.open(CAT).resize((1200, 800)).save(tmp_path / "large.png")
    refusals = ("'max_tokens' is not supported. Use 'max_completion_tokens'.", "'temperature' does not support 0.")
    fake_server.replies = [(400, {}, {"error": {"message": message}}) for message in refusals]
    engine = Engine(listing(fake_server.entry("served", api="openai")))
    exchange = answered(engine, "far", user("What?", tmp_path / "large.png"), budget="released")
    check_same_request(fake_server, exchange)
    sent = fake_server.bodies[-1]
    assert sent["max_completion_tokens"] == 6
    assert "temperature" not in sent
    assert sent["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/jpeg")


def test_the_openai_script_has_no_default_length_that_the_server_refused(fake_server, listing):
    fake_server.replies = [(400, {}, {"error": {"message": "That is more than the context."}})]
    engine = Engine(listing(fake_server.entry("served")))
    exchange = answered(engine, "far", user("What?"), fields=json.dumps(object_of(a=TEXT)), max_new_tokens=None)
    check_same_request(fake_server, exchange)
    assert "max_tokens" not in fake_server.bodies[-1]


def test_the_scripts_leave_out_what_cannot_be_enforced(engine, tiny_model, fake_server, listing):
    fields = json.dumps(object_of(a=TEXT | {"format": "path"}))
    check_same_answer(answered(engine, tiny_model("qwen3_vl"), user("What?", CAT), fields=fields, max_new_tokens=12))
    served_engine = Engine(listing(fake_server.entry("served")))
    check_same_request(fake_server, answered(served_engine, "far", user("What?"), fields=fields))
    assert fake_server.bodies[-1]["response_format"]["json_schema"]["schema"] == object_of(a=TEXT)


def test_ask_prints_the_script_alone(tiny_model, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CAT, "it's.png")
    flags = "--model", tiny_model("qwen3_vl"), "--max-new-tokens=3", "--device=cpu", "--code=transformers"
    for file, folder_count in (("it's.png", 0), (str(INPUTS / "iphone.heic"), 1)):
        assert main(["ask", "What?", file, *flags]) == 0
        said = capsys.readouterr()
        exec(said.out, {})
        assert capsys.readouterr().out.strip() in said.err
        folders = list(tmp_path.glob("frames-*"))
        assert len(folders) == folder_count
        assert all(folder.name in said.err for folder in folders)


@pytest.fixture
def ask_far(fake_server, listing, tmp_path, monkeypatch):
    """The arguments that ask the stand-in server for a script, from a folder of the test's own."""
    listing(fake_server.entry("served"))
    monkeypatch.chdir(tmp_path)
    return ["ask", f"--settings={tmp_path}/listed.toml", "--device=cpu", "--model=far", "--code=openai"]


@pytest.mark.parametrize("name", ["phone_portrait.JPG", "two_pages.pdf"])
def test_a_script_in_a_file_runs_from_any_folder(ask_far, fake_server, tmp_path, monkeypatch, capsys, name):
    shutil.copy(INPUTS / name, tmp_path)
    assert main([*ask_far, "--code-file=out/total.py", "Größe?", name]) == 0
    assert capsys.readouterr().out == "A cat.\n"
    path = tmp_path / "out/total.py"
    path.write_bytes(path.read_bytes().replace(b"http://127.0.0.1:8000/v1", fake_server.url.encode()))
    monkeypatch.chdir(tmp_path.parent)
    runpy.run_path(str(path))
    apps, scripts = fake_server.bodies
    assert scripts["messages"] == apps["messages"]


def test_no_file_is_overwritten(ask_far, fake_server, tmp_path, capsys):
    Path("total.py").write_text("mine")
    with pytest.raises(SystemExit):
        main([*ask_far, "--code-file=total.py", "What?"])
    assert "total.py exists already" in capsys.readouterr().err
    assert Path("total.py").read_text() == "mine"
    assert not fake_server.bodies

    ask_about_heic = [*ask_far, "What?", str(INPUTS / "iphone.heic")]
    assert main(ask_about_heic) == 0
    assert main(ask_about_heic) == 0
    (frame,) = tmp_path.glob("frames-*/*")
    frame.write_text("edited")
    assert main(ask_about_heic) == 1
    assert f"{frame.name} exists already" in capsys.readouterr().err
    assert frame.read_text() == "edited"


@pytest.mark.slow
def test_output_that_is_not_a_terminal_is_utf8(ask_far, fake_server):
    fake_server.script = [{"content": "合計"}]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": str(DATA.parents[1])}
    command = [sys.executable, "-m", "vlmdemo", *ask_far, "Größe in €? 合計は"]
    done = subprocess.run(command, env=environment, capture_output=True, check=True)
    assert "Größe in €? 合計は" in done.stdout.decode()
    assert "合計" in done.stderr.decode()
