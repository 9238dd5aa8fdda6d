"""Turns a job into its steps: get the model, and then answer, compute an attention map or prefetch.

`steps.py` says what a job may yield, and who drives it.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.engine.answer import Attention, Progress, Started
from vlmdemo.engine.background import run_with_progress
from vlmdemo.engine.job import Job, build_prompt, collect_notes, read_versions
from vlmdemo.engine.local import generic
from vlmdemo.engine.local.admission import check_prompt_fits, make_room_for_prompt
from vlmdemo.engine.local.device_errors import DeviceFailure, Overflow, is_device_failure, is_out_of_memory
from vlmdemo.engine.local.first_words import FirstWordsMask
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.mask import SchemaMask
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.local.reuse.prefixes import count_common_prefix
from vlmdemo.engine.local.sampling import Sampler
from vlmdemo.engine.local.sequence import AttentionWeights, Sequence
from vlmdemo.engine.local.sizes import make_precision_notes
from vlmdemo.engine.local.steps import Steps, add_solo_times
from vlmdemo.engine.repetition import stop_at_repetition
from vlmdemo.families.layout import Visual
from vlmdemo.families.prompt import Prompt
from vlmdemo.families.request import Turn

_MAX_RESERVED_ANSWER_TOKENS = 1024  # The KV cache gets room for this much of an answer at once, and grows if need be.
_RESERVED_QUESTION_TOKENS = 256  # A prefetch leaves room for a question of this length.
_NEUTRAL_QUESTION = "Write a general description of the image."  # The baseline of a relative attention map.


def run_job(job: Job, pool: Pool) -> Steps:
    """Yield a job's steps. However the job ends, the caches are left valid and within their limit."""
    is_device_usable = True
    try:
        yield from _run_with_model(job, pool)
        return
    except Exception as error:
        if is_device_failure(error):
            is_device_usable = False
            raise DeviceFailure.from_error(error, pool.device) from error
        if _can_corrupt_caches(error):
            pool.trim_caches(0)
        if not is_out_of_memory(error):
            raise
    finally:
        if is_device_usable:  # After a CUDA error, trimming the caches would only raise it again.
            pool.trim_caches(pool.cache_limit_bytes, pool.exempts_latest_conversation)

    # The job ran out of memory. That is handled after the `except` block, because until its end the traceback keeps
    # the failed step's tensors alive. ZeroGPU keeps all its models, since it could not load them again.
    pool.keep_most_recent(len(pool.models) if pool.device.zero_gpu else 1)
    raise _make_out_of_memory_error(job, pool)


def _can_corrupt_caches(error: Exception) -> bool:
    """Return whether the error may have left NaNs or a half-written step in the caches."""
    return isinstance(error, Overflow) or not isinstance(error, UserError)


def _make_out_of_memory_error(job: Job, pool: Pool) -> UserError:
    entry = job.checkpoint.entry
    has_fixed_precision = entry is not None and bool(entry.precision)
    four_bit_advice = "" if job.request.four_bit or has_fixed_precision else "switch on 4-bit, "
    return UserError(
        f"{job.request.model} ran out of memory on this {pool.device.name}. Lower the budget, send fewer images, "
        f"{four_bit_advice}or choose a smaller model."
    )


def _run_with_model(job: Job, pool: Pool) -> Steps:
    """Get the job's model, and keep it loaded while the job does its work. A "load" job has no other work."""
    if job.kind == "prefetch" and not pool.can_fit_beside_others(job.checkpoint, job.request.four_bit):
        return  # No model is unloaded for a mere guess.
    # The visual tokens are known without the model, so a prompt that is far too large is refused before the load.
    visual_tokens = sum(visual.tokens for visual in job.visuals)
    check_prompt_fits(job, pool, visual_tokens)

    model = yield from pool.find_or_load(job.checkpoint, job.request.four_bit)
    model.job_count += 1
    try:
        yield model
        if job.kind == "answer":
            yield from _answer(job, model, pool)
        elif job.kind == "attention":
            yield from _compute_attention(job, model, pool)
        elif job.kind == "prefetch":
            yield from _prefetch(job, model, pool)
    finally:
        model.job_count -= 1


def _answer(job: Job, model: LoadedModel, pool: Pool) -> Steps:
    """Return the steps of an answer, with its tokens timed, and cut off if it repeats itself and the job says so."""
    answer = _answer_with_generate if model.checkpoint.runner == "generate" else _answer_with_decoder
    steps = add_solo_times(answer(job, model, pool), pool.device)
    if not job.stop_on_repeat:
        return steps
    text_so_far = model.network.prompter.tokenizer.decode(list(job.answer_prefix))
    return stop_at_repetition(steps, text_so_far)


def _answer_with_decoder(job: Job, model: LoadedModel, pool: Pool) -> Steps:
    """Answer with a model of one of the families, using our own prefill, caches and decode step."""
    prompt = _build_prompt(job, model, job.request.turns)
    sampler = _make_sampler(job, model, prompt)
    with _open_sequence(job, model, pool, prompt) as sequence:
        reserved_tokens = min(job.tokens_to_generate, _MAX_RESERVED_ANSWER_TOKENS)
        yield from sequence.begin(reserved_tokens, job.answer_prefix)

        started = _make_started_event(job, model, pool, sequence.prompt, sampler)
        kept_masks = tuple(None if mask is None else bytes(mask.tolist()) for mask in sequence.kept_masks)
        yield replace(started, reused_tokens=sequence.reused_tokens, kept=kept_masks)
        yield from sequence.answer(sampler)


def _answer_with_generate(job: Job, model: LoadedModel, pool: Pool) -> Steps:
    """Answer with any other model, using its own processor and transformers' `generate`."""
    preprocess = partial(generic.preprocess, job, model)
    prompt, inputs = yield from run_with_progress(preprocess, Progress("Preparing the prompt"), on_device=True)
    # Nothing is pruned here, so the prompt is measured by its ids alone.
    make_room_for_prompt(job, pool, model, replace(prompt, slots=[], visuals=()))
    sampler = _make_sampler(job, model, prompt)
    yield _make_started_event(job, model, pool, prompt, sampler)
    yield from generic.answer(job, model, inputs, sampler)


def _compute_attention(job: Job, model: LoadedModel, pool: Pool) -> Steps:
    """Yield where the model looks as it chooses the token after the answer prefix.

    With `job.relative`, also measure where it looks for a neutral question, as a baseline to compare with.
    """

    def measure(turns: tuple[Turn, ...], answer_prefix: tuple[int, ...]) -> Generator[Any, None, AttentionWeights]:
        prompt = _build_prompt(job, model, turns)
        with _open_sequence(job, model, pool, prompt) as sequence:
            yield from sequence.begin(reserved_tokens=1, answer_prefix=answer_prefix)
            return (yield from sequence.compute_attention(middle_layers_only=job.relative))

    if not job.relative:
        weights = yield from measure(job.request.turns, job.answer_prefix)
        yield Attention(weights)
        return

    *history, question = job.request.turns
    neutral_question = replace(question.with_text(_NEUTRAL_QUESTION), task=None)
    neutral_weights = yield from measure((*history, neutral_question), ())
    # The real question is measured last, so that it is the one that stays in the cache.
    weights = yield from measure(job.request.turns, job.answer_prefix)
    yield Attention(weights, neutral_weights)


def _prefetch(job: Job, model: LoadedModel, pool: Pool) -> Steps:
    """Prefill the part of the prompt that comes before the question, which the visitor is still typing."""
    if not pool.cache_limit_bytes or model.decoder is None:
        return  # Nothing would be kept: the caches are off, or `generate` runs the model and does not use them.

    # Build the prompt with two dummy questions. What they have in common does not depend on the question.
    *history, question = job.request.turns
    prompt = _build_prompt(job, model, (*history, question.with_text("A")))
    other_prompt = _build_prompt(job, model, (*history, question.with_text("1")))
    known_tokens = count_common_prefix(prompt.ids, other_prompt.ids)

    with _open_sequence(job, model, pool, prompt) as sequence:
        # Reserve room for the question and its answer now. Growing the KV cache later would move the buffers that
        # the CUDA graph was recorded on.
        yield from sequence.begin(_RESERVED_QUESTION_TOKENS + _MAX_RESERVED_ANSWER_TOKENS)
        pruned_tokens = len(prompt.ids) - len(sequence.prompt.ids)
        yield from sequence.prefill(known_tokens - pruned_tokens)
        model.decoder.record_graph_for(sequence.kv)


@contextmanager
def _open_sequence(job: Job, model: LoadedModel, pool: Pool, prompt: Prompt) -> Iterator[Sequence]:
    """Make room for a prompt and provide its sequence. Afterwards its KV cache is kept for reuse, if it is valid."""
    shelf_limit_bytes = make_room_for_prompt(job, pool, model, prompt)
    sequence = Sequence(model, prompt, job.request, shelf_limit_bytes)
    cache_limit_bytes = pool.cache_limit_bytes
    try:
        yield sequence
    except Exception as error:
        if _can_corrupt_caches(error):
            cache_limit_bytes = 0
        raise
    finally:
        sequence.end(cache_limit_bytes)


def _build_prompt(job: Job, model: LoadedModel, turns: tuple[Turn, ...]) -> Prompt:
    return build_prompt(job.checkpoint, model.network.prompter, turns, job.visuals, job.request.options.system)


def _make_sampler(job: Job, model: LoadedModel, prompt: Prompt) -> Sampler:
    """Return the job's sampler, with a mask if the request asks for fields or for given first words."""
    options = job.request.options
    if job.request.first_words:
        return Sampler(options, mask=FirstWordsMask(job.request.first_words, model.network.prompter.tokenizer))
    if not options.fields:
        return Sampler(options, job.answer_prefix)
    prompter = model.network.prompter
    mask = SchemaMask(
        options.fields,
        prompter.tokenizer,
        prompter.stop_ids,
        starts_in_reasoning=prompt.reasoning_open,
        can_open_reasoning=job.checkpoint.family.grounding.is_reasoning_requested(options.system),
    )
    return Sampler(options, job.answer_prefix, mask)


def _make_started_event(job: Job, model: LoadedModel, pool: Pool, prompt: Prompt, sampler: Sampler) -> Started:
    """Return the event that opens an answer, and records how it was made."""
    checkpoint = job.checkpoint
    options = job.request.options
    libraries = _list_libraries(model.precision, has_adapter=checkpoint.adapter is not None)
    # On ZeroGPU a job has `PreprocessedVisual`s. These plain copies leave out their pixels.
    visuals = tuple(
        Visual(visual.media, visual.layout, visual.released_tokens, visual.pruning) for visual in job.visuals
    )
    return Started(
        model=checkpoint.id,
        precision=model.precision,
        weights_bytes=model.weights_bytes,
        prompt_tokens=len(prompt.ids),
        visual_tokens=len(prompt.slots),
        budget=checkpoint.resolve_budget(options.budget, pool.device.kind),
        seed=sampler.seed,
        reasoning_open=prompt.reasoning_open,
        notes=(*job.notes, *collect_notes(job.visuals, options), *make_precision_notes(checkpoint, model.precision)),
        prompt=model.network.prompter.format_for_display(prompt.ids),
        revision=model.checkpoint.revision,
        source=checkpoint.source,
        device=pool.device.name,
        versions=read_versions(*libraries),
        options=options,
        visuals=visuals,
        family=checkpoint.family.model_types[0],
        mark_format=checkpoint.mark_format,
        settings_file=checkpoint.settings_file,
    )


def _list_libraries(precision: str, has_adapter: bool) -> list[str]:
    """Return the libraries whose versions are recorded with an answer."""
    libraries = ["torch", "torchvision", "transformers", "pillow", "av"]
    if precision in ("4bit-nf4", "4bit-fp4", "8bit-bitsandbytes"):
        libraries.append("bitsandbytes")
    if has_adapter:
        libraries.append("peft")
    return libraries
