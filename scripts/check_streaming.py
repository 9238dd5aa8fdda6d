"""What streaming costs the page, early and late in a conversation, and how its bytes grow with the answer.

A stand-in server writes at a fixed pace, so that no model takes part. Usage: python -m scripts.check_streaming
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from playwright.sync_api import expect, sync_playwright

from tests import tiny
from tests.conftest import find_chromium
from tests.fake_server import FakeServer
from tests.serving import SLOW_MS, serving
from tests.support import write_settings
from tests.ui.browser.visitor import Visitor

TOKENS_PER_S, TOKENS, EARLIER_TOKENS, RUNS = 100, 1000, 100, 3


def words(count: int, pause_s: float) -> Iterator[dict[str, str]]:
    for at in range(count):
        time.sleep(pause_s)
        yield {"content": f"w{at} " if at % 50 < 49 else "**end**.\n\n"}


def cpu_s(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def retried(me: Visitor, model: FakeServer, server: psutil.Process, tokens: int) -> tuple[float, float, int]:
    """The server's and the browser's CPU time for a token, in ms, and the bytes that were streamed."""
    browser = [each for each in psutil.Process().children(recursive=True) if "chrom" in each.name()]
    model.script = words(tokens, 1 / TOKENS_PER_S)
    me.page.evaluate("updates.length = 0")
    before = cpu_s([server]), cpu_s(browser)
    me.press("Retry")
    time.sleep(tokens / TOKENS_PER_S)  # not polled, which would count as the browser's time
    expect(me.page.locator("#transcript .busy")).to_have_count(0, timeout=SLOW_MS)
    spent = cpu_s([server]) - before[0], cpu_s(browser) - before[1]
    return 1000 * spent[0] / tokens, 1000 * spent[1] / tokens, me.page.evaluate("new Blob(updates).size")


def main(folder: Path) -> None:
    model = FakeServer()
    settings = write_settings(folder / "settings.toml", model.entry(tiny.build("qwen3_vl", folder / "tiny")))
    # With a core to spare, as beside a GPU, the page redraws as often as it ever does.
    with serving(folder / "log", "--settings", settings, OMP_NUM_THREADS="1") as url, sync_playwright() as playwright:
        me = Visitor(playwright.chromium.launch(executable_path=find_chromium()).new_page(), url)
        me.page.unroute_all()
        me.record_updates()
        server, costs = psutil.Process(url.process.pid), []
        for turn in (1, 100):
            while me.exchanges.count() < turn:
                model.script = words(EARLIER_TOKENS, 0)
                me.ask("Go on")
            runs = [retried(me, model, server, TOKENS) for _ in range(RUNS)]
            costs.append([median(run[at] for run in runs) for at in (0, 1)])
            print(f"turn {turn}: a token costs the server {costs[-1][0]:.2f} ms and the browser {costs[-1][1]:.2f} ms")
        print(f"turn 100 over turn 1: server {costs[1][0] / costs[0][0]:.2f}, browser {costs[1][1] / costs[0][1]:.2f}")
        for tokens in (1000, 2000, 4000):
            print(f"{tokens} tokens send {retried(me, model, server, tokens)[2] / 1e3:.0f} kB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
