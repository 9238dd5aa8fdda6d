"""A table's roles are chosen in the preview, outlast a reload, and are those of the run."""

import pytest
from playwright.sync_api import expect

from tests.serving import SLOW_MS
from tests.support import CAT
from tests.ui.browser.test_verdict import start

pytestmark = pytest.mark.browser


def test_roles_are_chosen_before_a_run(visit, url, script, tmp_path):
    script.write_text("cat")
    (tmp_path / "pets.csv").write_text(f"file,ask,gold\n{CAT.name},What is <b>this?,cat")
    me = visit(url)
    report = start(me, CAT, tmp_path / "pets.csv")
    preview = me.page.locator("#batch-plan")
    preview.get_by_label("Role of ask").select_option("Prompt")
    expect(preview.locator(".prompt")).to_have_text("What is <b>this?")
    preview.get_by_label("Role of gold").select_option("Right answer")
    expect(preview.locator(".expected")).to_have_text("Right answer: cat")
    preview.get_by_label("Role of gold").press("ArrowUp")  # Passing over another role would take it from its column.
    expect(preview.locator("select:open")).to_have_count(1)
    me.page.reload()
    expect(preview.get_by_label("Role of gold")).to_have_value("expected", timeout=SLOW_MS)
    expect(preview.locator("img")).not_to_have_js_property("naturalWidth", 0)
    me.press("Run the batch")
    expect(report.locator("#grid td").first).to_contain_text("✓ Right", timeout=SLOW_MS)
