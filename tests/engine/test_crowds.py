"""One request's fate is its own."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from tests import tiny
from tests.engine.test_decode import graphed
from tests.support import CAT, ask, assistant, collect, noise, request, talk, token_ids, user
from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Progress, Token
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local import pool
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.sampling import Sampler
from vlmdemo.engine.local.sizes import add_working_room, estimate_kv_bytes
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading.sources import read_source
from vlmdemo.evals.batches.running.batch import Batch
from vlmdemo.media import Picture


def until_token(events):
    return next(event for event in events if isinstance(event, Token))


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_an_exception_in_mid_answer_leaves_the_next_request_right(engine, tiny_model, monkeypatch, lockstep, name):
    asked = request(tiny_model(name), user("Hi", CAT), budget=200)
    expected, events = token_ids(collect(engine.answer(asked))), engine.answer(asked)
    until_token(events)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Sampler, "__call__", lambda self, logits: 1 / 0)
        list(events)
    assert token_ids(collect(engine.answer(asked))) == expected


def test_a_model_in_use_is_not_unloaded_for_one_that_waits(tiny_model, lockstep):
    engine = Engine(Settings(device="cpu", memory_gb=0.0024))
    first, second = (engine.answer(request(tiny_model(name), user("Hi"))) for name in ("molmo2", "qwen3_vl"))
    until_token(first)
    loaded = engine.pool.models
    assert [next(second), next(second)] == [Progress("Waiting for 1 earlier request")] * 2
    assert engine.pool.models == loaded
    assert [collect(events).finish for events in (first, second)] == ["length"] * 2
    assert [model.checkpoint.id for model in engine.pool.models] == [tiny_model("qwen3_vl")]


def test_an_unread_stream_pauses_and_holds_nobody_up(tiny_model, monkeypatch):
    monkeypatch.setattr("vlmdemo.engine.local.task.PAUSE_AFTER_S", 0.05)
    engine = Engine(Settings(device="cpu", max_running=1, stop_on_repeat=False))
    endless, short = (request(tiny_model("isaac"), user("Hi"), max_new_tokens=count) for count in (8000, 8))
    until_token(left := engine.answer(endless))
    expected = token_ids(collect(engine.answer(short)))
    (kv,) = engine.pool.models[0].caches.prefixes.running
    length = kv.length
    pairs = zip(*((event.id for event in engine.answer(short) if isinstance(event, Token)) for _ in "ab"), strict=True)
    assert list(pairs) == list(zip(expected, expected, strict=True))
    assert kv.length == length
    assert sum(1 for _ in islice(left, length + 1)) > length  # it goes on when it is read again
    left.close()


def test_an_unread_stream_is_ended_when_its_memory_is_needed(tiny_model, monkeypatch, lockstep):
    monkeypatch.setattr("vlmdemo.engine.local.scheduler.EVICT_AFTER_S", 0.1)
    engine = Engine(Settings(device="cpu", memory_gb=0.0024))
    until_token(left := engine.answer(request(tiny_model("molmo2"), user("Hi"))))
    assert ask(engine, tiny_model("qwen3_vl"), user("Hi")).finish == "length"
    with pytest.raises(UserError, match="nobody was reading it"):
        list(left)


@pytest.mark.slow
def test_chats_made_in_threads_share_one_engine_and_their_process_ends_cleanly(tiny_model):
    program = """import sys, threading, vlmdemo
from concurrent.futures import ThreadPoolExecutor
chats = list(ThreadPoolExecutor(9).map(lambda _: vlmdemo.Chat(sys.argv[1], max_new_tokens=8000), range(9)))
streams = [chat.stream("Hi") for chat in chats]
assert len(set(ThreadPoolExecutor(9).map(next, streams))) == 1
assert len(vlmdemo.api.python._get_engine().pool.models[0].caches.prefixes.running) == 9
threading.Thread(target=vlmdemo.Chat(sys.argv[1]).ask, args=["Hi"], daemon=True).start()"""
    environment = os.environ | {"VLMDEMO_STOP_ON_REPEAT": "off", "VLMDEMO_DEVICE": "cpu"}
    command = [sys.executable, "-c", program, tiny_model("isaac")]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert ended.returncode == 0, ended.stderr
    assert "Traceback" not in ended.stderr, ended.stderr


def test_others_go_on_while_a_file_is_decoded_or_a_model_loads(tiny_model, monkeypatch):
    engine, go_on = Engine(Settings(device="cpu")), threading.Event()
    ask(engine, tiny_model("isaac"), user("Hi"))
    for owner, name in ((Picture, "load"), (pool, "load")):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, usual=usual: go_on.wait(60) and usual(*given))
    held = [
        engine.answer(request(tiny_model(name), user("Hi", *files)))
        for name, files in (("isaac", [CAT]), ("molmo2", []))
    ]
    for events, words in zip(held, ("Looking", "Loading"), strict=True):
        next(event for event in events if words in getattr(event, "message", ""))
    assert ask(engine, tiny_model("isaac"), user("Hi")).finish == "length"
    assert len(engine.pool.models) == 1
    go_on.set()
    assert [collect(events).finish for events in held] == ["length"] * 2


def test_a_cache_that_cannot_fit_is_refused_before_the_tower_and_one_that_can_waits(
    tiny_model, monkeypatch, encoder_runs, lockstep
):
    engine, model = Engine(Settings(device="cpu")), tiny_model("qwen3_vl")
    weights = ask(engine, model, user("Hi")).started.weights_bytes
    room = weights + estimate_kv_bytes(resolve(model), engine.device, 500)
    monkeypatch.setattr(engine.pool, "measure_available_bytes", lambda cards=None: room)
    for turn in (user("What?", *[CAT] * 5), user("x" * 600, CAT)):
        with pytest.raises(UserError, match=r"[\d,]+ tokens need .* beside the weights .* Lower the budget"):
            ask(engine, model, turn)
    assert not encoder_runs
    first, second = (engine.answer(request(model, user("Hi"), max_new_tokens=250)) for _ in range(2))
    until_token(first)
    assert next(second) == Progress("Waiting for 1 earlier request")
    first.close()
    until_token(second)
    second.close()


def test_a_long_prompt_gets_the_memory_of_a_shared_cache_that_nothing_uses(tiny_model, monkeypatch):
    engine, model = graphed(monkeypatch), tiny_model("qwen3_vl")
    weights = ask(engine, model, user("x" * 1400), max_new_tokens=40).started.weights_bytes
    assert engine.pool.models[-1].caches.shared.nbytes
    cache_room = estimate_kv_bytes(resolve(model), engine.device, 3900)
    room = add_working_room(weights) - weights + cache_room
    monkeypatch.setattr(Device, "free_bytes", lambda self: room - engine.pool.count_cached_bytes())

    events = engine.answer(request(model, user("y" * 3300), max_new_tokens=20))
    engine.pool.cache_limit_bytes = 0  # So that nothing is shelved, and only the job's own memory is counted.
    held = [engine.pool.count_cached_bytes() for event in events if isinstance(event, Token)]
    assert 0 < held[0] <= cache_room


@pytest.mark.parametrize("name", tiny.ALL)
def test_the_foreseen_cache_is_the_real_one(engine, tiny_model, name):
    ask(engine, tiny_model(name), user("Hi"))
    kv = engine.pool.models[-1].caches.prefixes.idle
    assert kv.nbytes == estimate_kv_bytes(resolve(tiny_model(name)), engine.device, kv.capacity)


def test_a_batchs_cells_and_a_comparisons_columns_share_their_steps(engine, tiny_model, tmp_path, batches):
    model, options = tiny_model("isaac"), Options(max_new_tokens=150)
    for number in range(3):
        noise((64, 64), number).save(tmp_path / f"{number}.png")
    questions = read_source(tmp_path, BatchSpec(["Hi"]), tmp_path / "out").questions
    list((batch := Batch(questions, [Column(model)], options, tmp_path / "out")).run(engine, Settings()))
    assert max(batches)[0] > 1
    alone = [ask(engine, model, user("Hi", each.path), max_new_tokens=150).text for each in questions]
    assert [line["text"] for line in batch.lines] == alone
    batches.clear()
    talk(Conversation([Column(model), Column(model, temperature=1.0)], options), engine, user("Hi"))
    assert max(batches)[0] == 2


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_conversation_that_is_too_long_is_refused_before_the_model_loads(tiny_model, encoder_runs, name):
    engine, turns = Engine(Settings(device="cpu")), [user("word " * 8000, CAT), assistant("Yes.")] * 8
    with pytest.raises(UserError, match=r"at least [\d,]+ tokens \([\d,]+ of them visual\).* room for [\d,]+\. \w+"):
        ask(engine, tiny_model(name), *turns, user("And?"))
    assert engine.pool.models == ()
    assert encoder_runs == []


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


@pytest.mark.slow
def test_a_process_may_end_while_the_idle_loop_still_winds_up(tiny_model):
    program = """import contextlib, sys, time, torch, vlmdemo
from vlmdemo.engine.local.cores import ThreadTuner
@contextlib.contextmanager
def winding_up(self):
    yield
    until = time.monotonic() + 3
    while time.monotonic() < until:
        torch.ones(200, 200) @ torch.ones(200, 200)
ThreadTuner.manage_threads = winding_up
vlmdemo.Chat(sys.argv[1], max_new_tokens=2).ask("Hi")
time.sleep(0.5)"""
    command = [sys.executable, "-c", program, tiny_model("isaac")]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr
