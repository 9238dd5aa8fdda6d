"""A person using the page."""

import os
from pathlib import Path

from playwright.sync_api import expect

from tests.serving import SLOW_MS

# A transcript is drawn a frame or two before the page takes its item's address, draft and step for Back.
HAS_ADDRESS = """(selector) => {
  const { dataset, classList } = document.querySelector(`${selector} .chat`);
  const address = Object.values(Place.addresses).find(({ id }) => id === dataset.item);
  return address?.is_blank === classList.contains("empty");
}"""

# Gradio's stream cannot tell when all events are answered: it stays open if a reply overtakes the receipt of its event.
COUNT_EVENTS = """{
  const [send, parse] = [fetch, JSON.parse];
  window.eventCounts = { sent: 0, answered: 0 };
  window.fetch = (address, options) => {
    if (String(address).includes("/queue/join")) eventCounts.sent++;
    return send(address, options);
  };
  JSON.parse = (...given) => {
    const message = parse(...given);
    if (message?.msg === "process_completed") eventCounts.answered++;
    return message;
  };
}"""

WAIT_THREE_FRAMES = """async () => {
  for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
}"""


class Visitor:
    def __init__(self, page, url, framed=False, login=None):
        """`window` is the browser's page, and `page` the app's, which may be a frame in it."""
        self.window, self.page, self.errors, self.elsewhere = page, page, [], []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.add_init_script(COUNT_EVENTS)
        page.route(lambda address: not address.startswith(url.partition("/?")[0]), self._block)
        if framed:
            if real := os.environ.get("IFRAME_RESIZER"):  # the path of iframeResizer.js, in place of our few lines
                page.add_init_script(f"if (window === top) {{ {Path(real).read_text()} }}")
            page.route(f"{url}/host", lambda route: route.fulfill(path=Path(__file__).with_name("resizing_host.html")))
        page.goto(f"{url}/host" if framed else url)
        self.page = page = page.frames[-1] if framed else page
        self.box, self.tiles = page.locator("#message textarea"), page.locator("#tiles")
        self.exchanges = page.locator("#transcript .exchanges > li")
        self.entries, self.warnings = page.locator("#history .entries > li"), page.locator(".toast-body")
        self.notice = page.locator("#notice")
        self.log_in(*login) if login else self.loaded()

    def loaded(self):
        expect(self.page.locator("#transcript .chat:not(.loading)")).to_be_attached(timeout=SLOW_MS)
        self.wait_for_address()

    def wait_for_address(self, transcript="#transcript"):
        self.page.wait_for_function(HAS_ADDRESS, arg=transcript, timeout=SLOW_MS)

    def wait_for_replies(self, pause_ms):
        """Wait out a pause after which the page sends its events, and then until the server has answered them all."""
        self.window.wait_for_timeout(pause_ms)
        self.page.wait_for_function("eventCounts.sent === eventCounts.answered", polling=100, timeout=SLOW_MS)

    def start_new_chat(self):
        self.press("New")
        expect(self.exchanges).to_have_count(0)
        self.wait_for_address()

    def reload(self):
        self.page.reload()
        self.loaded()

    def log_in(self, name, password):
        self.page.get_by_label("username").fill(name)
        self.page.get_by_label("password").fill(password)
        self.press("Login")
        self.loaded()

    def downloaded(self, locator, folder):
        with self.page.expect_download() as download:
            locator.click()
        download.value.save_as(path := folder / download.value.suggested_filename)
        return path

    def export(self, folder, kind="File that reopens here"):
        self.page.locator("[data-export]:visible").click()
        return self.downloaded(self.page.get_by_role("dialog", name="Export").get_by_role("button", name=kind), folder)

    def open_saved(self, path):
        """Only an empty conversation offers this. Otherwise the file is given as one that is dropped would be."""
        button = self.page.locator("[data-open]:visible")
        if not button.count():
            self.page.locator("#opener input[type=file]").set_input_files(path)
            return
        with self.page.expect_file_chooser() as chooser:
            button.first.click()
        chooser.value.set_files(path)

    def record_updates(self):
        """From now on, what the server streams to the page is kept in its `updates`."""
        self.page.evaluate("""() => {
          const parse = JSON.parse;
          window.updates = [];
          const streamed = /"process_(generating|completed)"/;
          JSON.parse = (text, ...rest) => (streamed.test(text) && updates.push(text), parse(text, ...rest));
        }""")

    def search(self, words):
        if not self.page.locator("#history dialog").is_visible():
            self.press("History")
        self.page.get_by_label("Search the history").fill(words)
        return self.entries

    def _block(self, route):
        self.elsewhere.append(route.request.url)
        route.abort()

    def attach(self, *paths):
        with self.window.expect_file_chooser() as chooser:
            self.page.locator("#message").get_by_label("Upload a file").click()
        chooser.value.set_files(paths)
        expect(self.tiles).to_contain_text(paths[-1].name)

    def send(self, text):
        count = self.exchanges.count()
        self.box.fill(text)
        self.box.press("Enter")
        expect(self.exchanges).to_have_count(count + 1)
        self.wait_for_address()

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

    def show(self, view):
        """One of those that are folded away under the last answer."""
        more = self.page.get_by_role("button", name="More", exact=True).last
        if more.get_attribute("aria-expanded") == "false":
            more.click()
        self.press(view)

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
            self.press("Fast" if value == "auto" else "Full detail")
        else:
            self.press("Custom")
            self.page.get_by_role("textbox", name="Budget", exact=True).fill(str(value))

    def open_column(self, number):
        """Unfolds the options of a column in the tab in view, and returns its card."""
        card = self.page.locator(".editor > .card:visible").nth(number - 1)
        if card.locator(".options").get_attribute("open") is None:
            card.locator(".options > summary").press("Enter")
        expect(card.locator(".options")).to_have_attribute("open", "")
        return card

    def open_custom_budget(self, number):
        """Chooses Custom as a column's budget, and returns the box for its number."""
        card = self.open_column(number)
        card.get_by_label(f"Budget of column {number}").select_option("Custom")
        expect(box := card.get_by_label(f"Visual tokens of column {number}")).to_be_visible()
        return box

    def open_tab(self, name):
        self.page.get_by_role("tab", name=name).click()
        self._wait_until_usable(self.page.get_by_role("tabpanel"))

    def open_section(self, name):
        """Unfolds a section of the tab in view, such as its settings."""
        section = self.page.locator(".gr-accordion:visible").filter(has=self.page.get_by_role("button", name=name))
        section.get_by_role("button", name=name).click()
        self._wait_until_usable(section.get_by_test_id("accordion-content"))

    def _wait_until_usable(self, opened):
        """Gradio draws what is first opened, and resets its controls up to two frames later.

        That would erase what Playwright types at once, since `fill`, unlike a person, does not wait to see the control.
        """
        expect(opened.locator(".block:visible").first).to_be_visible()
        self.page.evaluate(WAIT_THREE_FRAMES)

    def wait_for_report(self):
        """Wait for a batch's report, and for the page to scroll to it, which would move it from under a click."""
        expect(self.page.locator("#batch-outcome iframe")).to_be_visible(timeout=SLOW_MS)
        self.page.evaluate(WAIT_THREE_FRAMES)

    def setting(self, label, value):
        control = self.page.get_by_label(label).and_(self.page.locator("input, textarea")).first
        if not control.is_visible():
            self.open_section("Answer settings")
        control.fill(str(value))
        control.blur()


class Comparing:
    def __init__(self, me):
        self.me, self.view = me, me.page.locator("#comparison")
        self.turns = self.view.locator(".exchanges > li")
        self.cells = self.turns.last.locator(".cells > .card")
        me.open_tab("Compare")
        expect(self.view.locator(".chat:not(.loading)")).to_be_visible()

    def ask(self, text, *files):
        count, box = self.turns.count(), self.me.page.locator("#compare-message")
        if files:
            box.locator("input[type=file]").set_input_files(files)
            expect(box.get_by_label("Remove file")).to_have_count(len(files))
        box.locator("textarea").fill(text)
        box.locator("textarea").press("Enter")
        expect(self.turns).to_have_count(count + 1)
        self.me.wait_for_address("#comparison")
        expect(self.view.locator(".busy")).to_have_count(0, timeout=SLOW_MS)
