"""Take the manual's screenshots, with real weights. Usage: python -m scripts.make_screenshots"""

import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.browser.visitor import Visitor
from tests.conftest import find_chromium
from tests.serving import SLOW_MS, serving
from tests.support import EXAMPLES, ROOT


def take(me: Visitor, name: str) -> None:
    expect(me.page.locator("vlm-viewer[aria-busy=true]:visible")).to_have_count(0, timeout=SLOW_MS)
    me.page.wait_for_timeout(3000)
    me.page.screenshot(path=ROOT / "assets" / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder) / "log") as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        me = Visitor(browser.new_page(viewport={"width": 1280, "height": 800}), url)
        take(me, "screenshot.png")
        me.page.get_by_role("button", name="What is the ticket number?").click()
        expect(me.part("closer")).to_contain_text("kept", timeout=SLOW_MS)
        take(me, "closer.png")
        me.press("New")
        me.attach(EXAMPLES / "invoice.png")
        me.open_tab("Tiles")
        take(me, "tiles.png")
