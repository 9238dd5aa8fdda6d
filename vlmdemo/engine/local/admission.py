"""Estimates the memory that a job will need, and frees that much for it.

With the estimate, a job that does not fit waits or is refused before any of its work is done.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import format_bytes
from vlmdemo.engine.checkpoints import Checkpoint, short_name
from vlmdemo.engine.job import Job, estimate_max_prompt_tokens
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.pool import ModelKey, Pool, measure_share
from vlmdemo.engine.local.sizes import add_working_room, estimate_kv_bytes
from vlmdemo.families.prompt import Prompt

# Most answers end long before their limit, so a job is refused only if it lacks the room for this many new tokens.
_MIN_ANSWER_TOKENS = 256

# For each pair of tokens that attend to each other both ways: the attention mask, and attention's copies of it.
_MASK_BYTES_PER_PAIR = 6


class MemoryDemand(NamedTuple):
    """The memory that a job takes while it runs."""

    model_key: ModelKey  # Jobs with the same key share their weights.
    weights_bytes: int
    kv_bytes: int  # Its KV cache, if the answer runs to its limit.


def estimate_demand(job: Job, pool: Pool) -> MemoryDemand:
    """Return an upper bound on a job's memory. It needs neither the model nor its tokenizer."""
    checkpoint = job.checkpoint
    request = job.request
    prompt_tokens = estimate_max_prompt_tokens(checkpoint, request.turns, job.visuals, request.options.system)
    total_tokens = prompt_tokens + len(job.answer_prefix) + job.tokens_to_generate
    kv_tokens = 0 if job.kind == "load" else min(total_tokens, checkpoint.geometry.context)

    model = pool.find(checkpoint, request.four_bit)
    weights_bytes = model.weights_bytes if model else pool.estimate_weights_bytes(checkpoint, request.four_bit)
    return MemoryDemand(
        model_key=pool.make_key(checkpoint, request.four_bit),
        weights_bytes=weights_bytes,
        kv_bytes=estimate_kv_bytes(checkpoint, pool.device, kv_tokens),
    )


def can_fit_together(demands: Sequence[MemoryDemand], pool: Pool) -> bool:
    """Return whether these jobs could run at once, if all idle models and caches were dropped."""
    weights_by_model = {demand.model_key: demand.weights_bytes for demand in demands}
    # The limit on weights matters here only for several models. The pool refuses one that exceeds it alone.
    if len(weights_by_model) > 1 and _add_up_weights(weights_by_model.values()) > pool.measure_capacity_bytes():
        return False

    holders = {key: pool.locate(key, weights_bytes) for key, weights_bytes in weights_by_model.items()}
    return all(_can_fit_on(cards, demands, holders, pool) for cards in set(holders.values()))


def _can_fit_on(cards: Device, demands: Sequence[MemoryDemand], holders: dict[ModelKey, Device], pool: Pool) -> bool:
    """Return whether these cards have room for their part of the jobs. `holders` has the cards of each model."""
    weights_by_model = {}
    cache_bytes = sum(measure_share(model.device, cards) * model.caches.pinned_bytes for model in pool.models)
    for demand in demands:
        share = measure_share(holders[demand.model_key], cards)
        weights_by_model[demand.model_key] = int(share * demand.weights_bytes)
        cache_bytes += share * demand.kv_bytes
    return _add_up_weights(weights_by_model.values()) + cache_bytes <= pool.measure_available_bytes(cards)


def _add_up_weights(sizes_bytes: Iterable[int]) -> int:
    """Return the memory for these models. Only one step runs at a time, so only the largest needs working room."""
    *smaller_bytes, largest_bytes = sorted(sizes_bytes)
    return sum(smaller_bytes) + add_working_room(largest_bytes)


def count_tokens_that_fit(checkpoint: Checkpoint, four_bit: bool, pool: Pool) -> int | None:
    """Return the most tokens whose KV cache fits beside the weights, or None if unknown or if those do not fit."""
    if not (checkpoint.release or checkpoint.folder) or not pool.can_fit(checkpoint, four_bit):
        return None
    bytes_per_token = estimate_kv_bytes(checkpoint, pool.device, tokens=1)
    if not bytes_per_token:
        return None
    weights_bytes = pool.estimate_weights_bytes(checkpoint, four_bit)
    room_bytes = pool.measure_available_bytes() - weights_bytes
    working_bytes = min(add_working_room(weights_bytes) - weights_bytes, room_bytes // 2)
    return max(int(room_bytes - working_bytes) // bytes_per_token, 1)


def check_prompt_fits(job: Job, pool: Pool, prompt_tokens: int, bidirectional_tokens: int = 0) -> None:
    """Raise a UserError if the prompt would not fit beside the model's weights even on an otherwise empty device."""
    checkpoint = job.checkpoint
    if job.kind == "load":
        return
    if not pool.can_fit(checkpoint, job.request.four_bit):
        return  # The weights alone are too large, and the pool has the message for that.

    total_tokens = prompt_tokens + min(job.tokens_to_generate, _MIN_ANSWER_TOKENS)
    needed_bytes = _estimate_sequence_bytes(job, pool, total_tokens, bidirectional_tokens)
    demand = estimate_demand(job, pool)
    cards = pool.locate(demand.model_key, demand.weights_bytes)
    room_bytes = pool.measure_available_bytes(cards) - demand.weights_bytes
    if needed_bytes > room_bytes:
        place = f"this {pool.device.name}" if cards == pool.device else "the card that holds them"
        raise UserError(
            f"This conversation's {prompt_tokens:,} tokens need {format_bytes(needed_bytes)} beside the weights of "
            f"{short_name(checkpoint.id)}, and {place} has {format_bytes(max(room_bytes, 0))}. "
            "Lower the budget, remove some attachments, start a new conversation or choose a smaller model."
        )


def make_room_for_prompt(job: Job, pool: Pool, model: LoadedModel, prompt: Prompt) -> int:
    """Drop idle caches and models until the prompt and its answer fit, or refuse a prompt that never could.

    Return how many bytes may then still be spent on keeping earlier work for reuse.
    """
    kept_visual_tokens = sum(visual.tokens for visual in prompt.visuals)
    pruned_tokens = len(prompt.slots) - kept_visual_tokens  # The prompt still has a slot for every visual token.
    prompt_tokens = len(prompt.ids) - pruned_tokens + len(job.answer_prefix)
    check_prompt_fits(job, pool, prompt_tokens, prompt.bidirectional_prefix)

    sequence_bytes = _estimate_sequence_bytes(
        job, pool, prompt_tokens + job.tokens_to_generate, prompt.bidirectional_prefix
    )
    working_bytes = add_working_room(model.weights_bytes) - model.weights_bytes
    prompt_kv_bytes = estimate_kv_bytes(job.checkpoint, pool.device, prompt_tokens)

    def count_needed_bytes() -> int:
        # The job takes the idle KV cache over, so what that has of its own is allocated already.
        return sequence_bytes + working_bytes - min(model.caches.idle_own_bytes, prompt_kv_bytes)

    spare_bytes = pool.free_up(count_needed_bytes, model)
    return min(spare_bytes, pool.cache_limit_bytes)


def _estimate_sequence_bytes(job: Job, pool: Pool, total_tokens: int, bidirectional_tokens: int) -> int:
    """Return the size of a sequence's KV cache, plus the attention mask of its bidirectional prefix."""
    mask_bytes = _MASK_BYTES_PER_PAIR * bidirectional_tokens**2
    return estimate_kv_bytes(job.checkpoint, pool.device, total_tokens) + mask_bytes
