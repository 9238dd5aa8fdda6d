"""Side by side, blind, saved, and over a batch."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.serving import SLOW_MS
from tests.support import CAT, COFFEE, DATA, EXAMPLES
from tests.ui.browser.scripted import SLOWLY
from tests.ui.browser.visitor import Comparing

pytestmark = pytest.mark.browser

POINTS = '{"bbox_2d": [400, 400, 600, 600], "label": "nose"} <points coords="1 1 500 500 2 50 50">spots</points>'


def test_a_comparison_with_a_follow_up_is_saved_and_opened(visit, url, script, tmp_path):
    script.write_text(POINTS)
    me = visit(url)
    comparing = Comparing(me)
    me.press("Add a column")
    me.page.get_by_label("Model of column 3").select_option("HuggingFaceTB/SmolVLM-500M-Instruct")
    me.open_custom_budget(1).fill("64")
    me.page.keyboard.press("Tab")
    expect(me.page.locator("#compare-columns .changes").first).to_have_text("budget 64")
    comparing.ask("Where?", CAT)
    expect(comparing.cells.locator("header b")).to_have_text(["qwen3_vl", "molmo2", "SmolVLM-500M-Instruct"])
    expect(comparing.cells.locator("header .hint")).to_have_text(["float32, budget 64", "float32, budget 392", ""])
    expect(me.page.locator("#compare-columns .changes")).to_have_text(["budget 64", "", "4-bit"])
    expect(comparing.cells.last).to_contain_text("not downloaded")
    expect(comparing.cells.locator(".tiles vlm-viewer")).to_have_count(2)
    expect(comparing.view.locator(".overlay")).to_contain_text("agree 67%: 1 mark in common, 0 only in A, 1 only in B")
    me.press("Remove column 3")
    expect(comparing.cells).to_have_count(2)

    script.write_text("It is a cat.")
    comparing.ask("Why?")
    expect(comparing.cells.first).to_contain_text("reused")
    comparing.turns.first.get_by_text("Word diff").click()
    expect(comparing.turns.first.locator(".diff ins").first).to_contain_text("bbox_2d")
    for name in ("More", "Repeat"):
        comparing.cells.first.get_by_role("button", name=name).click()
    expect(comparing.cells.first.locator("pre")).to_have_text(
        re.compile(r"vlmdemo ask 'Where\?' chelsea.png .*--then=Why")
    )

    other = visit(url, 360, 740)
    other.open_saved(me.export(tmp_path))
    expect(other.page.get_by_label("Visual tokens of column 1")).to_have_value("64")
    again = Comparing(other)
    expect(again.view.locator(".overlay")).to_contain_text("agree 67%")
    again.ask("And?")
    expect(again.cells.first).to_contain_text("60 visual")
    assert other.page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_chat_is_saved_and_opened_with_its_settings(visit, url, script, tiny_model, tmp_path):
    script.write_text(POINTS)
    me = visit(url)
    me.choose(tiny_model("molmo2"))
    me.budget(500)
    me.attach(COFFEE)
    answer = me.ask("Where?")
    other = visit(url)
    other.open_saved(COFFEE)
    expect(other.page.locator(".toast-wrap")).to_contain_text("coffee.png is not a saved conversation")
    other.open_saved(me.export(tmp_path))
    expect(other.part("answer")).to_have_text(answer)
    expect(other.part("viewers").locator("vlm-viewer")).to_have_attribute("aria-busy", "false")
    expect(other.tiles).to_contain_text("molmo2 on a budget of 500")
    other.press("Undo")
    expect(other.box).to_have_value("Where?")
    other.ask("Again")
    expect(other.part("media").locator("img")).to_have_count(1)


def test_a_blind_vote(visit, url, script, tmp_path):
    script.write_text("I am Molmo.")
    me = visit(url)
    comparing = Comparing(me)
    me.page.get_by_label("Blind").check()
    expect(me.page.locator(".editor .letter")).to_have_count(0)
    comparing.ask("Who?", CAT)
    expect(comparing.cells).to_have_text(
        [re.compile(rf"^\s*{letter}\s*Reasoning\s*I am \[name\]\.\s*More\s*$") for letter in "AB"]
    )
    expect(comparing.cells.get_by_role("button")).to_have_count(0)
    assert not re.search("(?i)qwen|molmo|float32", comparing.view.inner_html())
    expect(me.page.get_by_label("Budget of column 1")).to_have_count(0)
    me.page.get_by_role("button", name="B is better").dblclick(delay=80)
    expect(comparing.view).to_contain_text("Your vote is in: B is better.")
    expect(me.warnings).to_have_count(0)
    winner = ", ".join(comparing.cells.last.locator("header :is(b, .hint)").all_inner_texts())
    me.page.get_by_role("button", name="Leaderboard").click()
    best = me.page.locator("#leaderboard tbody tr").first
    expect(best).to_contain_text(f"too few votes{winner}")
    (vote,) = map(
        json.loads, me.downloaded(me.page.get_by_text("Download the votes"), tmp_path).read_text().splitlines()
    )
    assert winner.startswith(Path(vote["columns"][vote["winner"]]["model"]).name)
    me.press("Next round")
    expect(comparing.turns).to_have_count(0)


def test_a_batch_with_its_report(visit, url, script, browser, tmp_path):
    script.write_text(POINTS + " <script>throw 1</script> ![a](http://example.invalid/a.png)")
    odd = Path(shutil.copy(COFFEE, tmp_path / "a&b (1).png"))
    rows = ["File;Prompt;Expected", "photos\\chelsea.png;What?;nose", f"{odd.name};<i>Who?;dog", "ball.mp4;When?;"]
    (tmp_path / "table.csv").write_text("\n".join([*rows, f"{DATA / 'inputs/thin.png'};Mine?;"]))
    me = visit(url)
    me.open_tab("Batch")
    me.press("Run the batch")
    outcome = me.page.locator("#batch-outcome")
    expect(outcome).to_contain_text("Add some images")
    me.page.locator("#batch-files input[type=file]").set_input_files(
        [CAT, odd, EXAMPLES / "ball.mp4", tmp_path / "table.csv"]
    )
    expect(me.page.locator("#batch-list")).to_contain_text("3 files and a table")
    me.press("Run the batch")
    expect(outcome).to_contain_text("8 cells done, 2 failed", timeout=SLOW_MS)
    expect(outcome.frame_locator("iframe").locator("#grid tbody tr")).to_have_count(4)
    me.press("Run the batch")
    expect(outcome).to_contain_text("6 from an earlier run")

    page, errors, fetched = browser.new_context(offline=True).new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.url.startswith("http") and fetched.append(request.url))
    page.goto(me.downloaded(outcome.get_by_role("link", name="report.html"), tmp_path).as_uri())
    rows = page.locator("#grid tbody tr")
    expect(page.locator(".standings tbody tr")).to_contain_text(["50%", "50%"])
    expect(page.locator("svg.chart")).to_have_count(0)  # The scores are equal.
    expect(rows.nth(1).locator("th")).to_contain_text("a&b (1).png<i>Who?Expected: dog")
    expect(rows.last).to_contain_text("was not uploaded")
    for at in (0, 2):
        rows.nth(at).get_by_role("button", name="Tiles, marks and command").click()
        expect(rows.nth(at).locator("vlm-viewer[aria-busy=false]")).to_have_count(1)
    expect(rows.first.locator(".legend").first).to_contain_text("nose")
    page.get_by_label("Sort by").select_option("most wrong")
    expect(rows.first).to_contain_text("Expected: dog")
    page.get_by_label("Show").select_option("rows with a failed cell")
    expect(rows).to_have_count(1)
    page.context.close()
    assert errors + fetched == []


def test_a_stopped_batch_goes_on(visit, url, script):
    script.write_text("x" + SLOWLY)
    me = visit(url)
    me.open_tab("Batch")
    me.press("Use an example with known answers")
    expect(me.page.locator("#batch-list")).to_contain_text("12 files and a table")
    me.press("Run the batch")
    outcome = me.page.locator("#batch-outcome")
    expect(outcome).to_contain_text(re.compile(r"[1-9]\d* of 40 done, about .* left"))
    me.press("Stop")
    expect(outcome).to_contain_text("Stopped at")
    done = re.search(r"Stopped at (\d+)", outcome.inner_text())[1]
    script.write_text("47")
    me.press("Resume the batch")
    expect(outcome).to_contain_text(f"40 cells done, {done} from an earlier run", timeout=SLOW_MS)
    report = outcome.frame_locator("iframe")
    report.get_by_label("Show").select_option("rows where the columns disagree")
    expect(report.locator("output")).to_have_text(f"{done} of 20 rows")


def test_the_focus_stays_among_the_columns_when_one_is_added_or_removed(visit, url):
    me = Comparing(visit(url)).me
    for name, count in (("Add a column", 3), ("Add a column", 4), ("Remove column 4", 3)):
        me.page.get_by_role("button", name=name).press("Enter")
        expect(me.page.locator("#compare-columns .card")).to_have_count(count)
        expect(me.page.locator("#compare-columns :focus")).to_have_count(1)


def test_a_message_is_edited_for_every_column(visit, url, script):
    script.write_text("A cat.")
    comparing = Comparing(me := visit(url))
    comparing.ask("One", CAT)
    comparing.ask("Two")
    script.write_text("A dog.")
    comparing.turns.first.get_by_role("button", name="Edit").click()
    comparing.turns.first.get_by_label("Edited message").fill("Changed")
    me.press("Send")
    expect(comparing.view.locator(".exchanges [data-html=answer]")).to_have_text(["A dog."] * 2)
    expect(comparing.turns).to_contain_text(re.compile(r"chelsea.png\s*Changed"))


def test_only_tasks_that_some_column_can_do_are_offered(visit, url):
    me = visit(url)
    Comparing(me)
    point = me.page.get_by_role("button", name="Point", exact=True)
    for number, offered in ((1, 1), (2, 0)):
        choice = me.page.locator("#compare-columns").get_by_label(f"Model of column {number}")
        choice.select_option("HuggingFaceTB/SmolVLM-256M-Instruct")
        expect(choice.locator("[selected]")).to_contain_text("SmolVLM-256M")
        expect(point).to_have_count(offered)
