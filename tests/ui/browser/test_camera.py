"""The camera, with Chromium's fake video device and a stand-in for the model's server."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.conftest import find_chromium
from tests.fake_server import FakeServer
from tests.scripted_engine import QWEN
from tests.serving import as_owner, serving
from tests.support import write_settings
from tests.ui.browser.served import ENDLESS, attached, saying
from tests.ui.browser.visitor import Visitor

pytestmark = pytest.mark.browser

MUG = '<b>Look</b> ```json\n[{"bbox_2d": [100, 200, 500, 700], "label": "mug"}]\n```'
# The fake device cannot be refused, and a headless tab is never hidden, so the test stands in for those two.
WATCH_CAMERA = """
  const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  window.tracks = [];
  navigator.mediaDevices.getUserMedia = async (wish) => {
    if (window.refuses) throw new DOMException("Permission denied", "NotAllowedError");
    const stream = await getUserMedia(wish);
    tracks.push(...stream.getTracks());
    return stream;
  };
"""
HIDE_TAB = """() => {
  Object.defineProperty(document, "hidden", { value: true, configurable: true });
  document.dispatchEvent(new Event("visibilitychange"));
  delete document.hidden;
}"""
IS_RELEASED = "tracks.every((track) => track.readyState === 'ended')"


@pytest.fixture
def model_server():
    with closing(FakeServer()) as server:
        yield server


@pytest.fixture
def me(browser, model_server, tmp_path):
    free = model_server.entry(QWEN, name="free", api="openai")
    priced = model_server.entry(QWEN, name="priced", api="openai", price_in=1.0, price_out=2.0)
    settings = write_settings(tmp_path / "settings.toml", free, priced)
    flags = ["--use-fake-device-for-media-stream=device-count=2", "--use-fake-ui-for-media-stream"]
    with (
        serving(tmp_path / "log", "--settings", settings, HF_HUB_OFFLINE="1") as url,
        closing(browser.browser_type.launch(executable_path=find_chromium(), args=flags)) as with_camera,
    ):
        page = with_camera.new_page(viewport={"width": 1400, "height": 900})
        page.add_init_script(WATCH_CAMERA)
        yield (visitor := Visitor(page, as_owner(url)))
        assert visitor.errors + visitor.elsewhere == []


def test_a_photo_and_live_mode(me, model_server, tmp_path):
    page = me.page
    dialog = page.get_by_role("dialog", name="Camera")

    def press(name):
        page.get_by_role("button", name=name, exact=True).click()

    page.evaluate("window.refuses = true")
    press("Camera")
    expect(dialog).to_contain_text("not allowed to use the camera")
    press("Close")
    page.evaluate("window.refuses = false")

    # Live mode asks with the tab's task, and stops with all its work when the tab is hidden.
    model_server.script = saying(MUG)
    me.box.fill("mugs")
    press("Detect")
    press("Camera")
    press("Switch camera")
    press("Live")
    expect(dialog.locator(".legend")).to_contain_text("mug")
    expect(dialog.locator(".switches")).to_contain_text("Tokens")
    expect(dialog.locator(".said")).to_contain_text("<b>Look</b>")
    expect(dialog).to_contain_text("Delay")
    model_server.scripts = [saying("Another frame."), ENDLESS]
    expect(dialog.locator(".said")).to_have_text("Another frame.")
    while model_server.scripts:
        page.wait_for_timeout(50)
    page.evaluate(HIDE_TAB)
    assert page.evaluate(IS_RELEASED)
    assert model_server.hung_up.wait(30)
    expect(dialog).to_be_hidden()
    assert list(tmp_path.rglob("*.jpg")) == []

    # Keep puts the frame and its question into the draft.
    press("Camera")
    dialog.get_by_role("textbox").fill("red mugs")
    press("Live")
    press("Keep")
    expect(attached(me)).to_have_count(1)
    expect(me.box).to_have_value("red mugs")
    expect(me.tiles).to_contain_text("photo-")
    assert page.evaluate(IS_RELEASED)

    # A model with a price takes photos only, and so does Compare.
    me.choose("priced")
    press("Camera")
    expect(dialog.get_by_role("button", name="Take photo")).to_be_enabled()
    expect(dialog.get_by_role("button", name="Live")).to_be_hidden()
    page.keyboard.press("Escape")
    page.wait_for_function(IS_RELEASED)
    me.open_tab("Compare")
    press("Camera")
    expect(dialog.get_by_role("button", name="Take photo")).to_be_enabled()
    expect(dialog.get_by_role("button", name="Live")).to_be_hidden()
    press("Take photo")
    expect(page.locator("#compare-message .thumbnail-wrapper")).to_have_count(1)
    assert page.evaluate(IS_RELEASED)
