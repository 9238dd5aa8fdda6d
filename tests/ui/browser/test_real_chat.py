"""A newcomer's first minutes, on real weights."""

import re

import pytest
from playwright.sync_api import expect

from tests.serving import SLOW_MS, serving
from tests.support import CAT, EXAMPLES, SMOLVLM2
from vlmdemo.engine.local.linear import half

pytestmark = [pytest.mark.browser, pytest.mark.weights]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("app") / "log") as address:
        yield address


def test_a_photo_a_follow_up_and_a_stop(visit, url):
    me = visit(url)
    expect(me.page.locator("#selector .name")).to_have_text("SmolVLM-256M-Instruct")
    expect(me.page.locator("#selector .memory")).to_contain_text("No model is loaded yet")
    me.attach(CAT)
    expect(me.tiles.locator("vlm-viewer[aria-busy=false]")).to_be_visible()
    expect(me.tiles).to_contain_text("Below full detail: 320 of 832 visual tokens")
    me.budget(64)
    expect(me.tiles.locator(".cost")).to_have_text("64 visual tokens")

    assert "cat" in me.ask("What animal is this?").lower()
    facts = r"SmolVLM-256M-Instruct.*float32.*64 visual of \d+ prompt tokens.*first token [\d.]+ s.*tokens/s.*finished"
    expect(me.part("facts")).to_have_text(re.compile(facts))
    size = "757 MB" if half.is_available() else "1.0 GB"
    expect(me.page.locator("#selector .memory")).to_contain_text(f"SmolVLM-256M-Instruct float32, {size}")
    assert re.search("green|yellow|brown|hazel", me.ask("What colour are its eyes?").lower())

    me.send("Write a very long story about it, with many chapters.")
    expect(me.part("answer")).to_have_text(re.compile(r"(\S+\s+){3}"), timeout=SLOW_MS)
    seen = me.part("answer").inner_text()
    me.stop()
    assert me.wait().startswith(seen)
    expect(me.part("facts")).to_contain_text("stopped by you")


def test_a_photo_inside_a_resizing_frame(visit, url):
    me = visit(url, framed=True)
    me.budget(64)
    me.attach(CAT)
    assert "cat" in me.ask("What animal is this?").lower()
    expect(me.box).to_be_in_viewport()


def test_a_clip_with_smolvlm2(visit, url):
    me = visit(url)
    me.choose(SMOLVLM2)
    me.budget(192)
    me.setting("Answer length", 40)
    me.attach(EXAMPLES / "ball.mp4")
    expect(me.tiles.locator(".player time")).to_have_count(3)
    expect(me.tiles.locator(".player time").first).to_have_text("0.00 s")
    assert "red" in me.ask("What colour is the ball?").lower()
    expect(me.part("facts")).to_contain_text("192 visual")
    expect(me.part("notes")).to_be_empty()


def test_an_answer_in_4bit(visit, url):
    me = visit(url)
    me.budget(64)
    me.setting("Answer length", 12)
    me.page.get_by_label("4-bit").check()
    me.attach(CAT)
    assert "cat" in me.ask("What animal is this?").lower()
    expect(me.part("facts")).to_contain_text("4-bit")
