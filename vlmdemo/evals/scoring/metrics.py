"""Benchmarks' own scores. Each takes the whole reply as the answer, as its benchmark does."""

import re
from collections.abc import Callable, Sequence
from statistics import fmean

from rapidfuzz.distance import Levenshtein

from vlmdemo.evals.scoring.text import anls, normal

LEAST_VQA_ANSWERS = 4  # with fewer, no reply could score 1
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_VQA_WORDS = {word: str(at) for at, word in enumerate(_DIGITS)} | {"none": "0", "a": "", "an": "", "the": ""}


def relaxed(text: str, expected: Sequence[str]) -> float:
    """ChartQA's: a number within 5%, or else the same text."""

    def value(words: str) -> float | None:
        try:
            return float(words[:-1]) / 100 if words.endswith("%") else float(words)
        except ValueError:
            return None

    def right(answer: str, wanted: str) -> bool:
        given, true = value(answer), value(wanted)
        return abs(given - true) / abs(true) <= 0.05 if given is not None and true else answer == wanted

    return float(any(right(normal(text), normal(each)) for each in expected))


def vqa(text: str, expected: Sequence[str]) -> float:
    """A third for each annotator who gave the same answer, averaged over leaving each of them out."""

    def bare(words: str) -> list[str]:
        words = re.sub(r"(?<=\d),(?=\d)|\.(?!\d)|'", "", normal(words))
        return [
            kept for word in re.split(r'[\s;/\[\]"{}()=+\\_><@`,?!-]', words) if (kept := _VQA_WORDS.get(word, word))
        ]

    agree = [bare(each) == bare(text) for each in expected]
    return fmean(min((sum(agree) - own) / 3, 1) for own in agree)


def character_error_rate(text: str, expected: Sequence[str]) -> float:
    """Edits for each expected character. Letter case counts, and runs of space do not."""
    answer, wanted = " ".join(text.split()), [" ".join(each.split()) for each in expected]
    return min(Levenshtein.distance(answer, each) / len(each) for each in wanted)


# The title, and a score from 0 to 1 of which more is better.
METRICS: dict[str, tuple[str, Callable[[str, Sequence[str]], float]]] = {
    "exact": ("Exact match", lambda text, expected: float(normal(text) in map(normal, expected))),
    "relaxed": ("Relaxed accuracy", relaxed),
    "vqa": ("VQA accuracy", vqa),
    "anls": ("ANLS", lambda text, expected: max(anls(normal(text), normal(each)) for each in expected)),
    "cer": ("1 - character error rate", lambda text, expected: max(1 - character_error_rate(text, expected), 0)),
}
