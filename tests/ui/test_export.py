"""The Export dialog's handlers, without a browser."""

import io
import re
from dataclasses import replace

import pytest

from tests.support import CAT
from tests.ui.pages import Page, Server
from vlmdemo.chat import saved
from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.ui.parts.controls.column_editor import _hash_models
from vlmdemo.ui.parts.keep.export_dialog import make_file_stem
from vlmdemo.ui.parts.tabs import conversation_display


@pytest.fixture(scope="module")
def built():
    return Server()


@pytest.fixture
def server(built, tmp_path, monkeypatch):
    """In place of a URL, the dialog gets the function that would write the file."""
    monkeypatch.setattr(conversation_display, "make_download_url", lambda _name, _type, write, _subject: write)
    return built.start(tmp_path)


def ask_dialog(page, handler="offer_export", **data):
    (update,) = page.do(handler, **{"request": "1", "format": "web", "title": "", "note": ""} | data)
    return update[page.tab.export_dialog]


def download(reply):
    reply["url"](file := io.BytesIO())
    return file.getvalue()


def test_both_files_are_named_after_the_title_and_hold_it(server, tmp_path):
    page = Page(server)
    assert "nothing to export" in ask_dialog(page)["problem"]
    page.ask("What is it?", CAT)
    assert ask_dialog(page, "prepare_export") == {"request": "1", "title": "What is it? · chelsea.png"}
    assert ask_dialog(page)["name"] == "What is it chelsea.png.html"

    reply = ask_dialog(page, title="Cats & co", note="For Monday")
    html = download(reply).decode()
    assert reply["name"] == "Cats & co.html"
    assert [each for each in ("Cats &amp; co</h1>", "For Monday", "A cat.") if each not in html] == []
    private = (page.address["token"], page.address["id"], page.address["visitor"], str(server.uploads.folder))
    assert [each for each in private if each in html] == []

    reply = ask_dialog(page, format="saved", title="Кошки")
    (path := tmp_path / reply["name"]).write_bytes(download(reply))
    assert (path.name, saved.read_title(path)) == ("Кошки.vlmdemo", "Кошки")


@pytest.mark.parametrize("kind", ["web", "saved"])
def test_a_blind_round_is_not_exported_even_by_a_url_from_before_it(server, kind):
    page = Page(server, "comparison")
    page.ask("Open")
    earlier = ask_dialog(page, format=kind)
    page.do("handle_action", do="undo")
    page.do("handle_pick", name="blind", value=True)
    page.ask("Blind")
    assert "blind round" in ask_dialog(page, format=kind)["problem"]
    with pytest.raises(UserError, match="blind round"):
        download(earlier)
    page.do("handle_pick", name="vote", value="reveal")
    assert download(ask_dialog(page, format=kind))


def read_exported_vote(page):
    found = re.search('<p class="vote">(.*?)</p>', download(ask_dialog(page)).decode())
    return found and re.sub("<.*?>", "", found[1])


def vote_blind(server, choice, column_count=2):
    page = Page(server, "comparison")
    for _ in range(2, column_count):
        page.do("handle_pick", name="add 0", value="")
    page.do("handle_pick", name="blind", value=True)
    page.ask("Blind")
    page.do("handle_pick", name="vote", value=choice)
    return page


@pytest.mark.parametrize(
    ("choice", "sentence"),
    [
        ("tie", "In one person’s blind vote, it was a tie."),
        ("all_bad", "In one person’s blind vote, all were bad."),
        ("reveal", None),
    ],
)
def test_an_export_says_how_the_blind_vote_went(server, choice, sentence):
    assert read_exported_vote(vote_blind(server, choice)) == sentence


def test_an_export_names_the_model_that_won_though_its_column_has_changed(server):
    page = vote_blind(server, "1")
    loser, winner = (column.model for column in page.item.conversation.columns)
    name = rf"B {short_name(winner)} float32, budget \d+"
    assert re.fullmatch(rf"In one person’s blind vote, this was better: {name}", read_exported_vote(page))

    page.do("handle_pick", name="model 1", value=loser)
    page.ask("With the names in view")
    sentence = rf"In one person’s blind vote on the first question, this was better: {name}"
    assert re.fullmatch(sentence, read_exported_vote(page))


def test_a_vote_is_never_said_of_other_answers_than_it_was_cast_on(server):
    page = vote_blind(server, "1", column_count=3)
    page.do("handle_pick", name="remove 0", value=_hash_models(page.item.conversation.columns))  # C becomes B.
    assert read_exported_vote(page) is None
    assert "B is better" not in page.transcript["vote"]
    assert "have changed since your vote" in page.transcript["vote"]

    page.do("handle_action", do="undo")
    assert "this was better: B" in read_exported_vote(page)
    assert "B is better" in page.transcript["vote"]

    page.do("handle_action", do="undo")
    assert page.transcript["vote"] == ""


def test_a_column_that_has_not_answered_gives_its_model_no_second_licence(server):
    page = Page(server, "comparison")
    page.ask("Open")
    for thread in page.item.conversation.threads:
        thread[0].answer.started = replace(thread[0].answer.started, source="unlisted/weights")
    page.do("handle_pick", name="add 0", value="")
    assert download(ask_dialog(page)).decode().count('<span class="licence') == 2


@pytest.mark.parametrize(("title", "stem"), [("../a\\b:c", "a b c"), ("???", "chat"), ("猫" * 200, "猫" * 40)])
def test_any_title_gives_a_name_that_a_file_can_have(title, stem):
    assert make_file_stem(title, "chat") == stem
