"""The Code view offers a download only where a script needs frames."""

import zipfile

import pytest
from playwright.sync_api import expect

from tests.support import CAT, DATA

pytestmark = pytest.mark.browser


def test_a_script_that_needs_frames_can_be_downloaded_with_them(visit, url, script):
    script.write_text("A cat.")
    me = visit(url)
    me.attach(CAT)
    me.ask("What?")
    me.show("Code")
    expect(me.part("answer")).to_contain_text(f'picture("{CAT.name}")')
    link = me.page.get_by_role("link", name="Download it with the frames")
    expect(link).to_have_count(0)

    me.attach(DATA / "inputs/iphone.heic")
    me.ask("And this?")
    me.show("Code")
    with me.page.expect_download() as download:
        link.click()
    archive = zipfile.ZipFile(download.value.path())
    assert [name.rpartition("/")[2] for name in archive.namelist()] == ["answer.py", "1.png", "2.png"]
    assert archive.read("answer.py").decode() == me.part("answer").locator("pre").text_content()
