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
        me.attach(EXAMPLES / "invoice.png")
        me.ask("What is the total due?")
        me.ask("What is the invoice number?")
        take(me, "screenshot.png")
        me.open_tab("Tiles")
        take(me, "tiles.png")
