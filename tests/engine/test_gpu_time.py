"""How the time of one ZeroGPU call is asked for and shared. Off the platform, `spaces.GPU` simply calls through."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from tests.support import CAT, collect, conversation_of, request, talk, user
from vlmdemo.core.settings import ModelEntry, Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.zerogpu import worker

CHARGED, DAILY_QUOTA_S = 1.5, 120


@pytest.fixture
def lent(tiny_model, monkeypatch):
    """Its clock gains a second each time that it is read, and `asked` has the seconds of each call."""
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=count().__next__))
    entries = tuple(ModelEntry(name, tiny_model(name)) for name in ("isaac", "qwen3_vl", "thinking"))
    engine = Engine(Settings(device="cpu", zero_gpu=True, entries=entries, stop_on_repeat=False))
    engine.asked, on_gpu = [], engine._zero_gpu._call_gpu

    def noting(call):
        engine.asked.append(call.duration_s)
        return on_gpu(call)

    monkeypatch.setattr(engine._zero_gpu, "_call_gpu", noting)
    return engine


def test_an_answer_ends_before_the_platform_would_kill_it(lent):
    answer = collect(lent.answer(request("isaac", user("Hi"), max_new_tokens=32_000)))
    assert answer.finish == "time"
    assert lent.asked[0] * CHARGED <= DAILY_QUOTA_S
    assert lent.asked[0] - 8 < len(answer.tokens) < lent.asked[0]


def test_a_default_answer_asks_for_a_third_of_the_quota_with_the_listed_weights(lent, monkeypatch):
    monkeypatch.setattr(lent.pool, "count_loaded_bytes", lambda: 15 * 10**9)
    turns = user("Hi", CAT), replace(user("cats", CAT), task="detect")
    for model, turn in (("qwen3_vl", turns[0]), ("qwen3_vl", turns[1]), ("thinking", turns[0])):
        assert collect(lent.answer(request(model, turn, max_new_tokens=None))).tokens
    assert max(lent.asked) * CHARGED <= DAILY_QUOTA_S / 3


def test_the_pages_comparison_is_one_call_whose_time_the_columns_share(lent):
    comparison = talk(conversation_of("isaac", "qwen3_vl", max_new_tokens=5000), lent, user("Hi"))
    first, second = (thread[0].answer for thread in comparison.threads)
    assert len(lent.asked) == 1
    assert first.finish == "time"
    assert second.finish == "time"
    assert len(first.tokens) == pytest.approx(len(second.tokens), abs=3)


def test_a_column_whose_picture_cannot_be_prepared_fails_alone(lent, monkeypatch):
    def fail(visual):
        raise ValueError("in the processor")

    monkeypatch.setattr(lent.pool.models[0].network.pixels, "preprocess_ahead", fail)
    comparison = talk(conversation_of("isaac", "qwen3_vl", max_new_tokens=2), lent, user("Hi", CAT))
    failed, sound = (thread[0] for thread in comparison.threads)
    assert "in the processor" in failed.error
    assert sound.answer.finish == "length"
