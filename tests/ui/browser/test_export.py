"""The Export dialog, the files that it gives, and what a stranger is told who gets the page's address instead."""

from functools import partial

import pytest
from playwright.sync_api import expect

from tests.serving import eventually
from tests.support import CAT

pytestmark = pytest.mark.browser

HAS_PICTURE = """() => {
  const canvas = document.querySelector("vlm-viewer .stage canvas");
  const middle = canvas?.width && canvas.getContext("2d").getImageData(canvas.width / 2, canvas.height / 2, 1, 1);
  return middle && middle.data[3] === 255;
}"""


def test_a_chat_travels_as_a_file_and_not_as_an_address(visit, url, script, browser, tmp_path):
    script.write_text('There: [{"bbox_2d": [100, 100, 800, 800], "label": "cat"}]')
    me = visit(url)
    me.attach(CAT)
    me.ask("Where is it?")

    button, dialog = me.page.locator("[data-export]:visible"), me.page.get_by_role("dialog", name="Export")
    button.press("Enter")
    title = dialog.get_by_label("Title")
    expect(title).to_have_value("Where is it? · chelsea.png")
    expect(title).to_be_focused()
    me.page.keyboard.type("My <cat>")
    me.page.keyboard.press("Tab")
    me.page.keyboard.type("For Monday")
    with me.page.expect_download() as download:
        title.press("Enter")
    download.value.save_as(path := tmp_path / download.value.suggested_filename)
    assert path.name == "My cat.html"
    expect(dialog).to_be_hidden()
    expect(button).to_be_focused()

    for has_scripts in (True, False):
        with browser.new_context(java_script_enabled=has_scripts, viewport={"width": 360, "height": 740}) as context:
            page, problems = context.new_page(), []
            page.on("pageerror", problems.append)
            page.on("request", lambda got, seen=problems: got.url.startswith("http") and seen.append(got.url))
            page.goto(path.as_uri())
            for text in ("My <cat>", "For Monday", "Where is it?", "There:"):
                expect(page.locator("main")).to_contain_text(text, use_inner_text=True)
            expect(page.get_by_alt_text("chelsea.png")).to_be_visible()
            if has_scripts:
                eventually(partial(page.evaluate, HAS_PICTURE))  # `wait_for_function` needs eval, which the file bars
                assert page.evaluate("document.documentElement.scrollWidth") <= 360
            assert problems == []

    stranger = visit(me.page.url, stranger=True)
    expect(stranger.notice).to_contain_text("ask them to press Export")
    expect(stranger.notice).to_be_in_viewport()
    for_none = visit(f"{url}/?open={'0' * 24}", stranger=True)
    expect(for_none.notice).to_have_text(stranger.notice.text_content())

    stranger.open_saved(me.export(tmp_path))
    expect(stranger.exchanges).to_have_count(1)
    expect(stranger.notice).to_be_hidden()
    expect(stranger.search("")).to_contain_text("My <cat>")
