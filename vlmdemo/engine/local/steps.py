"""How a job talks to its driver, which is the scheduler, or `run_alone` on ZeroGPU.

`run_job` turns a `Job` into a generator. That never blocks, and it computes only for a short while between two yields.
A job may yield:

- an event for its caller, such as `Progress`, `Started` or `Token`;
- its `LoadedModel`, to say that it has its model, or later just to let other jobs take a step;
- a `Future`, to wait for work on another thread. It may be resumed early, and then yields the future again;
- a `DecodeStep`, which the driver runs before it resumes the job, in one batch with others on the same model.

A *step* runs the job until it yields a `Progress` or one of the last three. Other events do not end a step.

The times that an answer reports should not depend on how busy the device was. So they are *solo times*: what the job
would have taken with the device to itself.
"""

import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch

from vlmdemo.engine.answer import Progress, Token
from vlmdemo.engine.background import POLL_S
from vlmdemo.engine.local.decode.lean import Row
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.sampling import Choice, Sampler, choose_tokens

Steps = Generator[Any, None, None]

# The solo time of a batched decode step is the median of recent steps that really ran alone: the *samples*.
_MIN_SOLO_SAMPLES = 3
_MAX_SOLO_SAMPLES = 15

# Samples are kept apart by the sequence's length, in buckets of powers of two. The first reaches up to this length.
_FIRST_BUCKET_TOKENS = 255


@dataclass(eq=False)
class DecodeStep:
    """A job's request to feed one token to its model and choose the next. The driver fills in the last two fields."""

    model: LoadedModel
    row: Row
    sampler: Sampler
    outcome: Choice | Exception | None = None
    solo_s: float = 0.0

    def get_choice(self) -> Choice:
        """Return the token that the step chose, or raise the step's error."""
        if isinstance(self.outcome, Exception):
            raise self.outcome
        assert self.outcome is not None
        return self.outcome

    def get_solo_samples_s(self) -> deque[float]:
        """Return the times of this model's latest unbatched decode steps, for sequences of about this length."""
        bucket = max(self.row.kv.length, _FIRST_BUCKET_TOKENS).bit_length()
        return self.model.solo_samples_s.setdefault(bucket, deque(maxlen=_MAX_SOLO_SAMPLES))


@torch.inference_mode()
def run_decode_batch(batch: Sequence[DecodeStep]) -> None:
    """Run decode steps of one model together, and set each one's outcome to its choice or its error.

    If there are too few samples to tell a step's solo time, only that step runs, which adds a sample. The others are
    left without an outcome, and the driver has to pass them again.
    """
    for step in batch:
        if len(step.get_solo_samples_s()) < _MIN_SOLO_SAMPLES:
            batch = [step]
            break

    try:
        _decode_together(batch)
        return
    except (KeyboardInterrupt, SystemExit):  # These are meant for the caller, on whose thread `run_alone` decodes.
        raise
    except BaseException as error:
        if len(batch) == 1:
            batch[0].outcome = wrap_as_exception(error)
            return

    # The batch failed. Run its steps one by one, so that only the one at fault fails.
    for step in batch:
        run_decode_batch([step])


def _decode_together(batch: Sequence[DecodeStep]) -> None:
    """Compute and sample the next token of every step in one pass, and set the outcomes and solo times."""
    decoder = batch[0].model.decoder
    assert decoder is not None
    began = time.perf_counter()
    logits = decoder([step.row for step in batch])
    choices = choose_tokens(logits, [step.sampler for step in batch])
    seconds = time.perf_counter() - began

    for step, choice in zip(batch, choices, strict=True):
        step.outcome = choice
        if len(batch) == 1:
            step.solo_s = seconds
            step.get_solo_samples_s().append(seconds)
        else:
            step.solo_s = min(seconds, median(step.get_solo_samples_s()))


def wrap_as_exception(error: BaseException) -> Exception:
    """Return the error as an `Exception`, so that callers catch it.

    A panic in a Rust library is only a `BaseException`, and would end a whole batch run, or all the models'
    answers in a comparison.
    """
    if isinstance(error, Exception):
        return error
    wrapped = RuntimeError(f"{type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped


def add_solo_times(steps: Steps, device: Device) -> Steps:
    """Pass on a job's steps, and stamp each token with the solo time that the job has taken so far."""
    solo_s = 0.0
    resumed_at = time.perf_counter()
    with closing(steps):
        for item in steps:
            if isinstance(item, Progress):
                device.synchronize()  # Otherwise a GPU's queued work would count for whichever job next waits for it.
            solo_s += time.perf_counter() - resumed_at

            if isinstance(item, Token):
                yield replace(item, seconds=solo_s)
            elif isinstance(item, DecodeStep):
                yield item
                solo_s += item.solo_s
            elif isinstance(item, Future):
                solo_s += yield from _time_future(item)
            else:
                yield item
            resumed_at = time.perf_counter()


def _time_future(future: Future) -> Generator[Future, None, float]:
    """Yield a future, and return the seconds until it was done or the job was resumed, whichever came first."""
    began = time.perf_counter()
    end_times: list[float] = []
    future.add_done_callback(lambda _: end_times.append(time.perf_counter()))
    yield future
    end_times.append(time.perf_counter())
    return min(end_times) - began


def run_alone(steps: Steps) -> Steps:
    """Drive one job on the caller's thread, with no scheduler, and yield its events."""
    with closing(steps):
        for item in steps:
            if isinstance(item, DecodeStep):
                run_decode_batch([item])
            elif isinstance(item, Future):
                wait([item], POLL_S)
            elif not isinstance(item, LoadedModel):
                yield item
