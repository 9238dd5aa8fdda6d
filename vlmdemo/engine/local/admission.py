"""The memory that a job will need is foreseen, so that it waits or is refused before any of its work."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import show_bytes
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.engine.job import Job, estimate_max_prompt_tokens
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.local.sizes import add_working_room, estimate_kv_bytes
from vlmdemo.families.prompt import Prompt

_SHORTEST_ANSWER = 256  # tokens; most answers end long before their limit, so a job alone needs room for no more
_MASK_BYTES = 6  # for each pair of tokens that see each other: the mask, and attention's copies of it


class Demand(NamedTuple):
    model: Hashable  # the same for jobs that share their weights
    weights_bytes: int
    cache_bytes: int  # with the longest answer


def estimate_demand(job: Job, pool: Pool) -> Demand:
    checkpoint, request = job.checkpoint, job.request
    prompt = estimate_max_prompt_tokens(checkpoint, request.turns, job.visuals, request.options.system) + len(
        job.answer_prefix
    )
    tokens = 0 if job.kind == "load" else min(prompt + job.tokens_to_generate, checkpoint.geometry.context)
    loaded = pool.find(checkpoint, request.four_bit)
    weights = loaded.weights_bytes if loaded else pool.estimate_weights_bytes(checkpoint, request.four_bit)
    return Demand(pool.key(checkpoint, request.four_bit), weights, estimate_kv_bytes(checkpoint, pool.device, tokens))


def can_fit_together(demands: Sequence[Demand], pool: Pool) -> bool:
    """Once all that is idle has left."""
    sizes = sorted({each.model: each.weights_bytes for each in demands}.values())
    weights = sum(sizes[:-1]) + add_working_room(sizes[-1])
    caches = sum(each.cache_bytes for each in demands) + sum(model.caches.pinned_bytes for model in pool.models)
    return (
        len(sizes) == 1 or weights <= pool.measure_capacity_bytes()
    ) and weights + caches <= pool.measure_available_bytes()


def check_fits(job: Job, pool: Pool, prompt_tokens: int, two_way_tokens: int = 0) -> None:
    """With the device to itself. Weights that do not fit are the pool's to refuse."""
    checkpoint, four_bit = job.checkpoint, job.request.four_bit
    if job.kind == "load" or not pool.can_fit(checkpoint, four_bit):
        return
    needed = _needed(job, pool, prompt_tokens + min(job.tokens_to_generate, _SHORTEST_ANSWER), two_way_tokens)
    if needed > (room := pool.measure_available_bytes() - estimate_demand(job, pool).weights_bytes):
        raise UserError(
            f"This conversation's {prompt_tokens:,} tokens need {show_bytes(needed)} beside the weights of "
            f"{short_name(checkpoint.id)}, and this {pool.device.name} has {show_bytes(max(room, 0))}. "
            "Lower the budget, remove some attachments, start a new conversation or choose a smaller model."
        )


def make_room(job: Job, pool: Pool, model: LoadedModel, prompt: Prompt) -> int:
    """Frees what is idle, as far as the job needs it. Returns the bytes that the caches may still grow by."""
    pruned = len(prompt.slots) - sum(visual.tokens for visual in prompt.visuals)
    tokens = len(prompt.ids) - pruned + len(job.answer_prefix)
    check_fits(job, pool, tokens, prompt.bidirectional_prefix)
    needed = _needed(job, pool, tokens + job.tokens_to_generate, prompt.bidirectional_prefix)
    needed += add_working_room(model.weights_bytes) - model.weights_bytes
    if (idle := model.caches.prefixes.idle) is not None:  # which the job takes over
        needed -= min(idle.nbytes, estimate_kv_bytes(job.checkpoint, pool.device, tokens))
    return min(pool.free_up(needed, model), pool.cache_limit_bytes)


def _needed(job: Job, pool: Pool, tokens: int, two_way_tokens: int) -> int:
    return estimate_kv_bytes(job.checkpoint, pool.device, tokens) + _MASK_BYTES * two_way_tokens**2
