"""A PDF is converted in the page, by a stand-in server."""

import pytest
from playwright.sync_api import expect

from tests.fake_server import WAIT, FakeServer
from tests.support import EXAMPLES
from tests.ui.browser.served import saying, serving_models
from tests.ui.text_pdf import write_text_pdf

pytestmark = pytest.mark.browser

TOP = "<doctag><text><loc_40><loc_20><loc_460><loc_50>The harbour handled 4720 ships</text>"
BOTTOM = "<text><loc_40><loc_460><loc_460><loc_490>during the winter</text></doctag>"
MARKUP = '<table><tr><td onclick="window.ran=1">Tonnage<img src="fetched.png" onerror="window.ran=1"></td></tr></table>'


@pytest.fixture(scope="module")
def model_server():
    server = FakeServer()
    yield server
    server.close()


@pytest.fixture(scope="module")
def app(model_server, tmp_path_factory):
    with serving_models(tmp_path_factory.mktemp("reading"), model_server) as url:
        yield url


def test_a_pdf_is_read_stopped_resumed_and_downloaded(app, model_server, visit, tmp_path):
    pages = [["The harbour handled 4120 ships", "during the winter"], ["Second page"], ["Tonnage"]]
    model_server.scripts = [
        [{"content": TOP}, {"content": BOTTOM}],
        [{"content": "<doctag><text><loc_1><loc_1><loc_99><loc_99>Seco"}, WAIT],
        saying("Second page"),
        saying(MARKUP + "\n\n<script>window.ran=1</script>\n\n![a](fetched.png)"),
    ]
    me, requested = visit(app), []
    me.page.on("request", lambda request: requested.append(request.url))
    me.attach(write_text_pdf(tmp_path / "port é.pdf", pages))
    me.press("To Markdown")
    me.box.press("Enter")
    expect(me.exchanges.last).to_contain_text("Page 2 of 3")
    expect(me.exchanges.nth(1).locator("[data-unfinished]")).to_have_text("Seco")

    first = me.exchanges.first
    expect(first.locator("mark")).to_have_text("4720")
    expect(me.part("check", 0)).to_contain_text("1 number lost (4120)")
    page_pane, text_pane = (first.locator(f".reading-{name}").bounding_box() for name in ("page", "text"))
    assert page_pane["width"] > 600
    assert page_pane["y"] == text_pane["y"]
    picture = first.locator(".reading-sheet > img").element_handle()
    picture.evaluate("image => image.decode().then(() => image.onload = () => (window.reloaded = true))")
    first.locator('.reading-text [data-block="1"]').hover()
    expect(first.locator('.reading-page [data-block="1"].lit')).to_be_in_viewport()
    me.box.hover()
    expect(first.locator(".lit")).to_have_count(0)
    first.locator('.reading-page [data-block="0"]').hover()
    expect(first.locator(".reading-text .lit")).to_contain_text("harbour")
    first.locator('.reading-text [data-block="0"]').press("ArrowDown")
    expect(first.locator(".reading-text .lit")).to_have_text("during the winter")

    me.stop()
    expect(me.exchanges.last).to_contain_text("1 of 3 pages converted")
    me.press("Resume")
    expect(me.exchanges.last).to_contain_text("3 of 3 pages converted")
    me.exchanges.last.get_by_text("Tonnage").first.click()
    path = me.downloaded(me.page.get_by_role("button", name="Download .md"), tmp_path)
    assert path.name == "port é.md"
    markdown = path.read_text(encoding="utf-8")
    assert markdown.index("4720 ships") < markdown.index("Second page") < markdown.index("Tonnage")
    assert picture.evaluate("image => image.isConnected && !window.reloaded && !window.ran")
    assert not [url for url in requested if "fetched" in url]


def test_a_clip_is_not_offered_the_task(app, visit):
    me = visit(app)
    task = me.page.locator("#tasks [value=markdown]")
    expect(task).to_be_hidden()
    me.box.fill("A thought")
    expect(task).to_be_visible()
    me.attach(EXAMPLES / "ball.mp4")
    expect(task).to_be_hidden()
    me.send("What moves?")
    expect(task).to_be_hidden()
    me.attach(EXAMPLES / "invoice.png")
    expect(task).to_be_visible()
