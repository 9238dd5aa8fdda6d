"""What the page costs: tokens a second against the command line, and the tile view's delay after a 12 MP upload.

Usage: python -m scripts.check_page    It needs the test extra and Chromium, and ends with check_streaming.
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

from PIL import Image
from playwright.sync_api import sync_playwright

from scripts import check_streaming
from tests.conftest import find_chromium
from tests.serving import serving
from tests.support import CAT
from tests.ui.browser.visitor import Visitor

QUESTION, TOKENS, RUNS = "Describe this image in detail.", 200, 5
APPEARS = """(selector) => new Promise((done) => {
  const look = () => document.querySelector(selector) ? done() : setTimeout(look, 10);
  look();
})"""


def vlmdemo(*arguments: object) -> str:
    command = [sys.executable, "-m", "vlmdemo", *map(str, arguments), "--json"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def speeds(me: Visitor, four_bit: bool) -> tuple[float, float]:
    flags = ["--budget", 64, "--max-new-tokens", TOKENS, *(["--4bit"] if four_bit else [])]
    me.page.get_by_label("4-bit").first.set_checked(four_bit)
    me.budget(64)
    me.setting("Answer length", TOKENS)
    me.attach(CAT)
    me.ask(QUESTION)
    page, terminal = list[float](), list[float]()
    for _ in range(RUNS):  # in turn, since a machine's speed drifts
        terminal.append(json.loads(vlmdemo("ask", QUESTION, CAT, *flags))["tokens_per_s"])
        me.press("Retry")
        me.page.wait_for_timeout(1300 * TOKENS / terminal[-1])  # not polled, which would take from the model's cores
        me.wait()
        page += map(float, re.findall(r"([\d.]+) tokens/s", me.part("facts").text_content()))
    return median(page), median(terminal)


def tile_delays(me: Visitor, photo: Path) -> list[float]:
    """Until the tiles and their cost show, and until the pixels that the model gets have come too."""
    began, delays = time.perf_counter(), []
    me.page.locator("#message input[type=file]").set_input_files(photo)
    for selector in ("#tiles vlm-viewer[aria-busy]", "#tiles vlm-viewer[aria-busy=false]"):
        me.page.evaluate(APPEARS, selector)
        delays.append(time.perf_counter() - began)
    return delays


def main(folder: Path) -> None:
    photos = [folder / f"{run}.jpg" for run in range(RUNS)]
    for run, photo in enumerate(photos):
        Image.open(CAT).convert("RGB").resize((4032, 3024)).save(photo, quality=90 + run)
    print(f"inspect: {median(timeit.repeat(lambda: vlmdemo('inspect', photos[0]), number=1, repeat=RUNS)):.2f} s")
    with serving(folder / "log") as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())

        def visit() -> Visitor:
            for context in browser.contexts:
                context.close()
            me = Visitor(browser.new_page(), url)
            me.page.unroute_all()  # the tests' guard would send every request through this process
            me.page.wait_for_timeout(4000)
            return me

        for four_bit in (False, True):
            page, terminal = speeds(visit(), four_bit)
            print(f"4-bit {four_bit}: page {page:.1f}, command line {terminal:.1f} tokens/s ({page / terminal:.2f})")
        delays = zip(*(tile_delays(visit(), photo) for photo in photos), strict=True)
        for name, seconds in zip(("tile view", "as received"), delays, strict=True):
            print(f"{name}: {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")


if __name__ == "__main__":
    for check in (main, check_streaming.main):
        with tempfile.TemporaryDirectory() as temporary:
            check(Path(temporary))
