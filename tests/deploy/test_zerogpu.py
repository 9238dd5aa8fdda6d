"""The staged Space under the real `spaces` package, which forks a worker and pickles all that goes to it and back."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError

from tests import tiny
from tests.deploy.zero import Scheduler
from tests.serving import eventually, serving
from tests.support import CAT, ROOT, ask, token_ids, user, write_settings

VISITOR = "e30.e30.e30"  # a token, as the platform adds one to each request


@contextmanager
def started(tiny_model, folder, device):
    scheduler, models = Scheduler(), [{"name": name, "id": tiny_model(name)} for name in tiny.FAMILIES]
    write_settings(
        folder / "vlmdemo.toml", *models, {"name": "small", "id": tiny_model("qwen3_vl"), "precision": "4bit"}
    )
    shutil.copy(ROOT / "app.py", folder)
    # A forked process cannot use its parent's OpenMP threads, which only matters where the CPU stands in for a GPU.
    environment = scheduler.environment(folder) | {
        "OMP_NUM_THREADS": "1",
        "MOST_SECONDS": "12",
        "PYTHONPATH": str(ROOT),
    }
    program = (Path(__file__).with_name("zero.py"),)
    with serving(folder / "log", "--device", device, program=program, cwd=folder, **environment) as address:
        scheduler.address = address
        scheduler.client = Client(address, verbose=False, analytics_enabled=False, headers={"X-IP-Token": VISITOR})
        yield scheduler
        scheduler.client.close()
    scheduler.shutdown()


@pytest.fixture(scope="module")
def space(tiny_model, tmp_path_factory):
    with started(tiny_model, tmp_path_factory.mktemp("space"), "cpu") as scheduler:
        yield scheduler


def chat(space, *arguments, **options):
    return space.client.predict(*arguments, **{"max_new_tokens": 8} | options, api_name="/chat")


def test_on_the_imitated_gpu_the_models_are_packed_at_launch_and_requests_are_prepared_without_them(
    tiny_model, tmp_path
):
    with started(tiny_model, tmp_path, "auto") as space:
        assert space.calls == [("/startup-report", {})]
        assert "ZeroGPU tensors packing" in (tmp_path / "log").read_text()
        assert [each["fixed_precision"] for each in space.client.predict(api_name="/models")].count("full") == 4
        assert len(space.client.predict(handle_file(CAT), api_name="/inspect")) == 4
        assert not space.asked("/schedule")
        space.spent = True  # which ends each request where it would need the real GPU
        for model in (*tiny.FAMILIES, "small"):
            with pytest.raises(AppError, match=r"ZeroGPU says: .*quota"):
                chat(space, "Hi", [handle_file(CAT)], model=model)
        assert [each["token"] for each in space.asked("/schedule")] == [VISITOR] * 5


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_forked_worker_answers_as_this_process_does(space, engine, tiny_model, clip_path, name):
    space.idle, workers = False, len(space.asked("/allow"))  # so each call gets a new one
    for path in (CAT, clip_path):
        answer = chat(space, "What is it?", [handle_file(path)], model=name)
        assert answer["token_ids"] == token_ids(ask(engine, tiny_model(name), user("What is it?", path)))
    pids = {int(each["pid"]) for each in space.asked("/allow")[workers:]}
    assert len(pids - {space.address.process.pid}) == 2
    space.idle = True


def test_4bit_is_the_owners_choice(space, tiny_model):
    assert chat(space, "Hi", model="qwen3_vl", four_bit=True)["precision"] == "float32"
    assert chat(space, "Hi", model="small")["precision"].startswith("4bit")
    with pytest.raises(AppError, match="only the models in the list"):
        chat(space, "Hi", model=tiny_model("smolvlm2"))


def test_the_time_asked_for_follows_the_request(space):
    chat(space, "Hi", max_new_tokens=1)
    chat(space, "Hi", max_new_tokens=60)
    chat(space, "Hi " * 2500, max_new_tokens=60)
    first, second, third = (int(each["durationSeconds"]) for each in space.asked("/schedule")[-3:])
    assert first < second < third


def test_what_is_refused_costs_no_quota(space):
    calls = len(space.calls)
    with pytest.raises(AppError, match="has room for"):
        chat(space, "word " * 20_000, model="isaac")
    assert len(space.calls) == calls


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


def test_an_answer_ends_before_the_platform_would_kill_it(space):
    answer = chat(space, "Hi", max_new_tokens=32_000)
    assert (answer["finish"], bool(answer["text"])) == ("time", True)
