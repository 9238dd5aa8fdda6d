"""Sequences that share their steps get the logits that they have alone."""

import math
import shutil
import time
from collections import defaultdict
from concurrent.futures import Future, wait
from dataclasses import replace
from threading import Event

import pytest
import torch
from transformers import PreTrainedModel

from tests import tiny
from tests.engine.test_decode import graphed
from tests.support import CAT, collect, request, token_ids, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Answer, Progress, Token
from vlmdemo.engine.background import run_in_thread
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.admission import estimate_demand
from vlmdemo.engine.local.decode.decoder import Decoder
from vlmdemo.engine.local.sampling import Sampler
from vlmdemo.engine.local.scheduler import Scheduler
from vlmdemo.engine.local.task import Task


class EqualStepsScheduler(Scheduler):
    """Charges every step one second, so that the order of steps does not depend on the machine's speed."""

    def record_prefill(self, task, seconds):
        super().record_prefill(task, 1)

    def record_decode(self, batch, seconds):
        super().record_decode(batch, 1)


class ByHand:
    """Drives the scheduler a step at a time on the test's own thread, in place of the device loop.

    It shows the order of steps exactly, but nothing of threads, streams or Stop. Test those on the engine itself.
    """

    def __init__(self, engine):
        self.engine = engine
        self.scheduler = EqualStepsScheduler(engine.pool, engine._settings)

    def send(self, asked, visitor, kind="answer"):
        """Add a request, and return its task, whose `answer` and `outcome` are filled in as it is stepped."""
        job = replace(self.engine._make_answer_job(replace(asked, visitor=visitor)), kind=kind)
        task = Task(job, estimate_demand(job, self.engine.pool))
        task.answer = Answer()
        task.outcome = None
        task.read_at = math.inf  # As if its caller were always waiting for an event, so that it never pauses.
        self.scheduler.add(task)
        return task

    def step(self):
        tasks = list(self.scheduler.tasks)
        self.scheduler.admit()
        self.scheduler.step()
        wait([task.waits_for for task in tasks if isinstance(task.waits_for, Future)], 1)
        for task in tasks:
            while not task.events.empty():
                event = task.events.get()
                if isinstance(event, bool | Exception):
                    task.outcome = event
                else:
                    task.answer.add(event)

    def until(self, condition):
        """Step until the condition holds, and return the number of steps."""
        steps = 0
        while not condition():
            assert self.scheduler.tasks
            self.step()
            steps += 1
        return steps

    def finish(self):
        self.until(lambda: not self.scheduler.tasks)


@pytest.fixture
def logits_by_seed(monkeypatch, steady_threads):
    """Collects the logits of every token that is sampled, under the seed of its answer."""
    seen = defaultdict(list)
    sample = Sampler.__call__

    def record_and_sample(sampler, logits):
        seen[sampler.seed].append(logits.clone())
        return sample(sampler, logits)

    monkeypatch.setattr(Sampler, "__call__", record_and_sample)
    return seen


def loaded(engine, model):
    """Load the model, and return a `ByHand` for the engine."""
    list(engine.load(request(model, user("Hi"))))
    return ByHand(engine)


@pytest.mark.parametrize("name", tiny.ALL)
@pytest.mark.parametrize("method", ["lean", "graph"])
def test_with_mixed_lengths_stops_and_joins(
    engine, tiny_model, clip_path, tmp_path, monkeypatch, batches, logits_by_seed, name, method
):
    def asked(model):
        turns = user("Hi"), user("What?", CAT), user("Long " * 110), user("When?", clip_path), user("What?", CAT)
        options = {"temperature": 1.0, "budget": 400, "presence_penalty": 0.5}
        lengths = 45, 12, 40, 25, 30
        return [request(model, turn, seed=at, max_new_tokens=lengths[at], **options) for at, turn in enumerate(turns)]

    # A token from the middle of one answer becomes the one that ends any.
    model = shutil.copytree(tiny_model(name), tmp_path / "stopping")
    stop = token_ids(collect(engine.answer(asked(tiny_model(name))[4])))[20]
    tiny.edit_json(model / "generation_config.json", eos_token_id=[stop])
    logits_by_seed.clear()
    alone = [collect(engine.answer(each)) for each in asked(model)]
    expected = dict(logits_by_seed)
    logits_by_seed.clear()
    batches.clear()

    monkeypatch.setattr("vlmdemo.engine.local.decode.decoder._STEPS_BEFORE_RECORDING", 1)
    loop = loaded(graphed(monkeypatch) if method == "graph" else Engine(Settings(device="cpu")), model)
    tasks = []
    for at, each in enumerate(asked(model)):
        tasks.append(loop.send(each, str(at)))
        loop.until(lambda at=at: len(tasks[-1].answer.tokens) >= at % 2 * 2 or tasks[-1].answer.finish)
    loop.until(lambda: len(tasks[2].answer.tokens) >= 15 or tasks[2].answer.finish)
    tasks[2].cancelled = True
    loop.finish()

    assert "stop" in {each.finish for each in alone}
    assert max(size for size, how in batches if how == method or "moe" in name) >= 3
    for seed, (task, own) in enumerate(zip(tasks, alone, strict=True)):
        count = len(task.answer.tokens) if seed == 2 else len(own.tokens)
        assert token_ids(task.answer) == token_ids(own)[:count]
        torch.testing.assert_close(logits_by_seed[seed], expected[seed][:count], atol=2e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"four_bit_method": "nf4"}], ids=["int4", "nf4"])
def test_in_4_bit(tiny_model, batches, logits_by_seed, settings):
    engine, options = Engine(Settings(device="cpu", **settings)), {"four_bit": True, "temperature": 1e-9}
    asked = [request(tiny_model("isaac"), user("Hi" * at), seed=at, max_new_tokens=12, **options) for at in (1, 9)]
    for each in asked:
        collect(engine.answer(each))
    expected = {seed: torch.stack(logits_by_seed.pop(seed)) for seed in (1, 9)}
    loop = ByHand(engine)
    for each in asked:
        loop.send(each, "")
    loop.finish()
    assert (2, "lean") in batches
    for seed, own in expected.items():
        assert (torch.stack(logits_by_seed[seed]) - own).norm() / own.norm() < 0.03


def test_one_at_a_time_is_a_setting(tiny_model, batches):
    loop = loaded(Engine(Settings(device="cpu", max_running=1)), tiny_model("isaac"))
    tasks = [loop.send(request(tiny_model("isaac"), user("Hi")), visitor) for visitor in "aab"]
    loop.until(lambda: tasks[2].answer.tokens)
    assert [len(task.answer.tokens) for task in tasks] == [8, 0, 1]  # and visitors take turns
    loop.finish()
    assert {size for size, _ in batches} == {1}


def test_a_failure_in_a_shared_step_is_that_sequences_alone(engine, tiny_model, monkeypatch):
    asked = [request(tiny_model("isaac"), user("Hi"), temperature=1, seed=seed, max_new_tokens=30) for seed in (1, 2)]
    expected, loop, choose = token_ids(collect(engine.answer(asked[0]))), ByHand(engine), Sampler.__call__
    sound, failing = (loop.send(each, "") for each in asked)
    loop.until(lambda: failing.answer.tokens and sound.answer.tokens)
    monkeypatch.setattr(Sampler, "__call__", lambda self, row: choose(self, row) if self.seed == 1 else row[2**60])
    loop.finish()
    assert token_ids(sound.answer) == expected
    assert type(failing.outcome) is IndexError


def test_an_answers_time_is_its_own(tiny_model, monkeypatch, batches):
    """On a clock that only the model moves: a second for each row of a step, and ten for each crop."""
    now_s = 0.0
    decode = Decoder.__call__

    def pass_time(seconds):
        nonlocal now_s
        now_s += seconds

    def decode_slowly(decoder, rows):
        pass_time(len(rows))
        return decode(decoder, rows)

    monkeypatch.setattr("vlmdemo.engine.local.steps.time.perf_counter", lambda: now_s)
    monkeypatch.setattr(Decoder, "__call__", decode_slowly)
    loop = loaded(Engine(Settings(device="cpu")), model := tiny_model("qwen3_vl"))
    tower = loop.engine.pool.models[0].network.model.model.visual
    tower.register_forward_hook(lambda *_: pass_time(10))
    texts = [loop.send(request(model, user("Hi"), max_new_tokens=21), visitor) for visitor in "abc"]
    loop.until(lambda: texts[0].answer.tokens)
    looking = loop.send(request(model, user("Hi", CAT), max_new_tokens=21), "d")
    loop.finish()
    assert max(size for size, _ in batches) >= 3
    assert [task.answer.tokens[-1].seconds for task in texts] == [20] * 3
    assert looking.answer.first_token_s == 10
    assert looking.answer.tokens_per_s == 1


@pytest.mark.parametrize("other_model", ["isaac", "qwen3_vl"])
@pytest.mark.parametrize("visitors", [1, 34])
def test_a_short_question_starts_within_a_few_steps_beside_34_long_ones(tiny_model, other_model, visitors):
    engine = Engine(Settings(device="cpu", stop_on_repeat=False))
    loaded(engine, tiny_model(other_model))
    loop = loaded(engine, tiny_model("isaac"))
    long = [
        loop.send(request(tiny_model("isaac"), user("Hi"), max_new_tokens=999), str(at % visitors)) for at in range(34)
    ]
    loop.until(lambda: all(len(task.answer.tokens) > 5 for task in long if task.is_running))
    assert sum(bool(task.answer.tokens) for task in long) == (8 if visitors == 1 else 34)
    short = loop.send(request(tiny_model(other_model), user("Hi")), "newcomer")
    assert loop.until(lambda: short.answer.tokens) <= 5
    assert loop.until(lambda: short.answer.finish) <= 20
    assert [task.outcome for task in long] == [None] * 34


def test_a_visitor_whose_queue_is_full_shuts_nobody_else_out(tiny_model):
    loop = loaded(Engine(Settings(device="cpu", max_running=1, max_queue=2)), tiny_model("isaac"))
    tasks = [loop.send(request(tiny_model("isaac"), user("Hi")), visitor) for visitor in "aaaabc"]
    assert [isinstance(task.events.get() if task.has_ended else None, UserError) for task in tasks] == [
        visitor.isupper() for visitor in "aaaAbC"
    ]


def test_requests_on_one_file_encode_and_read_it_once(tiny_model, encoder_runs, batches):
    loop = loaded(Engine(Settings(device="cpu")), model := tiny_model("qwen3_vl"))
    tasks = [loop.send(request(model, user("What?", CAT), max_new_tokens=40), "") for _ in range(3)]
    loop.finish()
    assert [task.answer.started.prompt_tokens - task.answer.started.reused_tokens for task in tasks[1:]] == [1, 1]
    assert len(encoder_runs) == 1
    assert max(batches)[0] == 3


def test_a_sequence_that_loses_its_row_in_mid_prompt_goes_on(engine, tiny_model):
    """It takes over an idle cache that is still in the shared one, from which two that decode then push it."""
    model, loop = tiny_model("qwen3_vl"), loaded(Engine(Settings(device="cpu")), tiny_model("qwen3_vl"))
    list(loop.engine.answer(request(model, user("Hi"))))
    tasks = [loop.send(request(model, user("Hi"), max_new_tokens=n), str(n)) for n in (6, 40, 41)]
    shared = loop.engine.pool.models[0].caches.shared
    with torch.inference_mode():
        shared.reserve(loop.engine.pool.models[0].caches.prefixes.idle, 4, 2048, lambda: 10**9)
    loop.until(lambda: tasks[0].outcome)
    late = loop.send(asked := request(model, user("Long " * 300)), "late")
    loop.finish()
    assert late.outcome is True
    assert token_ids(late.answer) == token_ids(collect(engine.answer(asked)))


def test_a_visitors_later_request_is_not_passed_by_newcomers_for_ever(tiny_model):
    loop = loaded(Engine(Settings(device="cpu", max_running=1)), model := tiny_model("isaac"))
    own = [loop.send(request(model, user("Hi")), "a") for _ in range(2)]
    others = [loop.send(request(model, user("Hi")), "first")]
    while not own[1].answer.tokens:
        loop.until(lambda: others[-1].answer.tokens or own[1].answer.tokens)
        others.append(loop.send(request(model, user("Hi")), str(len(others))))
        assert len(others) < 5


def test_a_model_that_does_not_fit_waits_for_those_running_and_not_for_a_whole_flood(tiny_model):
    loop = loaded(Engine(Settings(device="cpu", memory_gb=0.0024)), model := tiny_model("molmo2"))
    flood = [loop.send(request(model, user("Hi"), max_new_tokens=5 + 2 * at), "a") for at in range(16)]
    other = loop.send(request(tiny_model("qwen3_vl"), user("Hi")), "b")
    loop.until(lambda: other.answer.tokens)
    assert sum(bool(task.answer.tokens) for task in flood) == 8
    loop.finish()


def test_an_answer_keeps_half_the_device_beside_many_pictures(tiny_model):
    loop = loaded(Engine(Settings(device="cpu")), model := tiny_model("idefics3"))
    talking = loop.send(request(model, user("Hi"), max_new_tokens=99), "talking")
    loop.until(lambda: talking.answer.tokens)
    for at in range(6):
        loop.send(request(model, user("Hi", CAT), budget="released"), str(at))
    assert loop.until(lambda: len(talking.answer.tokens) > 10) <= 21


def test_closing_a_stream_waits_for_nobody_elses_step(tiny_model):
    engine, entered, go_on = Engine(Settings(device="cpu", stop_on_repeat=False)), Event(), Event()
    own = engine.answer(request(model := tiny_model("qwen3_vl"), user("Hi"), max_new_tokens=9000))
    next(event for event in own if isinstance(event, Token))
    waits = []

    def hold_the_step(*_):
        entered.set()
        waits.append(go_on.wait(20))

    tower = engine.pool.models[0].network.model.model.visual
    tower.register_forward_pre_hook(hold_the_step)
    other = run_in_thread(lambda: collect(engine.answer(replace(request(model, user("Hi", CAT)), visitor="other"))))
    entered.wait(60)
    next(event for event in own if isinstance(event, Progress))  # so that its caller can stop it
    own.close()
    go_on.set()
    assert other.result().finish == "length"
    assert waits == [True]


def test_no_step_runs_and_no_other_model_is_built_while_one_is(tiny_model, tmp_path, monkeypatch):
    """transformers changes torch's default dtype meanwhile, for every thread."""
    engine, dtypes = Engine(Settings(device="cpu", dtype="bfloat16", stop_on_repeat=False)), set()
    unseen = shutil.copytree(tiny_model("isaac"), tmp_path / "unseen")
    list(engine.load(request(tiny_model("qwen3_vl"), user("Hi"))))
    head, building = engine.pool.models[0].network.model.lm_head, Event()
    head.register_forward_hook(lambda *_: dtypes.add(torch.get_default_dtype()))
    usual, overlaps = PreTrainedModel.post_init, []

    def slowly(model):
        overlaps.append(building.is_set())
        building.set()
        time.sleep(0.1)
        building.clear()
        usual(model)

    monkeypatch.setattr(PreTrainedModel, "post_init", slowly)
    asked = [(tiny_model("qwen3_vl"), 600), (tiny_model("molmo2"), 2), (unseen, 2)]
    asked = [request(model, user("Hi"), max_new_tokens=count) for model, count in asked]
    for answer in [run_in_thread(lambda each=each: collect(engine.answer(each))) for each in asked]:
        assert answer.result().finish == "length"
    assert dtypes == {torch.float32}
    assert set(overlaps) == {False}
    assert torch.get_default_dtype() == torch.float32
