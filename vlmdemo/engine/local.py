"""Answers from models hosted in this process."""

import time
from collections.abc import Generator, Iterator

from vlmdemo.answer import Event, Progress, Started
from vlmdemo.checkpoints import Checkpoint, hub, resolve, short_name
from vlmdemo.conversation import Request
from vlmdemo.engine.background import Report, with_progress
from vlmdemo.engine.devices import find_device, is_out_of_memory
from vlmdemo.engine.generate import generate
from vlmdemo.engine.pool import Pool
from vlmdemo.engine.sampling import Sampler
from vlmdemo.engine.scheduler import Scheduler
from vlmdemo.errors import UserError
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import plan
from vlmdemo.settings import Settings
from vlmdemo.units import show_bytes


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.device = find_device(settings)
        self.pool = Pool(self.device, settings.memory_gb)
        self._scheduler = Scheduler()

    def answer(self, request: Request) -> Generator[Event, None, None]:
        """Closing the generator stops the work. What the user can mend raises UserError."""
        checkpoint = resolve(request.model)
        if not checkpoint.downloaded:
            self.pool.check_fits(checkpoint, request.four_bit)  # before gigabytes are fetched in vain
            yield from _download(checkpoint)  # outside the scheduler, so that others go on chatting
            checkpoint = resolve(request.model)
        yield from self._scheduler.run(self._recovering(self._answer(checkpoint, request), request))

    def _answer(self, checkpoint: Checkpoint, request: Request) -> Iterator[Event]:
        options = request.options
        budget = checkpoint.budget(options.budget, self.device.kind)
        visuals = plan(checkpoint.geometry, request.media, budget)
        visual_tokens = sum(visual.layout.visual_tokens for visual in visuals)
        _check_length(checkpoint, visual_tokens, visual_tokens)
        model = yield from self.pool.get(checkpoint, request.four_bit)

        began = time.perf_counter()
        prompt = model.network.prompter.build(request.turns, visuals, options.system)
        _check_length(checkpoint, len(prompt.ids), visual_tokens)
        sampler = Sampler(options)
        yield Started(
            model=checkpoint.id,
            precision=model.precision,
            weights_bytes=model.weights_bytes,
            prompt_tokens=len(prompt.ids),
            visual_tokens=visual_tokens,
            budget=budget,
            seed=sampler.seed,
            reasoning_open=prompt.reasoning_open,
            notes=_notes(visuals),
        )
        yield from generate(model.network, prompt, sampler, options.max_new_tokens, began)

    def _recovering(self, events: Iterator[Event], request: Request) -> Iterator[Event]:
        try:
            yield from events
            return
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Out here the traceback, and with it the failed step's tensors, is gone.
        self.pool.keep_last(1)
        raise UserError(
            f"{request.model} ran out of memory on this {self.device.name}. Lower the budget, send fewer images, "
            f"{'' if request.four_bit else 'switch on 4-bit, '}or choose a smaller model."
        )


def _download(checkpoint: Checkpoint) -> Generator[Progress, None, None]:
    message = f"Downloading {short_name(checkpoint.id)}"

    def work(report: Report) -> None:
        def report_bytes(done: int, due: int) -> None:
            report(Progress(f"{message}: {show_bytes(done)} of {show_bytes(due)}", done / max(due, 1)))

        hub.download(checkpoint.id, checkpoint.folder, report_bytes)

    yield from with_progress(work, Progress(message), join=False)


def _check_length(checkpoint: Checkpoint, tokens: int, visual_tokens: int) -> None:
    context = checkpoint.geometry.context
    if tokens >= context:
        ways = "Lower the budget, remove some attachments" if visual_tokens > context // 10 else "Shorten the text"
        raise UserError(
            f"This conversation takes at least {tokens:,} tokens ({visual_tokens:,} of them visual), and "
            f"{short_name(checkpoint.id)} has room for {context:,}. {ways}, or start a new conversation."
        )


def _notes(visuals: list[Visual]) -> tuple[str, ...]:
    return tuple(f"{visual.media.name}: {note}" for visual in visuals for note in visual.notes)
