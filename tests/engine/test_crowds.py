"""One request's fate is its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import tiny
from tests.serving import eventually
from tests.support import CAT, ask, assistant, collect, noise, request, token_ids, user
from vlmdemo.answer import Progress, Token
from vlmdemo.batch.questions import of_folder
from vlmdemo.batch.run import Batch
from vlmdemo.chat.column import Column
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.sampling import Sampler
from vlmdemo.errors import UserError
from vlmdemo.request import Options
from vlmdemo.settings import Settings


def until_token(events):
    return next(event for event in events if isinstance(event, Token))


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_an_exception_in_mid_answer_leaves_the_next_request_right(engine, tiny_model, monkeypatch, name):
    asked = request(tiny_model(name), user("Hi", CAT), budget=200)
    expected, events = token_ids(collect(engine.answer(asked))), engine.answer(asked)
    until_token(events)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Sampler, "__call__", lambda self, logits: 1 / 0)
        list(events)
    assert token_ids(collect(engine.answer(asked))) == expected


def test_a_model_in_use_is_not_unloaded_for_one_that_waits(tiny_model):
    engine = Engine(Settings(device="cpu", memory_gb=0.0024))
    first, second = (engine.answer(request(tiny_model(name), user("Hi"))) for name in ("molmo2", "qwen3_vl"))
    until_token(first)
    loaded = engine.pool.models
    assert [next(second), next(second)] == [Progress("Waiting for 1 earlier request")] * 2
    assert engine.pool.models == loaded
    assert [collect(events).finish for events in (first, second)] == ["length"] * 2
    assert [model.checkpoint.id for model in engine.pool.models] == [tiny_model("qwen3_vl")]


def test_a_chat_waits_for_one_cell_of_a_batch_and_no_more(engine, tiny_model, tmp_path):
    model = tiny_model("isaac")
    for number in range(6):
        noise((64, 64), number).save(tmp_path / f"{number}.png")
    batch = Batch(
        of_folder(tmp_path, ["Hi"], tmp_path / "out"), [Column(model)], Options(max_new_tokens=4), tmp_path / "out"
    )
    steps = batch.run(engine, Settings())
    next(step for step in steps if isinstance(step, Progress) and "0.png" in step.message)
    chat = engine.answer(request(model, user("Hi")))
    assert next(chat) == Progress("Waiting for 1 earlier request")
    with ThreadPoolExecutor(1) as thread:
        rest = thread.submit(list, steps)
        until_token(chat)
        assert eventually(lambda: len(batch.lines)) == 1
        chat.close()
        rest.result()
    assert len(batch.lines) == 6


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_conversation_that_is_too_long_is_refused_before_the_model_loads(tiny_model, encoder_runs, name):
    engine, turns = Engine(Settings(device="cpu")), [user("word " * 8000, CAT), assistant("Yes.")] * 8
    with pytest.raises(UserError, match=r"at least [\d,]+ tokens \([\d,]+ of them visual\).* room for [\d,]+\. \w+"):
        ask(engine, tiny_model(name), *turns, user("And?"))
    assert (engine.pool.models, encoder_runs) == ((), [])


def test_threads_that_ask_at_once_each_get_their_own_answer(engine, tiny_model, tmp_path):
    requests, gate = [], threading.Barrier(8)
    for number, name in enumerate(tiny.FAMILIES * 2):
        noise((64, 64), number).save(path := tmp_path / f"{number}.png")
        requests.append(request(tiny_model(name), user("Hi", path), budget=200))
    expected = [token_ids(collect(engine.answer(each))) for each in requests]

    def answer(asked):
        gate.wait()
        return token_ids(collect(engine.answer(asked)))

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(answer, requests)) == expected
