import shutil
from html.parser import HTMLParser

import pytest

from tests.support import CAT, assistant, user
from vlmdemo.answer import Answer, Token
from vlmdemo.settings import Settings
from vlmdemo.ui.draft import Draft
from vlmdemo.ui.session import Session
from vlmdemo.ui.thread import Entry
from vlmdemo.ui.tiles_panel import tiles_panel
from vlmdemo.ui.transcript import transcript


def tags(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


def session_with(*exchanges):
    session = Session("allenai/Molmo2-4B")
    session.exchanges = [Entry(question, Answer(tokens=[Token(0, raw, 1.0)])) for question, raw in exchanges]
    return session


def shown(raw):
    return transcript(session_with((user("Hi"), raw)), busy=False)["exchanges"][0]["answer"]


def test_an_entity_shows_as_typed():
    assert shown("&lt;i&gt; &amp;") == "<p>&amp;lt;i&amp;gt; &amp;amp;</p>\n"


def test_answers_are_markdown():
    assert [tag for tag, _ in tags(shown("**Two**:\n\n- a\n- `b`"))] == ["p", "strong", "ul", "li", "li", "code"]


@pytest.mark.parametrize(
    "raw", ["<script>1</script>", "<img src=x>", "![a](http://example.invalid/a.png)", "[a](javascript:alert(1))"]
)
def test_an_answer_can_neither_run_nor_fetch_anything(raw):
    for tag, attributes in tags(shown(raw)):
        assert tag == "p" or (tag == "a" and attributes["href"].startswith("http"))


def test_a_file_name_stays_text(tmp_path):
    path = shutil.copy(CAT, tmp_path / '"><marquee>.png')
    session = session_with((user("Hi", path), "Yes."))
    html = transcript(session, False)["exchanges"][0]["media"] + tiles_panel(
        session, Draft("", []), "auto", Settings(), "cpu"
    )
    assert "marquee" not in [tag for tag, _ in tags(html)]
    assert tags(html)[0][1]["alt"] == path.name


def test_models_are_sent_answers_without_reasoning_or_markup():
    session = session_with((user("One"), "<think>Hm.</think>**a** < b"), (user("Two"), ""))
    assert session.turns() == (user("One"), assistant("**a** < b"), user("Two"))
