"""A page that outlives its server, its login or its time in the server's memory."""

import zipfile
from functools import partial

import pytest
from playwright.sync_api import expect

from tests.serving import eventually, free_port
from tests.support import CAT, COFFEE
from tests.ui.browser.served import ENDLESS, count_pictures, expect_attached, let_it_be_stored, serving_models

pytestmark = pytest.mark.browser

LOGINS = "first:one,second:two"


@pytest.fixture
def start(tmp_path, fake_server):
    """Each start has the same port and data folder, and ends with a kill."""
    return partial(serving_models, tmp_path, fake_server, port=free_port())


def send_what_is_there(me, turns):
    me.box.press("Enter")
    expect(me.exchanges).to_have_count(turns)
    me.wait()


def test_a_restart_costs_neither_a_draft_nor_the_truth_about_an_answer(visit, start, fake_server):
    with start() as url:
        idle, answered = visit(url), visit(url)
        idle.choose("far")
        idle.attach(CAT)
        idle.box.fill("My first message")
        let_it_be_stored(idle)
        fake_server.script, usual = ENDLESS, fake_server.script
        answered.send("Go on")
        expect(answered.part("answer")).to_have_text("So far")
        answered.page.wait_for_timeout(11_000)  # for the answer so far to be stored
    fake_server.script = usual
    answered.box.press_sequentially("Typed meanwhile")
    with start():
        expect(answered.part("error")).to_contain_text("The server stopped")
        expect(answered.part("answer")).to_have_text("So far")
        expect(answered.box).to_have_value("Typed meanwhile")
        send_what_is_there(idle, 1)
        expect(idle.part("question")).to_have_text("My first message")
        assert fake_server.bodies[-1]["model"] == "far"
        assert count_pictures(fake_server.bodies[-1]) == 1


def test_a_server_that_stores_nothing_gets_the_draft_back_from_the_browser(visit, start, fake_server):
    with start(VLMDEMO_HISTORY="off") as url:
        me = visit(url)
        me.choose("far")
        me.attach(CAT)
        me.box.fill("My first message")
        let_it_be_stored(me)
        me.page.goto("about:blank")
    with start(VLMDEMO_HISTORY="off"):
        me.page.go_back()
        expect(me.box).to_have_value("My first message")
        expect(me.tiles.locator("h3")).to_have_text(CAT.name)
        send_what_is_there(me, 1)
        assert fake_server.bodies[-1]["model"] == "far"
        assert count_pictures(fake_server.bodies[-1]) == 1


def test_a_draft_outlasts_its_time_in_the_servers_memory(visit, start, fake_server, tmp_path):
    with start(VLMDEMO_KEEP_HOURS="0.001") as url:
        me = visit(url)
        me.ask("One")
        me.attach(CAT)
        let_it_be_stored(me)
        me.page.context.set_offline(True)  # as when the lid is closed
        eventually(lambda: not list((tmp_path / "uploads").rglob(CAT.name)))
        me.page.context.set_offline(False)
        me.page.wait_for_timeout(2000)
        assert zipfile.is_zipfile(me.export(tmp_path))
        me.box.press_sequentially("And this?")
        send_what_is_there(me, 2)
        assert count_pictures(fake_server.bodies[-1]) == 1


def test_a_logout_clears_every_tab_and_a_restart_asks_for_the_login(visit, start):
    with start(VLMDEMO_LOGIN=LOGINS) as url:
        me = visit(url, 1200, login=("first", "one"))  # the narrowest at which the tabs share the header's line
        me.ask("Secret question")
        other = visit(me.page.url, beside=me)
        me.start_new_chat()
        me.page.get_by_role("link", name="Log out").click()
        expect(other.page.get_by_label("password")).to_be_visible()
        assert "Secret" not in other.page.content()
        expect(me.page.get_by_label("password")).to_be_visible()
        me.page.go_back()
        expect(me.page.get_by_label("password")).to_be_visible()

        me.log_in("second", "two")
        expect(me.page.locator("#masthead")).to_contain_text("second")
        me.attach(COFFEE)
        me.box.fill("Half a thought")
        let_it_be_stored(me)
    with start(VLMDEMO_LOGIN=LOGINS):
        me.log_in("second", "two")
        expect(me.box).to_have_value("Half a thought")
        expect_attached(me, COFFEE.name)


def test_a_full_history_says_so_and_offers_the_oldest_entries(visit, start):
    with start(VLMDEMO_HISTORY_GB=str(1.1 * COFFEE.stat().st_size / 1e9)) as url:
        me = visit(url)
        for text, files in (("Oldest", [CAT]), ("Middle", []), ("Newest", [COFFEE])):
            if me.exchanges.count():
                me.start_new_chat()
            if files:
                me.attach(*files)
            me.ask(text)
        me.press("Make room")
        expect(me.entries).to_contain_text(["Not stored", "Oldest", "Middle"])
        me.entries.nth(1).get_by_role("button", name="Delete").click()
        me.press("Delete for good?")
        expect(me.entries).to_contain_text(["Newest", "Middle"])
        expect(me.page.get_by_text("no more room").filter(visible=True)).to_have_count(0)
