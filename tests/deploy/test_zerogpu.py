"""The staged Space under the real `spaces` package: it packs the weights, forks a worker, moves them to the pretend
GPU there, and pickles all that goes to the worker and back."""

import threading
from dataclasses import replace
from pathlib import Path

import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from scripts import deploy
from tests import tiny
from tests.conftest import find_chromium
from tests.deploy.zero import Scheduler
from tests.serving import SLOW_MS, eventually, serving
from tests.support import CAT, ROOT, ask, noise, token_ids, user, write_settings
from tests.ui.browser.visitor import Visitor
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine

pytestmark = [pytest.mark.pretend_gpu, pytest.mark.slow]

VISITOR = "e30.e30.e30"  # a token, as the platform adds one to each request
DAILY_QUOTA_S = 120  # of an anonymous visitor
OTHERS = {"small": "4bit-nf4", "saved-small": "4bit-nf4", "fp8": "bfloat16", "molmo2-fp8": "bfloat16"}


@pytest.fixture(scope="module")
def space(tiny_model, tmp_path_factory):
    folder, scheduler = tmp_path_factory.mktemp("space"), Scheduler()
    assert deploy.main(["--hardware", "zero-a10g", "--dry-run", str(folder)]) == 0
    write_settings(
        folder / "vlmdemo.toml",
        *({"name": name, "id": tiny_model(name)} for name in tiny.FAMILIES),
        {"name": "small", "id": tiny_model("qwen3_vl"), "precision": "4bit"},
        {"name": "saved-small", "id": tiny.in_bitsandbytes(tiny_model("idefics3"), folder / "nf4")},
        {"name": "molmo2-fp8", "id": tiny.in_fp8(tiny_model("molmo2"), folder / "molmo2-fp8")},
        {"name": "fp8", "id": tiny.in_fp8(tiny_model("qwen3_vl"), folder / "fp8")},
    )
    # A forked process cannot use its parent's OpenMP threads, which only matters where the CPU does a GPU's work.
    environment = scheduler.environment(folder) | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    program = (Path(__file__).with_name("zero.py"),)
    with serving(folder / "log", "--device", "auto", program=program, cwd=folder, **environment) as address:
        scheduler.address, scheduler.folder, scheduler.at_start = address, folder, list(scheduler.calls)
        scheduler.client = Client(address, verbose=False, analytics_enabled=False, headers={"X-IP-Token": VISITOR})
        yield scheduler
        scheduler.client.close()
    scheduler.shutdown()


def chat(space, *arguments, **options):
    return space.client.predict(*arguments, **{"max_new_tokens": 8} | options, api_name="/chat")


def seconds_asked(space):
    return [float(each["durationSeconds"]) for each in space.asked("/schedule")]


def test_starting_and_looking_cost_no_quota(space):
    calls = len(space.calls)
    assert [each["fixed_precision"] for each in space.client.predict(api_name="/models")].count("full") >= 4
    assert space.client.predict(handle_file(CAT), api_name="/inspect")
    assert space.at_start == [("/startup-report", {})]
    assert len(space.calls) == calls


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_new_worker_gives_a_whole_answer_as_the_cpu_does(space, tiny_model, clip_path, name):
    here = Engine(Settings(device="cpu", dtype="bfloat16", stop_on_repeat=False))
    here.pool.device = replace(here.device, prefill_chunk_tokens=4096)  # as on a GPU, or bfloat16 would round otherwise
    space.idle, workers = False, len(space.asked("/allow"))  # so the first call gets a new one
    for path in (CAT, clip_path):
        answer = chat(space, "What is it?", [handle_file(path)], model=name, budget="100", max_new_tokens=80)
        expected = token_ids(ask(here, tiny_model(name), user("What is it?", path), budget=100, max_new_tokens=80))
        assert answer["finish"] == "length"
        assert answer["precision"] == "bfloat16"
        assert answer["token_ids"] == expected
        space.idle = True
    (worker,) = space.asked("/allow")[workers:]
    assert int(worker["pid"]) != space.address.process.pid


@pytest.mark.parametrize(("name", "precision"), OTHERS.items())
def test_quantized_models_give_whole_answers(space, name, precision):
    answer = chat(space, "What is it?", [handle_file(CAT)], model=name, budget="64", max_new_tokens=40)
    assert answer["precision"] == precision
    assert len(answer["token_ids"]) == 40


def test_a_conversion_gives_each_page_a_call_at_the_models_default(space):
    calls = len(seconds_asked(space))
    answer = chat(space, "", [handle_file(CAT)] * 2, model="qwen3_vl", task="markdown")
    assert [page["finish"] for page in answer["pages"]] == ["length"] * 2
    assert answer["budget"] == "released"
    assert len(seconds_asked(space)) == calls + 2


def test_a_search_takes_one_call(space, clip_path):
    calls = len(seconds_asked(space))
    answer = chat(space, "a cat", [handle_file(clip_path)], model="idefics3", task="when", frames=3)
    assert answer["finish"] == "stop"
    assert len(seconds_asked(space)) == calls + 1


def test_the_weights_are_packed_once(space):
    held = sum(chat(space, "Hi", model=name)["weights_bytes"] for name in (*tiny.FAMILIES, *OTHERS))
    assert int((space.folder / "packed").read_text()) == pytest.approx(held, rel=0.02)


def test_4bit_is_the_owners_choice(space, tiny_model):
    assert chat(space, "Hi", model="qwen3_vl", four_bit=True)["precision"] == "bfloat16"
    with pytest.raises(AppError, match="only the models in the list"):
        chat(space, "Hi", model=tiny_model("smolvlm2"))


def test_the_time_asked_for_follows_the_request(space):
    chat(space, "Hi", max_new_tokens=1)
    chat(space, "Hi", max_new_tokens=60)
    chat(space, "Hi " * 2500, max_new_tokens=60)
    first, second, third = seconds_asked(space)[-3:]
    assert first < second < third


def test_a_default_answer_asks_for_a_third_of_the_quota_and_a_spent_one_is_told(space, monkeypatch):
    monkeypatch.setattr(space, "spent", True)
    for task in ("", "detect"):
        with pytest.raises(AppError, match=r"ZeroGPU says: .*quota"):
            chat(space, "cats", [handle_file(CAT)], task=task, max_new_tokens=None)
        assert seconds_asked(space)[-1] <= DAILY_QUOTA_S / 3
    assert space.asked("/schedule")[-1]["token"] == VISITOR


def test_a_comparison_is_one_call_and_a_refused_column_spares_the_others(space):
    calls, columns = len(space.asked("/schedule")), ["qwen3_vl", "idefics3", "molmo2"]
    lines = space.client.predict(
        "cats", columns, [handle_file(CAT)], task="point", max_new_tokens=9, api_name="/compare"
    )
    assert [len(line.get("token_ids", ())) for line in lines] == [9, 0, 9]
    assert "cannot point" in lines[1]["error"]
    assert len(space.asked("/schedule")) == calls + 1
    eventually(lambda: space.calls[-1][0] == "/release")


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.parametrize("has_margins", [False, True])
def test_a_closer_look_is_one_call(space, tmp_path, monkeypatch, name, has_margins):
    picture = Image.new("RGB", (900, 900), "white")
    picture.paste(noise((300, 300) if has_margins else picture.size, 0))
    picture.save(path := tmp_path / "page.png")
    monkeypatch.setattr(space, "runs_left", 1)
    answer = chat(space, "What is it?", [handle_file(path)], model=name, budget="200", closer=True)
    assert len(answer["closer"]["texts"]) >= 2
    assert answer["finish"] == "length"
    assert seconds_asked(space)[-1] <= DAILY_QUOTA_S / 2


def test_what_is_refused_costs_no_quota(space):
    calls = len(space.asked("/schedule"))
    with pytest.raises(AppError, match="has room for"):
        chat(space, "word " * 20_000, model="isaac")
    assert len(space.asked("/schedule")) == calls


def test_stop_gives_the_gpu_back_and_the_worker_goes_on(space):
    chat(space, "Hi")
    workers, released = len(space.asked("/allow")), len(space.asked("/release"))
    job = space.client.submit("Hi", max_new_tokens=30_000, api_name="/chat")
    eventually(lambda: any(each["text"] for each in job.outputs()))
    job.cancel()
    (release,) = eventually(lambda: space.asked("/release")[released:])
    assert release["fail"] == "false"
    assert not any(each["finish"] for each in job.outputs())
    assert chat(space, "Hi")["finish"] == "length"
    assert len(space.asked("/allow")) == workers


@pytest.fixture
def batch_page(space, tmp_path):
    """The Batch tab, with five pictures for two columns. Its ten cells take three calls."""
    paths = [tmp_path / f"{number}.png" for number in range(5)]
    for number, path in enumerate(paths):
        noise((64, 64), number).save(path)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_chromium()).new_page()
        page.set_default_timeout(SLOW_MS)
        page.set_extra_http_headers({"X-IP-Token": VISITOR})
        me = Visitor(page, space.address)
        me.open_tab("Batch")
        me.open_section("Settings for all columns")
        page.get_by_label("Answer length").locator("visible=true").first.fill("4")
        page.locator("#batch-files input[type=file]").set_input_files(paths)
        expect(page.locator("#batch-list")).to_contain_text(paths[-1].name, timeout=SLOW_MS)
        space.calls.clear()
        yield me


def expect_outcome(me, text):
    expect(me.page.locator("#batch-outcome")).to_contain_text(text, timeout=SLOW_MS)


def tokens_sent(space):
    return [each["token"] for each in space.asked("/schedule")]


@pytest.mark.browser
def test_a_batch_ends_at_the_first_refusal_of_any_kind_and_is_resumed(space, batch_page, monkeypatch):
    me = batch_page
    monkeypatch.setattr(space, "runs_left", 1)
    me.press("Run the batch")
    expect_outcome(me, "exceeded your ZeroGPU runs limit")
    expect_outcome(me, "Stopped at 4 of 10 cells.")
    expect(me.page.frame_locator("#batch-outcome iframe").locator("body")).to_contain_text("4 cells")
    assert len(tokens_sent(space)) == 2

    monkeypatch.setattr(space, "spent", True)
    me.press("Resume the batch")
    expect_outcome(me, "3s left")
    expect_outcome(me, "6 cells not yet asked")
    assert len(tokens_sent(space)) == 3

    space.spent, space.runs_left = False, 2
    me.press("Resume the batch")
    expect_outcome(me, "10 cells done, 4 from an earlier run.")
    assert len(tokens_sent(space)) == 5


@pytest.mark.browser
def test_a_batch_takes_its_pages_latest_token_and_stops_at_an_expired_one(space, batch_page, monkeypatch):
    me, first_call_may_end = batch_page, threading.Event()
    second, third = "e30.e30.second", "e30.e30.third"

    def expire_last_token():
        first_call_may_end.wait(SLOW_MS / 1000)
        space.expired_tokens = {tokens_sent(space)[-1]}

    monkeypatch.setattr(space, "expired_tokens", set())
    monkeypatch.setattr(space, "before_release", expire_last_token)
    me.press("Run the batch")
    expect_outcome(me, "Keep this page in view")
    eventually(lambda: me.page.wait_for_timeout(50) or tokens_sent(space))  # Playwright works only during its waits.
    me.page.set_extra_http_headers({"X-IP-Token": second})
    for _ in range(3):  # The page asks for the status again only when it has had the last.
        me.page.wait_for_event("request", lambda request: "/queue/join" in request.url)
    first_call_may_end.set()
    expect_outcome(me, "Expired ZeroGPU proxy token")
    expect_outcome(me, "Stopped at 8 of 10 cells.")
    assert tokens_sent(space) == [VISITOR, second, second]

    me.page.set_extra_http_headers({"X-IP-Token": third})
    me.press("Resume the batch")
    expect_outcome(me, "10 cells done, 8 from an earlier run.")
    assert tokens_sent(space)[3:] == [third]
