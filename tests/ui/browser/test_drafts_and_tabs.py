"""What is being written stays, and a second tab neither disturbs the first nor acts on what it does not show."""

import re
from threading import Barrier

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.fake_server import DROP, FakeServer
from tests.serving import as_owner
from tests.support import CAT, COFFEE, DATA, EXAMPLES
from tests.ui.browser.served import (
    ENDLESS,
    count_pictures,
    expect_attached,
    let_it_be_stored,
    saying,
    serving_models,
    wait_for_held,
)
from tests.ui.browser.visitor import Comparing

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def model_server():
    server = FakeServer()
    yield server
    server.close()


@pytest.fixture(scope="module")
def url(tmp_path_factory, model_server):
    with serving_models(tmp_path_factory.mktemp("served"), model_server) as address:
        yield address


@pytest.fixture
def me(visit, url, model_server):
    model_server.script = saying("A cat.")
    return visit(url)


def write_pdf(path, count):
    first, *others = (Image.new("RGB", (200, 200), (80 * page, 0, 0)) for page in range(count))
    first.save(path, save_all=True, append_images=others)
    return path


def edit(me, turn, text):
    me.exchanges.nth(turn).get_by_role("button", name="Edit").click()
    me.exchanges.nth(turn).get_by_label("Edited message").fill(text)
    me.press("Send")


def release(me, held):
    """Send on the events that a route has held, and hold no later ones."""
    me.page.route("**/queue/join*", lambda route: route.continue_())
    for route in held:
        route.continue_()


def choose_region(me, card):
    card.get_by_role("button", name="Region", exact=True).press("Enter")
    expect(card.get_by_role("button", name="Ask about this")).to_be_enabled()


@pytest.mark.quick
def test_a_draft_stays_with_its_chat_through_new_and_back(me):
    me.ask("One")
    me.attach(CAT)
    me.box.fill("Half a thought")
    place = me.page.url
    me.start_new_chat()
    expect(me.page).not_to_have_url(place)
    me.page.go_back()
    expect(me.exchanges).to_have_count(1)
    expect(me.box).to_have_value("Half a thought")
    expect_attached(me, CAT.name)


def test_what_is_written_before_the_server_has_answered_new_goes_into_the_new_chat(me):
    me.ask("One")
    me.box.fill("Half a thought")
    held = []
    me.page.route("**/queue/join*", lambda route: held.append(route))
    me.press("New")
    me.page.keyboard.type("What is")
    me.page.locator("#message input[type=file]").set_input_files(CAT)
    expect_attached(me, CAT.name)
    release(me, held)
    expect(me.exchanges).to_have_count(0)
    me.wait_for_address()
    me.page.keyboard.type(" this?")
    expect(me.box).to_have_value("What is this?")
    expect(me.tiles).to_contain_text(CAT.name)
    me.page.go_back()
    expect(me.box).to_have_value("Half a thought")
    expect_attached(me)


def test_typing_straight_after_choosing_a_region_loses_no_key(me):
    me.attach(CAT)
    choose_region(me, me.tiles)
    me.press("Ask about this")
    me.box.press_sequentially("What is the ticket number?", delay=15)
    expect(me.tiles.locator("h3")).to_contain_text("Part of")
    assert me.box.input_value() == "What is the ticket number?"


def test_a_network_cut_is_named_and_costs_nothing_that_was_typed(me):
    me.ask("One")
    me.attach(CAT)
    me.page.context.set_offline(True)
    me.box.press_sequentially("Typed in ")
    me.box.press("Enter")
    me.page.wait_for_timeout(1500)
    me.box.press_sequentially("the dark")
    expect(me.page.get_by_text("The server cannot be reached")).to_be_visible()
    me.page.context.set_offline(False)
    expect(me.page.get_by_text("The server cannot be reached")).to_be_hidden()
    me.reload()
    expect(me.box).to_have_value("Typed in the dark")
    expect_attached(me, CAT.name)


def test_a_second_tab_follows_an_answer_and_can_stop_it(me, visit, model_server):
    model_server.script = ENDLESS
    me.send("Go on")
    expect(me.part("answer")).to_have_text("So far")
    other = visit(me.page.url, beside=me)
    expect(other.part("answer")).to_have_text("So far")
    expect(me.page.locator("#message .stop-button")).to_be_visible()
    other.stop()
    for tab in (me, other):
        expect(tab.part("facts")).to_contain_text("stopped by you")
        expect(tab.page.locator("#message .submit-button")).to_be_visible()


def test_a_pulse_that_overtakes_the_end_of_an_answer_does_not_fetch_the_chat_again(me, model_server):
    def report_the_end(route):
        route.fulfill(json=route.fetch().json() | {"outdated": ["chat"]})

    model_server.script = ENDLESS
    me.send("Go on")
    expect(me.part("answer")).to_have_text("So far")
    me.record_updates()
    me.page.route("**/pulse", report_the_end, times=1)
    for _ in range(3):  # The first may have been under way already, and the last leaves time for a redraw.
        with me.page.expect_response("**/pulse"):
            pass
    assert not [update for update in me.page.evaluate("updates") if "process_completed" in update and "Go on" in update]
    me.stop()


def test_an_answer_that_ends_with_its_page_does_not_blame_the_user(me, visit, model_server):
    model_server.script = ENDLESS
    me.send("Go on")
    expect(me.part("answer")).to_have_text("So far")
    place = me.page.url
    me.page.close()
    again = visit(place)
    expect(again.part("error")).to_contain_text("its page was closed")
    expect(again.part("answer")).to_have_text("So far")


def test_a_second_tabs_empty_box_does_not_erase_the_draft(me, visit):
    me.ask("One")
    other = visit(me.page.url, beside=me)
    me.box.fill("Half a thought")
    let_it_be_stored(me)
    other.box.focus()
    other.box.blur()
    let_it_be_stored(other)
    expect(visit(me.page.url).box).to_have_value("Half a thought")


def test_a_file_attached_while_a_message_is_on_its_way_keeps_its_own_name(me):
    held = []
    me.attach(CAT)
    me.box.fill("Held back")
    let_it_be_stored(me)
    me.page.route("**/queue/join*", lambda route: held.append(route))  # so no later event puts the names right
    with me.page.expect_request(lambda request: "Held back" in (request.post_data or "")):
        me.box.press("Enter")
    me.page.locator("#message input[type=file]").set_input_files(COFFEE)
    expect(me.page.get_by_label("Remove file")).to_have_count(2)
    message = wait_for_held(me, held, "Held back")[0]  # The new file's event has the draft's text too.
    message.continue_()
    expect(me.exchanges).to_have_count(1)
    expect_attached(me, COFFEE.name)


def test_an_answer_that_overtakes_the_receipt_of_its_message_can_be_stopped(me, model_server):
    held = []
    model_server.script = ENDLESS
    me.wait_for_replies(500)
    me.record_updates()
    me.page.route("**/queue/join*", lambda route: held.append(route), times=1)
    me.box.fill("Go on")
    me.box.press("Enter")
    (message,) = wait_for_held(me, held, "Go on")
    receipt = message.fetch()
    me.setting("System prompt", "Be brief.")  # This event opens the stream, which brings the answer too.
    me.page.wait_for_function("updates.some((update) => update.includes('So far'))")
    message.fulfill(response=receipt)
    expect(me.part("answer")).to_have_text("So far")
    me.stop()
    expect(me.page.locator("#transcript .chat.busy")).to_have_count(0)


def test_each_tab_sends_with_the_model_and_settings_that_it_shows(me, visit, model_server):
    me.ask("One")
    other = visit(me.page.url, beside=me)
    me.setting("System prompt", "Be brief.")
    me.choose("far")
    other.ask("Two")
    expect(other.page.locator("#selector .name")).to_have_text("near")
    assert model_server.bodies[-1]["model"] == "near"
    expect(me.exchanges).to_have_count(2)  # by itself
    me.ask("Three")
    assert model_server.bodies[-1]["model"] == "far"
    assert "Be brief." in str(model_server.bodies[-1]["messages"][0])
    me.reload()
    me.open_section("Answer settings")
    expect(me.page.get_by_label("System prompt").first).to_have_value("Be brief.")


def test_a_comparison_is_not_sent_to_columns_that_another_tab_chose(me, visit, model_server):
    Comparing(me).ask("One")
    other = visit(me.page.url, beside=me)
    other.page.route("**/pulse", lambda route: route.abort())
    me.page.get_by_label("Model of column 2").select_option("third")
    expect(me.page.get_by_label("Model of column 2").locator("[selected]")).to_contain_text("third")
    model_server.bodies.clear()
    box = other.page.locator("#compare-message textarea")
    box.fill("Two")
    box.press("Enter")
    expect(other.warnings).to_contain_text("has changed since")
    expect(other.page.get_by_label("Model of column 2")).to_have_value("third")
    expect(box).to_have_value("Two")
    assert model_server.bodies == []


def test_stop_belongs_to_the_chat_in_view(me, model_server):
    model_server.script = ENDLESS
    me.send("Left running")
    expect(me.part("answer")).to_have_text("So far")
    first = me.page.url
    me.page.evaluate("document.querySelector('#transcript [data-do=new]').disabled = false")
    me.start_new_chat()
    me.send("In view")
    expect(me.part("answer")).to_have_text("So far")
    expect(me.search("left running")).to_have_count(1)
    me.entries.get_by_role("button", name="Delete").click()
    me.press("Delete for good?")  # which ends the first answer
    expect(me.entries).to_have_count(0)
    me.page.wait_for_timeout(1500)
    assert me.page.url != first
    assert me.page.locator("#message .stop-button").is_visible()


def test_undo_brings_back_what_an_edit_replaced(me):
    for text in ("One", "Two", "Three"):
        me.ask(text)
    edit(me, 0, "Changed")
    expect(me.exchanges).to_have_count(1)
    me.wait()
    me.reload()
    me.press("Undo")
    expect(me.exchanges.locator("[data-text=question]")).to_have_text(["One", "Two", "Three"])
    expect(me.box).to_have_value("Changed")


def test_a_retry_that_breaks_midway_leaves_the_earlier_answer(me, model_server):
    me.ask("One")
    model_server.script = [{"content": "A fragm"}, DROP]
    me.press("Retry")
    expect(me.part("error")).to_contain_text("The retry failed")
    expect(me.part("answer")).to_have_text("A cat.")


def test_a_failed_retry_leaves_a_blind_round_open_to_the_vote(me, model_server):
    comparing = Comparing(me)
    me.page.get_by_label("Blind").check()
    expect(me.page.locator(".editor .letter")).to_have_count(0)
    comparing.ask("Who?")
    model_server.script = [DROP]
    me.press("Retry")
    expect(comparing.cells.first).to_contain_text("The retry failed")
    expect(comparing.cells.locator("[data-html=answer]")).to_have_text(["A cat."] * 2)
    me.press("Tie")
    expect(comparing.view).to_contain_text("Your vote is in")


def test_a_double_click_removes_one_column_and_undo_brings_back_its_answers(me):
    comparing = Comparing(me)
    for count in (3, 4):
        me.press("Add a column")
        expect(me.page.locator("#compare-columns .card")).to_have_count(count)
    comparing.ask("One")
    me.page.get_by_label("Remove column 2").dblclick()
    expect(comparing.cells).to_have_count(3)
    me.page.wait_for_timeout(1500)
    assert comparing.cells.count() == 3
    me.press("Undo")
    expect(comparing.cells.locator("[data-html=answer]")).to_have_text(["A cat."] * 4)


def test_fields_that_are_folded_away_are_named_beside_the_box(me, model_server):
    me.setting("Fields", "vendor, total")
    me.page.get_by_text("Answer settings").click()
    me.ask("One")
    me.start_new_chat()
    expect(me.page.get_by_text("Answers come as fields: vendor, total")).to_be_visible()
    me.press("Turn off")
    expect(me.page.get_by_text("Answers come as fields")).to_have_count(0)
    me.ask("Two")
    assert "response_format" not in model_server.bodies[-1]


def test_each_document_keeps_its_own_pages_through_undo(me, tmp_path):
    pages = me.page.get_by_role("textbox", name="Pages")
    me.attach(write_pdf(tmp_path / "first.pdf", 3))
    pages.fill("3")
    expect(me.tiles.locator("h3")).to_have_text(["first.pdf, page 3"])
    me.ask("One")
    me.attach(write_pdf(tmp_path / "second.pdf", 2))
    pages.fill("1")
    expect(me.tiles.locator("h3")).to_have_text(["second.pdf, page 1", "first.pdf, page 3"])
    me.press("Undo")
    expect(me.tiles.locator("h3")).to_have_text(["first.pdf, page 3", "second.pdf, page 1"])
    thumbnail = me.page.locator('#message [data-name="first.pdf"][data-drawn]')
    address = thumbnail.evaluate("item => item.style.getPropertyValue('--picture').slice(5, -2)")
    (tmp_path / "thumbnail.jpg").write_bytes(me.page.request.get(address).body())
    assert Image.open(tmp_path / "thumbnail.jpg").getpixel((5, 5))[0] == pytest.approx(160, abs=10)


def test_a_page_range_outlasts_a_region(me, tmp_path, model_server):
    me.attach(write_pdf(tmp_path / "report.pdf", 3))
    me.page.get_by_role("textbox", name="Pages").fill("2-3")
    expect(me.tiles.locator("h3")).to_have_count(2)
    choose_region(me, me.tiles.locator("article").first)
    me.press("Ask about this")
    expect(me.tiles).to_contain_text("the rest of report.pdf is not sent")
    me.press("Send it whole")
    expect(me.tiles.locator("h3")).to_have_text(["report.pdf, page 2", "report.pdf, page 3"])
    me.ask("What?")
    assert count_pictures(model_server.bodies[-1]) == 2


def test_new_works_in_a_chat_that_another_tab_deleted(me, visit):
    me.ask("To be deleted")
    me.page.route("**/pulse", lambda route: route.abort())
    other = visit(me.page.url, beside=me)
    expect(other.search("to be deleted")).to_have_count(1)
    other.entries.get_by_role("button", name="Delete").click()
    other.press("Delete for good?")
    expect(other.entries).to_have_count(0)
    me.box.fill("Still mine")
    me.start_new_chat()
    expect(me.box).to_have_value("Still mine")
    assert me.ask("Anew") == "A cat."


def test_the_paper_clip_opens_a_saved_chat(me):
    me.page.locator("#message input[type=file]").set_input_files(DATA / "formats/1/chat.vlmdemo")
    expect(me.exchanges.first).to_be_visible()
    expect_attached(me)


def test_a_saved_comparison_has_its_cards_after_a_saved_chat(me):
    me.open_saved(DATA / "formats/1/chat.vlmdemo")
    expect(me.exchanges.first).to_be_visible()
    me.open_saved(DATA / "formats/1/comparison.vlmdemo")
    cells = me.page.locator("#comparison .exchanges .cell")
    expect(cells.first).to_be_visible()
    expect(me.page.locator("#comparison .exchanges .cell:not(.card)")).to_have_count(0)


def test_a_regions_cost_recovers_from_a_broken_reply(me):
    me.attach(CAT)
    me.page.route(re.compile("region="), lambda route: route.fulfill(body="{broken"), times=1)
    choose_region(me, me.tiles)
    me.page.wait_for_timeout(500)
    me.page.keyboard.press("ArrowRight")
    expect(me.tiles.locator(".region output")).to_contain_text("visual tokens")


def test_the_region_bar_works_by_keyboard_and_takes_typed_times(me):
    me.attach(EXAMPLES / "ball.mp4")
    me.press("Region")
    expect(start := me.tiles.get_by_label("From", exact=True)).to_be_visible()
    start.press("End")
    expect(me.tiles.locator(".region output")).to_contain_text("to 5.00 s")
    me.tiles.get_by_label("Start in seconds").fill("1.25")
    me.page.keyboard.press("Tab")
    for key in ("3", "Tab", "Tab", "Enter"):
        me.page.keyboard.press(key)
    expect(me.tiles.locator("h3")).to_have_text("ball.mp4, 1.25 to 3 s")


def test_the_printed_address_opens_the_history_and_the_bare_one_does_not(me, visit, url):
    me.ask("The owner's quokka")
    assert "token" not in me.page.url
    stranger = visit(me.page.url, stranger=True)
    expect(stranger.notice).to_contain_text("not in your history")
    stranger.ask("A stranger's quokka")
    expect(stranger.search("quokka")).to_have_text([re.compile("A stranger's")])
    expect(me.search("quokka")).to_have_text([re.compile("The owner's")])
    # It was the owner after all, who had typed the address.
    expect(visit(url, beside=stranger).search("quokka")).to_have_count(2)


def test_an_answer_goes_on_streaming_when_its_chat_is_opened_again(me, model_server):
    me.ask("Earlier")
    me.start_new_chat()
    model_server.gate = Barrier(2)
    model_server.script = ENDLESS
    me.send("Later")
    me.page.go_back()
    expect(me.part("question")).to_have_text("Earlier")
    me.page.go_forward()
    expect(me.part("question")).to_have_text("Later")
    gate, model_server.gate = model_server.gate, Barrier(1)
    gate.wait(60)
    expect(me.part("answer")).to_have_text("So far")


def test_the_history_is_searched_by_a_model_that_answered_earlier_and_by_the_draft(me):
    me.choose("third")
    me.ask("Wombat")
    me.choose("far")
    me.ask("Two")
    me.box.fill("Numbat")
    let_it_be_stored(me)
    expect(me.search("no such word")).to_have_count(0)
    expect(me.search("wombat third numbat")).to_have_count(1)


@pytest.mark.parametrize("typed", ["", " and less"])
def test_a_tab_that_sends_an_older_copy_of_a_draft_leaves_the_newer_one(me, visit, typed):
    me.ask("One")
    me.box.fill("Precious")
    let_it_be_stored(me)
    other = visit(me.page.url, beside=me)
    expect(other.box).to_have_value("Precious")
    me.box.press_sequentially(" and more")
    let_it_be_stored(me)
    me.page.close()
    other.box.press_sequentially(typed)
    other.box.press("Enter")
    expect(other.exchanges).to_have_count(2)
    other.wait()
    other.reload()
    expect(other.box).to_have_value("Precious and more")


def test_an_edit_and_a_system_prompt_that_were_typed_during_a_cut_are_kept(me):
    me.ask("One")
    me.open_section("Answer settings")
    me.exchanges.first.get_by_role("button", name="Edit").click()
    me.page.context.set_offline(True)
    me.exchanges.first.get_by_label("Edited message").fill("Changed")
    me.page.get_by_label("System prompt").first.press_sequentially("Be brief.")
    expect(me.page.get_by_text("The server cannot be reached")).to_be_visible()
    me.page.route("**/queue/join*", lambda route: route.abort())  # as Gradio sends nothing more before its own reload
    me.page.context.set_offline(False)
    me.page.goto("about:blank")
    me.page.unroute("**/queue/join*")
    me.page.go_back()
    me.loaded()
    expect(me.exchanges.first.get_by_label("Edited message")).to_have_value("Changed")
    me.open_section("Answer settings")
    expect(me.page.get_by_label("System prompt").first).to_have_value("Be brief.")


def test_keys_that_come_before_the_server_has_taken_a_message_do_not_send_it_again(me):
    held = []
    me.box.fill("Hello!")
    me.page.route("**/queue/join*", lambda route: held.append(route))
    with me.page.expect_request("**/queue/join*"):
        me.box.press("Enter")
    for key in ("Backspace", "o", "k", "Enter"):
        me.box.press(key)
    me.page.wait_for_timeout(500)  # for a second request, which must not come
    (message,) = wait_for_held(me, held, "Hello")
    message.continue_()
    expect(me.part("question")).to_have_text("Hello!")
    expect(me.box).to_have_value("ok")


def test_a_sent_message_leaves_the_box_when_its_whole_answer_arrives_at_once(me):
    held = []
    me.wait_for_replies(500)
    me.box.fill("Hello!")
    me.page.route("**/queue/join*", lambda route: held.append(route), times=1)
    me.box.press("Enter")
    (message,) = wait_for_held(me, held, "Hello")
    for key in ("Backspace", "o", "k"):
        me.box.press(key)
    receipt = message.fetch()
    me.setting("Seed", 1)  # This event opens the stream, which brings the answer too.
    me.wait_for_replies(500)
    message.fulfill(response=receipt)
    expect(me.part("answer")).to_have_text("A cat.")
    expect(me.box).to_have_value("ok")


def test_a_double_click_removes_one_attachment(me):
    me.attach(CAT, COFFEE)
    me.page.locator("#message .thumbnail-wrapper").first.hover()
    me.page.get_by_label("Remove file").first.dblclick(delay=80)
    me.page.wait_for_timeout(1000)
    expect_attached(me, COFFEE.name)


def test_a_mistyped_token_is_named_and_does_not_replace_the_right_one(me, visit, url):
    kept = me.page.evaluate("localStorage['vlmdemo-secret']")
    other = visit(as_owner(url)[:-3], beside=me, stranger=True)
    expect(other.warnings).to_contain_text("not this server's")
    assert as_owner(url).endswith(kept)
    assert other.page.evaluate("localStorage['vlmdemo-secret']") == kept


def test_tiles_opens_on_the_picture_that_the_visitor_comes_from(me):
    lineup = me.page.locator("#lineup")
    me.page.get_by_role("button", name="set all four side by side").press("Enter")
    expect(lineup).to_contain_text("coffee.png is")
    expect(me.page.get_by_role("tab", name="Tiles")).to_be_focused()
    me.open_tab("Chat")
    me.attach(CAT)
    Comparing(me).ask("What?", EXAMPLES / "ticket.png")
    me.open_tab("Chat")
    expect(me.tiles).to_be_visible()
    me.open_tab("Tiles")
    expect(lineup).to_contain_text(f"{CAT.name} is")


def test_a_batchs_next_step_comes_into_view_with_the_focus(me, model_server):
    model_server.script = ENDLESS
    me.open_tab("Batch")
    me.page.get_by_role("button", name="Use an example with known answers").press("Enter")
    for button in ("#batch-run", "#batch-stop"):
        expect(me.page.locator(button)).to_be_focused()
        expect(me.page.locator(button)).to_be_in_viewport()
        me.page.keyboard.press("Enter")
    expect(me.page.locator("#batch-run")).to_be_focused()
