"""The page in a frame that is resized to its content and does not scroll, as on Hugging Face."""

import pytest
from playwright.sync_api import expect

from tests.serving import SLOW_MS
from tests.support import CAT, COFFEE

pytestmark = pytest.mark.browser

SCREENS = pytest.mark.parametrize("screen", [(1440, 900), (390, 800)], ids=["laptop", "phone"])


def settled(me):
    """The frame's height, once it has stayed the same for a second. Nothing may be cut off below it."""
    heights = []
    while len(heights) < 5 or len(set(heights[-5:])) > 1:
        assert len(heights) < 100, heights
        heights.append(me.window.locator("iframe").bounding_box()["height"])
        me.window.wait_for_timeout(250)
    assert me.page.evaluate("document.querySelector('#tabs').getBoundingClientRect().bottom + scrollY") <= heights[-1]
    return heights[-1]


def bottom(me, locator):
    box = locator.bounding_box()
    return box["y"] + box["height"] + me.window.evaluate("scrollY")


@SCREENS
def test_the_page_keeps_its_height_and_the_message_box_stays_on_the_screen(visit, url, script, screen):
    script.write_text("A cat.")
    me = visit(url, *screen, framed=True)
    assert settled(me) < 1.5 * screen[1]
    assert bottom(me, me.box) < screen[1]
    me.page.locator("#selector .memory > span").last.evaluate("line => line.append(' · a loaded model'.repeat(12))")
    assert bottom(me, me.box) < screen[1]
    me.attach(CAT)
    assert me.ask("What?") == "A cat."
    height = settled(me)
    assert bottom(me, me.box) < screen[1]
    rounds = [[me.open_tab(tab) or settled(me) for tab in ("Tiles", "Compare", "Batch", "Chat")] for _ in range(2)]
    assert rounds[0] == rounds[1]
    assert rounds[0][-1] == height


@SCREENS
def test_the_selector_opens_on_the_screen_and_a_report_is_one_screen_high(visit, url, script, screen):
    script.write_text("A cat.")
    me = visit(url, *screen, framed=True)
    me.attach(CAT, COFFEE)
    settled(me)
    me.page.locator("#selector .current").click()
    dialog = me.page.locator("#selector dialog").bounding_box()
    assert 0 <= dialog["y"] < dialog["y"] + dialog["height"] <= screen[1]
    me.window.keyboard.press("Escape")
    me.open_tab("Batch")
    me.page.locator("#batch-files input[type=file]").set_input_files([CAT])
    expect(me.page.locator("#batch-list")).to_contain_text("1 file")
    me.press("Run the batch")
    expect(report := me.page.locator("#batch-outcome iframe")).to_be_visible(timeout=SLOW_MS)
    assert settled(me) < 3 * screen[1]
    assert report.bounding_box()["height"] < screen[1]
