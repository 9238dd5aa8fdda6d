"""The `Engine`, through which every caller reaches a model.

It turns a request into a checked `Job`, and hands that to a backend: this machine's device loop, a GPU that ZeroGPU
lends, or a server. Work comes back as a generator of events. Closing the generator stops the work, and anything that
the user can fix raises a UserError.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Attention, Event, Progress
from vlmdemo.engine.checkpoints import Checkpoint, resolve, short_name
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.engine.checkpoints.registry import find_entry
from vlmdemo.engine.checkpoints.revision import CheckpointChanged
from vlmdemo.engine.closer import CloserStart, find_latest_pictures, look_closer
from vlmdemo.engine.defaults import fill_defaults
from vlmdemo.engine.downloads import download, look_up_model
from vlmdemo.engine.job import (
    Job,
    apply_prompt_options,
    build_prompt,
    check_length,
    check_request,
    check_task,
    estimate_max_prompt_tokens,
    note_frame_gaps,
)
from vlmdemo.engine.local.admission import count_tokens_that_fit
from vlmdemo.engine.local.devices import find_device
from vlmdemo.engine.local.loop import DeviceLoop
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.local.scheduler import MAX_RUNNING_PER_CLIENT
from vlmdemo.engine.moments.search import Search, prepare_search, run_search
from vlmdemo.engine.offers import choose_default_model
from vlmdemo.engine.reading_budget import ChosenBudget, fit_auto_budget, may_change_auto
from vlmdemo.engine.remote.backend import RemoteBackend
from vlmdemo.engine.zerogpu.backend import ZeroGPU, read_own_events
from vlmdemo.engine.zerogpu.call import CloserLook, Work
from vlmdemo.engine.zerogpu.worker import JobMakers
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import Request

_MAX_RELOADS = 2  # How often one request loads its model again, if the model's folder keeps changing.


class Engine:
    """Answers requests with any model. Many threads can share one engine."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.device = find_device(settings)
        self.pool = Pool(self.device, settings.memory_gb, settings.cache_gb)
        self.default_model = choose_default_model(self.pool, settings)
        self._loop = DeviceLoop(self.pool, settings)
        self._remote = RemoteBackend()
        self._zero_gpu: ZeroGPU | None = None
        if self.device.zero_gpu:
            job_makers = JobMakers(self._make_answer_job, self._make_attention_job)
            self._zero_gpu = ZeroGPU(self.pool, settings.listed or [self.default_model], settings, job_makers)

    @property
    def max_concurrent_requests(self) -> int:
        """How many of one caller's requests for one local model are worth sending at the same time."""
        if self._zero_gpu:
            return 1
        return min(MAX_RUNNING_PER_CLIENT, self._settings.max_running)

    def answer(self, request: Request, closer_start: CloserStart | None = None) -> Generator[Event, None, None]:
        """Yield the events of the request's answer.

        The option `closer` asks again on regions of the picture: see `closer.py`. If the first answer exists already,
        pass it in `closer_start`. The task `when` searches a clip frame by frame: see `moments/`.
        """
        yield from look_up_model(request.model)
        if self._zero_gpu and not _is_for_server(request):
            yield from self._zero_gpu.run(partial(self._make_work, request, closer_start))
            return
        if request.turns[-1].is_search:
            yield from run_search(self._prepare_search(request, resolve(request.model)), self.answer)
            return
        if request.options.closer:
            _check_can_look_closer(resolve(request.model), request)
            yield from look_closer(self, request, closer_start)
            return
        job = self._make_answer_job(request)
        if job.checkpoint.server:
            yield from self._remote.answer(job)
        else:
            yield from self._run_on_device(job)

    @contextmanager
    def answer_together(
        self, requests: Sequence[Request], closer_starts: Sequence[CloserStart | None] = ()
    ) -> Iterator[list[Generator[Event, None, None]]]:
        """Give a stream of events for each request, as `answer` would. `closer_starts`, if given, has one per request.

        On ZeroGPU the requests share one call, unless one is for a server. Their streams must then be read in order.
        """
        requests_with_starts = list(zip_longest(requests, closer_starts))
        if self._zero_gpu and not any(_is_for_server(request) for request in requests):
            work_makers = [partial(self._make_work, request, start) for request, start in requests_with_starts]
            with closing(self._zero_gpu.run_together(work_makers)) as events:
                yield [read_own_events(events, index) for index in range(len(requests))]
        else:
            yield [self.answer(request, start) for request, start in requests_with_starts]

    @contextmanager
    def answer_packed(self, requests: Sequence[Request]) -> Iterator[list[Generator[Event, None, None]]]:
        """Give a stream of events for each request, from as few calls as it takes. This is only for ZeroGPU's models.

        Read the streams in order. Each has only progress until its answer is complete, and no answer is cut short for
        the sake of another. Once a call is refused, all the remaining streams raise `GpuRefused`.
        """
        assert self._zero_gpu
        work_makers = [partial(self._make_work, request, None) for request in requests]
        with closing(self._zero_gpu.run_together(work_makers, is_packed=True)) as events:
            yield [read_own_events(events, index) for index in range(len(requests))]

    def compute_attention(
        self, request: Request, answer_prefix: Sequence[int], relative: bool = False
    ) -> Generator[Progress | Attention, None, None]:
        """Yield progress, and then where the model looked as it chose the token that follows `answer_prefix`.

        For `relative`, see `Job.relative`.
        """
        yield from look_up_model(request.model)
        job = self._make_attention_job(request, resolve(request.model), answer_prefix, relative)
        yield from self._run_on_device(job)

    def load(self, request: Request) -> Generator[Progress, None, None]:
        """Download and load the request's model, without answering."""
        yield from look_up_model(request.model)
        checkpoint = resolve(request.model)
        if checkpoint.server or self._zero_gpu:  # ZeroGPU's models were all loaded at start-up.
            return
        yield from self._run_on_device(Job("load", checkpoint, request, visuals=()))

    def is_loaded(self, model: str, four_bit: bool) -> bool:
        try:
            return self.pool.find(resolve(model), four_bit) is not None
        except UserError:
            return False

    def prefetch(self, request: Request) -> Generator[Progress, None, bool]:
        """Do all the work that does not depend on the last turn's text, and return whether it was completed.

        The user may never send this request, so nothing is downloaded for it and no other model is unloaded. On
        ZeroGPU this does nothing, since `work_ahead` is always off there.
        """
        yield from look_up_model(request.model)
        checkpoint = resolve(request.model)
        if checkpoint.server or not self._settings.work_ahead or not checkpoint.is_downloaded:
            self.cancel_prefetch(request.visitor)
            return False
        if request.turns[-1].is_search:  # It never gets the clip as one input.
            self.cancel_prefetch(request.visitor)
            return False
        request = _with_budget(request, self.choose_budget(request, checkpoint))
        job = Job("prefetch", checkpoint, apply_prompt_options(request), self._plan_visuals(checkpoint, request))
        try:
            is_complete = yield from self._loop.stream(job)
        except CheckpointChanged:
            return False
        # The job also ends normally if it skipped the work, because its model did not fit beside the others.
        return is_complete and self.pool.find(checkpoint, request.four_bit) is not None

    def cancel_prefetch(self, visitor: str) -> None:
        self._loop.cancel_prefetch(visitor)

    def choose_budget(self, request: Request, checkpoint: Checkpoint) -> ChosenBudget:
        """Return the budget that a request is answered with. It differs from the request's only on Auto."""
        if not may_change_auto(request):
            return ChosenBudget(request.options.budget)
        # ZeroGPU's memory cannot be measured before a GPU is lent.
        is_measurable = not (checkpoint.server or self._zero_gpu)
        memory_tokens = count_tokens_that_fit(checkpoint, request.four_bit, self.pool) if is_measurable else None
        return fit_auto_budget(checkpoint, request, self.device.kind, memory_tokens)

    def _make_work(self, request: Request, closer_start: CloserStart | None) -> Work:
        """Check the request, and return all that its answer needs ZeroGPU for."""
        checkpoint = resolve(request.model)
        if request.turns[-1].is_search:
            search = self._prepare_search(request, checkpoint)
            first_frame = search.reader.make_picture(search.plan.indices[0])
            first_check = search.make_check_request(first_frame, search.plan.answers_in_words)
            return Work(self._make_answer_job(first_check, checkpoint), search=search)
        if not request.options.closer:
            return Work(self._make_answer_job(request, checkpoint))
        _check_can_look_closer(checkpoint, request)
        first_look = replace(request, options=replace(request.options, closer=False))
        return Work(self._make_answer_job(first_look, checkpoint), CloserLook(request, closer_start))

    def _prepare_search(self, request: Request, checkpoint: Checkpoint) -> Search:
        check_request(request, self._settings)
        check_task(checkpoint, request.turns)
        return prepare_search(request, checkpoint, self.device)

    def _make_attention_job(
        self, request: Request, checkpoint: Checkpoint, answer_prefix: Sequence[int], relative: bool
    ) -> Job:
        _check_has_attention(checkpoint)
        if request.turns[-1].is_search:
            raise UserError("A search asks about each frame by itself, so it has no attention map.")
        request = _with_budget(request, self.choose_budget(request, checkpoint))
        request = apply_prompt_options(request)
        visuals = self._check_and_plan(checkpoint, request)
        return Job("attention", checkpoint, request, visuals, answer_prefix=tuple(answer_prefix), relative=relative)

    def _make_answer_job(self, request: Request, checkpoint: Checkpoint | None = None) -> Job:
        """Check the request, fill in its options' defaults, and return it as a job."""
        checkpoint = checkpoint or resolve(request.model)
        chosen_budget = self.choose_budget(request, checkpoint)
        request = _with_budget(request, chosen_budget)
        has_default_length = request.options.max_new_tokens is None
        options = fill_defaults(request.options, checkpoint, request.turns, self._settings)
        request = apply_prompt_options(request)
        visuals = self._check_and_plan(checkpoint, request)
        # In a job, `max_new_tokens` limits the whole answer, including the part that is being continued.
        total_tokens = len(request.answer_prefix) + (options.max_new_tokens or 0)
        options = replace(options, max_new_tokens=min(total_tokens, self._settings.max_answer_tokens))
        return Job(
            kind="answer",
            checkpoint=checkpoint,
            request=replace(request, options=options),
            visuals=visuals,
            answer_prefix=request.answer_prefix,
            stop_on_repeat=self._settings.stop_on_repeat,
            has_default_length=has_default_length,
            notes=(*chosen_budget.notes, *note_frame_gaps(request, visuals)),
        )

    def _run_on_device(self, job: Job) -> Generator[Any, None, None]:
        """Yield the events of a job whose model runs here, after downloading the model if that is needed."""
        if self._zero_gpu:
            yield from self._zero_gpu.run(lambda: Work(job))
            return

        checkpoint = job.checkpoint
        checkpoint.check_runnable()
        if not checkpoint.is_downloaded and self.pool.find(checkpoint, job.request.four_bit) is None:
            self.pool.check_fits(checkpoint, job.request.four_bit)  # Refuse before downloading gigabytes.
            checkpoint = yield from download(checkpoint)  # Not in the device loop, so that others can go on chatting.
            job = self._replan_job(job, checkpoint)

        for _ in range(_MAX_RELOADS):
            try:
                yield from self._loop.stream(job)
                return
            except CheckpointChanged:
                # Only a load raises this, so the caller has had nothing but progress, and the job can start again.
                job = self._replan_job(job, resolve(job.request.model))
        yield from self._loop.stream(job)  # On the last try, the error reaches the caller.

    def _replan_job(self, job: Job, checkpoint: Checkpoint) -> Job:
        """Return the job checked and planned again for a newer checkpoint, whose settings and tokenizer may differ."""
        checkpoint.check_runnable()
        visuals = self._check_and_plan(checkpoint, job.request)
        return replace(job, checkpoint=checkpoint, visuals=visuals)

    def _check_and_plan(self, checkpoint: Checkpoint, request: Request) -> list[Visual]:
        """Refuse a request that the model cannot take, or else return its inputs with their layouts."""
        check_request(request, self._settings)
        check_task(checkpoint, request.turns)
        visuals = self._plan_visuals(checkpoint, request)
        _check_prompt_length(checkpoint, request, visuals)
        return visuals

    def _plan_visuals(self, checkpoint: Checkpoint, request: Request) -> list[Visual]:
        """Return the request's inputs with their layouts. Refuse inputs that fill the context window by themselves."""
        visuals = checkpoint.plan(request.media, request.options, self.device.kind)
        visual_tokens = sum(visual.tokens for visual in visuals)
        check_length(checkpoint, prompt_tokens=visual_tokens, visual_tokens=visual_tokens)
        return visuals


def _with_budget(request: Request, chosen: ChosenBudget) -> Request:
    return replace(request, options=replace(request.options, budget=chosen.budget))


def _is_for_server(request: Request) -> bool:
    entry = find_entry(request.model)
    return entry is not None and entry.server is not None


def _check_has_attention(checkpoint: Checkpoint) -> None:
    if reason := checkpoint.why_no_attention:
        raise UserError(f"{short_name(checkpoint.id)} {reason}.")


def _check_can_look_closer(checkpoint: Checkpoint, request: Request) -> None:
    if request.turns[-1].is_conversion:
        raise UserError("To Markdown converts whole pages, so it cannot look closer. Turn that off, or give a region.")
    reason = checkpoint.why_no_attention
    if reason and find_latest_pictures(request):
        raise UserError(
            f"{short_name(checkpoint.id)} {reason}, so it cannot look closer. "
            "Turn off Always look closer (--closer), and give it a region in place of that."
        )


def _check_prompt_length(checkpoint: Checkpoint, request: Request, visuals: Sequence[Visual]) -> None:
    """Refuse a prompt that is too long before its model is loaded, if the tokenizer is here to count it."""
    if not (checkpoint.family.writes_prompt and checkpoint.has_tokenizer):
        return
    system = request.options.system
    if estimate_max_prompt_tokens(checkpoint, request.turns, visuals, system) >= checkpoint.geometry.context:
        build_prompt(checkpoint, load_prompter(checkpoint), request.turns, visuals, system)  # It checks the length.
