"""One job's error, or its Stop, costs other jobs nothing. These tests run the real device loop."""

import math
import shutil
import threading
from dataclasses import replace

import pytest
from jinja2 import TemplateError

from tests.serving import eventually
from tests.support import CAT, ask, collect, request, token_ids, user
from vlmdemo.core.errors import FileError, ModelUnable, UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Progress, Token
from vlmdemo.engine.background import DEVICE_THREAD, run_in_thread
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local import pool, run
from vlmdemo.engine.local.decode.decoder import Decoder
from vlmdemo.engine.local.sampling import Sampler
from vlmdemo.engine.local.sequence import Sequence
from vlmdemo.families.other.prompt import ProcessorPrompter
from vlmdemo.media import Picture


class Panic(BaseException):
    """Rust libraries, such as tokenizers and llguidance, raise an error like this one, which is no Exception."""


@pytest.fixture
def engine():
    return Engine(Settings(device="cpu", stop_on_repeat=False))


@pytest.fixture
def bystander(engine, tiny_model, lockstep, steady_threads):
    """Begin an answer. Calling the result reads it to its end, and checks that it has the tokens that it has alone."""
    asked = replace(request(tiny_model("isaac"), user("Hi"), max_new_tokens=20), visitor="bystander")
    expected = token_ids(collect(engine.answer(asked)))
    events = engine.answer(asked)
    first = next(event for event in events if isinstance(event, Token))

    def finishes():
        reading = run_in_thread(lambda: [event.id for event in events if isinstance(event, Token)], daemon=True)
        assert [first.id, *reading.result(20)] == expected

    return finishes


class Gate:
    """Holds the calls of a function until it is opened."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.opened = threading.Event(), threading.Event()
        function = getattr(owner, name)

        def held(*arguments):
            self.reached.set()
            self.opened.wait(60)
            return function(*arguments)

        monkeypatch.setattr(owner, name, held)

    def read_until_reached(self, events):
        next(event for event in events if self.reached.is_set())


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def test_an_error_in_admission_ends_only_that_job(engine, tiny_model, bystander, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("vlmdemo.engine.local.scheduler.can_fit_together", raising(OSError("no memory figures")))
        with pytest.raises(OSError, match="no memory figures"):
            ask(engine, tiny_model("isaac"), user("Hi"))
    bystander()


def test_a_panic_in_a_step_ends_only_that_job(engine, tiny_model, bystander, monkeypatch):
    monkeypatch.setattr(run, "build_prompt", raising(Panic("in the tokenizer")))
    with pytest.raises(BaseException, match="in the tokenizer") as raised:
        ask(engine, tiny_model("isaac"), user("Hi"))
    bystander()
    assert isinstance(raised.value, Exception)  # or it would end a whole batch or comparison


def test_a_panic_in_a_decode_step_ends_only_that_job(engine, tiny_model, bystander, monkeypatch):
    sample = Sampler.__call__
    events = engine.answer(request(tiny_model("isaac"), user("Hi"), temperature=1, seed=7))
    next(event for event in events if isinstance(event, Token))
    fail = raising(Panic("in the mask"))
    monkeypatch.setattr(Sampler, "__call__", lambda self, row: (fail if self.seed == 7 else sample)(self, row))
    with pytest.raises(BaseException, match="in the mask"):
        collect(events)
    bystander()


@pytest.fixture
def shared_steps(engine, tiny_model, monkeypatch, steady_threads):
    return SharedSteps(engine, tiny_model("isaac"), monkeypatch)


class SharedSteps:
    """Runs a short answer beside a long one, so that their decode steps are batched."""

    LONG_SEED = 7

    def __init__(self, engine, model, monkeypatch):
        monkeypatch.setattr("vlmdemo.engine.local.task.PAUSE_AFTER_S", math.inf)  # The long one runs on unread.
        self.engine = engine
        self.monkeypatch = monkeypatch
        self.short = request(model, user("Hi"), max_new_tokens=30)
        self.short_tokens = token_ids(collect(engine.answer(self.short)))
        # It is in effect greedy, so it never stops early, but it has a seed to be told by.
        long = request(model, user("Hello"), max_new_tokens=8000, temperature=1e-9, seed=self.LONG_SEED)
        self.long_events = engine.answer(long)
        self.batch_sizes = []

    def run(self, during_batch):
        """Call `during_batch` inside the first batched step, and check that the short answer is as it is alone."""
        decode = Decoder.__call__

        def decode_and_interfere(decoder, rows):
            self.batch_sizes.append(len(rows))
            if len(rows) == 2 and self.batch_sizes.count(2) == 1:
                during_batch()
            return decode(decoder, rows)

        self.monkeypatch.setattr(Decoder, "__call__", decode_and_interfere)
        next(event for event in self.long_events if isinstance(event, Token))
        reading = run_in_thread(lambda: collect(self.engine.answer(self.short)), daemon=True)
        assert token_ids(reading.result(60)) == self.short_tokens


def test_an_error_in_a_batched_step_ends_only_the_job_at_fault(shared_steps, monkeypatch):
    sample = Sampler.__call__

    def fail_for_the_long_answer(sampler, logits):
        if sampler.seed == SharedSteps.LONG_SEED:
            raise IndexError("in the sampler")
        return sample(sampler, logits)

    shared_steps.run(during_batch=lambda: monkeypatch.setattr(Sampler, "__call__", fail_for_the_long_answer))
    assert shared_steps.batch_sizes.count(2) == 1
    with pytest.raises(IndexError, match="in the sampler"):
        collect(shared_steps.long_events)


def test_stop_during_a_batched_step_ends_only_that_job_and_before_the_next_step(engine, shared_steps):
    def stop_the_long_answer():
        run_in_thread(shared_steps.long_events.close, daemon=True).result(20)

    shared_steps.run(during_batch=stop_the_long_answer)
    assert shared_steps.batch_sizes.count(2) == 1
    assert engine.pool.models[0].is_idle


def test_a_prefetch_that_fails_as_it_gives_way_ends_alone(engine, tiny_model, lockstep, monkeypatch):
    prefetch = engine.prefetch(replace(request(tiny_model("isaac"), user("", CAT)), visitor="typing"))
    next(event for event in prefetch if event.message.startswith("Looking"))
    end = Sequence.end

    def fail_once(*arguments):
        monkeypatch.setattr(Sequence, "end", end)
        raise ValueError("in the clean-up")

    monkeypatch.setattr(Sequence, "end", fail_once)
    monkeypatch.setattr("vlmdemo.engine.local.scheduler.can_fit_together", lambda *arguments: False)
    assert ask(engine, tiny_model("isaac"), user("Hi")).finish == "length"
    with pytest.raises(ValueError, match="in the clean-up"):
        list(prefetch)


def test_a_file_that_cannot_be_read_does_not_fail_a_request_on_its_copy(engine, tiny_model, tmp_path, monkeypatch):
    lost, kept = (user("What?", shutil.copy(CAT, tmp_path / name)) for name in ("lost.png", "kept.png"))
    gate = Gate(monkeypatch, Picture, "load")
    failing = engine.answer(replace(request(tiny_model("isaac"), lost), visitor="one"))
    gate.read_until_reached(failing)
    sound = engine.answer(replace(request(tiny_model("isaac"), kept), visitor="another"))
    next(event for event in sound if isinstance(event, Progress) and event.message.startswith("Looking"))
    (tmp_path / "lost.png").unlink()
    gate.opened.set()
    with pytest.raises(FileError, match=r"lost\.png"):
        collect(failing)
    assert collect(sound).finish == "length"


def test_stop_on_a_model_of_no_family_does_not_wait_for_its_decoder(engine, tiny_model, bystander, monkeypatch):
    gate = Gate(monkeypatch, Picture, "load")
    events = engine.answer(request(tiny_model("llava"), user("What?", CAT)))
    gate.read_until_reached(events)
    events.close()
    try:
        bystander()
    finally:
        gate.opened.set()


def test_stop_during_a_load_does_not_wait_for_the_disk(engine, tiny_model, bystander, monkeypatch):
    gate = Gate(monkeypatch, pool, "load")
    events = engine.answer(request(tiny_model("qwen3_vl"), user("Hi")))
    gate.read_until_reached(events)
    events.close()
    try:
        bystander()
    finally:
        gate.opened.set()
    eventually(lambda: DEVICE_THREAD not in [thread.name for thread in threading.enumerate()])
    assert len(engine.pool.models) == 1


def test_the_next_load_begins_when_a_stopped_one_has_ended(engine, tiny_model, monkeypatch):
    gate = Gate(monkeypatch, pool, "load")
    stopped = engine.answer(request(tiny_model("qwen3_vl"), user("Hi")))
    gate.read_until_reached(stopped)
    stopped.close()
    gate.reached.clear()
    following = engine.answer(request(tiny_model("isaac"), user("Hi")))
    assert all(isinstance(next(following), Progress) for _ in range(4))
    assert not gate.reached.is_set()
    gate.opened.set()
    assert collect(following).finish == "length"


def wrapped_memory_error():
    """Return the error that transformers makes of any failure to build a tensor."""
    error = ValueError("Unable to create tensor")
    error.__cause__ = MemoryError()
    return error


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (MemoryError(), UserError, "ran out of memory"),
        (wrapped_memory_error(), UserError, "ran out of memory"),
        (OSError("Too many open files"), OSError, "Too many open files"),
        (ValueError("One image at most"), ModelUnable, "refuses this conversation"),
        (TemplateError("System role not supported"), ModelUnable, "refuses this conversation"),
    ],
    ids=["memory", "wrapped memory", "system", "processor", "template"],
)
def test_only_a_processors_refusal_counts_against_the_model(engine, tiny_model, monkeypatch, error, kind, message):
    monkeypatch.setattr(ProcessorPrompter, "build_inputs", raising(error))
    with pytest.raises(Exception, match=message) as raised:
        ask(engine, tiny_model("llava"), user("Hi"))
    assert type(raised.value) is kind
