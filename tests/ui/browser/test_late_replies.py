"""On a slow connection, the reply to an earlier event arrives after the visitor has changed a control."""

import itertools
import re

import pytest
from playwright.sync_api import expect

from tests.serving import eventually
from tests.support import CAT, COFFEE
from tests.ui.browser.served import wait_for_held
from tests.ui.browser.visitor import Comparing

pytestmark = pytest.mark.browser

EVENTS = "**/queue/join*"


class SlowLine:
    """Holds back the events that a page sends, until a test lets them through in their order."""

    def __init__(self, me):
        self.me, self.held = me, []
        me.window.route(EVENTS, lambda route: self.held.append(route))

    def wait_for(self, count):
        eventually(lambda: self.me.window.wait_for_timeout(50) or len(self.held) >= count)

    def deliver_first(self, redrawn):
        """Let the oldest event through, and wait until its reply has changed the element that a selector names."""
        part = self.me.page.locator(redrawn)
        part.evaluate("""(part) => {
          window.wasRedrawn = false;
          const observer = new MutationObserver(() => (window.wasRedrawn = true));
          observer.observe(part, { subtree: true, attributes: true, childList: true });
        }""")
        self.held.pop(0).fallback()
        self.me.page.wait_for_function("window.wasRedrawn")

    def deliver_all(self):
        while self.held:
            self.held.pop(0).fallback()
        self.me.window.unroute(EVENTS)


def test_opening_the_tab_does_not_undo_what_is_set_straight_afterwards(visit, url):
    me = visit(url)
    me.wait_for_replies(1000)
    line = SlowLine(me)
    Comparing(me)
    line.wait_for(1)
    blind = me.page.get_by_label("Blind")
    blind.check()
    line.wait_for(2)
    card = me.open_column(1)
    card.get_by_text("Trim, closer look and sampling").click()
    temperature = card.get_by_label("Temperature")
    temperature.fill("0.5")
    temperature.blur()

    line.deliver_first("#compare-columns")
    assert blind.is_checked()
    assert temperature.input_value() == "0.5"

    line.deliver_all()
    expect(me.page.locator("#compare-columns .changes").first).to_have_text("temperature 0.5")
    expect(me.page.locator(".editor .letter")).to_have_count(0)
    assert blind.is_checked()


def open_columns_of(tab):
    def open_menu(me, script):
        me.open_tab(tab)
        return me.open_column(1).get_by_label("Budget of column 1"), f"#{tab.lower()}-columns"

    return open_menu


def open_inputs_of_tiles(me, script):
    me.attach(CAT, COFFEE)
    me.open_tab("Tiles")
    expect(me.page.locator("#lineup-input")).to_contain_text(COFFEE.name)
    return me.page.get_by_label("Input", exact=True), "#lineup-input"


def open_box_formats(me, script):
    script.write_text('{"bbox_2d": [100, 200, 600, 700], "label": "nose"}')
    me.attach(CAT)
    me.ask("Where?")
    me.press("More")
    return me.page.get_by_label("Box format"), "#transcript [data-box-format]"


@pytest.mark.parametrize(
    "open_menu",
    [open_columns_of("Compare"), open_columns_of("Batch"), open_inputs_of_tiles, open_box_formats],
    ids=["compare", "batch", "tiles", "box format"],
)
def test_the_later_of_two_choices_stays_in_whichever_order_they_arrive(visit, url, script, open_menu):
    me = visit(url)
    menu, redrawn = open_menu(me, script)
    me.wait_for_replies(1000)
    first_value = menu.input_value()

    def choose_twice():
        line = SlowLine(me)
        menu.press("ArrowDown")
        line.wait_for(1)
        assert menu.input_value() != first_value
        menu.press("ArrowUp")
        line.wait_for(2)
        return line

    line = choose_twice()
    line.deliver_first(redrawn)
    assert menu.input_value() == first_value
    line.deliver_all()
    me.wait_for_replies(500)
    assert menu.input_value() == first_value

    line = choose_twice()
    with me.page.expect_response(EVENTS):
        line.held.pop(1).fallback()
    me.page.wait_for_timeout(1000)  # The Tiles tab would otherwise handle both at once.
    line.deliver_all()
    me.wait_for_replies(500)
    assert menu.input_value() == first_value


def test_a_late_redraw_of_the_selector_leaves_the_model_that_was_chosen_since(visit, url, script, tiny_model):
    script.write_text("A cat.")
    me, held = visit(url), []
    me.wait_for_replies(1000)
    me.window.route(EVENTS, lambda route: held.append(route), times=1)
    me.page.locator("#selector .current").click()
    (refresh,) = wait_for_held(me, held, "chat")
    receipt = refresh.fetch()  # The page draws a reply only once it has its receipt.
    me.window.wait_for_timeout(500)
    me.page.locator(f'#selector tr[data-model="{tiny_model("molmo2")}"]').click()
    expect(me.page.locator("#selector dialog")).to_be_hidden()
    refresh.fulfill(response=receipt)
    me.wait_for_replies(500)
    expect(me.page.locator("#selector .name")).to_have_text("molmo2")
    me.ask("Who answers?")
    expect(me.part("facts")).to_contain_text("molmo2")


def test_a_late_search_of_the_history_leaves_a_new_name_that_is_being_typed(visit, url, script):
    script.write_text("A cat.")
    me = visit(url)
    me.ask("A wallaby")
    me.start_new_chat()
    me.ask("Another wallaby")
    expect(me.search("wallaby")).to_have_text([re.compile("Another wallaby"), re.compile("A wallaby")])
    me.wait_for_replies(500)
    line = SlowLine(me)
    me.search("another wallaby")
    line.wait_for(1)
    me.entries.first.get_by_role("button", name="Rename").click()
    me.page.keyboard.type("Kept")
    line.deliver_all()
    expect(me.entries).to_have_count(1)
    expect(me.entries.get_by_label("New name")).to_be_focused()
    expect(me.entries.get_by_label("New name")).to_have_value("Kept")


def test_a_viewer_is_busy_until_it_has_the_tiles_of_a_region(visit, url):
    me, held = visit(url), []
    me.attach(CAT)
    viewer = me.tiles.locator("vlm-viewer")
    expect(viewer).to_have_attribute("aria-busy", "false")
    me.page.route(re.compile("region="), lambda route: held.append(route), times=1)
    viewer.get_by_role("button", name="Region", exact=True).press("Enter")
    expect(viewer.get_by_role("button", name="Ask about this")).to_be_enabled()
    expect(viewer).to_have_attribute("aria-busy", "true")
    eventually(lambda: me.window.wait_for_timeout(50) or held)[0].fallback()
    expect(viewer).to_have_attribute("aria-busy", "false")
    assert "visual tokens" in viewer.locator(".region output").inner_text()


def test_a_change_that_fails_on_its_way_is_not_shown_as_made(visit, url):
    me = visit(url)
    Comparing(me)
    me.wait_for_replies(500)
    line = SlowLine(me)
    blind = me.page.get_by_label("Blind")
    blind.check()
    line.wait_for(1)
    line.held.pop().fulfill(status=503, json={"detail": "The queue is full."})
    expect(blind).not_to_be_checked()


def test_a_message_is_answered_when_its_receipt_overtakes_the_end_of_the_stream_before(visit, url, script):
    script.write_text("A cat.")
    me, streams, seeds = visit(url), [], itertools.count()
    me.open_section("Answer settings")
    me.wait_for_replies(1000)
    me.window.route("**/queue/data*", lambda route: streams.append(route), times=1)

    def start_stream():
        """If a stream is still open, the first event ends it, and the second opens another."""
        me.setting("Seed", next(seeds))
        me.window.wait_for_timeout(500)
        return streams

    (stream,) = eventually(start_stream)
    whole_stream = stream.fetch()
    assert "close_stream" in whole_stream.text()
    me.box.fill("What is it?")
    with me.page.expect_response(lambda reply: "/join" in reply.url and "What is it?" in reply.request.post_data):
        me.box.press("Enter")
    me.window.wait_for_timeout(500)  # for the page to read the receipt
    stream.fulfill(response=whole_stream)
    expect(me.part("answer")).to_have_text("A cat.")
