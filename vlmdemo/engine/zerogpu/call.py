"""What one call of the GPU is given and sends back, and how many seconds it asks for."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from vlmdemo.engine.closer import MAX_LOOKS, CloserStart, find_latest_pictures
from vlmdemo.engine.job import Job
from vlmdemo.engine.moments.search import Search
from vlmdemo.families.pixels import PreprocessedVisual
from vlmdemo.families.request import Request

# These are cautious guesses. None has been measured on the platform.
_START_S = 5
_COPY_BYTES_PER_S = 2e9
_PREFILL_TOKENS_PER_S = 2000
_DECODE_TOKENS_PER_S = 25
_CHARS_PER_TOKEN = 3
_CLOSER_PREFILLS = 4  # A closer look's answers and attention maps take about as long as this many first prefills.
_CUT_REGIONS_S = 2  # A closer look decodes its regions in the call, since only there does it learn where they are.
_SEARCH_MARGIN = 1.4  # A search may find more moments than its plan counts on, and each has edges to narrow down.

# The platform counts 1.5 times the duration that is asked for, and an anonymous visitor has 120 s a day. The first two
# limits hold unless the user has set the answer length.
_DEFAULT_CALL_S = 26  # A third of that quota.
_LONG_CALL_S = 40  # Half of it, for a closer look or a batch. A longer call would be refused after a single chat.
_MAX_CALL_S = 75  # An anonymous visitor can still afford this.
_MIN_ANSWER_S = 2  # A default call leaves each answer this much, however long the start and the prefills take.

# A packed call is given more than it may get through, since what is left over costs no quota.
_QUICK_ANSWER_S = 0.25
_MAX_PACKED_BYTES = 500e6  # The pixels are sent to the worker in the call's own time.


class CloserLook(NamedTuple):
    """The arguments of `look_closer`."""

    request: Request
    start: CloserStart | None


@dataclass(frozen=True)
class Work:
    """All that one request needs the GPU for: a job, a whole closer look, or a whole search."""

    job: Job  # For a closer look, this is the first look, and for a search the first check.
    closer: CloserLook | None = None
    search: Search | None = None

    @property
    def looks_at_regions(self) -> bool:
        """Whether this is a closer look that has a picture to look at."""
        return self.closer is not None and bool(find_latest_pictures(self.closer.request))

    @property
    def answer_count(self) -> int:
        """The most answers that are generated for it."""
        if self.job.kind != "answer":
            return 0
        if self.closer is None or not self.looks_at_regions:
            return 1
        start = self.closer.start
        if start is None:
            return MAX_LOOKS
        return 1 if start.chosen_region else MAX_LOOKS - 1

    @property
    def wants_full_length(self) -> bool:
        """Whether the user has set the answer length. A closer look at an existing answer only repeats that one's."""
        if self.search or (self.closer and self.closer.start):
            return False
        return self.job.kind == "answer" and not self.job.has_default_length

    @property
    def prefill_s(self) -> float:
        """The estimated time for all but generating its tokens."""
        if self.search:
            return _SEARCH_MARGIN * self.search.plan.estimated_s + _CUT_REGIONS_S
        if self.looks_at_regions:
            return _CLOSER_PREFILLS * estimate_prefill_s(self.job) + _CUT_REGIONS_S
        return estimate_prefill_s(self.job)


@dataclass(frozen=True)
class Call:
    """The work for one call, by the index of its request.

    In a plain call, the answers share the time, and each is cut off at the end of its share. In a *packed* call each
    takes what it needs, and those that do not fit are left for the next call.
    """

    works: dict[int, Work]
    is_packed: bool
    duration_s: int


class WorkEvent(NamedTuple):
    """An event of one of the requests that share a call."""

    request_index: int
    event: Any  # One of the request's own events. The last is an exception if it failed, and otherwise None.

    @property
    def is_last(self) -> bool:
        return self.event is None or isinstance(self.event, Exception)


def plan_call(works: dict[int, Work], is_packed: bool, weights_bytes: int) -> Call:
    """Return a call for this work, with the seconds to ask the platform for."""
    start_s = _START_S + estimate_copy_s(weights_bytes)
    all_works = list(works.values())
    if is_packed:
        # The first has to be finished in this call, so it gets no less than it would in a call of its own.
        limit_s = max(_LONG_CALL_S, _choose_shared_duration_s(all_works[:1], start_s))
        duration_s = min(start_s + _estimate_longest_s(all_works), limit_s)
    else:
        duration_s = _choose_shared_duration_s(all_works, start_s)
    return Call(works, is_packed, math.ceil(duration_s))


def is_pack_full(works: Collection[Work]) -> bool:
    """Return whether a packed call has all the work that it can use."""
    quickest_s = sum(work.prefill_s + _QUICK_ANSWER_S * work.answer_count for work in works)
    # Requests that share a preprocessed input hold the same object, which is pickled once.
    visuals = {id(visual): visual for work in works for visual in work.job.visuals}
    pixel_bytes = sum(_count_bytes(visual) for visual in visuals.values() if isinstance(visual, PreprocessedVisual))
    pixel_bytes += sum(work.search.frame_bytes for work in works if work.search)
    return quickest_s >= _LONG_CALL_S or pixel_bytes >= _MAX_PACKED_BYTES


def estimate_copy_s(weights_bytes: int) -> float:
    """Return the time that a new worker takes to copy all the models to the GPU."""
    return weights_bytes / _COPY_BYTES_PER_S


def estimate_prefill_s(job: Job) -> float:
    text_chars = sum(len(turn.text) for turn in job.request.turns) + len(job.request.options.system)
    visual_tokens = sum(visual.layout.visual_tokens for visual in job.visuals)
    prompt_tokens = text_chars / _CHARS_PER_TOKEN + len(job.answer_prefix) + visual_tokens
    return prompt_tokens / _PREFILL_TOKENS_PER_S


def _choose_shared_duration_s(works: Collection[Work], start_s: float) -> float:
    duration_s = start_s + _estimate_longest_s(works)
    if not any(work.wants_full_length for work in works):
        usual_s = _LONG_CALL_S if any(work.looks_at_regions for work in works) else _DEFAULT_CALL_S
        shortest_s = start_s + sum(work.prefill_s + _MIN_ANSWER_S * work.answer_count for work in works)
        duration_s = min(duration_s, max(usual_s, shortest_s))
    return min(duration_s, _MAX_CALL_S)


def _estimate_longest_s(works: Collection[Work]) -> float:
    """Return the time that the work takes if every answer runs to its full length."""
    answer_tokens = sum(work.answer_count * work.job.tokens_to_generate for work in works)
    return sum(work.prefill_s for work in works) + answer_tokens / _DECODE_TOKENS_PER_S


def _count_bytes(visual: PreprocessedVisual) -> int:
    return sum(array.nbytes for tower_input in visual.tower_inputs for array in tower_input.values())
