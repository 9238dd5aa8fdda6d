"""Scores the moments that a search found against the true ones, by their overlap in time.

A question's true spans are one right answer, written in seconds as "12.5 to 15; 20 to 22", or "none". A list in JSON
would be taken for points, and a spreadsheet would take "3-5" for a date.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from vlmdemo.chat.searches import format_spans

Span = tuple[float, float]  # The start and the end, in seconds.

OVERLAP_RULE = "overlap"
NO_SPANS = "none"

_DECIMALS = 4


class Overlap(NamedTuple):
    """How the time that one set of spans covers compares with that of another, which is taken as true."""

    shared_s: float
    true_s: float
    extra_s: float  # Found, and not true.

    @property
    def share(self) -> float:
        """The intersection over the union. Finding nothing where there is nothing counts as 1."""
        union_s = self.true_s + self.extra_s
        return round(self.shared_s / union_s, _DECIMALS) if union_s else 1


def join_spans(spans: Iterable[Sequence[float]]) -> list[Span]:
    """Return the spans in order, with those that touch or overlap made into one."""
    joined: list[Span] = []
    for start, end in sorted((span[0], span[1]) for span in spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def encode_spans(spans: Iterable[Span]) -> str:
    """Return true spans as a right answer."""
    return "; ".join(f"{start:.10g} to {end:.10g}" for start, end in join_spans(spans)) or NO_SPANS


def decode_spans(answers: Iterable[str]) -> list[Span]:
    """Return all the spans of right answers that `encode_spans` wrote."""
    texts = [text for answer in answers if answer != NO_SPANS for text in answer.split("; ")]
    return join_spans([float(time) for time in text.split(" to ")] for text in texts)


def describe_spans(answers: Iterable[str]) -> str:
    """Return right answers as a search would word them."""
    return format_spans(decode_spans(answers)) or "not found"


def measure_overlap(found: Iterable[Sequence[float]], true: Iterable[Sequence[float]]) -> Overlap:
    found_spans = join_spans(found)
    true_spans = join_spans(true)
    true_s = _sum_lengths(true_spans)
    union_s = _sum_lengths(join_spans(found_spans + true_spans))
    shared_s = max(_sum_lengths(found_spans) + true_s - union_s, 0)
    return Overlap(shared_s, true_s, extra_s=union_s - true_s)


def score_moments(moments: Iterable[Sequence[float]], expected: Sequence[str], searched: Span) -> dict[str, Any]:
    """Return a result line's score, with the keys that `score_answer` gives. Only the span `searched` counts."""
    overlap = measure_overlap(_cut_spans(moments, searched), _cut_spans(decode_spans(expected), searched))
    if overlap.true_s:
        given = f"{overlap.shared_s:.1f} of {overlap.true_s:.1f} s found, {overlap.extra_s:.1f} s extra"
    else:
        given = f"nothing to find, {overlap.extra_s:.1f} s extra"
    return {"correct": overlap.share, "unsure": False, "given": given, "rule": OVERLAP_RULE}


def _cut_spans(spans: Iterable[Sequence[float]], within: Span) -> list[Span]:
    cut = [(max(start, within[0]), min(end, within[1])) for start, end in spans]
    return [(start, end) for start, end in cut if start < end]


def _sum_lengths(spans: Iterable[Span]) -> float:
    return math.fsum(end - start for start, end in spans)
