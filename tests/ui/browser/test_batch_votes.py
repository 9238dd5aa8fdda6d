"""The view "Which is better?" is blind, and a vote in it is stored once, or is shown as not stored."""

import json
import re
import sys

import pytest
from playwright.sync_api import expect

from tests.serving import SLOW_MS, listening
from tests.support import CAT, noise, write_settings
from tests.ui.browser.test_verdict import start
from vlmdemo.cli import main

pytestmark = pytest.mark.browser

DOUBLE_TAP_MS = 400


@pytest.fixture
def folder(fake_server, fake_hub, tmp_path):
    """A batch of 20 pictures, in which one column says "good" and the other "poor"."""
    (tmp_path / "in").mkdir()
    for seed in range(20):
        noise((64, 48), seed).save(tmp_path / "in" / f"{seed}.png")
    entries = [fake_server.entry(f"maker/{name}", name=name, concurrency=1) for name in ("gemma3", "pixtral")]
    settings = write_settings(tmp_path / "listed.toml", *entries)
    command = ["batch", str(tmp_path / "in"), f"--out={tmp_path / 'out'}", f"--settings={settings}", "--device=cpu"]
    fake_server.script = [{"content": "I am **Gemma 3** by Google. <img src=x> good"}]
    assert main([*command, "--column=gemma3"]) == 0
    fake_server.script = [{"content": "Mistral AI made me. poor"}]
    assert main([*command, "--column=gemma3", "--column=pixtral"]) == 0
    return tmp_path / "out"


def test_blind_votes_on_a_phone_reach_a_ranking(browser, folder, tmp_path):
    # A report from before there was voting has the same data, and other scripts.
    file = folder / "report.html"
    file.write_text(file.read_text(encoding="utf-8").rpartition("<style>")[0] + "<script></script>", encoding="utf-8")
    log = tmp_path / "log"
    with (
        listening(log, [sys.executable, "-m", "vlmdemo", "open", folder]),
        browser.new_context(viewport={"width": 375, "height": 667}) as context,
    ):
        page = context.new_page()
        page.goto(re.search(r"http://\S+", log.read_text())[0])
        report = page.frame_locator("iframe")
        report.get_by_role("button", name="Set a reference").click()
        expect(page.locator("aside:visible")).to_contain_text("--reference")
        page.get_by_role("button", name="Close").click()

        report.get_by_role("button", name="Vote", exact=True).click()
        view = report.locator("#voting")
        answers = view.locator(".reply")
        expect(answers).to_have_count(2)
        assert set(answers.all_inner_texts()) == {"I am [name] by [name]. <img src=x> good", "[name] made me. poor"}
        assert not re.search("gemma|google|pixtral|mistral", view.inner_html(), re.IGNORECASE)
        assert report.locator("body").inner_text() == view.inner_text()
        for part in (view.locator("canvas"), *answers.all(), *view.get_by_role("button").all()):
            expect(part).to_be_in_viewport(ratio=1)

        view.get_by_role("button", name="Tie").dblclick(delay=DOUBLE_TAP_MS)  # a slow one
        expect(view.locator(".progress")).to_have_text("1 vote saved")
        page.wait_for_timeout(DOUBLE_TAP_MS)
        view.get_by_role("button", name="Undo").click()
        expect(view.locator(".progress")).to_have_text("0 votes saved")

        page.wait_for_timeout(DOUBLE_TAP_MS)
        first_picture = view.locator("canvas").screenshot()
        context.set_offline(True)
        page.keyboard.down("t")
        page.wait_for_timeout(DOUBLE_TAP_MS)
        page.keyboard.down("t")  # The key is held, and repeats.
        page.keyboard.up("t")
        expect(answers).to_have_count(2)  # The next pair needs no server.
        expect(view.locator(".problem")).to_contain_text("Not saved: 1 vote. There is no connection.")
        context.set_offline(False)
        expect(view.locator(".progress")).to_have_text("1 vote saved")
        assert view.locator("canvas").screenshot() != first_picture

        count = 1
        while not view.locator(".enough").inner_text():
            page.wait_for_timeout(DOUBLE_TAP_MS)
            page.keyboard.press("ArrowLeft" if "good" in answers.first.inner_text() else "ArrowRight")
            count += 1
            expect(view.locator(".progress")).to_have_text(re.compile(f"^{count} votes? saved$"))
        assert "gemma" not in view.inner_text()
        page.keyboard.press("Escape")
        expect(report.locator(".votes")).to_contain_text("gemma3 is preferred")

        report.get_by_role("button", name="Add a title and note").click()
        report.get_by_label("Title").fill("Captions")
        with page.expect_download() as download:
            page.get_by_role("link", name="report.html").click()
        download.value.save_as(tmp_path / "copy.html")
        page.goto((tmp_path / "copy.html").as_uri())
        expect(page.locator(".votes tbody th")).to_have_text(["gemma3", "pixtral"])
        expect(page.locator(".votes")).to_contain_text("How to add votes", use_inner_text=True)
        expect(page.locator(".own-title")).to_have_text("Captions")
        expect(page.locator(".offers")).to_be_hidden()
        expect(page.locator("[data-offer]:visible")).to_have_count(0)


def test_a_vote_that_never_arrives_is_shown_as_not_saved_and_outlasts_a_reload(visit, url):
    def lose_votes(route):
        is_vote = "vote:" in json.dumps(route.request.post_data)
        route.fulfill(json={"event_id": "lost"}) if is_vote else route.fallback()

    me = visit(url)
    report = start(me, CAT)
    me.open_section("Settings for all columns")
    me.page.get_by_label("Answer length").last.fill("8")
    me.press("Run the batch")
    me.wait_for_report()
    report.get_by_role("button", name="Vote", exact=True).click()
    view = report.locator("#voting")
    expect(view.locator(".reply")).to_have_count(2)
    expect(view.locator("footer")).to_be_in_viewport(ratio=1)

    me.page.route("**/queue/join*", lose_votes)
    me.page.keyboard.press("ArrowLeft")
    expect(view.locator(".problem")).to_contain_text("Not saved: 1 vote.", timeout=SLOW_MS)
    expect(view.locator(".progress")).to_have_text("0 votes saved")

    me.page.reload()
    me.page.unroute("**/queue/join*")
    expect(report.locator(".votes")).to_contain_text("After 1 vote", timeout=SLOW_MS)
