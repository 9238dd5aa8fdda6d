"""Take the manual's screenshots, with real weights. Usage: python -m scripts.make_screenshots"""

import io
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.conftest import find_chromium
from tests.serving import SLOW_MS, serving
from tests.support import EXAMPLES, ROOT
from tests.ui.browser.visitor import Visitor


def take(me: Visitor, name: str) -> None:
    expect(me.page.locator("vlm-viewer[aria-busy=true]:visible")).to_have_count(0, timeout=SLOW_MS)
    me.page.wait_for_timeout(3000)
    me.page.screenshot(path=ROOT / "assets" / name)


def record(me: Visitor) -> None:
    """A wrong answer, why it is wrong, and its cure, with the waits left out."""
    frames = []

    def frame(seconds: float) -> None:
        expect(me.page.locator("vlm-viewer[aria-busy=true]:visible")).to_have_count(0, timeout=SLOW_MS)
        me.page.wait_for_timeout(1500)
        frames.append((Image.open(io.BytesIO(me.page.screenshot())).convert("RGB"), round(1000 * seconds)))

    me.budget(64)
    me.attach(EXAMPLES / "ticket.png")
    me.box.fill("What is the ticket number?")
    frame(2.5)
    me.ask("What is the ticket number?")
    frame(3)
    me.page.get_by_role("button", name="Look closer", exact=True).last.hover()
    frame(1)
    me.press("Look closer")
    expect(me.part("closer")).to_contain_text("kept", timeout=SLOW_MS)
    me.wait()
    frame(5)
    (first, *rest), durations = zip(*frames, strict=True)
    first.save(ROOT / "assets" / "closer.gif", save_all=True, append_images=rest, duration=durations, loop=0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder) / "log") as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        me = Visitor(browser.new_page(viewport={"width": 1280, "height": 800}), url)
        take(me, "screenshot.png")
        record(me)
        take(me, "closer.png")
        me.press("New")
        me.attach(EXAMPLES / "invoice.png")
        me.open_tab("Tiles")
        take(me, "tiles.png")
