"""The benchmarks' own scores, which `--metric` chooses. Each takes the whole reply as the answer."""

import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from vlmdemo.evals.scoring.text import collapse_spaces, normalize

MIN_VQA_ANSWERS = 4  # With fewer annotators, no reply could score 1.

_RELAXED_TOLERANCE = 0.05
_ANLS_THRESHOLD = 0.5
_VQA_FULL_AGREEMENT = 3  # An answer scores 1 if this many annotators gave it.

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_VQA_DIGITS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS)} | {"none": "0"}
_ARTICLES = ("a", "an", "the")
# What VQA deletes: the comma of "1,000", a full stop that is no decimal point, and apostrophes.
_VQA_DELETED = re.compile(r"(?<=\d),(?=\d)|\.(?!\d)|'")
# What separates words in VQA: spaces, and most other punctuation.
_VQA_SEPARATOR = re.compile(r'[\s;/\[\]"{}()=+\\_><@`,?!-]')


class Metric(NamedTuple):
    title: str
    compute: Callable[[str, Sequence[str]], float]  # From a reply and its right answers to a score from 0 to 1.


def compute_exact_match(reply: str, expected: Sequence[str]) -> float:
    """Return 1 if the reply is one of the right answers and nothing else, once both are normalized."""
    return float(normalize(reply) in [normalize(answer) for answer in expected])


def compute_relaxed_accuracy(reply: str, expected: Sequence[str]) -> float:
    """Return ChartQA's score: 1 for a number within 5% of the right one, or else for the same text."""
    given = normalize(reply)
    return float(any(_is_relaxed_match(given, normalize(answer)) for answer in expected))


def compute_vqa_accuracy(reply: str, expected: Sequence[str]) -> float:
    """Return VQA's score: a third for each annotator who gave this answer, averaged over leaving each of them out."""
    given_words = _split_vqa_words(reply)
    agreements = [_split_vqa_words(answer) == given_words for answer in expected]
    agreeing_count = sum(agreements)
    return fmean(min((agreeing_count - left_out_agrees) / _VQA_FULL_AGREEMENT, 1) for left_out_agrees in agreements)


def compute_anls(reply: str, expected: Sequence[str]) -> float:
    """Return DocVQA's score: the normalized Levenshtein similarity to the closest right answer, if above one half."""
    given = normalize(reply)
    similarity = max(Levenshtein.normalized_similarity(given, normalize(answer)) for answer in expected)
    return similarity if similarity > _ANLS_THRESHOLD else 0.0


def compute_character_error_rate(reply: str, expected: Sequence[str]) -> float:
    """Return the edits per character of the closest right answer. Letter case counts, and runs of space do not."""
    given = collapse_spaces(reply)
    answers = [collapse_spaces(answer) for answer in expected]
    return min(Levenshtein.distance(given, answer) / len(answer) for answer in answers)


METRICS = {
    "exact": Metric("Exact match", compute_exact_match),
    "relaxed": Metric("Relaxed accuracy", compute_relaxed_accuracy),
    "vqa": Metric("VQA accuracy", compute_vqa_accuracy),
    "anls": Metric("ANLS", compute_anls),
    "cer": Metric("1 - character error rate", lambda *texts: max(1 - compute_character_error_rate(*texts), 0)),
}


def _is_relaxed_match(given: str, expected: str) -> bool:
    given_number = _parse_float(given)
    expected_number = _parse_float(expected)
    if given_number is None or expected_number is None or expected_number == 0:
        return given == expected
    return abs(given_number - expected_number) / abs(expected_number) <= _RELAXED_TOLERANCE


def _parse_float(text: str) -> float | None:
    """Return the value of a plain number or a percentage, or None for any other text."""
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def _split_vqa_words(text: str) -> list[str]:
    """Return a text's words as VQA compares them: without articles and punctuation, and with numbers as digits."""
    words = _VQA_SEPARATOR.split(_VQA_DELETED.sub("", normalize(text)))
    return [_VQA_DIGITS.get(word, word) for word in words if word and word not in _ARTICLES]
