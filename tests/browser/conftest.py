import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.visitor import Visitor
from tests.conftest import find_chromium

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium())


@pytest.fixture
def visit(browser):
    """Opens the page as a new visitor. No script may fail, and nothing may be asked of another host."""
    visitors = []

    def open_page(url, width=1400, height=900):
        visitors.append(Visitor(browser.new_page(viewport={"width": width, "height": height}), url))
        return visitors[-1]

    yield open_page
    for visitor in visitors:
        visitor.page.close()
    assert [visitor.errors + visitor.elsewhere for visitor in visitors] == [[]] * len(visitors)
