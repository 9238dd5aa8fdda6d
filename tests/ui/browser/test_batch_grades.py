"""A grade in the page is stored, or is shown as not stored. A file that is removed can be brought back."""

import zipfile

import pytest
from playwright.sync_api import expect

from tests.serving import SLOW_MS
from tests.support import CAT, COFFEE, DATA, noise
from tests.ui.browser.scripted import SLOWLY
from tests.ui.browser.test_verdict import start
from vlmdemo.evals.batches.grading import export_file
from vlmdemo.evals.batches.storage.results import ResultsFolder

pytestmark = pytest.mark.browser


@pytest.fixture
def me(visit, url, script):
    script.write_text("A cat.")
    return visit(url)


@pytest.fixture
def report(me):
    report = start(me, CAT, COFFEE)
    me.press("Run the batch")
    me.wait_for_report()
    report.get_by_label("Grade by hand").check()
    return report


def pictures(folder, count):
    paths = [folder / f"scan-{at}.png" for at in range(count)]
    for at, path in enumerate(paths):
        noise((64, 64), at).save(path)
    return paths


def cell(report, at):
    return report.locator("#grid > tbody > tr > td").nth(at)


def reload(me):
    me.page.reload()
    expect(me.page.locator("#batch-outcome iframe")).to_be_visible(timeout=SLOW_MS)


def lose_grades(route):
    route.fulfill(json={"event_id": "lost"}) if '"right"' in route.request.post_data else route.fallback()


def test_a_grade_that_never_arrives_is_shown_as_not_saved_and_is_sent_again(me, report):
    me.page.route("**/queue/join*", lose_grades)
    me.page.keyboard.press("r")
    expect(cell(report, 0)).to_contain_text("Not saved: Right.")
    expect(cell(report, 0)).not_to_contain_text("by hand")
    me.page.unroute("**/queue/join*")
    me.page.keyboard.press("w")
    expect(report.locator("#keys")).to_contain_text("Saved.")
    reload(me)
    expect(cell(report, 0)).to_contain_text("✓ Rightby hand")
    expect(cell(report, 1)).to_contain_text("✗ Wrongby hand")


def test_a_grade_given_offline_is_stored_once_the_network_is_back(me, report):
    me.page.context.set_offline(True)
    me.page.keyboard.press("w")
    expect(cell(report, 0)).to_contain_text("Not saved: Wrong. There is no connection.")
    me.page.context.set_offline(False)
    expect(cell(report, 0)).to_contain_text("✗ Wrongby hand")


def test_a_grade_waits_for_another_tabs_rerun(me, report, visit, script, tmp_path):
    me.page.route("**/queue/join*", lose_grades)  # until the rerun has begun
    me.page.keyboard.press("w")
    other = visit(me.page.url)
    other.page.locator("#batch-files input[type=file]").set_input_files(pictures(tmp_path, 40))
    expect(other.page.locator("#batch-list")).to_contain_text("42 files")
    script.write_text("x" + SLOWLY)
    other.press("Run the batch")
    expect(other.page.locator("#batch-outcome")).to_contain_text("of 84 done")
    me.page.unroute("**/queue/join*")
    expect(me.page.locator("#grading")).to_contain_text("1 grade is not saved. The batch is running.")
    expect(me.page.locator("#grading")).to_be_visible()
    other.press("Stop")
    expect(cell(report, 0)).to_contain_text("✗ Wrongby hand", timeout=SLOW_MS)


def test_a_note_that_is_being_typed_outlasts_a_reload(me, report):
    me.page.keyboard.press("r")
    expect(report.locator("#keys")).to_contain_text("Saved.")
    me.page.keyboard.press("n")
    me.page.keyboard.type("Half a thou")
    reload(me)
    expect(cell(report, 1)).to_contain_text("Note: Half a thou")


def test_grades_follow_their_answers_into_a_rerun_and_a_downloaded_report(me, report, browser, tmp_path):
    me.page.keyboard.press("r")
    expect(report.locator("#keys")).to_contain_text("Saved.")
    me.open_section("Settings for all columns")
    me.page.get_by_label("Answer length").last.fill("77")
    me.press("Run the batch")
    command = report.locator("details", has_text="the command that repeats this batch")
    expect(command).to_contain_text("--max-new-tokens=77", timeout=SLOW_MS)
    me.wait_for_report()
    report.get_by_label("Grade by hand").check()
    cell(report, 3).get_by_role("button", name="Wrong").click()
    expect(report.locator("#keys")).to_contain_text("Saved.")
    file = me.downloaded(me.page.get_by_role("link", name="report.html"), tmp_path)
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.goto(file.as_uri())
        expect(page.locator("#grid .ruling")).to_have_text(["✓ Rightby hand", "", "", "✗ Wrongby hand"])
        expect(page.get_by_label("Grade by hand")).to_be_hidden()


def test_a_report_of_the_first_release_shows_its_grade(browser, tmp_path):
    with zipfile.ZipFile(DATA / "formats/1/batch.zip") as sample:
        sample.extractall(tmp_path)
    with (tmp_path / "shown.html").open("wb") as file:
        export_file(ResultsFolder(tmp_path / "out"), "report.html", file)
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.goto((tmp_path / "shown.html").as_uri())
        expect(page.locator("#grid .ruling")).to_contain_text(["✓ Rightby handNote: A tabby.", "✗ Wrong"])


def test_a_double_click_removes_one_file_and_undo_brings_it_back(me, tmp_path):
    start(me, *pictures(tmp_path, 3))
    files = me.page.locator("#batch-list li")
    me.page.get_by_label("Remove scan-0.png").hover()
    me.page.mouse.down()
    me.page.mouse.up()
    expect(files).to_have_count(2)
    # The second half of a double click, which finds the next file's button under the pointer.
    me.page.mouse.down(click_count=2)
    me.page.mouse.up(click_count=2)
    me.press("Remove all")
    expect(me.page.locator("#batch-list")).to_contain_text("Removed 2 files")
    me.press("Undo")
    expect(files).to_have_count(2)
    me.press("Undo")
    expect(files).to_contain_text(["scan-0", "scan-1", "scan-2"])


def test_a_grade_from_another_tab_appears_and_its_own_report_stays_as_it_is(me, report, visit):
    other = visit(me.page.url, beside=me)
    theirs = other.page.locator("#batch-outcome").frame_locator("iframe")
    expect(cell(theirs, 0)).to_be_visible()
    address = me.page.locator("#batch-outcome iframe").get_attribute("src")
    me.page.keyboard.press("w")
    expect(cell(theirs, 0)).to_contain_text("✗ Wrongby hand")
    me.page.wait_for_timeout(3500)
    assert me.page.locator("#batch-outcome iframe").get_attribute("src") == address
