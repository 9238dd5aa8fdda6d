"""Prepares work in the page's process, asks ZeroGPU for calls, and passes each request its own events."""

import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import ModelEntry, Settings
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.checkpoints import resolve, use_entries
from vlmdemo.engine.downloads import download
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.zerogpu.call import Call, Work, WorkEvent, is_pack_full, plan_call
from vlmdemo.engine.zerogpu.worker import JobMakers, Worker, find_same_visual

log = logging.getLogger(__name__)

# The requests that are prepared and not yet answered, in order, by index. One that was refused has its error.
_Waiting = dict[int, Work | Exception]


class GpuRefused(UserError):
    """ZeroGPU lent no GPU, so the model was never asked. The quota is spent, the token has expired, or none is free."""


class ZeroGPU:
    """The backend that runs work inside `spaces.GPU` calls."""

    def __init__(self, pool: Pool, models: Sequence[str], settings: Settings, job_makers: JobMakers) -> None:
        """Load the models. Call this on the main thread, the only one on which `spaces` imitates a GPU."""
        import spaces

        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Otherwise transformers would load on other threads.
        self._pool = pool
        self._load_models(models, settings)
        worker = Worker(pool, job_makers)

        @spaces.GPU(duration=lambda call: call.duration_s)
        def on_gpu(call: Call) -> Generator[WorkEvent, None, None]:
            yield from worker.run(call)

        self._call_gpu = on_gpu

    def run(self, make_work: Callable[[], Work]) -> Generator[Any, None, None]:
        """Do one request's work in a call of its own, and yield its events."""
        with closing(self.run_together([make_work])) as events:
            yield from read_own_events(events, request_index=0)

    def run_together(
        self, work_makers: Sequence[Callable[[], Work]], is_packed: bool = False
    ) -> Generator[WorkEvent, None, None]:
        """Do several requests' work in order, and yield the events for `read_own_events`.

        That takes one call, or with `is_packed` as many as the answers need: see `Call`. Once a call is refused, no
        other is asked for. The work is made here, so that a bad request does not fail the others, and costs no quota.
        """
        unprepared = deque(enumerate(work_makers))
        waiting: _Waiting = {}
        while unprepared or waiting:
            while unprepared and not (is_packed and is_pack_full(_select_works(waiting).values())):
                request_index, make_work = unprepared.popleft()
                try:
                    work = yield from self._preprocess_inputs(make_work(), request_index, waiting)
                    waiting[request_index] = work
                except Exception as error:
                    waiting[request_index] = error
                yield from _pop_failed(waiting)
            if not waiting:
                return

            call_error = yield from self._make_call(waiting, is_packed)
            if isinstance(call_error, GpuRefused) or (call_error and not is_packed):
                never_asked = [*_select_works(waiting), *(request_index for request_index, _ in unprepared)]
                waiting.update(dict.fromkeys(never_asked, call_error))
                unprepared.clear()
            yield from _pop_failed(waiting)

    def _make_call(self, waiting: _Waiting, is_packed: bool) -> Generator[WorkEvent, None, UserError | None]:
        """Yield one call's events, and take what it has finished out of `waiting`. Return its error, if it failed."""
        call = plan_call(_select_works(waiting), is_packed, self._pool.count_loaded_bytes())
        yield WorkEvent(min(call.works), Progress("Waiting for a GPU"))
        latest: WorkEvent | None = None
        final_event: WorkEvent | None = None
        call_error = None
        try:
            with closing(self._call_gpu(call)) as events:
                for latest in events:
                    if not latest.is_last:
                        yield latest
                        continue
                    del waiting[latest.request_index]
                    if _select_works(waiting):
                        yield latest
                        yield from _pop_failed(waiting)
                    else:
                        # Its reader would close the call. That signals the worker, which may be another's by then.
                        final_event = latest
        except Exception as error:
            message = _describe_call_error(error)
            call_error = UserError(message) if latest else GpuRefused(message)
            if latest and not latest.is_last:  # The worker died on this request.
                waiting[latest.request_index] = call_error
        if not (call_error or is_packed or final_event):  # Asking again would repeat tokens that have been sent on.
            call_error = UserError("ZeroGPU ended the call before its work was done. Retry.")
        if final_event:
            yield final_event
        return call_error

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

    def _preprocess_inputs(self, work: Work, request_index: int, waiting: _Waiting) -> Generator[WorkEvent, None, Work]:
        """Return the work with its inputs preprocessed. Those that waiting work has already are shared with it."""
        job = work.job
        model = self._pool.find(job.checkpoint, job.request.four_bit)
        if model is None:
            raise UserError(f"{job.request.model} was not loaded when this Space started. Choose one from the list.")
        if work.closer and work.closer.start and work.closer.start.chosen_region:
            return work  # Only the region is looked at.
        if search := work.search:
            yield WorkEvent(min(waiting, default=request_index), Progress(search.plan.describe()))
            return replace(work, search=replace(search, frames=search.reader.read(search.plan.indices)))

        waiting_jobs = [other.job for other in _select_works(waiting).values()]
        same_model_jobs = [other for other in waiting_jobs if other.checkpoint.id == job.checkpoint.id]
        known_visuals = [visual for other in same_model_jobs for visual in other.visuals]
        reader_index = min(waiting, default=request_index)  # Progress goes to the request whose events are being read.
        visuals = []
        for visual in job.visuals:
            yield WorkEvent(reader_index, Progress(f"Preparing {visual.media.name}"))
            visuals.append(find_same_visual(visual, known_visuals) or model.network.pixels.preprocess_ahead(visual))
        return replace(work, job=replace(job, visuals=visuals))


def read_own_events(events: Iterator[WorkEvent], request_index: int) -> Generator[Any, None, None]:
    """Yield one request's share of the events, and raise its error. Unread events of earlier requests are skipped."""
    for event_index, event in events:
        if event_index != request_index:
            continue
        if event is None:
            return
        if isinstance(event, Exception):
            raise event
        yield event


def _select_works(waiting: _Waiting) -> dict[int, Work]:
    return {request_index: work for request_index, work in waiting.items() if isinstance(work, Work)}


def _pop_failed(waiting: _Waiting) -> Iterator[WorkEvent]:
    """Take out the failed requests whose turn has come, and yield their errors."""
    for request_index, work in list(waiting.items()):
        if isinstance(work, Work):
            return
        del waiting[request_index]
        yield WorkEvent(request_index, work)


def _describe_call_error(error: Exception) -> str:
    platform_message = getattr(error, "message", None)  # `spaces` raises Gradio's errors for what it expects.
    if platform_message:
        return f"ZeroGPU says: {str(platform_message).strip()}"
    log.error("A call of the GPU failed", exc_info=error)
    return f"The call to ZeroGPU failed ({first_line(error)})."
