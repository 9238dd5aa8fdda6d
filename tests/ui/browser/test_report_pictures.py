"""A report's row shows its page or its clip once, and each column can still show its own marks there."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.evals.batches.conftest import ServedBatch
from tests.evals.batches.test_conversions import PAGES, as_doctags, convert, write_pdf
from tests.scripted_engine import MOLMO
from tests.support import EXAMPLES, write_settings

pytestmark = pytest.mark.browser

COLUMNS = ["far,seed=1", "far,seed=2"]


@pytest.fixture
def batch(fake_server, fake_hub, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # The command would leave its own handler in place.
    return ServedBatch(fake_server, capsys)


@pytest.fixture
def page(browser):
    with browser.new_context(offline=True) as context:
        yield context.new_page()


def test_one_page_has_the_boxes_of_the_column_that_is_pointed_at(batch, page):
    write_pdf("docs/log.pdf", PAGES[:1])
    batch.say_in_turn(as_doctags(PAGES[0]), as_doctags(PAGES[0][:40]))
    assert convert(batch, columns=COLUMNS) == 0
    page.goto(Path("out/report.html").absolute().as_uri())
    expect(page.locator("#grid img")).to_have_count(1)
    lost = page.locator(".reading-lost").first
    expect(lost).to_be_hidden()

    page.locator(".reading-text > div").last.hover()
    expect(page.locator(".reading-sheet > .lit")).to_have_attribute("data-block", "2:0")
    expect(lost).to_be_visible()
    expect(page.locator(".page-caption")).to_contain_text("the text lost by far, seed 2")


def test_one_clip_turns_to_the_frame_that_a_column_marked(batch, page):
    write_settings(Path("listed.toml"), batch.server.entry(MOLMO, concurrency=1))
    Path("clips").mkdir()
    shutil.copy(EXAMPLES / "ball.mp4", "clips")
    batch.say_in_turn('<points coords="0.5 1 300 400">ball</points>', '<points coords="2.0 1 600 500">ball</points>')
    assert batch.run("--task=point", "--prompt=ball", "--frames=4", source="clips", columns=COLUMNS) == 0
    page.goto(Path("out/report.html").absolute().as_uri())
    expect(page.locator("#grid canvas")).to_have_count(1)
    expect(page.locator("#grid .clock")).to_have_text("At 0.5 s")
    page.get_by_role("button", name="Show at 2.0 s").click()
    expect(page.locator("#grid .clock")).to_have_text("At 2.0 s")


def open_first_row(page):
    page.goto(Path("out/report.html").absolute().as_uri())
    row = page.locator("#grid tbody tr").first
    row.get_by_role("button", name="Tiles, marks and command").press("Enter")
    return row


@pytest.mark.parametrize("width", [1280, 390])
def test_an_opened_row_has_one_picture_for_all_the_marks_or_one_columns(batch, page, width):
    write_settings(Path("listed.toml"), batch.server.entry(MOLMO, concurrency=1))
    Path("in/b.png").unlink()
    batch.say_in_turn('<points coords="1 1 300 400">nose</points>', '<points coords="1 1 600 500">ear</points>')
    assert batch.run("--task=point", "--prompt=it", columns=COLUMNS) == 0
    page.set_viewport_size({"width": width, "height": 800})
    row = open_first_row(page)
    expect(row.locator("canvas, img")).to_have_count(1)
    legend = row.locator(".legend [data-layer]")
    expect(legend).to_have_text(["nose", "ear"])

    row.get_by_label("All marks").press("ArrowRight")
    expect(row.get_by_label("far, seed 1")).to_be_checked()
    expect(legend).to_have_text(["nose"])
    expect(row.locator(".switches [data-layer]").first).to_be_attached()  # Its tiles.
    row.locator(".mention").last.click()
    expect(row.get_by_label("far, seed 2")).to_be_checked()
    expect(legend).to_have_text(["ear"])
    expect(row.locator(".mention").last).to_have_css("border-bottom-color", "rgb(86, 180, 233)")
    assert (
        row.locator("vlm-viewer").evaluate("viewer => viewer.scene.layers.find((each) => each.marks).colour")
        == "#56b4e9"
    )
    expect(row.locator("canvas, img")).to_have_count(1)


def test_an_opened_page_shows_either_a_columns_tiles_or_the_checks(batch, page):
    write_pdf("docs/log.pdf", PAGES[:1])
    batch.say_in_turn(as_doctags(PAGES[0]), as_doctags(PAGES[0][:40]))
    assert convert(batch, columns=COLUMNS) == 0
    row = open_first_row(page)
    pictures = row.locator("canvas, img").filter(visible=True)
    expect(pictures).to_have_count(1)
    expect(row.locator("vlm-viewer")).to_be_visible()

    row.get_by_label("Page checks").check()
    row.locator(".reading-text > div").last.hover()
    expect(row.locator(".reading-lost").first).to_be_visible()
    expect(pictures).to_have_count(1)
