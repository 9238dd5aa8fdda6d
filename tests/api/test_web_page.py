"""A chat or a comparison as one HTML file: what it holds, what it must never hold, and where it is written."""

import base64
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import vlmdemo
from tests.scripted_engine import ISAAC, MOLMO, QWEN, THINKING, ScriptedEngine
from tests.searching import stage_search
from tests.support import CAT, COFFEE, DATA, EXAMPLES, conversation_of, tags, talk, user, write_settings
from vlmdemo.api import python
from vlmdemo.api.web_page.page import ModelThread, list_threads, render_web_page
from vlmdemo.chat import saved
from vlmdemo.chat.column import Column
from vlmdemo.cli import main
from vlmdemo.core.errors import FileError, UserError
from vlmdemo.core.notes import Note
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Closer
from vlmdemo.evals.batches.reporting.document import Foreword
from vlmdemo.media import Picture, Region, cut_region

BOX = '[{"bbox_2d": [100, 100, 600, 700], "label": "cat"}]'


def export(conversation, title="", note=""):
    return render_web_page(list_threads(conversation), Foreword(title, note)).decode()


def readable(html):
    """What a reader sees without scripts."""
    return re.sub(r"(?s)<(script|style)\b.*?</\1>|<[^>]*>", " ", html)


def scenes(html):
    return [json.loads(attributes["data-scene"]) for tag, attributes in tags(html) if tag == "vlm-viewer"]


def pictures(html):
    return [base64.b64decode(data) for data in re.findall(r"data:image/jpeg;base64,([\w+/=]+)", html)]


def test_a_comparison_has_its_words_settings_licences_and_each_picture_once():
    comparison = conversation_of(Column(QWEN, budget=200), ISAAC, system="Be brief.", temperature=0.5, seed=7)
    talk(comparison, ScriptedEngine(f"There: {BOX}"), user("Where is it?", CAT), user("And again?", CAT))
    html = export(comparison, "Cats", "For Monday")
    words = ["Cats", "For Monday", "Where is it?", "And again?", "There:", "Be brief.", "budget 200", "0.5"]
    words += ["Qwen3-VL-2B-Instruct", "Apache-2.0", "non-commercial", "chelsea.png"]
    assert [each for each in words if each not in readable(html)] == []
    assert '<meta name="vlmdemo-export" content="1">' in html
    assert len(pictures(html)) == 1
    layers = [layer for scene in scenes(html) for layer in scene["layers"]]
    assert any(layer.get("marks") for layer in layers)
    assert any(layer["swatch"] == "grid" for layer in layers)
    assert {key for scene in scenes(html) for key in scene["view"].values()} == {"p0"}


def test_a_comparison_has_all_marks_together_and_the_word_diff():
    html = export(talk(conversation_of(QWEN, Column(QWEN, budget=200)), ScriptedEngine(BOX), user("Where?", CAT)))
    assert re.search(r"100% of the words are shared.*All marks together.*1 mark in common", readable(html))
    assert [layer["name"] for layer in scenes(html)[-1]["layers"]][:2] == ["A", "B"]
    assert "Word diff" not in export(talk(conversation_of(QWEN), ScriptedEngine(BOX), user("Where?", CAT)))


def test_reasoning_is_folded_and_fields_are_a_table():
    chat = talk(conversation_of(THINKING, fields="total"), ScriptedEngine('Hm</think>{"total": 368}'), user("Sum?"))
    html = export(chat)
    assert re.search(r"<details><summary>Reasoning</summary><p[^>]*>Hm</p>", html)
    assert re.search(r'<th scope="row">total</th><td[^>]*>368</td>', html)


def test_a_closer_look_has_the_region_enlarged_beside_its_reading():
    whole = user("Number?", COFFEE)
    region = whole.with_media([cut_region(whole.media[0], Region((10, 10, 110, 60)))])
    chats = [talk(conversation_of(QWEN), ScriptedEngine(text), ask) for text, ask in (("111", whole), ("777", region))]
    first, second = (chat.get_exchange(0).answer for chat in chats)
    chats[0].get_exchange(0).answer = replace(second, closer=Closer((first, second), kept=1, input=0))
    html = export(chats[0])
    shown, _, folded = html.partition("<details><summary>Where it looked")
    assert re.search(r"Enlarged from.*First look.*111.*Closer look.*kept.*777", readable(shown))
    assert "<vlm-viewer data-scene" not in shown
    assert re.search(r"Box 1.*kept.*777.*All the looks took", readable(folded))
    assert len(pictures(html)) == 2


def test_a_shrunk_picture_is_said_outside_the_fold(tmp_path):
    Image.new("RGB", (2000, 2000), "white").save(tmp_path / "large.png")
    chat = talk(conversation_of(Column(QWEN, budget=64)), ScriptedEngine(BOX), user("Where?", tmp_path / "large.png"))
    assert re.search(r"large.png: Shrunk [^<]*</p><details><summary>What the model saw", export(chat))


def test_a_long_screenshot_keeps_its_width(tmp_path):
    Image.new("RGB", (600, 6000), "white").save(tmp_path / "long.png")
    (jpeg,) = pictures(export(talk(conversation_of(QWEN), ScriptedEngine(), user("What?", tmp_path / "long.png"))))
    (tmp_path / "stored.jpg").write_bytes(jpeg)
    with Image.open(tmp_path / "stored.jpg") as stored:
        assert stored.size == (600, 6000)


def test_a_clip_has_its_frames_and_a_missing_file_does_not_stop_the_export(monkeypatch):
    def fail(picture, min_long_side=None):
        raise FileError(f"{picture.path} is gone.")

    chat = talk(conversation_of(QWEN, frames=6), ScriptedEngine("At 1 s."), user("When?", EXAMPLES / "ball.mp4", CAT))
    monkeypatch.setattr(Picture, "load", fail)
    html = export(chat)
    (scene,) = scenes(html)
    assert len(pictures(html)) == len(scene["view"]) == len(set(scene["frames"])) > 1
    assert "The file is missing" in html
    assert 'data-seek="1.000"' in html


@pytest.mark.parametrize(
    "sample", sorted((DATA / "formats").glob("*/*.vlmdemo")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_what_any_release_saved_exports(sample, tmp_path):
    conversation = saved.read(sample, tmp_path, Settings(), find_checkpoint=lambda _model: None)
    html = export(conversation)
    assert html.count("<article") == len(conversation) * len(conversation.columns)
    assert str(tmp_path) not in html


def test_users_and_models_text_stays_text(tmp_path):
    markup = "</script></title><img src=x id=bad>\"'\ud800"
    (picture := tmp_path / "a' id='bad.png").write_bytes(CAT.read_bytes())
    said = f"<think>{markup}</think>{markup} " + BOX.replace("cat", "<b id=bad>")
    chat = talk(conversation_of(QWEN, system=markup), ScriptedEngine(said), user(f"{markup} /home/me/a", picture))
    html = export(chat, markup, markup)
    assert [tag for tag, attributes in tags(html) if "bad" in attributes.get("id", "")] == []
    assert "/home/me/a" in html  # The user's own words are not rewritten.


# What it must not hold.


def test_models_have_the_names_that_a_report_gives_them():
    models = ["rednote-hilab/dots.ocr", "llava:13 at gpubox:11434", "/a/final", "/b/final"]
    comparison = talk(conversation_of(QWEN), ScriptedEngine(), user("What?"))
    threads = [*list_threads(comparison), *(ModelThread(model, []) for model in models)]
    html = render_web_page(threads, Foreword()).decode()
    assert re.findall(r'<li>([^<]*) <span class="licence', html)[1:] == [
        "dots.ocr",
        "llava:13 on a server",
        "final (1)",
        "final (2)",
    ]


def test_nothing_that_vlmdemo_recorded_gives_a_place_away(tmp_path):
    (folder := tmp_path / "PRIVATE").mkdir()
    exif = Image.Exif()
    exif[0x010E] = "PRIVATE"
    with Image.open(CAT) as image:
        image.save(folder / "cat.jpg", exif=exif, comment="PRIVATE", xmp=b"PRIVATE")
    schema = '{"$id": "https://PRIVATE.example/a.json", "type": "object", "properties": {"a": {"type": "string"}}}'
    comparison = conversation_of(QWEN, MOLMO, ISAAC, fields=schema)
    talk(comparison, ScriptedEngine('{"a": "b"}', failing=[MOLMO]), user("What?", folder / "cat.jpg"))
    comparison.add_column(Column("/PRIVATE/unasked"))
    answered, failed, retried, _ = (thread[0] for thread in comparison.threads)
    failed.request = replace(failed.request, model="failed at PRIVATE:8000")
    failed.error = retried.error = "http://PRIVATE/v1 refused the key PRIVATE for /PRIVATE/cat.jpg"
    answered.answer.started = replace(
        answered.answer.started,
        model="/PRIVATE/tuned",
        source="/PRIVATE/base + PRIVATE/adapter, served as /PRIVATE/weights",
        notes=(
            Note("settings", "http://PRIVATE/v1 said no to /PRIVATE/tuned and /srv/PRIVATE/a.png"),
            Note("detail", "PRIVATE said no"),
        ),
        settings_file="/PRIVATE/vlmdemo.toml",
        prompt="PRIVATE",
        device="PRIVATE",
    )
    html = export(comparison)
    assert "PRIVATE" not in html
    assert [b"PRIVATE" in jpeg for jpeg in pictures(html)] == [False]
    words = ["tuned", "base + adapter, served as weights", "This answer failed", "unasked", "cat.jpg", "JSON Schema"]
    words.append("(address hidden) said no to tuned and a.png")
    assert [each for each in words if each not in readable(html)] == []


# The command.


@pytest.fixture
def run(fake_server, fake_hub, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FAR_KEY", "sk-a-private-key")
    models = (
        fake_server.entry(QWEN, key_env="FAR_KEY"),
        fake_server.entry("served", name=f"near {fake_server.url[7:-3]}"),
    )
    write_settings(tmp_path / "listed.toml", *models)

    def run(*arguments):
        try:
            status = main(["ask", *map(str, arguments), f"--settings={tmp_path / 'listed.toml'}", "--device=cpu"])
        except SystemExit as refusal:
            status = refusal.code
        return status, capsys.readouterr().err

    return run


def test_the_command_writes_several_models_of_which_one_fails(run, fake_server, tmp_path):
    message = f"{fake_server.url} does not know sk-a-private-key"
    fake_server.replies = [(401, {}, json.dumps({"error": {"message": message}}))]
    models = "--model=far", f"--model=near {fake_server.url[7:-3]}"
    status, err = run("What?", CAT, "--then=Why?", *models, "--html=new/a.html", "--title=Cats", "--note=Look")
    html = Path("new/a.html").read_text(encoding="utf-8")
    assert (status, "The web page is" in err) == (1, True)
    assert re.search(r"(?s)Cats.*Look.*What\?.*failed.*A cat\..*Why\?.*Not answered.*A cat\.", readable(html))
    assert not re.search(r"127\.0\.0\.1|sk-a-private|listed\.toml", html)
    assert str(tmp_path) not in html
    assert str(CAT.parent) not in html


def test_the_command_writes_what_the_server_was_not_sent(run, tmp_path, fake_server):
    write_settings(tmp_path / "listed.toml", fake_server.entry(QWEN, api="openai"))
    flags = "--model=far", "--temperature=1", "--top-k=5", "--frames=2", "--html=a.html"
    status, err = run("What?", EXAMPLES / "ball.mp4", *flags)
    assert status == 0, err
    text = readable(Path("a.html").read_text(encoding="utf-8"))
    assert "Top-k was not sent" in text
    assert "The model got only 2 frames of ball.mp4" in text


def test_the_command_writes_a_conversion_and_a_search(run, fake_server):
    assert run("--task=markdown", DATA / "inputs/two_pages.pdf", "--model=far", "--html=pages.html")[0] == 0
    html = Path("pages.html").read_text(encoding="utf-8")
    assert re.findall(r'data-page="(\w+)"', html) == ["p0", "p1"]
    assert len(pictures(html)) == 2

    stage_search(fake_server, Path("clip.mp4"))
    assert run("a cat", "clip.mp4", "--task=when", "--model=far", "--frames=20", "--html=search.html")[0] == 0
    html = Path("search.html").read_text(encoding="utf-8")
    assert html.count('<rect class="found"') == html.count('<button type="button" data-seek') == 1
    assert re.search(r"0:0\d\.\d to 0:0\d\.\d", readable(html))
    assert "<title>Find the moment: a cat · clip.mp4</title>" in html


def test_a_repeated_answer_is_written_while_its_files_are_unpacked(run, fake_server):
    stage_search(fake_server, Path("clip.mp4"))
    status, err = run(f"--repeat={DATA / 'formats/3/search.vlmdemo'}", "--html=again.html")
    assert status == 0, err
    assert len(pictures(Path("again.html").read_text(encoding="utf-8"))) > 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--html=cat.png"], "exists already"),
        (["--html=."], "exists already"),
        (["--html=cat.png/a.html"], "cannot be written"),
        (["--html=a", "--out=a"], "a place of its own"),
        (["--html=a", "--code=openai", "--code-file=./a"], "a place of its own"),
        (["--html=a", "--title=" + "a" * 201], "the limit is 200"),
        (["--note=Look"], "go with --html"),
    ],
)
def test_a_bad_place_is_refused_before_the_model_runs(run, fake_server, flags, cause):
    Path("cat.png").write_bytes(CAT.read_bytes())
    status, err = run("What?", "cat.png", "--model=far", *flags)
    assert status != 0
    assert cause in err
    assert fake_server.bodies == []
    assert Path("cat.png").read_bytes() == CAT.read_bytes()


def test_no_answer_leaves_no_file(run, fake_server):
    fake_server.refusal = (400, "No.")
    assert "No web page was written" in run("What?", "--model=far", "--html=a.html")[1]
    assert not Path("a.html").exists()


# Python.


def test_a_chat_rewrites_only_its_own_file(monkeypatch, tmp_path):
    monkeypatch.setattr(python, "_get_engine", ScriptedEngine)
    chat, path = vlmdemo.Chat(QWEN), tmp_path / "chat.html"
    chat.ask("One?", CAT, html=path, title="Cats")
    chat.ask("Two?", html=str(path))
    assert re.search(r"(?s)Cats.*One\?.*Two\?", readable(path.read_text(encoding="utf-8")))
    with pytest.raises(UserError, match="exists already"):
        vlmdemo.side_by_side("Three?", columns=[QWEN, MOLMO], html=path)
    path.write_text("Mine")
    with pytest.raises(UserError, match="exists already"):
        chat.ask("Three?", html=path)
    assert (path.read_text(), len(chat.answers)) == ("Mine", 2)

    vlmdemo.side_by_side("Three?", columns=[QWEN, MOLMO], html=tmp_path / "both.html", note="Look")
    assert (tmp_path / "both.html").read_text(encoding="utf-8").count("<article") == 2
