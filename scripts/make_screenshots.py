"""Take the manual's screenshots, with real weights.

Usage: python -m scripts.make_screenshots
"""

import io
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.conftest import find_chromium
from tests.serving import SLOW_MS, serving
from tests.support import EXAMPLES, ROOT
from tests.ui.browser.visitor import Visitor

FOLDER = ROOT / "assets"


def wait_for_viewers(visitor: Visitor) -> None:
    """Wait until every visible viewer has loaded its picture."""
    expect(visitor.page.locator("vlm-viewer[aria-busy=true]:visible")).to_have_count(0, timeout=SLOW_MS)


def take_screenshot(visitor: Visitor, file_name: str) -> None:
    wait_for_viewers(visitor)
    visitor.page.wait_for_timeout(3000)
    visitor.page.screenshot(path=FOLDER / file_name)


def record_closer_look(visitor: Visitor) -> None:
    """Make an animation of a wrong answer, why it is wrong, and how a closer look fixes it. It leaves out the waits."""
    frames = []
    durations_ms = []

    def add_frame(duration_ms: int) -> None:
        wait_for_viewers(visitor)
        visitor.page.wait_for_timeout(1500)
        screenshot = visitor.page.screenshot()
        frames.append(Image.open(io.BytesIO(screenshot)).convert("RGB"))
        durations_ms.append(duration_ms)

    question = "What is the ticket number?"
    visitor.budget(64)
    visitor.attach(EXAMPLES / "ticket.png")
    visitor.box.fill(question)
    add_frame(duration_ms=2500)

    visitor.ask(question)
    add_frame(duration_ms=3000)

    visitor.page.get_by_role("button", name="Look closer", exact=True).last.hover()
    add_frame(duration_ms=1000)

    visitor.press("Look closer")
    expect(visitor.part("closer")).to_contain_text("kept", timeout=SLOW_MS)
    visitor.wait()
    add_frame(duration_ms=5000)

    first_frame, *later_frames = frames
    first_frame.save(FOLDER / "closer.gif", save_all=True, append_images=later_frames, duration=durations_ms, loop=0)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder) / "log") as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        visitor = Visitor(browser.new_page(viewport={"width": 1280, "height": 800}), url)
        take_screenshot(visitor, "screenshot.png")

        record_closer_look(visitor)
        take_screenshot(visitor, "closer.png")

        visitor.press("New")
        visitor.attach(EXAMPLES / "invoice.png")
        visitor.open_tab("Tiles")
        take_screenshot(visitor, "tiles.png")


if __name__ == "__main__":
    main()
