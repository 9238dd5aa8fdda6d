"""A job is a generator of steps, which it takes between its yields.

Besides its events it yields its `LoadedModel` once it has that, a `Future` to wait for, or a `Decode`, which whoever
drives it carries out, together with any others on that model.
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

_FEWEST_TIMED, _MOST_TIMED = 3, 15  # steps taken alone, by which shared ones are counted


@dataclass(eq=False)
class Decode:
    model: LoadedModel
    row: Row
    sampler: Sampler
    outcome: Choice | Exception | None = None
    seconds: float = 0.0  # what the step took, or would have taken alone

    def result(self) -> Choice:
        if isinstance(self.outcome, Exception):
            raise self.outcome
        assert self.outcome
        return self.outcome

    @property
    def times_alone(self) -> deque[float]:
        """Of this model's latest unshared steps at about this length."""
        return self.model.step_times.setdefault(max(self.row.kv.length, 255).bit_length(), deque(maxlen=_MOST_TIMED))


def as_exception(error: BaseException) -> Exception:
    """Return an error that callers catch. A panic in a Rust library is no Exception, and would end a whole batch."""
    if isinstance(error, Exception):
        return error
    wrapped = RuntimeError(f"{type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped


@torch.inference_mode()
def decode(batch: Sequence[Decode]) -> None:
    """Gives an outcome to all of them, or to one whose time alone is not known yet."""
    batch = [each for each in batch if len(each.times_alone) < _FEWEST_TIMED][:1] or batch
    began, decoder = time.perf_counter(), batch[0].model.decoder
    assert decoder
    try:
        choices = choose_tokens(decoder([each.row for each in batch]), [each.sampler for each in batch])
    except (KeyboardInterrupt, SystemExit):  # `run_alone` decodes on its caller's thread
        raise
    except BaseException as error:
        if len(batch) == 1:
            batch[0].outcome = as_exception(error)
            return
    else:
        seconds = time.perf_counter() - began
        for each, choice in zip(batch, choices, strict=True):
            each.outcome, each.seconds = choice, min(seconds, median(each.times_alone)) if batch[1:] else seconds
        if len(batch) == 1:
            batch[0].times_alone.append(seconds)
        return
    for each in batch:  # so that only the one at fault fails
        decode([each])


def with_own_time(steps: Steps, device: Device) -> Steps:
    """Gives each token the time that its own job has taken so far, so that company does not change it."""
    seconds, began = 0.0, time.perf_counter()
    with closing(steps):
        for step in steps:
            if isinstance(step, Progress):
                device.synchronize()  # or a GPU's work would be counted for whoever next waits for it
            now, ready = time.perf_counter(), list[float]()
            seconds += now - began
            if isinstance(step, Future):
                step.add_done_callback(lambda _, ready=ready: ready.append(time.perf_counter()))  # type: ignore[misc]
            yield replace(step, seconds=seconds) if isinstance(step, Token) else step
            began = time.perf_counter()
            if isinstance(step, Future):
                seconds += min([began, *ready]) - now
            elif isinstance(step, Decode):
                seconds += step.seconds


def run_alone(steps: Steps) -> Steps:
    """A job's events, on the caller's thread."""
    with closing(steps):
        for step in steps:
            if isinstance(step, Decode):
                decode([step])
            elif isinstance(step, Future):
                wait([step], POLL_S)
            elif not isinstance(step, LoadedModel):
                yield step
