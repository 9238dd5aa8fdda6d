"""A job's steps, for a model that is hosted in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from vlmdemo.core.errors import UserError
from vlmdemo.engine.answer import Attention, Progress, Started
from vlmdemo.engine.background import run_with_progress
from vlmdemo.engine.job import Job, build_prompt, collect_notes, read_versions
from vlmdemo.engine.local import admission, generic
from vlmdemo.engine.local.device_errors import DeviceFailure, Overflow, is_device_failure, is_out_of_memory
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.mask import SchemaMask
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.local.reuse.prefixes import common_length
from vlmdemo.engine.local.sampling import Sampler
from vlmdemo.engine.local.sequence import Sequence
from vlmdemo.engine.local.sizes import precision_notes
from vlmdemo.engine.local.steps import Steps, with_own_time
from vlmdemo.engine.repetition import stop_at_repetition
from vlmdemo.families.layout import Visual
from vlmdemo.families.prompt import Prompt
from vlmdemo.families.request import Turn

_MOST_RESERVED = 1024  # tokens of an answer that get their room at the start
_QUESTION_TOKENS = 256
_NEUTRAL_PROMPT = "Write a general description of the image."


def run_job(job: Job, pool: Pool) -> Steps:
    """However it ends, the caches are left sound and within their limit."""
    usable = True  # after a CUDA error, trimming the caches would only raise it again
    try:
        yield from _steps(job, pool)
        return
    except Exception as error:
        if is_device_failure(error):
            usable = False
            raise DeviceFailure.from_error(error, pool.device) from error
        if _spoils_caches(error):
            pool.trim_caches(0)
        if not is_out_of_memory(error):
            raise
    finally:
        if usable:
            pool.trim_caches(pool.cache_limit_bytes, pool.spares_latest)
    # Out here the traceback, and with it the failed step's tensors, is gone.
    pool.keep_last(len(pool.models) if pool.device.zero_gpu else 1)
    can_shrink = not (job.request.four_bit or (job.checkpoint.entry and job.checkpoint.entry.precision))
    raise UserError(
        f"{job.request.model} ran out of memory on this {pool.device.name}. Lower the budget, send fewer images, "
        f"{'switch on 4-bit, ' if can_shrink else ''}or choose a smaller model."
    )


def _spoils_caches(error: Exception) -> bool:
    """They may hold a half-written step or NaNs."""
    return isinstance(error, Overflow) or not isinstance(error, UserError)


def _steps(job: Job, pool: Pool) -> Steps:
    if job.kind == "prefetch" and not pool.can_fit_beside_others(job.checkpoint, job.request.four_bit):
        return
    admission.check_fits(job, pool, sum(visual.tokens for visual in job.visuals))
    model = yield from pool.get(job.checkpoint, job.request.four_bit)
    model.users += 1
    try:
        yield model
        if job.kind == "answer":
            events = with_own_time((_answer if model.decoder else _generic_answer)(job, model, pool), pool.device)
            so_far = model.network.prompter.tokenizer.decode(list(job.answer_prefix))
            yield from stop_at_repetition(events, so_far) if job.stop_on_repeat else events
        elif job.kind == "attention":
            yield from _attention(job, model, pool)
        elif job.kind == "prefetch" and pool.cache_limit_bytes and model.decoder:
            yield from _prepare(job, model, pool)
    finally:
        model.users -= 1


@contextmanager
def _running(job: Job, model: LoadedModel, pool: Pool, prompt: Prompt) -> Iterator[tuple[Sequence, int]]:
    """With the most bytes that it may shelve."""
    cache_limit = admission.make_room(job, pool, model, prompt)
    own, kept = Sequence(model, prompt, job.request), pool.cache_limit_bytes
    try:
        yield own, cache_limit
    except Exception as error:
        kept = 0 if _spoils_caches(error) else kept
        raise
    finally:
        own.end(kept)


def _answer(job: Job, model: LoadedModel, pool: Pool) -> Steps:
    sampler = _sampler(job, model, prompt := _prompt(job, model))
    with _running(job, model, pool, prompt) as (own, cache_limit):
        yield from own.begin(cache_limit, min(job.tokens_to_generate, _MOST_RESERVED), job.answer_prefix)
        kept = tuple(None if mask is None else bytes(mask.tolist()) for mask in own.kept)
        yield replace(_started(job, model, pool, own.prompt, sampler), reused_tokens=own.reused, kept=kept)
        yield from own.answer(sampler)


def _generic_answer(job: Job, model: LoadedModel, pool: Pool) -> Steps:
    work = partial(generic.preprocess, job, model)
    prompt, inputs = yield from run_with_progress(work, Progress("Preparing the prompt"), on_device=True)
    admission.make_room(job, pool, model, replace(prompt, slots=[]))  # nothing is pruned
    yield _started(job, model, pool, prompt, sampler := _sampler(job, model, prompt))
    yield from generic.answer(job, model, inputs, sampler)


def _sampler(job: Job, model: LoadedModel, prompt: Prompt) -> Sampler:
    options, prompter, mask = job.request.options, model.network.prompter, None
    if options.fields:
        may_reason = job.checkpoint.family.grounding.is_reasoning_requested(options.system)
        mask = SchemaMask(options.fields, prompter.tokenizer, prompter.stop_ids, prompt.reasoning_open, may_reason)
    return Sampler(options, job.answer_prefix, mask)


def _started(job: Job, model: LoadedModel, pool: Pool, prompt: Prompt, sampler: Sampler) -> Started:
    options = job.request.options
    extras = (["bitsandbytes"] if model.precision.endswith("f4") else []) + (["peft"] if job.checkpoint.adapter else [])
    return Started(
        model=job.checkpoint.id,
        precision=model.precision,
        weights_bytes=model.weights_bytes,
        prompt_tokens=len(prompt.ids),
        visual_tokens=len(prompt.slots),
        budget=job.checkpoint.resolve_budget(options.budget, pool.device.kind),
        seed=sampler.seed,
        reasoning_open=prompt.reasoning_open,
        notes=(*collect_notes(job.visuals, options), *precision_notes(job.checkpoint, model.precision)),
        prompt=model.network.prompter.format_for_display(prompt.ids),
        revision=model.checkpoint.revision,
        source=job.checkpoint.source,
        device=pool.device.name,
        versions=read_versions("torch", "torchvision", "transformers", "pillow", "av", *extras),
        options=options,
        # Without the pixels that ZeroGPU's visuals hold.
        visuals=tuple(Visual(each.media, each.layout, each.released_tokens, each.pruning) for each in job.visuals),
        family=job.checkpoint.family.model_types[0],
        settings_file=job.checkpoint.settings_file,
    )


def _attention(job: Job, model: LoadedModel, pool: Pool) -> Steps:
    *history, last = job.request.turns
    neutral = (*history, replace(last.with_text(_NEUTRAL_PROMPT), task=None)), ()
    weights: list[tuple[tuple[float, ...], ...]] = []
    # The question comes last, so that it is the one that stays in the cache.
    for turns, answer_prefix in (*([neutral] if job.relative else []), (job.request.turns, job.answer_prefix)):
        with _running(job, model, pool, _prompt(job, model, turns)) as (own, cache_limit):
            yield from own.begin(cache_limit, 1, answer_prefix)
            weights.insert(0, (yield from own.attention(job.relative)))
    yield Attention(*weights)


def _prepare(job: Job, model: LoadedModel, pool: Pool) -> Steps:
    # Build the prompt with two dummy questions. Their common prefix can be prefilled now.
    *history, last = job.request.turns
    prompt, other = (_prompt(job, model, (*history, last.with_text(text))) for text in ("A", "1"))
    with _running(job, model, pool, prompt) as (own, cache_limit):
        # With room for the question and its answer, so that sending it moves no buffer from under a graph.
        yield from own.begin(cache_limit, _QUESTION_TOKENS + _MOST_RESERVED)
        pruned = len(prompt.ids) - len(own.prompt.ids)
        yield from own.prefill(common_length(prompt.ids, other.ids) - pruned)
        assert model.decoder
        model.decoder.record_graph_for(own.kv)


def _prompt(job: Job, model: LoadedModel, turns: tuple[Turn, ...] | None = None) -> Prompt:
    turns, system = turns or job.request.turns, job.request.options.system
    return build_prompt(job.checkpoint, model.network.prompter, turns, job.visuals, system)
