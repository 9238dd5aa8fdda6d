"""Hugging Face's ZeroGPU, which lends a GPU to a forked process for one call at a time.

So the models are placed before the page is launched, all that crosses is pickled, and the time asked for, which
comes out of the visitor's quota, is spent on the model alone.
"""

import math
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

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

# Cautious guesses, as none has been measured there.
_START_S, _BYTES_PER_S, _PROMPT_TOKENS_PER_S, _ANSWER_TOKENS_PER_S = 5, 2e9, 2000, 25
# The platform charges 1.5 times what is asked for, and an anonymous visitor has 120 s a day. So a call asks for a third
# of that unless the user has set the answer length, and never for so much that such a visitor could not make it.
_DEFAULT_S, _MOST_S = 26, 75
_LEAST_ANSWER_S = 2  # for each answer, however long the start and the prompts take
_MARGIN_S = 1

# A job's number with one of its events. An exception says that the job failed, and None that it is over.
Numbered = tuple[int, Any]


class ZeroGPU:
    def __init__(self, pool: Pool, models: Sequence[str], settings: Settings) -> None:
        """On the main thread, which is the only one where the GPU is imitated."""
        import spaces

        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or transformers would load on other threads
        self._pool, listed = pool, {entry.name: entry for entry in settings.entries}
        entries = [listed.get(name) or ModelEntry(resolve(name).id, name) for name in models]
        precision = "4bit" if settings.four_bit else "full"  # nothing can be loaded later, so visitors cannot choose
        use_entries(each if each.server else replace(each, precision=each.precision or precision) for each in entries)
        for entry in (each for each in entries if not each.server):
            resolve(entry.name).check_runnable()
            print(f"Placing {entry.name}", file=sys.stderr)
            for _ in download(resolve(entry.name)):
                pass
            pool.load_now(resolve(entry.name), settings.four_bit)

        self._warm = False  # it turns true in a worker alone, and tells its later calls that the models are in place

        @spaces.GPU(duration=self.duration)
        def on_gpu(jobs: dict[int, Job]) -> Generator[Numbered, None, None]:
            yield from self._on_gpu(jobs)

        self._entry_point = on_gpu

    def run(self, job: Job) -> Generator[Any, None, None]:
        with closing(self.share([lambda: job])) as call:
            yield from events_of(0, call)

    def share(self, make_jobs: Sequence[Callable[[], Job]]) -> Generator[Numbered, None, None]:
        """Several jobs in one call, in order. One that is refused beforehand costs no quota."""
        jobs, refusals = dict[int, Job](), dict[int, Exception]()
        for number, make_job in enumerate(make_jobs):
            try:
                jobs[number] = yield from self._prepared(make_job())
            except Exception as error:
                refusals[number] = error
        if jobs:
            yield 0, Progress("Waiting for a GPU")
        with closing(self._entry_point(jobs)) as call:
            failure = None  # of the whole call
            for number in range(len(make_jobs)):
                try:
                    for numbered in () if failure or number in refusals else call:
                        if numbered[1] is None:
                            break
                        yield numbered
                    if number == max(jobs, default=None):
                        next(call, None)  # a call that is read to its end has given the GPU back
                except Exception as error:
                    if not (message := getattr(error, "message", None)):
                        raise
                    failure = UserError(f"ZeroGPU says: {message}")  # the platform's own, such as a spent quota
                if problem := refusals.get(number) or failure:
                    yield number, problem
                yield number, None

    def duration(self, jobs: dict[int, Job]) -> int:
        before = _START_S + self._copy_s() + sum(map(_prompt_s, jobs.values()))
        answers = [job for job in jobs.values() if job.kind == "answer"]
        tokens = sum(job.tokens_to_generate for job in answers)
        seconds = before + tokens / _ANSWER_TOKENS_PER_S
        if all(job.has_default_length for job in answers):
            seconds = min(seconds, max(_DEFAULT_S, before + _LEAST_ANSWER_S * len(answers)))
        return min(math.ceil(seconds), _MOST_S)

    def _prepared(self, job: Job) -> Generator[Numbered, None, Job]:
        """Its progress goes to the first job, whose stream is the one being read."""
        model = self._pool.find(job.checkpoint, job.request.four_bit)
        if model is None:
            raise UserError(f"{job.request.model} was not loaded when this Space started. Choose one from the list.")
        visuals = []
        for visual in job.visuals:
            yield 0, Progress(f"Preparing {visual.media.name}")
            visuals.append(model.network.pixels.preprocess_ahead(visual))
        return replace(job, visuals=visuals)

    def _copy_s(self) -> float:
        """A new worker copies every model to the GPU."""
        return self._pool.count_loaded_bytes() / _BYTES_PER_S

    def _on_gpu(self, jobs: dict[int, Job]) -> Generator[Numbered, None, None]:
        """Failures are yielded, since an exception would reach the visitor as its class's name alone."""
        end = time.monotonic() + self.duration(jobs) - _MARGIN_S - (0 if self._warm else self._copy_s())
        self._warm, waiting = True, list(jobs.values())
        for number in jobs:
            # The answers share equally what the prompts leave. What one does not use goes to the later ones.
            share = (end - time.monotonic() - sum(map(_prompt_s, waiting))) / len(waiting)
            job = waiting.pop(0)
            try:
                deadline = time.monotonic() + _prompt_s(job) + share
                with closing(_until(deadline, run_alone(run_job(job, self._pool)))) as events:
                    for event in events:
                        yield number, event
            except DeviceFailure as error:
                yield number, UserError(str(error))
                raise  # so that this worker is not used again
            except UserError as error:
                yield number, UserError(str(error))
            except Exception as error:
                yield number, UserError(f"The answer failed ({first_line(error)}). Retry, or choose another model.")
            yield number, None


def events_of(number: int, call: Iterator[Numbered]) -> Generator[Any, None, None]:
    """One job's part of a shared call. What earlier readers left unread is passed over."""
    for owner, event in call:
        if owner != number:
            continue
        if event is None:
            return
        if isinstance(event, Exception):
            raise event
        yield event


def _prompt_s(job: Job) -> float:
    text = sum(len(turn.text) for turn in job.request.turns) + len(job.request.options.system)
    tokens = text / 3 + len(job.answer_prefix) + sum(visual.layout.visual_tokens for visual in job.visuals)
    return tokens / _PROMPT_TOKENS_PER_S


def _until(deadline: float, events: Generator[Any, None, None]) -> Generator[Any, None, None]:
    """Ends an answer before the platform would kill it."""
    with closing(events):
        late = False
        for event in events:
            if late and isinstance(event, Token):  # one step on, so that an answer that has just ended keeps its finish
                yield Finished("time")
                return
            yield event
            late = isinstance(event, Token) and time.monotonic() > deadline
