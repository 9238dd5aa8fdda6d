"""The chat shares a laptop's window between its parts."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


def test_open_settings_leave_the_transcript_a_usable_height(visit, url):
    me = visit(url, 1366, 768)
    me.open_section("Answer settings")
    expect(me.page.get_by_label("System prompt").first).to_be_in_viewport()
    me.page.wait_for_function("document.querySelector('#transcript .chat').offsetHeight >= 320")
    expect(me.box).to_be_in_viewport(ratio=1)


def test_open_settings_can_be_closed_from_their_end_and_leave_no_gap_on_a_phone(visit, url):
    me = visit(url, 390, 844)
    me.open_section("Answer settings")
    me.page.get_by_role("button", name="Back to Auto").scroll_into_view_if_needed()
    expect(me.page.get_by_text("Answer settings")).to_be_in_viewport()
    expect(me.page.locator("#transcript")).to_have_css("min-height", "0px")
