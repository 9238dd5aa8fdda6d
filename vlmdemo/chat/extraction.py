"""The object in an answer that was given fields, without any value that was cut, and how sure the model was."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple

from vlmdemo.core.fields import Path, leaves_by_path, length_limit, name_of, read_object, shown
from vlmdemo.engine.answer import Answer, Token

# A code or a date often has just the length of its limit. A longer text seldom does, unless the limit cut it.
_LONGEST_CODE = 19
_MOST_NAMED = 3


class ExtractedField(NamedTuple):
    name: str
    value: str
    confidence: float | None  # the probability of its least likely token. A server tells none.


class Extraction(NamedTuple):
    data: Any  # None if there is no object
    fields: list[ExtractedField]
    is_closed: bool  # whether the text reaches the object's last bracket
    too_long: list[str]  # the names of the fields that their length limit cut

    @property
    def is_incomplete(self) -> bool:
        return not self.is_closed or bool(self.too_long)

    @property
    def note(self) -> str:
        """Say what is missing, or nothing if the object is whole."""
        if self.data is None and self.is_incomplete:
            return "The extraction is incomplete: the answer holds no object."
        causes = [] if self.is_closed else ["the answer ended before its object did, and any cut value is left out"]
        if self.too_long:
            names = ", ".join(self.too_long[:_MOST_NAMED]) + (" and more" if len(self.too_long) > _MOST_NAMED else "")
            causes.append(f"a length limit cut {names}, which is left out (a schema can set a larger maxLength)")
        return f"The extraction is incomplete: {'; '.join(causes)}." if causes else ""


def extract_from_answer(answer: Answer) -> Extraction:
    """Return what the answer has extracted so far. Without fields there is no data, and nothing is missing."""
    if not (answer.started and answer.started.options.fields):
        return Extraction(None, [], is_closed=True, too_long=[])
    return extract_from_text(answer.text, answer.started.options.fields, answer.tokens)


def extract_fields(answer: Answer) -> list[ExtractedField]:
    return extract_from_answer(answer).fields


def extract_from_text(text: str, fields: str, tokens: Sequence[Token] = ()) -> Extraction:
    """Read the whole values in an answer's text. Its tokens, where known, give confidences and show short cuts."""
    data, is_closed, spans = read_object(text)
    finder = _TokenFinder(tokens, text)
    whole, too_long = [], []
    written = leaves_by_path(data) if data else ()
    for (path, value), (start, end) in zip(written, chain(spans, repeat((0, 0))), strict=False):
        if isinstance(value, str) and _was_cut(value, length_limit(fields, path), finder.find(start, end)):
            too_long.append(path)
            continue
        quote = 1 if isinstance(value, str) and value else 0
        probabilities = [token.probability for token in finder.find(start + quote, end - quote)]
        whole.append(ExtractedField(name_of(path), shown(value), min(probabilities, default=None)))
    for path in reversed(too_long):  # from the end, so that a list's earlier items keep their numbers
        _remove(data, path)
    return Extraction(data, whole, is_closed, list(map(name_of, too_long)))


def _was_cut(value: str, limit: int | None, tokens: Sequence[Token]) -> bool:
    """Return whether the limit, and not the model, ended this string."""
    if limit is None:
        return False
    if any(token.refused and len(value) + len(token.refused) > limit for token in tokens):
        return True
    return len(value) == limit > _LONGEST_CODE


def _remove(data: Any, path: Path) -> None:
    for step in path[:-1]:
        data = data[step]
    del data[path[-1]]


class _TokenFinder:
    """Finds the tokens that wrote a part of an answer's text."""

    def __init__(self, tokens: Sequence[Token], text: str) -> None:
        self._tokens = tokens
        offset = "".join(token.text for token in tokens).rfind(text)  # reasoning may come first
        edges = list(accumulate((len(token.text) for token in tokens), initial=-offset))
        self._starts = edges[:-1]
        # A token with no text holds the first bytes of the character that follows it.
        self._ends = [start + max(len(token.text), 1) for start, token in zip(self._starts, tokens, strict=True)]

    def find(self, start: int, end: int) -> list[Token]:
        """Return the tokens that overlap these characters. A server's pieces of text are no tokens."""
        if start >= end:
            return []
        overlapping = self._tokens[bisect_right(self._ends, start) : bisect_left(self._starts, end)]
        return [token for token in overlapping if token.id is not None]
