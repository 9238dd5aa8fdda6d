"""An answer in the page and in the offline report, and what streaming it sends."""

from statistics import median

import pytest
from playwright.sync_api import expect

from tests.serving import SLOW_MS
from tests.support import CAT

pytestmark = pytest.mark.browser

ARABIC = "المبلغ هو 250 USD حسب ملف PDF المرفق."
ANSWER = f"""1995.

1. Nuts
5. Bolts

{ARABIC}

The area is \\( \\frac{{a}}{{b}} \\) of 30*20*10 cm.

```python
if a < b:
    print("*")
```

| Item | Qty |
|---|---|
| =Bolt | 4 | 9.50 |
"""


def direction(locator):
    return locator.evaluate("node => getComputedStyle(node).direction")


def check(answer):
    for text in ("1995.", "5.", "30*20*10 cm", "9.50"):
        expect(answer).to_contain_text(text, use_inner_text=True)
    assert [direction(answer.get_by_text(text)) for text in ("250 USD", "1995.")] == ["rtl", "ltr"]
    above, below = (answer.locator("mfrac mi").nth(at).bounding_box()["y"] for at in (0, 1))
    assert above < below
    answer.page.context.grant_permissions(["clipboard-read"])
    for kind, copied in (("code", 'if a < b:\n    print("*")\n'), ("table", "Item\tQty\n'=Bolt\t4\t9.50")):
        answer.get_by_label(f"Copy the {kind}").click()
        assert answer.page.evaluate("navigator.clipboard.readText()") == copied


def test_the_page_and_the_report_show_what_the_model_said(visit, url, script, browser, tmp_path):
    script.write_text(ANSWER, encoding="utf-8")
    me = visit(url)
    me.ask(ARABIC)
    check(me.part("answer"))
    assert direction(me.part("question")) == "rtl"

    me.open_tab("Batch")
    me.page.locator("#batch-files input[type=file]").set_input_files(CAT)
    expect(me.page.locator("#batch-list")).to_contain_text("1 file")
    me.page.get_by_label("Prompts, one a line").fill(ARABIC)
    me.press("Run the batch")
    expect(link := me.page.get_by_role("link", name="report.html")).to_be_visible(timeout=SLOW_MS)
    page = browser.new_context(offline=True).new_page()
    page.goto(me.downloaded(link, tmp_path).as_uri())
    check(page.locator("#grid tbody td").first)
    assert direction(page.locator("#grid tbody th").get_by_text("250 USD")) == "rtl"
    page.context.close()


def test_a_streamed_answer_is_sent_once_and_earlier_turns_not_again(visit, url, script):
    script.write_text("Earlier words.")
    me = visit(url)
    me.ask("One")
    script.write_text("".join(f"{at}. **Line** <{at * at}>\n" for at in range(1, 300)))
    me.setting("Answer length", 8000)
    me.record_updates()
    assert "89401" in me.ask("Two")
    updates = me.page.evaluate("updates")
    assert len(updates) > 4
    assert sum("Earlier words" in each for each in updates) == 0
    # A line may be cut between two updates, so the typical one counts. Gradio sends the last update whole.
    times_sent = [sum(str(at * at) in each for each in updates) for at in range(100, 200)]
    assert 1 <= median(times_sent) <= 2
