"""A file or a page that is missing stops the question."""

import json
import shlex

import pytest
from PIL import Image

import vlmdemo
from tests.scripted_engine import QWEN, ScriptedEngine
from tests.support import CAT, conversation_of, talk
from vlmdemo.chat.export.command import make_command
from vlmdemo.chat.questions import make_question
from vlmdemo.cli import main
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media import find_shared_page_range


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, page = tmp_path_factory.mktemp("documents"), Image.new("RGB", (40, 40))
    for name, count in (("one.pdf", 1), ("two.pdf", 2), ("three.pdf", 3), ("one.tif", 1), ("three.tif", 3)):
        page.save(folder / name, save_all=True, append_images=[page] * (count - 1))
    page.save(folder / "photo.png")
    return folder


def media_of(folder, names, pages):
    return make_question("What?", [folder / name for name in names.split()], Settings(), pages).media


@pytest.mark.parametrize(
    ("names", "pages", "error"),
    [
        ("one.pdf", "7", "one.pdf has no page 7; it has 1 page."),
        ("three.pdf", "2,7", "three.pdf has no page 7; it has 3 pages."),
        ("three.tif", "2,7", "three.tif has no page 7; it has 3 pages."),
        ("three.pdf", "2-9", "three.pdf has no page 4; it has 3 pages."),
        ("three.pdf", "1,5-", "three.pdf has no page 5; it has 3 pages."),
        ("three.pdf one.pdf", "2", "one.pdf has no page 2; it has 1 page."),
        ("photo.png three.pdf two.pdf", "1,3", "two.pdf has no page 3; it has 2 pages."),
        ("photo.png", "2", "photo.png has no page 2;"),
        ("one.tif", "2", "one.tif has no page 2;"),
    ],
)
def test_a_missing_page_is_named(folder, names, pages, error):
    with pytest.raises(UserError) as raised:
        media_of(folder, names, pages)
    assert str(raised.value).startswith(error)


@pytest.mark.parametrize(
    ("names", "pages", "sent"),
    [
        ("one.pdf", "1", [None]),
        ("one.pdf two.pdf", "1-", [None, 1, 2]),
        ("three.pdf", "3,2-,2", [2, 3]),
        ("photo.png three.pdf one.tif", "2", [None, 2, None]),
        ("photo.png", "1", [None]),
    ],
)
def test_a_range_applies_to_documents_and_an_open_one_ends_with_each(folder, names, pages, sent):
    assert [item.page for item in media_of(folder, names, pages)] == sent


@pytest.mark.parametrize(
    ("names", "pages", "shared"),
    [
        ("photo.png", "", ""),
        ("one.pdf two.pdf three.pdf", "", ""),
        ("photo.png three.pdf", "2-3", "2-3"),
        ("one.pdf three.pdf", "1", "1"),
        ("two.pdf three.pdf", "2-", "2-"),
    ],
)
def test_the_range_that_repeats_a_question_names_no_missing_page(folder, names, pages, shared):
    assert find_shared_page_range(media_of(folder, names, pages)) == shared


def test_no_range_repeats_different_pages_of_two_documents(folder):
    assert find_shared_page_range([*media_of(folder, "two.pdf", "1"), *media_of(folder, "three.pdf", "2")]) is None


@pytest.mark.parametrize(
    ("words", "errors"),
    [
        (["photo.png", "gone.png", "lost.pdf"], ["gone.png: no such file", "lost.pdf: no such file"]),
        (["photo.png", "three.pdf", "--pages=2,7"], ["three.pdf has no page 7"]),
        (["photo.png", "--pages=2"], ["photo.png has no page 2"]),
    ],
)
def test_ask_names_all_that_is_missing_and_asks_no_model(folder, monkeypatch, capsys, words, errors):
    engine = ScriptedEngine()
    monkeypatch.setattr("vlmdemo.cli.ask._start_engine", lambda settings: engine)
    monkeypatch.chdir(folder)
    assert main(["ask", "Do these agree?", *words, "--model", QWEN, "--json"]) == 1
    assert engine.requests == []
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    for line, error in zip(lines, errors, strict=True):
        assert line["error"].startswith(error)


@pytest.mark.parametrize("pages", ["", "1", "2-"])
def test_an_answers_command_sends_the_same_pages(folder, monkeypatch, pages):
    engine = ScriptedEngine()
    question = make_question("What?", [folder / "two.pdf", folder / "three.pdf"], Settings(), pages)
    (thread,) = talk(conversation_of(QWEN), engine, question).threads
    monkeypatch.setattr("vlmdemo.cli.ask._start_engine", lambda settings: engine)
    monkeypatch.chdir(folder)
    assert main(shlex.split(make_command(thread))[1:]) == 0
    assert engine.requests[1].media == engine.requests[0].media


def test_inspect_in_python_names_a_missing_page(folder):
    assert len(vlmdemo.inspect(CAT, model=QWEN, pages="1")) == 1
    with pytest.raises(UserError, match=r"one\.pdf has no page 7"):
        vlmdemo.inspect(folder / "one.pdf", model=QWEN, pages="7")
