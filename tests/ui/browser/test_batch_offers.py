"""A batch without labels: its forms for a judge and a reference column, and `vlmdemo open`."""

import sys

import pytest
from playwright.sync_api import expect

from tests.fake_server import WAIT, FakeServer
from tests.serving import as_owner, eventually, listening
from tests.support import CAT, COFFEE
from tests.ui.browser.served import saying, serving_models, wait_for_held
from tests.ui.browser.test_verdict import start
from vlmdemo.evals.batches.preferences.voting import read_preferences
from vlmdemo.evals.batches.storage.results import ResultsFolder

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
    (route,) = wait_for_held(me, held, "new_secret")
    route.fallback()
    expect(me.page.locator("#batch-list")).to_contain_text(CAT.name)


def run_two_columns(me, model_server):
    model_server.scripts = [saying(f"Caption number {number}.") for number in range(4)]
    report = start(me, CAT, COFFEE)
    me.press("Run the batch")
    expect(me.page.locator("#batch-outcome")).to_contain_text("4 cells done")
    me.wait_for_report()
    return report


def test_a_judge_is_priced_stopped_resumed_and_kept_and_so_is_a_reference(visit, url, model_server):
    me = visit(url)
    report = run_two_columns(me, model_server)
    form, chosen = me.page.locator("#batch-offers"), me.page.locator("#batch-chosen")
    model_server.bodies.clear()

    report.locator("[data-offer=judge]").click()
    expect(form.get_by_role("button", name="Run the judge")).to_be_disabled()
    form.locator("select").select_option("third")
    form.get_by_label("Criteria").fill("Names the <animal>")
    expect(form).to_contain_text("calls")
    assert not model_server.bodies
    model_server.script = [WAIT]
    me.press("Run the judge")
    expect(me.page.locator("#batch-outcome")).to_contain_text("Judging")
    me.press("Stop")
    expect(me.page.locator("#batch-outcome")).to_contain_text("the judge has not finished")
    model_server.script = saying('{"reason": "Alike.", "choice": "tie"}')
    me.press("Resume the batch")
    expect(me.page.locator("#batch-outcome")).to_contain_text("4 cells done, 4 from an earlier run")
    assert {body["model"] for body in model_server.bodies} == {"third"}
    assert "Names the <animal>" in str(model_server.bodies[-1])

    model_server.bodies.clear()
    report.locator("[data-offer=reference]").click()
    form.locator("select").select_option("far")
    me.press("Show the agreement")
    expect(chosen).to_contain_text("Reference: far")
    assert not model_server.bodies

    me.reload()
    me.press("Change the judge")
    expect(form.get_by_label("Criteria")).to_have_value("Names the <animal>")
    me.press("Remove the judge")
    expect(chosen).not_to_contain_text("Judge")
    me.page.get_by_label("Remove column 2").last.click()
    expect(chosen).to_contain_text("the next run has no reference")


def test_an_opened_folder_takes_a_vote_and_gives_the_judges_command(
    browser, visit, url, model_server, tmp_path_factory
):
    run_two_columns(visit(url), model_server)
    reports = tmp_path_factory.getbasetemp().glob("offers*/data/history/batches/*/report.html")
    folder = max(reports, key=lambda path: path.stat().st_mtime_ns).parent
    log = tmp_path_factory.mktemp("opened") / "log"
    with listening(log, [sys.executable, "-m", "vlmdemo", "open", folder]) as address, browser.new_page() as page:
        page.goto(as_owner(address))
        report = page.frame_locator("iframe")
        report.locator("[data-offer=judge]").click()
        expect(page.get_by_text("--judge MODEL")).to_be_visible()
        report.locator("[data-offer=vote]").click()
        report.get_by_role("button", name="Tie").click()
        assert eventually(lambda: read_preferences(ResultsFolder(folder)))[0].outcome == "tie"
