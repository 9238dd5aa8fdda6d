"""Runs jobs on Hugging Face's ZeroGPU, which lends a GPU to a forked worker process for one call at a time.

That has three consequences:

- The models are loaded before the page is launched, and no other can be loaded later.
- All that goes to the worker or comes back is pickled.
- Each call asks for a duration, which comes out of the visitor's daily quota. So the inputs are preprocessed before
  the call, and an answer is ended before the platform would kill the worker.
"""

import math
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import ModelEntry, Settings
from vlmdemo.engine.answer import Finished, Progress, Token
from vlmdemo.engine.checkpoints import resolve, use_entries
from vlmdemo.engine.downloads import download
from vlmdemo.engine.job import Job
from vlmdemo.engine.local.device_errors import DeviceFailure
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.local.run import run_job
from vlmdemo.engine.local.steps import run_alone

# These are cautious guesses. None has been measured on the platform.
_START_S = 5
_COPY_BYTES_PER_S = 2e9
_PREFILL_TOKENS_PER_S = 2000
_DECODE_TOKENS_PER_S = 25
_CHARS_PER_TOKEN = 3

# The platform charges 1.5 times the duration that is asked for, and an anonymous visitor has 120 s a day.
_DEFAULT_CALL_S = 26  # This costs a third of that quota. It is the limit unless the user has set the answer length.
_MAX_CALL_S = 75  # An anonymous visitor can still afford this.
_MIN_ANSWER_S = 2  # A default call leaves each answer this much, however long the start and the prefills take.
_MARGIN_S = 1  # The work ends this long before the call's time is up.


class JobEvent(NamedTuple):
    """An event of one of the jobs that share a call."""

    job_index: int
    event: Any  # One of the job's own events, an exception if the job failed, or None to mark the job's end.


class ZeroGPU:
    """The backend that runs jobs inside `spaces.GPU` calls."""

    def __init__(self, pool: Pool, models: Sequence[str], settings: Settings) -> None:
        """Load the models. Call this on the main thread, the only one on which `spaces` imitates a GPU."""
        import spaces

        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Otherwise transformers would load on other threads.
        self._pool = pool
        self._load_models(models, settings)
        # This turns true only in a worker, where it tells later calls that the models are on the GPU already.
        self._is_worker_warm = False

        @spaces.GPU(duration=self._choose_duration_s)
        def on_gpu(jobs: dict[int, Job]) -> Generator[JobEvent, None, None]:
            yield from self._run_in_worker(jobs)

        self._call_gpu = on_gpu

    def run(self, job: Job) -> Generator[Any, None, None]:
        """Run one job in a call of its own, and yield its events."""
        with closing(self.run_together([lambda: job])) as call:
            yield from read_job_events(call, job_index=0)

    def run_together(self, job_makers: Sequence[Callable[[], Job]]) -> Generator[JobEvent, None, None]:
        """Run several jobs in one call, in order, and yield their events for `read_job_events`.

        The jobs are made here, so that a refused request does not fail the others, and costs no quota.
        """
        jobs: dict[int, Job] = {}
        refusals: dict[int, Exception] = {}
        for job_index, make_job in enumerate(job_makers):
            try:
                jobs[job_index] = yield from self._preprocess_inputs(make_job())
            except Exception as error:
                refusals[job_index] = error
        if jobs:
            yield JobEvent(0, Progress("Waiting for a GPU"))

        last_job_index = max(jobs, default=None)
        call_error = None  # Once the call has failed, all the remaining jobs fail with it.
        with closing(self._call_gpu(jobs)) as call:  # With no jobs this is never read, so no GPU is asked for.
            for job_index in range(len(job_makers)):
                try:
                    if job_index in jobs and call_error is None:
                        yield from _relay_one_job(call)
                    if job_index == last_job_index:
                        next(call, None)  # Reading the call to its end gives the GPU back.
                except Exception as error:
                    platform_message = getattr(error, "message", None)  # It may say that the quota is spent.
                    if not platform_message:
                        raise
                    call_error = UserError(f"ZeroGPU says: {platform_message}")
                job_error = refusals.get(job_index, call_error)
                if job_error is not None:
                    yield JobEvent(job_index, job_error)
                yield JobEvent(job_index, None)

    def _load_models(self, models: Sequence[str], settings: Settings) -> None:
        """Make these the only listed models, and download and load those that are not on a server."""
        entries_by_name = {entry.name: entry for entry in settings.entries}
        entries = []
        for name in models:
            entry = entries_by_name.get(name) or ModelEntry(name=resolve(name).id, id=name)
            if not (entry.server or entry.precision):
                # Nothing can be loaded later, so visitors cannot choose the precision.
                entry = replace(entry, precision="4bit" if settings.four_bit else "full")
            entries.append(entry)
        use_entries(entries)

        for entry in entries:
            if entry.server:
                continue
            resolve(entry.name).check_runnable()
            print(f"Placing {entry.name}", file=sys.stderr)
            for _progress in download(resolve(entry.name)):
                pass
            self._pool.load_now(resolve(entry.name), settings.four_bit)

    def _preprocess_inputs(self, job: Job) -> Generator[JobEvent, None, Job]:
        """Return the job with its inputs preprocessed. The progress goes to job 0, whose stream is being read."""
        model = self._pool.find(job.checkpoint, job.request.four_bit)
        if model is None:
            raise UserError(f"{job.request.model} was not loaded when this Space started. Choose one from the list.")
        visuals = []
        for visual in job.visuals:
            yield JobEvent(0, Progress(f"Preparing {visual.media.name}"))
            visuals.append(model.network.pixels.preprocess_ahead(visual))
        return replace(job, visuals=visuals)

    def _choose_duration_s(self, jobs: dict[int, Job]) -> int:
        """Return the seconds to ask the platform for."""
        setup_s = _START_S + self._estimate_copy_s() + sum(_estimate_prefill_s(job) for job in jobs.values())
        answer_jobs = [job for job in jobs.values() if job.kind == "answer"]
        answer_tokens = sum(job.tokens_to_generate for job in answer_jobs)
        duration_s = setup_s + answer_tokens / _DECODE_TOKENS_PER_S
        if all(job.has_default_length for job in answer_jobs):
            min_duration_s = setup_s + _MIN_ANSWER_S * len(answer_jobs)
            duration_s = min(duration_s, max(_DEFAULT_CALL_S, min_duration_s))
        return min(math.ceil(duration_s), _MAX_CALL_S)

    def _estimate_copy_s(self) -> float:
        """Return the time that a new worker takes to copy all the models to the GPU."""
        return self._pool.count_loaded_bytes() / _COPY_BYTES_PER_S

    def _run_in_worker(self, jobs: dict[int, Job]) -> Generator[JobEvent, None, None]:
        """Run the jobs one after another, within the call's time.

        Errors are yielded, because only the name of a raised exception's class would reach the visitor.
        """
        # A new worker has already spent some of the call's time on copying the models to the GPU.
        spent_s = 0 if self._is_worker_warm else self._estimate_copy_s()
        call_deadline = time.monotonic() + self._choose_duration_s(jobs) - _MARGIN_S - spent_s
        self._is_worker_warm = True
        remaining_jobs = list(jobs.values())
        for job_index, job in jobs.items():
            # The answers share equally the time that the prefills leave. What one does not use goes to the later ones.
            prefill_s = sum(_estimate_prefill_s(remaining_job) for remaining_job in remaining_jobs)
            decode_s = (call_deadline - time.monotonic() - prefill_s) / len(remaining_jobs)
            remaining_jobs.pop(0)
            try:
                job_deadline = time.monotonic() + _estimate_prefill_s(job) + decode_s
                events = run_alone(run_job(job, self._pool))
                with closing(_stop_at_deadline(events, job_deadline)) as timely_events:
                    for event in timely_events:
                        yield JobEvent(job_index, event)
            except DeviceFailure as error:
                yield JobEvent(job_index, UserError(str(error)))
                raise  # This keeps the platform from using this worker again.
            except UserError as error:
                yield JobEvent(job_index, UserError(str(error)))
            except Exception as error:
                message = f"The answer failed ({first_line(error)}). Retry, or choose another model."
                yield JobEvent(job_index, UserError(message))
            yield JobEvent(job_index, None)


def read_job_events(call: Iterator[JobEvent], job_index: int) -> Generator[Any, None, None]:
    """Yield one job's events from a shared call, and raise its error. Unread events of earlier jobs are skipped."""
    for event_job_index, event in call:
        if event_job_index != job_index:
            continue
        if event is None:
            return
        if isinstance(event, Exception):
            raise event
        yield event


def _relay_one_job(call: Iterator[JobEvent]) -> Iterator[JobEvent]:
    """Yield the call's events up to the mark that ends the current job, which is consumed."""
    for job_event in call:
        if job_event.event is None:
            return
        yield job_event


def _estimate_prefill_s(job: Job) -> float:
    text_chars = sum(len(turn.text) for turn in job.request.turns) + len(job.request.options.system)
    visual_tokens = sum(visual.layout.visual_tokens for visual in job.visuals)
    prompt_tokens = text_chars / _CHARS_PER_TOKEN + len(job.answer_prefix) + visual_tokens
    return prompt_tokens / _PREFILL_TOKENS_PER_S


def _stop_at_deadline(events: Generator[Any, None, None], deadline: float) -> Generator[Any, None, None]:
    """Pass an answer's events on, and end it with `Finished("time")` once the monotonic clock passes the deadline."""
    with closing(events):
        is_late = False
        for event in events:
            # Waiting for one more token lets an answer that has just ended keep its own reason for finishing.
            if is_late and isinstance(event, Token):
                yield Finished("time")
                return
            yield event
            is_late = isinstance(event, Token) and time.monotonic() > deadline
