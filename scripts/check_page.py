"""Measure the page's tokens a second against the command line's, and the tile view's delay after a 12 MP upload.

Usage: python -m scripts.check_page

It needs the test extra and Chromium, and ends by running check_streaming.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from statistics import median
from typing import NamedTuple

from PIL import Image
from playwright.sync_api import Browser, sync_playwright

from scripts import check_streaming
from tests.conftest import find_chromium
from tests.serving import serving
from tests.support import CAT
from tests.ui.browser.visitor import Visitor

QUESTION = "Describe this image in detail."
ANSWER_TOKENS = 200
BUDGET = 64
RUNS = 5
WAIT_MARGIN = 1.3  # The page is left alone for this many times as long as the command line's answer took.
WAIT_FOR_SELECTOR_JS = """(selector) => new Promise((done) => {
  const look = () => document.querySelector(selector) ? done() : setTimeout(look, 10);
  look();
})"""


class TileDelays(NamedTuple):
    """The seconds from choosing a photo until each stage of the tile view."""

    tiles_s: float  # The tiles and their cost show.
    pixels_s: float  # The pixels that the model gets have come too.


def run_vlmdemo(*arguments: object) -> str:
    """Run a command with --json, and return what it printed."""
    command = [sys.executable, "-m", "vlmdemo", *map(str, arguments), "--json"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def write_photos(folder: Path) -> list[Path]:
    """Write a 12 MP photo for each run. Each has its own JPEG quality, and so its own content."""
    photos = []
    for run in range(RUNS):
        photo = folder / f"{run}.jpg"
        Image.open(CAT).convert("RGB").resize((4032, 3024)).save(photo, quality=90 + run)
        photos.append(photo)
    return photos


def open_fresh_page(browser: Browser, url: str) -> Visitor:
    """Close any earlier page, open the app as a new visitor, and let it settle."""
    for context in browser.contexts:
        context.close()
    visitor = Visitor(browser.new_page(), url)
    visitor.page.unroute_all()  # The tests' guard would send every request through this process.
    visitor.page.wait_for_timeout(4000)
    return visitor


def print_speeds(visitor: Visitor, four_bit: bool) -> None:
    """Print the median tokens a second of the same answer in the page and on the command line."""
    flags = ["--budget", BUDGET, "--max-new-tokens", ANSWER_TOKENS]
    if four_bit:
        flags.append("--4bit")
    visitor.budget(BUDGET)
    visitor.setting("Answer length", ANSWER_TOKENS)
    visitor.page.get_by_label("4-bit").first.set_checked(four_bit)
    visitor.attach(CAT)
    visitor.ask(QUESTION)

    page_speeds: list[float] = []
    command_speeds: list[float] = []
    for _ in range(RUNS):  # The two take turns, since a machine's speed drifts.
        command_speed = json.loads(run_vlmdemo("ask", QUESTION, CAT, *flags))["tokens_per_s"]
        command_speeds.append(command_speed)
        visitor.press("Retry")
        expected_ms = 1000 * ANSWER_TOKENS / command_speed
        visitor.page.wait_for_timeout(WAIT_MARGIN * expected_ms)  # Polling instead would take from the model's cores.
        visitor.wait()
        facts = visitor.part("facts").text_content()
        page_speeds.extend(float(speed) for speed in re.findall(r"([\d.]+) tokens/s", facts))

    page_median = median(page_speeds)
    command_median = median(command_speeds)
    ratio = page_median / command_median
    print(f"4-bit {four_bit}: page {page_median:.1f}, command line {command_median:.1f} tokens/s ({ratio:.2f})")


def measure_tile_delays(visitor: Visitor, photo: Path) -> TileDelays:
    start = time.perf_counter()
    visitor.page.locator("#message input[type=file]").set_input_files(photo)
    visitor.page.evaluate(WAIT_FOR_SELECTOR_JS, "#tiles vlm-viewer[aria-busy]")
    tiles_s = time.perf_counter() - start
    visitor.page.evaluate(WAIT_FOR_SELECTOR_JS, "#tiles vlm-viewer[aria-busy=false]")
    pixels_s = time.perf_counter() - start
    return TileDelays(tiles_s, pixels_s)


def print_delays(title: str, delays_s: list[float]) -> None:
    print(f"{title}: {median(delays_s):.2f} s ({min(delays_s):.2f} to {max(delays_s):.2f})")


def measure_page(folder: Path) -> None:
    """Print all the figures. The folder takes the temporary files."""
    photos = write_photos(folder)
    inspect_times_s = timeit.repeat(lambda: run_vlmdemo("inspect", photos[0]), number=1, repeat=RUNS)
    print(f"inspect: {median(inspect_times_s):.2f} s")
    with serving(folder / "log") as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        for four_bit in (False, True):
            print_speeds(open_fresh_page(browser, url), four_bit)
        runs = [measure_tile_delays(open_fresh_page(browser, url), photo) for photo in photos]
        print_delays("tile view", [run.tiles_s for run in runs])
        print_delays("as received", [run.pixels_s for run in runs])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        measure_page(Path(folder))
    check_streaming.main()


if __name__ == "__main__":
    main()
