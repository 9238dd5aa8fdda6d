"""Work on models hosted in this process. Whoever calls it must hold the device."""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

from vlmdemo.answer import Attention, Event, Progress, Started
from vlmdemo.engine.job import Job
from vlmdemo.engine.local.device_errors import DeviceFailure, is_device_failure, is_out_of_memory
from vlmdemo.engine.local.generate import Generation
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.local.reuse.prefixes import common_length
from vlmdemo.engine.local.sampling import Overflow, Sampler
from vlmdemo.engine.local.sizes import precision_notes
from vlmdemo.engine.prompting import build_prompt, notes_of, versions_of
from vlmdemo.engine.repetition import until_repeat
from vlmdemo.errors import UserError
from vlmdemo.families.layout import Visual
from vlmdemo.families.prompt import Prompt
from vlmdemo.request import Turn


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
    pool.keep_last(len(pool.models) if pool.device.zero_gpu else 1)
    can_shrink = not (job.request.four_bit or (job.checkpoint.entry and job.checkpoint.entry.precision))
    raise UserError(
        f"{job.request.model} ran out of memory on this {pool.device.name}. Lower the budget, send fewer images, "
        f"{'switch on 4-bit, ' if can_shrink else ''}or choose a smaller model."
    )


def _steps(job: Job, pool: Pool) -> Iterator[Event | Attention]:
    if job.kind == "prepare" and not pool.fits_beside_others(job.checkpoint, job.request.four_bit):
        return
    model = yield from pool.get(job.checkpoint, job.request.four_bit)
    if job.kind == "answer":
        events, so_far = _answer(job, model, pool), model.network.prompter.tokenizer.decode(list(job.answer_prefix))
        yield from until_repeat(events, so_far) if job.stop_on_repeat else events
    elif job.kind == "attention":
        generation = Generation(model, _prompt(job, model), job.request)
        yield from generation.begin(pool.cache_limit, answer_prefix=job.answer_prefix)
        yield from generation.attention()
    elif job.kind == "prepare" and pool.cache_limit:
        yield from _prepare(job, model, pool.cache_limit)


def _answer(job: Job, model: LoadedModel, pool: Pool) -> Generator[Event, None, None]:
    began, options = time.perf_counter(), job.request.options
    generation, sampler = Generation(model, _prompt(job, model), job.request), Sampler(options, job.answer_prefix)
    yield from generation.begin(pool.cache_limit, answer_prefix=job.answer_prefix)
    prompt = generation.prompt
    extras = (["bitsandbytes"] if model.precision.endswith("f4") else []) + (["peft"] if job.checkpoint.adapter else [])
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
        prompt=model.network.prompter.display_text(prompt.ids),
        kept=tuple(None if mask is None else bytes(mask.tolist()) for mask in generation.kept),
        revision=model.revision,
        source=job.checkpoint.source,
        device=pool.device.name,
        versions=versions_of("torch", "torchvision", "transformers", "pillow", "av", *extras),
        options=options,
        # Without the pixels that ZeroGPU's visuals hold.
        visuals=tuple(Visual(each.media, each.layout, each.released_tokens, each.pruning) for each in job.visuals),
        family=job.checkpoint.family.model_types[0],
        settings_file=job.checkpoint.settings_file,
    )
    yield from generation.answer(sampler, began)


def _prepare(job: Job, model: LoadedModel, cache_limit: int) -> Iterator[Progress]:
    # Build the prompt with two dummy questions. Their common prefix can be prefilled now.
    *history, last = job.request.turns
    prompt, other = (_prompt(job, model, (*history, replace(last, text=text))) for text in ("A", "1"))
    generation, known = Generation(model, prompt, job.request), common_length(prompt.ids, other.ids)
    # With room for the question too, so that sending it moves no buffer from under a graph.
    yield from generation.begin(cache_limit, room=256)
    pruned = len(prompt.ids) - len(generation.prompt.ids)
    yield from generation.prefill(known - pruned)
    model.decoder.warm()


def _prompt(job: Job, model: LoadedModel, turns: Sequence[Turn] | None = None) -> Prompt:
    turns, system = turns or job.request.turns, job.request.options.system
    return build_prompt(job.checkpoint, model.network.prompter, turns, job.visuals, system)
