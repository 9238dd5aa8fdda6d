"""Choosing among several answers to one question."""

import math
import re
from collections.abc import Sequence
from statistics import fmean

from vlmdemo.engine.answer import Answer

_FIGURE = re.compile(r"\d+(?:[.,/-]\d+)+|\d{3,}")  # an amount, a date or a number too long to agree by chance
_DIGIT_WEIGHT = 4  # digits are what a model misreads: the words around them come easily whatever it saw


def best_of(answers: Sequence[Answer]) -> int:
    """The number of the one with most support: its own confidence, and that of the others that share a figure."""
    figures = [{re.sub(r"\D", "", each) for each in _FIGURE.findall(answer.text)} for answer in answers]
    # One that lists many figures has copied the region out, and not chosen among them.
    own = [_confidence(answer) / max(len(found), 1) for answer, found in zip(answers, figures, strict=True)]

    def support(at: int) -> tuple[float, float]:
        return math.fsum(each for other, each in enumerate(own) if other == at or figures[other] & figures[at]), own[at]

    return max(range(len(answers)), key=support)


def _confidence(answer: Answer) -> float:
    """The weighted geometric mean of its tokens' probabilities."""
    if not answer.text:
        return 0.0
    weights = [_DIGIT_WEIGHT if any(map(str.isdigit, token.text)) else 1 for token in answer.tokens]
    return math.exp(fmean([math.log(max(token.probability, 1e-9)) for token in answer.tokens], weights))
