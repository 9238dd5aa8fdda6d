"""Work on models hosted in this process. Whoever calls it must hold the device."""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from vlmdemo.answer import Attention, Event, Progress, Started
from vlmdemo.checkpoints import Checkpoint
from vlmdemo.conversation import Request, Turn
from vlmdemo.engine.device_errors import DeviceFailure, is_device_failure, is_out_of_memory
from vlmdemo.engine.generate import Generation
from vlmdemo.engine.loading import LoadedModel
from vlmdemo.engine.pool import Pool
from vlmdemo.engine.prompting import build_prompt, notes_of, versions_of
from vlmdemo.engine.repetition import until_repeat
from vlmdemo.engine.reuse.prefixes import common_length
from vlmdemo.engine.sampling import Overflow, Sampler
from vlmdemo.engine.sizes import precision_notes
from vlmdemo.errors import UserError
from vlmdemo.families.layout import Visual
from vlmdemo.families.prompt import Prompt


@dataclass(frozen=True)
class Job:
    """Picklable, and checked already."""

    kind: Literal["load", "prepare", "answer", "attention"]
    checkpoint: Checkpoint
    request: Request
    visuals: Sequence[Visual]
    answer_prefix: Sequence[int] = ()  # the answer so far: to go on from, or to find the next token's attention
    stop_on_repeat: bool = False
    default_length: bool = False  # the user set none

    def prompt(self, model: LoadedModel, turns: Sequence[Turn] | None = None) -> Prompt:
        turns, system = turns or self.request.turns, self.request.options.system
        return build_prompt(self.checkpoint, model.network.prompter, turns, self.visuals, system)


def run(job: Job, pool: Pool) -> Generator[Any, None, None]:
    """The job's events. However it ends, the caches are left sound and within their limit."""
    usable = True  # after a CUDA error, trimming the caches would only raise it again
    try:
        yield from _steps(job, pool)
        return
    except Exception as error:
        if is_device_failure(error):
            usable = False
            raise DeviceFailure.of(error, pool.device) from error
        if isinstance(error, Overflow) or not isinstance(error, UserError):
            pool.trim_caches(0)  # they may hold a half-written step or NaNs
        if not is_out_of_memory(error):
            raise
    finally:
        if usable:
            pool.trim_caches(pool.cache_limit)
    # Out here the traceback, and with it the failed step's tensors, is gone.
    pool.keep_last(len(pool.models) if pool.device.lent else 1)
    can_shrink = not (job.request.four_bit or (job.checkpoint.entry and job.checkpoint.entry.precision))
    raise UserError(
        f"{job.request.model} ran out of memory on this {pool.device.name}. Lower the budget, send fewer images, "
        f"{'switch on 4-bit, ' * can_shrink}or choose a smaller model."
    )


def _steps(job: Job, pool: Pool) -> Iterator[Event | Attention]:
    if job.kind == "prepare" and not pool.fits_beside_others(job.checkpoint, job.request.four_bit):
        return
    model = yield from pool.get(job.checkpoint, job.request.four_bit)
    if job.kind == "answer":
        events, so_far = _answer(job, model, pool), model.network.prompter.tokenizer.decode(list(job.answer_prefix))
        yield from until_repeat(events, so_far) if job.stop_on_repeat else events
    elif job.kind == "attention":
        generation = Generation(model, job.prompt(model), job.request)
        yield from generation.begin(pool.cache_limit, answer_prefix=job.answer_prefix)
        yield from generation.attention()
    elif job.kind == "prepare" and pool.cache_limit:
        yield from _prepare(job, model, pool.cache_limit)


def _answer(job: Job, model: LoadedModel, pool: Pool) -> Generator[Event, None, None]:
    began, options = time.perf_counter(), job.request.options
    generation, sampler = Generation(model, job.prompt(model), job.request), Sampler(options, job.answer_prefix)
    yield from generation.begin(pool.cache_limit, answer_prefix=job.answer_prefix)
    prompt = generation.prompt
    extras = ["bitsandbytes"] * model.precision.endswith("f4") + ["peft"] * bool(job.checkpoint.adapter)
    yield Started(
        model=job.checkpoint.id,
        precision=model.precision,
        weights_bytes=model.weights_bytes,
        prompt_tokens=len(prompt.ids),
        visual_tokens=len(prompt.slots),
        budget=job.checkpoint.budget(options.budget, pool.device.kind),
        seed=sampler.seed,
        reasoning_open=prompt.reasoning_open,
        notes=(*notes_of(job.visuals, options), *precision_notes(job.checkpoint, model.precision)),
        reused_tokens=generation.reused,
        prompt=model.network.prompter.spelled(prompt.ids),
        kept=tuple(None if mask is None else bytes(mask.tolist()) for mask in generation.kept),
        revision=model.revision,
        source=job.checkpoint.source,
        device=pool.device.name,
        versions=versions_of("torch", "torchvision", "transformers", "pillow", "av", *extras),
        options=options,
    )
    yield from generation.answer(sampler, began)


def _prepare(job: Job, model: LoadedModel, cache_limit: int) -> Iterator[Progress]:
    # What two different questions have in common is what is known already.
    *history, last = job.request.turns
    prompt, other = (job.prompt(model, (*history, replace(last, text=text))) for text in "A1")
    generation, known = Generation(model, prompt, job.request), common_length(prompt.ids, other.ids)
    # With room for the question too, so that sending it moves no buffer from under a graph.
    yield from generation.begin(cache_limit, room=256)
    pruned = len(prompt.ids) - len(generation.prompt.ids)
    yield from generation.prefill(known - pruned)
    model.decoder.warm()
