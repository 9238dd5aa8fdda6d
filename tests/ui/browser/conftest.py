import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import find_chromium
from tests.serving import SCRIPTED, as_owner, serving
from tests.ui.browser.visitor import Visitor

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    """It ends with each module, since Playwright's event loop would break a later test that starts its own."""
    with sync_playwright() as playwright:
        # With a report's frame in a process of its own, a click straight after a scroll can go to the page around it.
        yield playwright.chromium.launch(executable_path=find_chromium(), args=["--disable-site-isolation-trials"])


@pytest.fixture(scope="package")
def url(tmp_path_factory, tiny_model):
    """One server for most tests. Its tiny models run, and say what `script` holds unless that is empty."""
    folder = tmp_path_factory.mktemp("app")
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "hub")}
    environment["SCRIPT"] = str(tmp_path_factory.getbasetemp() / "script")
    models = "--model", tiny_model("qwen3_vl"), "--model", tiny_model("molmo2")
    with serving(folder / "log", *models, program=SCRIPTED, **environment) as address:
        yield address


@pytest.fixture(scope="package")
def one_at_a_time(tmp_path_factory, tiny_model):
    log = tmp_path_factory.mktemp("queue") / "log"
    with serving(log, "--model", tiny_model("qwen3_vl"), HF_HUB_OFFLINE="1", VLMDEMO_MAX_RUNNING="1") as address:
        yield address


@pytest.fixture(autouse=True)
def script(tmp_path_factory):
    (path := tmp_path_factory.getbasetemp() / "script").write_text("")
    return path


@pytest.fixture
def visit(browser):
    """Opens the page in a new browser, or in a tab `beside` another. Only a `stranger` lacks the owner's secret.

    No script may fail, and nothing may be asked of another host.
    """
    visitors = []

    def open_page(url, width=1400, height=900, framed=False, login=None, stranger=False, beside=None):
        context = beside.window.context if beside else browser.new_context(viewport={"width": width, "height": height})
        visitors.append(Visitor(context.new_page(), url if stranger or framed else as_owner(url), framed, login))
        return visitors[-1]

    yield open_page
    for visitor in visitors:
        visitor.window.context.close()
    assert [visitor.errors + visitor.elsewhere for visitor in visitors] == [[]] * len(visitors)
