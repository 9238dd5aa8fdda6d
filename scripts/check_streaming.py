"""Measure what streaming costs the page, early and late in a conversation, and how its bytes grow with the answer.

Usage: python -m scripts.check_streaming

A stand-in model server writes at a fixed pace, so that no model takes part.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from playwright.sync_api import expect, sync_playwright

from tests import tiny
from tests.conftest import find_chromium
from tests.fake_server import FakeServer
from tests.serving import SLOW_MS, serving
from tests.support import write_settings
from tests.ui.browser.visitor import Visitor

TOKENS_PER_S = 100
TIMED_ANSWER_TOKENS = 1000
EARLIER_ANSWER_TOKENS = 100
TOKENS_PER_PARAGRAPH = 50
LATE_TURN = 100
RUNS = 3


class Cost(NamedTuple):
    """What streaming one answer took. The times are CPU time for each token."""

    server_ms: float
    browser_ms: float
    streamed_bytes: float


def generate_deltas(token_count: int, pause_s: float) -> Iterator[dict[str, str]]:
    """Yield an answer for the stand-in server to send, a word at a time. Each paragraph ends with a bold word."""
    for index in range(token_count):
        time.sleep(pause_s)
        ends_paragraph = (index + 1) % TOKENS_PER_PARAGRAPH == 0
        yield {"content": "**end**.\n\n" if ends_paragraph else f"w{index} "}


def sum_cpu_s(processes: list[psutil.Process]) -> float:
    total_s = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total_s += times.user + times.system
    return total_s


def measure_retry(visitor: Visitor, model_server: FakeServer, app_process: psutil.Process, token_count: int) -> Cost:
    """Have the last question answered again, at this length, and return what that took."""
    children = psutil.Process().children(recursive=True)
    browser_processes = [process for process in children if "chrom" in process.name()]
    model_server.script = generate_deltas(token_count, pause_s=1 / TOKENS_PER_S)
    visitor.page.evaluate("updates.length = 0")  # `Visitor.record_updates` fills this array.
    server_before_s = sum_cpu_s([app_process])
    browser_before_s = sum_cpu_s(browser_processes)

    visitor.press("Retry")
    time.sleep(token_count / TOKENS_PER_S)  # Polling the page instead would count as the browser's time.
    expect(visitor.page.locator("#transcript .busy")).to_have_count(0, timeout=SLOW_MS)

    server_s = sum_cpu_s([app_process]) - server_before_s
    browser_s = sum_cpu_s(browser_processes) - browser_before_s
    return Cost(
        server_ms=1000 * server_s / token_count,
        browser_ms=1000 * browser_s / token_count,
        streamed_bytes=visitor.page.evaluate("new Blob(updates).size"),
    )


def measure_turn(visitor: Visitor, model_server: FakeServer, app_process: psutil.Process, turn: int) -> Cost:
    """Extend the conversation to this many turns. Print and return the median cost of its last answer."""
    while visitor.exchanges.count() < turn:
        model_server.script = generate_deltas(EARLIER_ANSWER_TOKENS, pause_s=0)
        visitor.ask("Go on")
    runs = [measure_retry(visitor, model_server, app_process, TIMED_ANSWER_TOKENS) for _ in range(RUNS)]
    cost = Cost(
        server_ms=median(run.server_ms for run in runs),
        browser_ms=median(run.browser_ms for run in runs),
        streamed_bytes=median(run.streamed_bytes for run in runs),
    )
    print(f"turn {turn}: a token costs the server {cost.server_ms:.2f} ms and the browser {cost.browser_ms:.2f} ms")
    return cost


def measure_streaming(folder: Path) -> None:
    """Print all the figures. The folder takes the temporary files."""
    model_server = FakeServer()
    checkpoint = tiny.build("qwen3_vl", folder / "tiny")
    settings = write_settings(folder / "settings.toml", model_server.entry(checkpoint))
    # One thread leaves a core to spare, as beside a GPU, so that the page redraws as often as it ever does.
    with serving(folder / "log", "--settings", settings, OMP_NUM_THREADS="1") as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        visitor = Visitor(browser.new_page(), url)
        visitor.page.unroute_all()  # The tests' guard would send every request through this process.
        visitor.record_updates()
        app_process = psutil.Process(url.process.pid)

        early = measure_turn(visitor, model_server, app_process, turn=1)
        late = measure_turn(visitor, model_server, app_process, turn=LATE_TURN)
        server_ratio = late.server_ms / early.server_ms
        browser_ratio = late.browser_ms / early.browser_ms
        print(f"turn {LATE_TURN} over turn 1: server {server_ratio:.2f}, browser {browser_ratio:.2f}")

        for token_count in (1000, 2000, 4000):
            cost = measure_retry(visitor, model_server, app_process, token_count)
            print(f"{token_count} tokens send {cost.streamed_bytes / 1e3:.0f} kB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        measure_streaming(Path(folder))


if __name__ == "__main__":
    main()
