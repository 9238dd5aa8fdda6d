"""The Export dialog's handlers, without a browser."""

import io
import re

import pytest

from tests.support import CAT
from tests.ui.pages import Page, Server
from vlmdemo.chat import saved
from vlmdemo.core.errors import UserError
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


@pytest.mark.parametrize(
    ("choice", "sentence"),
    [
        ("1", "In a blind vote, B was better."),
        ("tie", "In a blind vote, it was a tie."),
        ("all_bad", "In a blind vote, all were bad."),
        ("reveal", None),
    ],
)
def test_an_export_says_how_the_blind_vote_went(server, choice, sentence):
    page = Page(server, "comparison")
    page.do("handle_pick", name="blind", value=True)
    page.ask("Blind")
    page.do("handle_pick", name="vote", value=choice)
    assert read_exported_vote(page) == sentence


def test_an_exported_vote_is_never_said_of_other_answers_than_it_was_cast_on(server):
    page = Page(server, "comparison")
    page.do("handle_pick", name="add 0", value="")
    page.do("handle_pick", name="four_bit 2", value=True)
    page.do("handle_pick", name="blind", value=True)
    page.ask("Blind")
    page.do("handle_pick", name="vote", value="1")
    page.ask("With the names in view")
    assert read_exported_vote(page) == "In a blind vote on the first question, B was better."

    page.do("handle_pick", name="remove 0", value=_hash_models(page.item.conversation.columns))  # C becomes B.
    assert read_exported_vote(page) is None


@pytest.mark.parametrize(("title", "stem"), [("../a\\b:c", "a b c"), ("???", "chat"), ("猫" * 200, "猫" * 40)])
def test_any_title_gives_a_name_that_a_file_can_have(title, stem):
    assert make_file_stem(title, "chat") == stem
