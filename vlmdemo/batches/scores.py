"""Answers against what was expected, and each column's scores and costs over a batch."""

import math
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from statistics import fmean
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from vlmdemo.batches.results import Line, visual_tokens

METRICS = {"contains": "Contains", "exact": "Exact match", "anls": "ANLS"}
# One that stands alone: no part of a word, a time, a date or a longer number. A leading zero makes a code.
_NUMBER = re.compile(
    r"(?<![a-z\d])(?<!\d[.,:/])-?(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*|0)(?:\.\d+)?(?![.,:/]?\d)", re.ASCII
)


class Score(NamedTuple):
    mean: float
    low: float
    high: float


class Standing(NamedTuple):
    title: str
    spec: str
    cells: int
    failed: int
    scores: dict[str, Score]  # none where nothing was expected
    right: dict[tuple[object, ...], bool]  # by question, as `contains` has it
    seconds: float | None  # the mean for an answer
    visual_tokens: float | None
    weights_bytes: int | None


def normal(text: str) -> str:
    """Without letter case, runs of space, Markdown's stars, surrounding quotes or a closing full stop."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("**", "").replace("’", "'").split())
    return text.lstrip("\"'“”`").rstrip("\"'“”`.!。").strip() or text


def score(text: str, expected: Sequence[str]) -> dict[str, float]:
    """The best over the right answers."""
    answer, wanted = normal(text), [normal(each) for each in expected]
    alike = max(Levenshtein.normalized_similarity(answer, each) for each in wanted)
    return {
        "exact": int(answer in wanted),
        "contains": int(any(_holds(answer, each) for each in wanted)),
        "anls": round(alike, 4) if alike > 0.5 else 0.0,
    }


def _holds(answer: str, wanted: str) -> bool:
    """As whole words: 5 is neither in 15 nor in 5.2. Scripts that have no spaces are matched anywhere."""
    if _NUMBER.fullmatch(wanted):  # by value, so that 1,234.50 is 1234.5
        return _value(wanted) in map(_value, _NUMBER.findall(re.sub(r"-[$€£]", "-", answer)))
    letter = r"[^\W\u0e00-\u0eff\u2e80-\u9fff\uac00-\ud7af]"
    before = (rf"(?<!{letter})" if re.match(letter, wanted) else "") + (r"(?<!\d[.,])" if wanted[:1].isdigit() else "")
    after = (rf"(?!{letter})" if re.match(letter, wanted[-1:]) else "") + (
        r"(?![.,]\d)" if wanted[-1:].isdigit() else ""
    )
    return bool(re.search(before + re.escape(wanted) + after, answer))


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def wilson(values: Sequence[float]) -> Score:
    """The 95% interval. For scores between 0 and 1, such as ANLS, it errs on the wide side."""
    count, mean, z = len(values), fmean(values), 1.96
    middle = (mean + z**2 / (2 * count)) / (1 + z**2 / count)
    margin = z * math.sqrt(mean * (1 - mean) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return Score(mean, max(middle - margin, 0), min(middle + margin, 1))


def standing(title: str, spec: str, lines: Sequence[Line]) -> Standing:
    """A failed cell scores 0. A question put to all of a document's pages counts once, with its best page."""
    questions: dict[tuple[object, ...], list[Line]] = {}
    for line in (line for line in lines if line["expected"]):
        questions.setdefault((line["file"], line["asked_page"], line.get("asked_region"), line["prompt"]), []).append(
            line
        )
    best = {name: [max(line.get(name, 0) for line in pages) for pages in questions.values()] for name in METRICS}
    answered = [line for line in lines if "text" in line]
    seconds = fmean(line["seconds"] for line in answered) if answered else None
    tokens = fmean(map(visual_tokens, answered)) if answered else None
    return Standing(
        title,
        spec,
        len(lines),
        len(lines) - len(answered),
        {name: wilson(values) for name, values in best.items() if values},
        dict(zip(questions, map(bool, best["contains"]), strict=True)),
        seconds,
        tokens,
        answered[0]["weights_bytes"] if answered else None,
    )


def verdict(standings: Sequence[Standing]) -> str:
    """Which column to use, as far as this set can tell."""
    timed = sorted((each for each in standings if each.seconds), key=lambda each: each.seconds or 0)
    scored = [each for each in timed if each.scores]
    if len(timed) < 2:
        return ""
    if not scored:
        return f"Nothing was expected, so there are no scores. The fastest was {timed[0].title}."
    if any(each.right.keys() != scored[0].right.keys() for each in scored):
        return "The columns have not all answered the same questions yet. Run the batch to its end."
    best = max(scored, key=lambda each: each.scores["contains"].mean)  # of equals, the fastest
    if not any(best.right.values()):
        return "No answer contained what was expected. Check the expected answers, or raise the budget."
    words = f"Best on this set: {best.title}, with {_tally(best)} at {best.seconds:.1f} s an answer."
    close = [each for each in scored if each is not best and not _differ(best, each)]
    if not close:
        return words + (" Its lead is more than chance." if len(scored) > 1 else "")
    faster = [each for each in close if (best.seconds or 0) >= 1.3 * (each.seconds or 0)]
    rival = max(faster or close, key=lambda each: each.scores["contains"].mean)
    if faster:
        gain = (best.seconds or 0) / (rival.seconds or 1)
        return f"{words} {rival.title} got {_tally(rival)} and is {gain:.1f} times as fast; the gap may be chance."
    return f"{words} This set is too small to tell it from {rival.title}, which got {_tally(rival)}."


def _tally(each: Standing) -> str:
    return f"{sum(each.right.values())} of {len(each.right)} right"


def _differ(one: Standing, other: Standing) -> bool:
    """A two-sided sign test at 5%, over the questions that only one of them got right."""
    ahead = [right for question, right in one.right.items() if right != other.right[question]]
    fewer = min(sum(ahead), len(ahead) - sum(ahead))
    return 40 * sum(math.comb(len(ahead), count) for count in range(fewer + 1)) < 2 ** len(ahead)
