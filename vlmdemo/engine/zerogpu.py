"""Hugging Face's ZeroGPU, which lends a GPU to a forked process for one call at a time.

So the models are placed before the page is launched, all that crosses is pickled, and the time asked for, which
comes out of the visitor's quota, is spent on the model alone.
"""

import math
import os
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from vlmdemo.answer import Finished, Progress, Token
from vlmdemo.checkpoints import resolve, use_entries
from vlmdemo.engine import local
from vlmdemo.engine.downloads import download
from vlmdemo.engine.local import Job
from vlmdemo.engine.pool import Pool
from vlmdemo.errors import UserError, first_line
from vlmdemo.settings import ModelEntry, Settings

# Cautious guesses, as none has been measured there.
_START_S, _BYTES_PER_S, _PROMPT_TOKENS_PER_S, _ANSWER_TOKENS_PER_S = 5, 2e9, 2000, 25
_MOST_S = 75  # the platform asks for 1.5 times this, and an anonymous visitor has 120 s a day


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
            print(f"Placing {entry.name}", file=sys.stderr)
            for _ in download(resolve(entry.name)):
                pass
            pool.place(resolve(entry.name), settings.four_bit)

        @spaces.GPU(duration=self.duration)
        def on_gpu(job: Job) -> Generator[Any, None, None]:
            yield from self._on_gpu(job)

        self._entry_point = on_gpu

    def run(self, job: Job) -> Generator[Any, None, None]:
        model = self._pool.find(job.checkpoint, job.request.four_bit)
        if model is None:
            raise UserError(f"{job.request.model} was not loaded when this Space started. Choose one from the list.")
        visuals = []
        for visual in job.visuals:
            yield Progress(f"Preparing {visual.media.name}")
            visuals.append(model.network.pixels.preprocessed(visual))
        yield Progress("Waiting for a GPU")
        try:
            with closing(self._entry_point(replace(job, visuals=visuals))) as events:
                for event in events:
                    if isinstance(event, UserError):
                        raise event
                    yield event
        except Exception as error:
            if refusal := getattr(error, "message", None):  # the platform's own, such as a spent quota
                raise UserError(f"ZeroGPU says: {refusal}") from error
            raise

    def duration(self, job: Job) -> int:
        text = sum(len(turn.text) for turn in job.request.turns) + len(job.request.options.system)
        prompt = text / 3 + len(job.said) + sum(visual.layout.visual_tokens for visual in job.visuals)
        answer = job.request.options.max_new_tokens if job.kind == "answer" else 0
        seconds = self._start_s() + prompt / _PROMPT_TOKENS_PER_S + answer / _ANSWER_TOKENS_PER_S
        return min(math.ceil(seconds), _MOST_S)

    def _start_s(self) -> float:
        """A new worker copies every model to the GPU."""
        return _START_S + self._pool.held_bytes() / _BYTES_PER_S

    def _on_gpu(self, job: Job) -> Generator[Any, None, None]:
        """Failures are yielded, since an exception would reach the visitor as its class's name alone."""
        deadline = time.monotonic() + self.duration(job) - self._start_s() + _START_S
        try:
            with closing(local.run(job, self._pool)) as events:
                for event in events:
                    yield event
                    if isinstance(event, Token) and time.monotonic() > deadline:  # before the platform kills it
                        yield Finished("time")
                        return
        except UserError as error:
            yield UserError(str(error))
        except Exception as error:
            if self._pool.device.kind == "cuda" and "CUDA" in str(error):
                raise  # so that this worker is not used again
            yield UserError(f"The answer failed ({first_line(error)}). Retry, or choose another model.")
