"""Take the manual's screenshots and the picture of a link preview, with real weights.

Usage: python -m scripts.make_screenshots

It runs the three examples of the first screen, and prints each one's answer and how long it took.
"""

import io
import tempfile
import time
from pathlib import Path

from PIL import Image
from playwright.sync_api import Browser, Page, expect, sync_playwright

from tests.conftest import find_chromium
from tests.serving import SLOW_MS, serving
from tests.support import EXAMPLES, ROOT
from tests.ui.browser.visitor import Visitor

FOLDER = ROOT / "assets"
WINDOW_SIZE = (1280, 760)
PREVIEW_SIZE = (1200, 630)  # what chat programs and social sites expect


def capture(page: Page, size: tuple[int, int]) -> Image.Image:
    """Return a picture of the page in a window of this size, once its viewers have loaded."""
    page.set_viewport_size({"width": size[0], "height": size[1]})
    page.mouse.move(0, 0)
    expect(page.locator("vlm-viewer[aria-busy=true]:visible")).to_have_count(0, timeout=SLOW_MS)
    page.wait_for_timeout(3000)
    return Image.open(io.BytesIO(page.screenshot())).convert("RGB")


def take_screenshot(page: Page, file_name: str) -> None:
    capture(page, WINDOW_SIZE).save(FOLDER / file_name, optimize=True)


def run_example(visitor: Visitor, title: str) -> None:
    """Click an example in an empty chat, and wait for its answer."""
    start_time = time.monotonic()
    visitor.page.locator("#transcript .examples button", has_text=title).click()
    expect(visitor.exchanges).to_have_count(1, timeout=SLOW_MS)
    visitor.wait()
    print(f"{title}, {time.monotonic() - start_time:.0f} s:\n{visitor.exchanges.last.inner_text()}\n")


def export_chat(visitor: Visitor, folder: Path) -> Path:
    """Export the closer look as a web page, and return its file."""
    visitor.page.locator("[data-export]:visible").click()
    dialog = visitor.page.get_by_role("dialog", name="Export")
    dialog.get_by_label("Title").fill("Can the small model read our tickets?")
    dialog.get_by_label("Note").fill("Not at first sight. With a closer look it gets the number right.")
    return visitor.downloaded(dialog.get_by_role("button", name="Web page"), folder)


def photograph_file(browser: Browser, path: Path, file_name: str) -> None:
    page = browser.new_page()
    page.goto(path.as_uri())
    take_screenshot(page, file_name)
    page.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder) / "log") as url, sync_playwright() as playwright:
        expect.set_options(timeout=SLOW_MS)
        browser = playwright.chromium.launch(executable_path=find_chromium())
        page = browser.new_page()
        visitor = Visitor(page, url)
        take_screenshot(page, "screenshot.png")

        run_example(visitor, "Look closer")
        capture(page, PREVIEW_SIZE).save(FOLDER / "preview.jpg", quality=88)
        take_screenshot(page, "closer.png")
        photograph_file(browser, export_chat(visitor, Path(folder)), "export.png")

        for title, file_name in (("Find the moment", "moment.png"), ("Page to Markdown", "markdown.png")):
            visitor.start_new_chat()
            run_example(visitor, title)
            take_screenshot(page, file_name)

        visitor.start_new_chat()
        expect(page.locator("#selector .name")).to_contain_text("SmolVLM")
        visitor.attach(EXAMPLES / "invoice.png")
        visitor.open_tab("Tiles")
        take_screenshot(page, "tiles.png")

        photograph_file(browser, FOLDER / "sample-report.html", "sample-report.png")


if __name__ == "__main__":
    main()
