"""Answers from models hosted in this process."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from typing import TypeVar

from vlmdemo import __version__
from vlmdemo.answer import Attention, Event, Progress, Started
from vlmdemo.checkpoints import Checkpoint, hub, resolve, short_name
from vlmdemo.conversation import Request, Turn
from vlmdemo.engine.background import Report, with_progress
from vlmdemo.engine.checks import check_length, check_task
from vlmdemo.engine.device_thread import on_device_thread
from vlmdemo.engine.devices import find_device, is_out_of_memory
from vlmdemo.engine.generate import Generation
from vlmdemo.engine.loading import LoadedModel
from vlmdemo.engine.pool import Pool
from vlmdemo.engine.reuse.prefixes import common_length
from vlmdemo.engine.sampling import Overflow, Sampler
from vlmdemo.engine.scheduler import Scheduler
from vlmdemo.errors import UserError
from vlmdemo.families.layout import Visual
from vlmdemo.families.prompt import Prompt
from vlmdemo.settings import Settings
from vlmdemo.units import show_bytes

E = TypeVar("E")


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.device = find_device(settings)
        self.pool = Pool(self.device, settings.memory_gb, settings.cache_gb)
        self._scheduler, self._work_ahead = Scheduler(), settings.work_ahead

    def answer(self, request: Request) -> Generator[Event, None, None]:
        """Closing the generator stops the work. What the user can mend raises UserError."""
        return self._run(request, self._answer)

    def attention(self, request: Request, said: Sequence[int]) -> Generator[Progress | Attention, None, None]:
        """Where the model looked as it chose the token that follows `said` in its answer."""
        return self._run(request, partial(self._attention, said=said))

    def load(self, request: Request) -> Generator[Progress, None, None]:
        """Only download and load the request's model."""

        def steps(checkpoint: Checkpoint, request: Request) -> Iterator[Progress]:
            yield from self.pool.get(checkpoint, request.four_bit)

        return self._run(request, steps)

    def is_loaded(self, model: str, four_bit: bool) -> bool:
        with suppress(UserError):
            return self.pool.find(resolve(model), four_bit) is not None
        return False

    def _run(
        self, request: Request, steps: Callable[[Checkpoint, Request], Iterator[E]]
    ) -> Generator[E | Progress, None, None]:
        checkpoint = resolve(request.model)
        check_task(checkpoint, request.turns)
        if not (checkpoint.local or checkpoint.downloaded):
            self.pool.check_fits(checkpoint, request.four_bit)  # before gigabytes are fetched in vain
            yield from _download(checkpoint)  # outside the scheduler, so that others go on chatting
            checkpoint = resolve(request.model)
        work = on_device_thread(self._guarded(steps(checkpoint, request), request))
        yield from self._scheduler.run(request, work)

    def prepare(self, request: Request) -> Generator[Progress, None, bool]:
        """Do all that does not depend on the last turn's text, and return whether that is done.

        On a mere guess, nothing is downloaded and no other model is unloaded.
        """
        checkpoint = resolve(request.model)
        if not (self._work_ahead and checkpoint.downloaded):
            self.drop_prepared(request.visitor)
            return False

        def loading() -> bool:
            return self.pool.find(checkpoint, request.four_bit) is None

        def start() -> Generator[Progress, None, None]:
            return on_device_thread(self._guarded(self._prepare(checkpoint, request), request))

        return (yield from self._scheduler.run_ahead(request, start, loading)) and not loading()

    def drop_prepared(self, visitor: str) -> None:
        self._scheduler.drop_ahead(visitor)

    def _answer(self, checkpoint: Checkpoint, request: Request) -> Iterator[Event]:
        options = request.options
        visuals = self._visuals(checkpoint, request)
        model = yield from self.pool.get(checkpoint, request.four_bit)

        began = time.perf_counter()
        prompt = _prompt(model, request.turns, visuals, options.system)
        generation, sampler = Generation(model, prompt, request), Sampler(options)
        yield from generation.begin(self.pool.cache_limit)
        prompt = generation.prompt
        yield Started(
            model=checkpoint.id,
            precision=model.precision,
            weights_bytes=model.weights_bytes,
            prompt_tokens=len(prompt.ids),
            visual_tokens=len(prompt.slots),
            budget=checkpoint.budget(options.budget, self.device.kind),
            seed=sampler.seed,
            reasoning_open=prompt.reasoning_open,
            notes=_notes(visuals),
            reused_tokens=generation.reused,
            prompt=model.network.prompter.spelled(prompt.ids),
            kept=tuple(None if mask is None else bytes(mask.tolist()) for mask in generation.kept),
            revision=model.revision,
            device=self.device.name,
            versions=_versions(model.precision),
        )
        yield from generation.answer(sampler, began)

    def _attention(
        self, checkpoint: Checkpoint, request: Request, said: Sequence[int]
    ) -> Iterator[Progress | Attention]:
        visuals = self._visuals(checkpoint, request)
        model = yield from self.pool.get(checkpoint, request.four_bit)
        generation = Generation(model, _prompt(model, request.turns, visuals, request.options.system), request)
        yield from generation.begin(self.pool.cache_limit, said=said)
        yield from generation.attention()

    def _prepare(self, checkpoint: Checkpoint, request: Request) -> Iterator[Progress]:
        visuals = self._visuals(checkpoint, request)
        if not self.pool.fits_beside_others(checkpoint, request.four_bit):
            return
        model = yield from self.pool.get(checkpoint, request.four_bit)
        if not self.pool.cache_limit:
            return
        # What two different questions have in common is what is known already.
        *history, last = request.turns
        prompt, other = (
            _prompt(model, (*history, replace(last, text=text)), visuals, request.options.system) for text in "A1"
        )
        generation, known = Generation(model, prompt, request), common_length(prompt.ids, other.ids)
        # With room for the question too, so that sending it moves no buffer from under a graph.
        yield from generation.begin(self.pool.cache_limit, room=256)
        pruned = len(prompt.ids) - len(generation.prompt.ids)
        yield from generation.prefill(known - pruned)
        model.decoder.warm()

    def _visuals(self, checkpoint: Checkpoint, request: Request) -> list[Visual]:
        visuals = checkpoint.plan(request.media, request.options, self.device.kind)
        visual_tokens = sum(visual.tokens for visual in visuals)
        check_length(checkpoint, visual_tokens, visual_tokens)
        return visuals

    def _guarded(self, events: Iterator[E], request: Request) -> Generator[E, None, None]:
        """However the work ends, the caches are left sound and within their limit."""
        try:
            yield from events
            return
        except Exception as error:
            if isinstance(error, Overflow) or not isinstance(error, UserError):
                self.pool.trim_caches(0)  # they may hold half a step, or numbers that are none
            if not is_out_of_memory(error):
                raise
        finally:
            self.pool.trim_caches(self.pool.cache_limit)
        # Out here the traceback, and with it the failed step's tensors, is gone.
        self.pool.keep_last(1)
        raise UserError(
            f"{request.model} ran out of memory on this {self.device.name}. Lower the budget, send fewer images, "
            f"{'' if request.four_bit else 'switch on 4-bit, '}or choose a smaller model."
        )


def _prompt(model: LoadedModel, turns: Sequence[Turn], visuals: list[Visual], system: str) -> Prompt:
    worded, system = model.checkpoint.family.grounding.worded(turns, system)
    prompt, kept = model.network.prompter.build(worded, visuals, system), sum(visual.tokens for visual in visuals)
    check_length(model.checkpoint, len(prompt.ids) - len(prompt.slots) + kept, kept)
    return prompt


def _download(checkpoint: Checkpoint) -> Generator[Progress, None, None]:
    message = f"Downloading {short_name(checkpoint.id)}"

    def work(report: Report) -> None:
        def report_bytes(done: int, due: int) -> None:
            report(Progress(f"{message}: {show_bytes(done)} of {show_bytes(due)}", done / max(due, 1)))

        hub.download(checkpoint.id, checkpoint.folder, report_bytes)

    yield from with_progress(work, Progress(message), join=False)


@cache
def _versions(precision: str) -> tuple[tuple[str, str], ...]:
    names = "torch", "torchvision", "transformers", "pillow", "av", *["bitsandbytes"] * precision.endswith("f4")
    return ("vlmdemo", __version__), *((name, version(name)) for name in names)


def _notes(visuals: list[Visual]) -> tuple[str, ...]:
    return tuple(f"{visual.media.name}: {note}" for visual in visuals for note in visual.notes)
