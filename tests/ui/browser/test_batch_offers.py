"""A batch without labels: its forms for a judge and a reference column, and `vlmdemo open`."""

import pytest
from playwright.sync_api import expect

from tests.fake_server import FakeServer
from tests.support import CAT
from tests.ui.browser.served import serving_models

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def model_server():
    server = FakeServer()
    yield server
    server.close()


@pytest.fixture(scope="module")
def url(tmp_path_factory, model_server):
    with serving_models(tmp_path_factory.mktemp("offers"), model_server) as address:
        yield address


def test_files_that_are_added_while_the_page_is_still_loading_are_listed(visit, url):
    me = visit(url)
    held = []

    def hold_the_place(route):
        held.append(route) if "new_secret" in route.request.post_data else route.fallback()

    me.page.route("**/queue/join*", hold_the_place)
    me.page.reload()
    me.open_tab("Batch")
    with me.page.expect_response(lambda response: response.url.partition("?")[0].endswith("/upload")):
        me.page.locator("#batch-files input[type=file]").set_input_files(CAT)
    me.page.wait_for_timeout(500)  # for the upload's event, which has no batch to name yet
    (route,) = held
    route.fallback()
    expect(me.page.locator("#batch-list")).to_contain_text(CAT.name, timeout=10_000)
