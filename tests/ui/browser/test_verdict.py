"""Fields, prompts as columns, grading by hand, and models from elsewhere."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.serving import serving
from tests.support import CAT, COFFEE, DATA
from tests.ui.browser.visitor import Comparing

pytestmark = pytest.mark.browser


def start(me, *files):
    me.open_tab("Batch")
    me.page.locator("#batch-files input[type=file]").set_input_files(files)
    expect(me.page.locator("#batch-list")).to_contain_text(files[0].name)
    return me.page.frame_locator("#batch-outcome iframe")


def test_fields_are_a_table_and_the_answer_has_code(visit, url, script):
    script.write_text('{"animal": "<b>cat", "legs": "4"}')
    me = visit(url)
    me.setting("Fields", "animal, legs")
    me.attach(CAT)
    me.ask("What?")
    expect(me.part("answer").locator("tbody tr")).to_contain_text([re.compile(r"animal<b>cat \d+%"), "legs4"])
    me.show("Code")
    expect(me.part("answer")).to_contain_text("AutoProcessor.from_pretrained")
    me.show("Server code")
    expect(me.part("answer")).to_contain_text("response_format")


def test_a_column_has_its_own_prompt(visit, url, script):
    script.write_text("A cat.")
    me = visit(url)
    comparing = Comparing(me)
    me.open_column(1).get_by_text("Own prompt").click()
    (box := me.page.get_by_label("Prompt of column 1", exact=True).first).fill("{prompt}\nBe brief.")
    box.blur()
    expect(me.page.locator("#compare-columns")).to_contain_text("Own prompt (")
    comparing.ask("What?", CAT)
    for name in ("More", "Prompt"):
        comparing.cells.first.get_by_role("button", name=name).click()
    expect(comparing.cells.first.locator("pre")).to_contain_text("What?\nBe brief.")


def test_free_text_is_graded_blind_by_keyboard_and_the_grades_last(visit, url, script):
    script.write_text("A cat.")
    me = visit(url)
    report = start(me, CAT, COFFEE)
    expect(me.page.locator("#batch-plan")).to_contain_text("Nothing will be scored")
    me.press("Run the batch")
    me.wait_for_report()
    report.get_by_label("Grade by hand").check()
    report.get_by_label("Blind").check()
    expect(report.locator("#grid")).not_to_contain_text("molmo2")
    for key in ("n", "o", "k", "Enter", "r", "r", "w", "w"):
        me.page.keyboard.press(key)
    expect(report.locator(".standings").first.locator("tbody tr")).to_contain_text(["50%", "50%"])
    expect(report.locator(".verdict")).to_contain_text("1 of 2 right")
    me.press("Run the batch")
    expect(me.page.locator("#batch-outcome")).to_contain_text("4 from an earlier run")
    expect(report.locator("#grid tbody tr")).to_contain_text(["Note: ok", "✗ Wrongby hand"])


def test_unsure_answers_come_first_and_take_one_key_each(visit, url, script, tmp_path):
    script.write_text("A cat or a dog on a sofa.")
    rows = [f"{CAT.name},Describe it.,A cat or a dog on a sofa", "two_pages.pdf,Which animal?,cat"]
    (tmp_path / "table.csv").write_text("\n".join(["file,prompt,expected", *rows]))
    me = visit(url)
    report = start(me, CAT, DATA / "inputs/two_pages.pdf", tmp_path / "table.csv")
    me.press("Run the batch")
    me.wait_for_report()
    expect(report.locator(".verdict")).to_contain_text("2 unsure answers could change the winner")
    first_row = report.locator("#grid tbody tr").first
    expect(first_row.locator("td")).to_contain_text(["? Unsure", "? Unsure"])
    expect(first_row.locator("th img")).to_have_count(2)
    report.get_by_label("Grade by hand").check()
    for key in ("r", "w"):
        me.page.keyboard.press(key)
    expect(first_row.locator("td")).to_contain_text(["✓ Rightby hand", "✗ Wrongby hand"])
    expect(report.locator(".verdict")).not_to_contain_text("unsure")
    expect(report.locator(".verdict")).to_contain_text("and 2 by hand")
    first_row.get_by_role("button", name="Tiles, marks and command").click()
    expect(first_row.locator("vlm-viewer")).to_have_count(2)


def test_a_failed_cell_does_not_name_its_model_in_blind_grading(visit, url, script, tmp_path):
    script.write_text("A cat.")
    (tmp_path / "table.csv").write_text(f"file,prompt\n{CAT.name},What?\ngone.png,What?")
    me = visit(url)
    report = start(me, CAT, tmp_path / "table.csv")
    me.press("Run the batch")
    me.wait_for_report()
    report.get_by_label("Grade by hand").check()
    report.get_by_label("Blind").check()
    expect(report.locator("#grid td .problem")).to_have_text(["No answer", "No answer"])


def test_boxes_are_scored_against_coco_and_drawn(visit, url, script, tmp_path):
    script.write_text('{"bbox_2d": [0, 0, 500, 500], "label": "cat"}')
    coco = {"images": [{"id": 1, "file_name": CAT.name}], "categories": [{"id": 1, "name": "cat"}]}
    coco["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 220, 150]}]
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    me = visit(url)
    report = start(me, CAT, tmp_path / "coco.json")
    me.press("Run the batch")
    me.wait_for_report()
    expect(report.locator("#grid td").first).to_contain_text("✓ RightF1: 1 of 1 found")
    expect(report.locator("#scores")).to_contain_text("intersection is at least 50% of their union")
    expect(report.get_by_label("Grade by hand")).to_be_visible()  # It comes late, and moves the rows under a click.
    report.get_by_role("button", name="Tiles, marks and command").click()
    expect(report.locator(".legend").first).to_contain_text("Expected")
    me.open_column(1)
    me.press("Sweep column 1")
    expect(me.page.locator("#batch-columns .card")).to_have_count(7)


def test_a_server_is_added_by_its_address(visit, tmp_path, fake_server):
    fake_server.models, fake_server.owner, fake_server.prompt_tokens = ["gemma3:4b", "llava"], "library", 300
    with serving(tmp_path / "log", HF_HUB_OFFLINE="1") as url:
        me = visit(url)
        me.page.locator("#selector .current").click()
        me.page.get_by_label("Another model").fill(fake_server.url)
        me.press("Use it")
        me.page.locator("#selector").get_by_role("button", name=re.compile("gemma3:4b at")).click()
        expect(me.page.locator("#selector .summary")).to_contain_text("no attention")
        me.attach(CAT)
        expect(me.tiles).to_contain_text("visual tokens unknown")
        expect(me.tiles.locator("vlm-viewer")).to_have_attribute("aria-busy", "false")
        assert me.ask("What?") == "A cat."
        expect(me.part("facts")).to_contain_text("300 prompt tokens")
