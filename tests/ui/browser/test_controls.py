"""Every control belongs to its conversation: it is set, and must outlast a change of tab, a reload and Export."""

import pytest
from playwright.sync_api import expect

from tests.support import DATA, EXAMPLES
from tests.ui.browser.visitor import Comparing

pytestmark = pytest.mark.browser

PDF = DATA / "inputs/two_pages.pdf"
OPTIONS = {
    "System prompt": "Be brief.", "Answer length": "9", "Temperature": "0.5", "Seed": "7", "Top-p": "0.9", "Top-k": "5",
    "Presence penalty": "0.25", "Frames": "12",
}  # fmt: skip
COLUMN = {
    "Visual tokens": "200", "Temperature": "0.3", "Top-p": "0.8", "Top-k": "4", "Presence penalty": "0.5", "Seed": "3",
    "Video pruning": "0.25", "Frames": "6",
}  # fmt: skip
# Each control of the tab in view, with its value. A model's own choices come through its selector's name.
CONTROLS = """() => {
  const tab = [...document.querySelectorAll("[role=tabpanel]")].find((each) => each.offsetParent);
  const label = (each) => each.ariaLabel ?? each.closest("label")?.textContent.trim() ?? each.textContent.trim();
  const found = `input:not([type=file], [type=range]), textarea, select, [aria-pressed=true],
    #selector .name, .thumbnail-wrapper, #batch-list li`;
  return [...tab.querySelectorAll(found)]
    .filter((each) => !each.closest("dialog, vlm-viewer, vlm-toolbar, .chat"))
    .filter((each) => label(each) !== "Textbox") // those are hidden
    .map((each) => [label(each), each.type === "checkbox" ? each.checked : each.value ?? each.dataset.name ?? null]);
}"""


def controls(me):
    return me.page.evaluate(CONTROLS)


def settle(me):
    me.wait_for_replies(1400)
    return controls(me)


def expect_controls(me, wanted):
    for _ in range(100):
        if controls(me) != wanted:
            me.page.wait_for_timeout(100)
    assert controls(me) == wanted


def fill(me, values, suffix=""):
    for label, value in values.items():
        field = me.page.get_by_role("tabpanel").filter(visible=True).get_by_role("textbox", name=label + suffix)
        field = field.first if suffix else field.and_(me.page.locator(":not(.editor *)"))
        field.fill(value)
        field.blur()
        if suffix:  # A column's setting redraws its card.
            me.wait_for_replies(200)


def switch_on(me, suffix=""):
    for label in ("Trim margins", "Always look closer"):
        (switch := me.page.get_by_role("checkbox", name=label + suffix, exact=True)).click()
        expect(switch).to_be_checked()
        if suffix:  # A column's setting redraws its card.
            me.wait_for_replies(200)


def set_column_and_options(me, model):
    tab = me.page.get_by_role("tabpanel").filter(visible=True)
    tab.get_by_label("Model of column 1").select_option(model)
    settle(me)
    me.open_custom_budget(1)
    tab.get_by_label("4-bit in column 1").check()
    tab.get_by_text("Trim, closer look and sampling").first.click()
    fill(me, COLUMN | {"Box format": "yxyx/1000"}, " of column 1")
    switch_on(me, " in column 1")
    tab.get_by_text("Own prompt").first.click()
    fill(me, {"Prompt": "Say {prompt}", "System prompt": "One\nTwo"}, " of column 1")
    me.open_section("Settings for all columns")
    fill(me, OPTIONS | {"Fields": "a, b"})
    switch_on(me)


def assert_all_were_set(before, after):
    """So that a new control cannot be left out of these tests."""
    assert [each for each in before if each in after and "column 2" not in each[0]] == []


def assert_they_last(me, tab, wanted, unfold=None):
    me.open_tab("Tiles" if tab != "Tiles" else "Chat")
    me.open_tab(tab)
    assert settle(me) == wanted
    me.reload()
    if unfold:
        me.open_section(unfold)
    expect_controls(me, wanted)


def test_chat(visit, url, script, tiny_model, tmp_path):
    script.write_text("A cat.")
    me = visit(url)
    me.open_section("Answer settings")
    untouched = settle(me)
    me.attach(EXAMPLES / "ball.mp4")
    me.ask("One")
    me.choose(tiny_model("qwen3_vl_moe"))
    me.page.get_by_label("4-bit").check()
    me.budget(200)
    me.page.locator("#pruning input[type=number]").fill("0.5")
    fill(me, OPTIONS | {"Fields": "a, b"})
    switch_on(me)
    stored = settle(me)
    saved = me.export(tmp_path)
    me.attach(PDF)
    fill(me, {"Pages": "2"})
    me.press("Point")
    me.box.fill("Half a thought")
    assert_all_were_set(untouched, wanted := settle(me))
    assert_they_last(me, "Chat", wanted, "Answer settings")
    expect(me.page.get_by_role("textbox", name="Pages")).to_be_visible()
    expect(me.tiles).not_to_contain_text("page 1")

    other = visit(me.page.url)
    other.open_section("Answer settings")
    other.open_saved(me.export(saved.parent))
    expect_controls(other, stored)


def test_compare(visit, url, script, tiny_model, tmp_path):
    script.write_text("A cat.")
    comparing = Comparing(me := visit(url))
    me.open_section("Settings for all columns")
    untouched = settle(me)
    me.page.get_by_text("Settings for all columns").click()
    comparing.ask("One")
    set_column_and_options(me, tiny_model("molmo2"))
    stored = settle(me)
    me.page.get_by_label("Blind").check()
    me.page.locator("#compare-message input[type=file]").set_input_files(PDF)
    fill(me, {"Pages": "2"})
    me.press("Point")
    me.page.locator("#compare-message textarea").fill("Half a thought")
    assert_all_were_set(untouched, wanted := settle(me))
    assert_they_last(me, "Compare", wanted, "Settings for all columns")

    other = visit(url)
    other.open_saved(me.export(tmp_path))
    other.open_section("Settings for all columns")
    expect_controls(other, stored)


def test_batch(visit, url, tiny_model):
    me = visit(url)
    me.open_tab("Batch")
    me.open_section("Settings for all columns")
    untouched = settle(me)
    me.page.get_by_text("Settings for all columns").click()
    me.page.locator("#batch-files input[type=file]").set_input_files(PDF)
    set_column_and_options(me, tiny_model("molmo2"))
    fill(me, {"Prompts, one a line": "One\nTwo", "Sample": "3", "Encoding": "cp1250"})
    for label, option in (("Task", "Read text"), ("Score", "ANLS")):
        me.page.get_by_role("combobox", name=label).click()
        me.page.get_by_role("option", name=option).click()
    assert_all_were_set(untouched, wanted := settle(me))
    assert_they_last(me, "Batch", wanted, "Settings for all columns")
    other = visit(me.page.url)
    other.open_section("Settings for all columns")
    expect_controls(other, wanted)


def test_tiles(visit, url):
    me = visit(url)
    me.open_tab("Tiles")
    expect(me.page.locator("#lineup article")).to_have_count(4)
    untouched = settle(me)
    for at in range(5):
        select = me.page.get_by_role("tabpanel").filter(visible=True).locator("select:not(vlm-viewer *)").nth(at)
        select.select_option(index=(select.evaluate("each => (each.selectedIndex + 1) % each.length")))
        me.wait_for_replies(500)
    me.page.get_by_label("Add a model").select_option(index=1)
    expect(me.page.locator("#lineup article")).to_have_count(5)
    # These two hold no setting. They add a slot, whose own menu must last, and are then blank again.
    untouched = [each for each in untouched if each[0] not in ("Add a model", "Hub id or folder to add")]
    me.budget(300)
    fill(me, {"The question in these prompts": "Why?"})
    assert_all_were_set(untouched, wanted := settle(me))
    assert_they_last(me, "Tiles", wanted)


@pytest.mark.parametrize("tab", ["Compare", "Batch"])
def test_a_columns_value_that_still_has_the_focus(visit, url, tab):
    me = visit(url)
    me.open_tab(tab)
    field = me.open_custom_budget(2)
    field.select_text()
    field.press_sequentially("333")
    settle(me)
    me.reload()
    expect(field).to_have_value("333")
