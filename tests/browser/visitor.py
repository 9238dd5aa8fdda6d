"""A person using the page."""

import os
from pathlib import Path

from playwright.sync_api import expect

from tests.serving import SLOW_MS


class Visitor:
    def __init__(self, page, url, framed=False):
        """`window` is the browser's page, and `page` the app's, which may be a frame in it."""
        self.window, self.page, self.errors, self.elsewhere = page, page, [], []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.route(lambda address: not address.startswith(url), self._block)
        if framed:
            if real := os.environ.get("IFRAME_RESIZER"):  # the path of iframeResizer.js, in place of our few lines
                page.add_init_script(f"if (window === top) {{ {Path(real).read_text()} }}")
            page.route(f"{url}/host", lambda route: route.fulfill(path=Path(__file__).with_name("resizing_host.html")))
        page.goto(f"{url}/host" if framed else url)
        self.page = page = page.frames[-1] if framed else page
        self.box, self.tiles = page.locator("#message textarea"), page.locator("#tiles")
        self.exchanges = page.locator("#transcript .exchanges > li")
        expect(page.locator("#transcript .examples button").first).to_be_visible(timeout=SLOW_MS)

    def _block(self, route):
        self.elsewhere.append(route.request.url)
        route.abort()

    def attach(self, *paths):
        with self.window.expect_file_chooser() as chooser:
            self.page.get_by_label("Upload a file").click()
        chooser.value.set_files(paths)
        expect(self.tiles).to_contain_text(paths[-1].name)

    def send(self, text):
        count = self.exchanges.count()
        self.box.fill(text)
        self.box.press("Enter")
        expect(self.exchanges).to_have_count(count + 1)

    def ask(self, text):
        self.send(text)
        return self.wait()

    def wait(self):
        expect(self.page.locator("#transcript .chat.busy")).to_have_count(0, timeout=SLOW_MS)
        return self.part("answer").inner_text()

    def part(self, name, at=-1):
        return self.exchanges.nth(at).locator(f"[data-html={name}], [data-text={name}]")

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def stop(self):
        self.page.locator("#message .stop-button").click()

    def choose(self, model):
        self.page.locator("#selector .current").click()
        row = self.page.locator(f'#selector tr[data-model="{model}"]')
        if row.count():
            row.click()
        else:
            self.page.get_by_label("Another model").fill(str(model))
            self.press("Use it")
        expect(self.page.locator("#selector dialog")).to_be_hidden()

    def budget(self, value):
        if value in ("auto", "released"):
            self.press(value)
        else:
            self.page.get_by_role("textbox", name="Budget", exact=True).fill(str(value))

    def open_tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def setting(self, label, value):
        control = self.page.get_by_label(label).first
        if not control.is_visible():
            self.page.get_by_text("Answer settings").click()
        control.fill(str(value))
        control.blur()
