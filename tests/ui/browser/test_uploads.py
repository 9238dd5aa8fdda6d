"""Real files through the page's own upload, and visitors side by side."""

import io
import json
import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.serving import serving
from tests.support import CAT, COFFEE, DATA, assert_quadrants

pytestmark = pytest.mark.browser

INPUTS = DATA / "inputs"
EXPECTED = json.loads((INPUTS / "expected.json").read_text())


@pytest.fixture(scope="module")
def url(tmp_path_factory, tiny_model):
    folder, limits = tmp_path_factory.mktemp("app"), {"VLMDEMO_MAX_FILE_MB": "2", "VLMDEMO_MAX_ANSWER_TOKENS": "30000"}
    with serving(folder / "log", "--model", tiny_model("qwen3_vl"), HF_HUB_OFFLINE="1", **limits) as address:
        yield address


@pytest.fixture
def me(visit, url):
    visitor = visit(url)
    visitor.setting("Answer length", 4)
    return visitor


@pytest.mark.parametrize("name", ["iphone.heic", "transparent.png", "phone_rotated.mp4", "größe 写真 (1).png"])
def test_an_upload_is_shown_upright_under_its_own_name_and_answered(me, name):
    with me.page.expect_response(lambda response: "/pictures/" in response.url) as shown:
        me.attach(INPUTS / name)
    assert_quadrants(Image.open(io.BytesIO(shown.value.body())), EXPECTED[name]["quadrants"])
    expect(me.tiles).to_contain_text("{:,} × {:,}".format(*EXPECTED[name]["size"]))
    me.ask("Hi")
    expect(me.part("facts")).to_contain_text("visual")


def test_a_document_offers_a_page_range(me):
    pages = me.page.get_by_role("textbox", name="Pages")
    expect(pages).to_be_hidden()
    me.attach(INPUTS / "two_pages.pdf")
    expect(me.tiles).to_contain_text("page 1")
    pages.fill("9")
    expect(me.tiles).to_contain_text("has 2 pages")
    pages.fill("2")
    expect(me.tiles).to_contain_text("page 2")
    expect(me.tiles).not_to_contain_text("page 1")
    me.ask("Hi")
    expect(me.part("media").locator("img")).to_have_count(1)
    expect(pages).to_be_hidden()


def test_a_file_that_the_browser_cannot_draw_gets_a_thumbnail_and_its_name(me):
    me.attach(*(INPUTS / name for name in ("two_pages.pdf", "iphone.heic")))
    for name in ("two_pages.pdf", "iphone.heic"):
        attached = me.page.locator(f'#message [data-name="{name}"][data-drawn]')
        address = attached.evaluate("item => item.style.getPropertyValue('--picture').slice(5, -2)")
        assert_quadrants(Image.open(io.BytesIO(me.page.request.get(address).body())))
        assert attached.evaluate("item => getComputedStyle(item, '::after').content") == f'"{name}"'


def test_markup_in_a_file_name_shows_as_typed(me, tmp_path):
    me.attach(path := shutil.copy(CAT, tmp_path / "<img src=x onerror=alert(1)>&amp;.png"))
    me.ask("Hi")
    me.open_tab("Tiles")
    expect(me.page.get_by_role("tabpanel").filter(visible=True).get_by_text(path.name).first).to_be_attached()
    expect(me.page.locator('img[src="x"]')).to_have_count(0)


def test_a_file_over_the_limit_is_refused_and_the_draft_stays(me, tmp_path):
    (path := tmp_path / "big.png").write_bytes(bytes(2_100_000))
    me.box.fill("Kept")
    me.attach(path, CAT)
    expect(me.page.locator(".toast-body")).to_contain_text(re.compile("big.png is .* raise VLMDEMO_MAX_FILE_MB"))
    expect(me.box).to_have_value("Kept")
    me.box.press("Enter")
    expect(me.part("media").locator("img")).to_have_count(1)


def test_a_long_pasted_prompt_stays_a_prompt(me):
    me.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    me.page.evaluate("text => navigator.clipboard.writeText(text)", text := "word " * 1000 + "end")
    me.box.press("ControlOrMeta+v")
    expect(me.box).to_have_value(text)
    me.box.press("Enter")
    expect(me.exchanges).to_contain_text(text)


def test_a_waiting_visitor_sees_their_place_their_own_tiles_and_nothing_of_the_other(visit, one_at_a_time):
    me = visit(url := one_at_a_time)
    me.setting("Answer length", 30_000)
    me.attach(CAT)
    me.send("My secret")
    expect(me.part("answer")).not_to_be_empty()
    other = visit(url)
    other.setting("Answer length", 4)
    other.attach(COFFEE)
    other.send("Hi")
    expect(other.exchanges).to_contain_text("Waiting for 1 earlier request")
    other.open_tab("Tiles")
    expect(other.page.get_by_role("tabpanel").filter(visible=True)).to_contain_text(COFFEE.name)
    assert "My secret" not in other.page.content()
    assert f'"{CAT.name}"' not in other.tiles.inner_html()
    me.stop()
    other.open_tab("Chat")
    other.wait()
    expect(other.part("facts")).to_contain_text("visual")
