"""Work done while the user types."""

import threading
from dataclasses import replace

import pytest

from tests import tiny
from tests.engine.test_together import loaded
from tests.support import CAT, COFFEE, assistant, collect, request, token_ids, user
from vlmdemo.core.settings import Settings, load_settings
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local import pool

pytestmark = pytest.mark.quick("qwen3_vl")


@pytest.fixture
def fresh(lockstep):
    return Engine(Settings(device="cpu"))


@pytest.fixture
def draft(tiny_model):
    return replace(request(tiny_model("idefics3"), user("", CAT), budget="released"), visitor="typist")


def outcome(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def until(steps, words):
    next(step for step in steps if words in step.message)
    return steps


@pytest.mark.parametrize("name", tiny.ALL)
@pytest.mark.parametrize("later_turn", [False, True])
def test_only_the_question_is_left_to_compute(fresh, engine, tiny_model, encoder_runs, name, later_turn):
    history = [user("What?", COFFEE), assistant("Coffee.")] * later_turn
    assert outcome(fresh.prefetch(request(tiny_model(name), *history, user("", CAT), system="Be brief.")))
    encoder_runs.clear()
    asked = request(tiny_model(name), *history, user("Who?", CAT), system="Be brief.")
    answer = collect(fresh.answer(asked))
    assert not encoder_runs
    assert answer.started.prompt_tokens - answer.started.reused_tokens < 20
    assert token_ids(answer) == token_ids(collect(engine.answer(asked)))


def test_sending_halfway_goes_on_from_the_same_crop(fresh, draft, encoder_runs):
    ahead = until(fresh.prefetch(draft), "crop 5 of 13")
    events = fresh.answer(replace(draft, turns=(user("What?", CAT),)))
    assert next(each for each in events if "crop" in getattr(each, "message", "")).message.endswith("crop 5 of 13")
    assert outcome(ahead) is False
    assert collect(events).finish == "length"
    assert len(encoder_runs) == 13


def test_gives_way_to_another_visitor_within_a_step_and_then_goes_on(fresh, draft, encoder_runs):
    loop = loaded(fresh, draft.model)
    ahead = loop.send(draft, draft.visitor, "prefetch")
    loop.until(lambda: len(encoder_runs) == 4)
    other = loop.send(request(draft.model, user("Hi")), "other")
    loop.until(lambda: other.outcome)
    assert len(encoder_runs) == 4
    assert ahead.status == Progress("Waiting for the device")
    loop.finish()
    assert ahead.outcome is True
    assert len(encoder_runs) == 13


def test_a_request_goes_before_work_that_was_waiting_longer(draft, encoder_runs):
    loop = loaded(Engine(Settings(device="cpu", max_running=1)), draft.model)
    loop.send(request(draft.model, user("Hi")), "first")
    ahead, second = loop.send(draft, draft.visitor, "prefetch"), loop.send(request(draft.model, user("Hi")), "second")
    loop.until(lambda: second.outcome)
    assert not encoder_runs
    loop.finish()
    assert ahead.outcome is True


def test_is_dropped_with_its_file(fresh, draft, encoder_runs):
    ahead = until(fresh.prefetch(draft), "crop 2 of 13")
    fresh.cancel_prefetch("someone else")
    next(ahead)
    fresh.cancel_prefetch(draft.visitor)
    assert outcome(ahead) is False
    assert len(encoder_runs) == 2


def test_a_load_under_way_is_finished_for_the_request_that_wants_it(fresh, draft, monkeypatch):
    loads, may_finish, load = [], threading.Event(), pool.load
    monkeypatch.setattr(pool, "load", lambda *arguments: (loads.append(may_finish.wait(60)), load(*arguments))[1])
    ahead = until(until(fresh.prefetch(draft), "Loading"), "Loading")
    events = fresh.answer(replace(draft, turns=(user("Hi"),)))
    assert next(events).message.startswith("Loading")
    assert next(ahead).message.startswith("Loading")
    may_finish.set()
    outcome(ahead)
    assert collect(events).finish == "length"
    assert loads == [True]


def test_nothing_is_downloaded_or_unloaded_on_a_guess(fresh, draft, tiny_model, fake_hub):
    assert outcome(fresh.prefetch(replace(draft, model="allenai/Molmo2-4B"))) is False
    size = fresh.pool.estimate_weights_bytes(resolve(draft.model), False)
    small = Engine(Settings(device="cpu", memory_gb=2 * size / 1e9))
    collect(small.answer(request(draft.model, user("Hi"))))
    assert outcome(small.prefetch(replace(draft, model=tiny_model("smolvlm2")))) is False
    assert [model.checkpoint.id for model in small.pool.models] == [draft.model]


def test_is_off_on_zerogpu_as_graphs_are(draft, monkeypatch):
    monkeypatch.setenv("SPACES_ZERO_GPU", "true")
    settings = load_settings(device="cpu", zero_gpu=False)  # all else as there; test_zerogpu.py has the platform
    engine = Engine(settings)
    assert list(engine.prefetch(draft)) == []
    assert engine.pool.models == ()
    assert settings.cuda_graphs is False
