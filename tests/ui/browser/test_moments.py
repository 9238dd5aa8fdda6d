"""A search and the times in an answer, in the page. The scripted model says yes to frames from 4 s to 7 s."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import CAT, write_clip
from tests.ui.browser.visitor import Comparing

pytestmark = pytest.mark.browser

PLAN = re.compile(r"\d+ frames")


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "walk.mp4", count=120)


def task_button(me):
    return me.page.locator("#tasks [value=when]")


def start_search(me, clip):
    me.attach(clip)
    task_button(me).click()
    expect(me.tiles.locator(".search-plan")).to_contain_text(PLAN)
    me.send("a cat")


def get_time(viewer):
    return viewer.evaluate("viewer => viewer.player.time")


def test_the_task_shows_only_for_a_clip(visit, url, clip):
    me = visit(url)
    expect(task_button(me)).to_be_hidden()
    me.attach(CAT)
    expect(task_button(me)).to_be_hidden()
    me.attach(clip)
    expect(task_button(me)).to_be_visible()


@pytest.mark.parametrize("width", [1400, 390])
def test_a_moment_plays_and_can_be_asked_about(visit, url, script, clip, width):
    script.write_text("search 4 7")
    me = visit(url, width=width)
    start_search(me, clip)
    search = me.part("search")
    viewer = search.locator("vlm-viewer")
    viewer.evaluate("viewer => (viewer.isFirst = true)")
    me.wait()
    assert viewer.evaluate("viewer => viewer.isFirst")
    expect(search.locator(".timeline .found")).to_have_count(1)
    assert me.page.evaluate("document.documentElement.scrollWidth") <= width

    search.locator("[data-play]").press("Enter")
    expect(viewer.get_by_role("button", name="Pause")).to_be_visible()
    expect(viewer.get_by_role("button", name="Play")).to_be_visible()
    assert get_time(viewer) == pytest.approx(7, abs=0.6)

    search.locator(".timeline svg").click()
    assert get_time(viewer) == pytest.approx(6, abs=0.2)

    for label in search.locator(".timeline small").all():
        assert label.bounding_box()["height"] < 20  # one line

    task_button(me).click()
    expect(me.tiles.locator(".search-plan")).to_have_count(0)
    task_button(me).click()
    expect(task_button(me)).to_have_attribute("aria-pressed", "true")
    search.locator("[data-ask-about]").click()
    expect(task_button(me)).to_have_attribute("aria-pressed", "false")
    me.page.wait_for_function("Drafts.current('chat').attachments.length")
    span = me.page.evaluate("Drafts.current('chat').attachments[0].regions[0].span")
    assert span == pytest.approx([4, 7], abs=0.6)


def test_stop_keeps_what_was_found(visit, url, script, clip):
    script.write_text("search 0 2\f")
    me = visit(url)
    start_search(me, clip)
    expect(me.part("search").locator("[data-play]")).to_be_visible()
    me.stop()
    expect(me.part("search")).to_contain_text("The search ended early")
    expect(me.part("search").locator("[data-play]")).to_have_count(1)


def test_a_comparison_gives_each_columns_plan_and_timeline(visit, url, script, clip):
    script.write_text("search 20 30")
    comparing = Comparing(visit(url))
    page = comparing.me.page
    page.locator("#compare-message input[type=file]").set_input_files(clip)
    page.locator("#compare-task [value=when]").click()
    expect(page.locator("#compare-search .search-plan")).to_have_count(2)
    comparing.ask("a cat")
    expect(comparing.cells.locator(".timeline")).to_have_count(2)
    expect(comparing.cells.first).to_contain_text("may have been missed")
    expect(page.locator("#compare-task [value=when]")).to_have_attribute("aria-pressed", "true")
    page.locator("#compare-task [value=when]").click()
    expect(page.locator("#compare-search .search-plan")).to_have_count(0)


def test_an_answer_from_few_frames_seeks_and_offers_more(visit, url, script, tmp_path):
    script.write_text("It comes in at 0:12.")
    me = visit(url)
    me.attach(write_clip(tmp_path / "long.mp4", count=120, fps=2))
    me.setting("Frames", 4)
    me.ask("When does the cat come in?")
    viewer = me.part("player").locator("vlm-viewer")
    expect(viewer).to_be_hidden()
    me.press("0:12")
    expect(viewer).to_be_in_viewport()
    assert get_time(viewer) == 12

    more_frames = me.part("gaps").locator("[data-do=more_frames]")
    frame_count = re.search(r"\d+", more_frames.inner_text())[0]
    script.write_text("It comes in at 0:20.")
    more_frames.click()
    expect(me.part("answer")).to_contain_text("0:20")
    frames_setting = me.page.locator("#answer-settings").get_by_label("Frames")
    me.wait()
    expect(frames_setting).to_have_value("4")
    expect(me.exchanges).to_have_count(1)

    script.write_text("It comes in at 0:30.")
    me.press("Retry")
    expect(me.part("answer")).to_contain_text("0:30")
    me.wait()
    expect(more_frames).to_contain_text(frame_count)
    me.part("gaps").locator("[data-do=search]").click()
    expect(task_button(me)).to_have_attribute("aria-pressed", "true")
    expect(frames_setting).to_have_value("")
    expect(me.box).to_be_focused()


def test_the_start_of_a_span_can_be_dragged_back_from_the_end(visit, url, clip):
    me = visit(url)
    me.attach(clip)
    viewer = me.tiles.locator("vlm-viewer")
    viewer.get_by_role("button", name="Region").click()
    start = viewer.get_by_label("From", exact=True).first
    expect(start).to_be_visible()
    start.press("End")
    expect(start).to_have_css("z-index", "1")
    box = start.bounding_box()
    middle = box["y"] + box["height"] / 2
    me.page.mouse.move(box["x"] + box["width"] - 10, middle)
    me.page.mouse.down()
    me.page.mouse.move(box["x"] + box["width"] / 2, middle, steps=3)
    me.page.mouse.up()
    assert viewer.evaluate("viewer => viewer.picker.choice.span[0]") == pytest.approx(6, abs=0.5)


def test_taking_a_mark_on_a_clip_brings_its_buttons_into_sight(visit, url, clip):
    me = visit(url, height=450)
    me.attach(clip)
    viewer = me.tiles.locator("vlm-viewer")
    viewer.locator(".stage").evaluate("stage => stage.scrollIntoView({ block: 'end' })")
    mark = {"kind": "box", "points": [[20, 20], [60, 60]], "span": [1, 2]}
    viewer.evaluate("(viewer, mark) => viewer.picker.take(mark)", mark)
    expect(viewer.get_by_role("button", name="Ask about this")).to_be_in_viewport()
