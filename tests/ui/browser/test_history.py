"""Nothing is lost, and nobody sees another's."""

import re
from functools import partial

import pytest
from playwright.sync_api import expect

from tests.serving import SCRIPTED, SLOW_MS, free_port, serving
from tests.support import CAT, COFFEE, noise
from tests.ui.browser.scripted import HELD, SLOWLY
from tests.ui.browser.visitor import Comparing

pytestmark = pytest.mark.browser

FIRST, SECOND = ("first", "one"), ("second", "two")


@pytest.fixture
def own_server(tmp_path, tiny_model, script):
    """Each start has the same port and data folder."""
    models = "--model", tiny_model("qwen3_vl"), "--model", tiny_model("molmo2")
    return partial(
        serving, tmp_path / "log", *models, program=SCRIPTED, port=free_port(), SCRIPT=str(script), HF_HUB_OFFLINE="1"
    )


def start_batch(me, *files):
    me.open_tab("Batch")
    me.page.locator("#batch-files input[type=file]").set_input_files(files)
    expect(me.page.locator("#batch-list")).to_contain_text(files[0].name)
    me.press("Run the batch")
    return me.page.locator("#batch-outcome")


def pictures(folder, count):
    paths = [folder / f"noise-{at}.png" for at in range(count)]
    for at, path in enumerate(paths):
        noise((64, 64), at).save(path)
    return paths


@pytest.mark.quick
def test_new_back_and_a_bookmark_all_find_a_chat_again(visit, url, script):
    script.write_text("A cat.")
    me = visit(url)
    me.attach(CAT)
    me.ask("One")
    bookmark = me.page.url
    me.start_new_chat()
    me.ask("Two")
    assert me.page.url != bookmark
    me.exchanges.first.get_by_role("button", name="Edit").click()
    me.page.go_back()
    expect(me.part("question")).to_have_text("One")
    expect(me.exchanges.get_by_label("Edited message")).to_be_hidden()
    me.page.go_forward()
    expect(me.part("question")).to_have_text("Two")
    me.page.close()
    again = visit(bookmark)
    again.ask("And?")
    expect(again.part("facts")).to_contain_text("126 visual")


def test_entries_are_searched_renamed_opened_and_deleted(visit, url, script):
    script.write_text("A quokka.")
    me = visit(url)
    me.attach(COFFEE)
    me.ask("<b>Chatted")
    Comparing(me).ask("Compared")
    other = visit(url)
    expect(other.search("QUOKKA")).to_have_text(
        [re.compile("Compared.*Comparison", re.S), re.compile("<b>Chatted.*coffee.png", re.S)]
    )
    expect(other.page.locator("#history")).to_contain_text("Kept on this machine's disk")
    other.entries.first.get_by_role("button", name="Rename").click()
    other.entries.first.get_by_label("New name").fill("Keep this")
    other.page.keyboard.press("Enter")
    other.page.get_by_role("link", name="Keep this").click()
    expect(other.page.locator("#comparison .exchanges")).to_contain_text("Compared")

    expect(me.search("quokka chatted")).to_have_count(1)
    me.entries.get_by_role("button", name="Delete").dblclick()
    expect(me.entries).to_have_count(1)
    bookmark = me.entries.get_by_role("link").get_attribute("href")
    me.press("Delete for good?")
    expect(me.entries).to_have_count(0)
    expect(me.exchanges).to_have_count(0)
    expect(visit(bookmark).notice).to_contain_text("not in your history")


def test_a_second_window_changes_nothing_by_looking_and_undoes_nothing_unseen(visit, url, script):
    script.write_text("A cat.")
    me = visit(url)
    me.ask("One")
    other = visit(me.page.url)
    other.page.route("**/pulse", lambda route: route.abort())  # or it would catch up by itself
    me.ask("Two")
    other.press("Undo")
    expect(other.warnings).to_contain_text("has changed since")
    expect(other.exchanges).to_have_count(2)
    me.setting("Temperature", 0.9)
    me.wait_for_replies(1400)
    other.box.focus()
    other.box.blur()
    other.page.wait_for_timeout(1000)
    me.reload()
    me.open_section("Answer settings")
    expect(me.page.get_by_label("Temperature").first).to_have_value("0.9")


def test_a_draft_is_as_it_was_left_after_back_and_forward(visit, url, script):
    script.write_text("A cat.")
    me = visit(url)
    me.ask("One")
    me.start_new_chat()
    me.ask("Two")
    for draft in ("Typed in haste", ""):
        me.box.fill(draft)
        me.page.wait_for_timeout(100)
        me.page.go_back()
        expect(me.part("question")).to_have_text("One")
        me.page.go_forward()
        expect(me.part("question")).to_have_text("Two")
        expect(me.box).to_have_value(draft)
        me.wait_for_replies(1000)
        assert me.box.input_value() == draft


def test_a_batch_goes_on_when_its_page_closes(visit, url, script, tmp_path):
    script.write_text(HELD)
    me = visit(url)
    expect(start_batch(me, *pictures(tmp_path, 8))).to_contain_text("of 16 done")
    me.page.close()
    other = visit(url)
    expect(other.search("noise-7")).to_have_count(1)
    other.entries.get_by_role("link").click()
    expect(outcome := other.page.locator("#batch-outcome")).to_contain_text("of 16 done")
    script.write_text("x")
    expect(outcome).to_contain_text("16 cells done.", timeout=SLOW_MS)
    expect(outcome.frame_locator("iframe").locator("#grid tbody tr")).to_have_count(8)


def test_all_of_it_survives_a_kill_and_delete_leaves_nothing(visit, own_server, script, tmp_path):
    script.write_text("A quokka.")
    with own_server() as url:
        me = visit(url)
        me.attach(CAT)
        me.ask("One")
        script.write_text("x" + SLOWLY)
        expect(start_batch(me, *pictures(tmp_path, 8))).to_contain_text(re.compile("[2-9] of 16 done"))
        place = me.page.url
        me.page.close()
    script.write_text("y")
    with own_server():
        me = visit(place)
        expect(outcome := me.page.locator("#batch-outcome")).to_contain_text(re.compile(r"Stopped at \d+ of 16"))
        me.press("Resume the batch")
        expect(outcome).to_contain_text(re.compile(r"16 cells done, \d+ from an earlier run"), timeout=SLOW_MS)
        expect(me.search("quokka")).to_have_count(1)
        me.entries.get_by_role("link").click()
        expect(me.part("answer")).to_have_text("A quokka.")
        picture = me.part("media").locator("img").evaluate("image => image.src")
        assert me.page.request.get(picture).status == 200
        me.attach(COFFEE)
        me.ask("Taken back")
        me.press("Undo")
        me.page.get_by_label("Remove file").click()
        expect(me.search("")).to_have_count(2)
        for left in (1, 0):
            me.entries.first.get_by_role("button", name="Delete").click()
            me.press("Delete for good?")
            expect(me.entries).to_have_count(left)
        assert me.page.request.get(picture).status == 404
        files = [path for folder in ("data", "uploads") for path in (tmp_path / folder).rglob("*") if path.is_file()]
        assert {path.name for path in files} == {"history.sqlite", "lock", "secret"}
        assert not re.search(b"quokka|noise|chelsea", b"".join(path.read_bytes() for path in files))


def test_the_next_login_in_the_same_tab_gets_nothing_of_the_last(visit, own_server, script, tmp_path):
    script.write_text("A quokka.")
    with own_server(VLMDEMO_LOGIN="first:one,second:two") as url:
        me, fetched = visit(url, login=FIRST), set()
        me.page.on("response", lambda got: re.search("/pictures/|file=.*uploads", got.url) and fetched.add(got.url))
        expect(outcome := start_batch(me, COFFEE)).to_contain_text("2 cells done", timeout=SLOW_MS)
        fetched.add(outcome.get_by_role("link", name="results.csv").evaluate("link => link.href"))
        Comparing(me).ask("Secret comparison")
        me.open_tab("Chat")
        me.attach(CAT)
        me.ask("Secret question")
        me.export(tmp_path)  # which adds its URL to those fetched
        me.attach(COFFEE)
        me.box.fill("Secret draft")
        bookmark, theirs = me.page.url, sorted(fetched)
        assert {me.page.request.get(each).status for each in theirs} == {200}
        assert "file=" in str(theirs)
        (stale := me.page.context.new_page()).goto(bookmark)
        expect(stale.locator("#transcript")).to_contain_text("Secret question")

        me.page.get_by_role("link", name="Log out").click()
        me.log_in(*SECOND)
        assert {me.page.request.get(each).status for each in theirs} <= {403, 404}
        expect(stale.get_by_text("Secret question")).to_have_count(0)
        for go in (me.page.go_back, partial(me.page.goto, bookmark)):
            for tab in ("Tiles", "Compare", "Batch", "Chat"):
                me.open_tab(tab)
            assert not re.search("Secret|quokka|cells done", me.page.content() + me.box.input_value())
            expect(me.page.get_by_label("Remove file")).to_have_count(0)
            go()
            me.loaded()
        expect(me.notice).to_contain_text("not in your history")
        me.ask("Mine")
        expect(me.search("")).to_have_text([re.compile("Mine")])
        expect(me.page.locator("#history")).to_contain_text("for your login alone")

        back = visit(bookmark, login=FIRST)
        expect(back.box).to_have_value("Secret draft")
        expect(back.search("")).to_have_count(3)


def test_in_public_each_browser_has_its_own_history_in_memory(visit, own_server, script, tmp_path):
    script.write_text("A cat.")
    with own_server(GRADIO_SERVER_NAME="0.0.0.0") as url:
        me = visit(url)
        me.ask("Mine")
        bookmark = me.page.url
        me.page.goto(url)
        expect(me.search("")).to_have_count(1)
        expect(me.page.locator("#history")).to_contain_text("in the server's memory only")
        other = visit(bookmark)
        expect(other.notice).to_contain_text("not in your history")
        assert other.exchanges.count() == 0
        assert (tmp_path / "data").exists() is False
