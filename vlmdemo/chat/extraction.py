"""Read the JSON object out of an answer that was asked for fields (structured output).

A value that was cut short would pass for a complete one, so it is left out and reported. That happens when the answer
ends early, or when a string reaches the length limit of its field. Each other value gets a confidence, which comes
from the probabilities of the tokens that wrote it.
"""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from vlmdemo.core.fields import allows_bare_value, find_max_length
from vlmdemo.core.json_objects import ValuePath, format_path, format_value, read_object, walk_leaves
from vlmdemo.engine.answer import Answer, Token

# A string that exactly fills its length limit counts as truncated only if it is longer than this. Shorter ones, such as
# dates and postcodes, often have a fixed length.
_MAX_FIXED_STRING_LENGTH = 19
_MAX_FIELDS_IN_NOTE = 3
_BARE_VALUE_NAME = "value"  # What is shown as the name of an answer that is a single value.


class ExtractedField(NamedTuple):
    """One complete value of the object, as it is shown to the user."""

    name: str
    value: str
    confidence: float | None  # The probability of its least likely token. A server does not report any.


class Extraction(NamedTuple):
    """The complete values in an answer, and what is missing from it."""

    data: Any  # The parsed object or bare value, or None if the answer has none.
    fields: list[ExtractedField]
    is_closed: bool  # Whether the text reaches the object's closing bracket.
    truncated_fields: list[str]  # The names of the fields that were cut short by their length limit.

    @property
    def is_incomplete(self) -> bool:
        return not self.is_closed or bool(self.truncated_fields)

    @property
    def note(self) -> str:
        """Return a sentence that says what is missing, or an empty string if the object is complete."""
        if not self.is_incomplete:
            return ""
        if self.data is None and not self.truncated_fields:
            return "The extraction is incomplete: the answer holds no object."
        causes = []
        if not self.is_closed:
            causes.append("the answer ended before its object did, and any cut value is left out")
        if self.truncated_fields:
            names = ", ".join(self.truncated_fields[:_MAX_FIELDS_IN_NOTE])
            if len(self.truncated_fields) > _MAX_FIELDS_IN_NOTE:
                names += " and more"
            causes.append(f"a length limit cut {names}, which is left out (a schema can set a larger maxLength)")
        return f"The extraction is incomplete: {'; '.join(causes)}."


def extract_from_answer(answer: Answer) -> Extraction:
    """Return what an answer has extracted so far. If it was not asked for fields, it has no data and lacks nothing."""
    if not (answer.started and answer.started.options.fields):
        return Extraction(data=None, fields=[], is_closed=True, truncated_fields=[])
    return extract_from_text(answer.text, answer.started.options.fields, answer.tokens, answer.finish == "stop")


def extract_fields(answer: Answer) -> list[ExtractedField]:
    """Return the complete values that an answer has extracted so far."""
    return extract_from_answer(answer).fields


def extract_from_text(text: str, fields: str, tokens: Sequence[Token] = (), has_ended: bool = True) -> Extraction:
    """Read the complete values in an answer's text. `fields` is the list of names or the schema that was asked for.

    The answer's `tokens`, if they are known, give the confidences, and reveal when even a short string was truncated.
    `has_ended` says that the model itself ended the text.
    """
    if allows_bare_value(fields) and not text.startswith(("{", "[")):
        return _extract_bare_value(text, fields, tokens, has_ended)
    data, is_closed, spans = read_object(text)
    leaves = walk_leaves(data) if data else ()
    token_finder = _TokenFinder(tokens, text)
    complete_fields = []
    truncated_paths = []
    for index, (path, value) in enumerate(leaves):
        # The span is the value's place in the text. A value without one gets no tokens, and so no confidence.
        start, end = spans[index] if index < len(spans) else (0, 0)
        if isinstance(value, str) and _was_truncated(
            value, find_max_length(fields, path), token_finder.find(start, end)
        ):
            truncated_paths.append(path)
            continue
        if isinstance(value, str) and value:  # Leave out the quotation marks.
            start += 1
            end -= 1
        confidence = min((token.probability for token in token_finder.find(start, end)), default=None)
        complete_fields.append(ExtractedField(format_path(path), format_value(value), confidence))
    # Remove from the end, so that the earlier items of a list keep their indices.
    for path in reversed(truncated_paths):
        _remove_value(data, path)
    truncated_fields = [format_path(path) for path in truncated_paths]
    return Extraction(data=data, fields=complete_fields, is_closed=is_closed, truncated_fields=truncated_fields)


def _extract_bare_value(text: str, fields: str, tokens: Sequence[Token], has_ended: bool) -> Extraction:
    """Read an answer that is one string, number, boolean or null."""
    no_value = Extraction(data=None, fields=[], is_closed=False, truncated_fields=[])
    try:
        value = json.loads(text)
    except ValueError:
        return no_value
    may_have_more_digits = text[-1].isdigit() and not has_ended
    if may_have_more_digits:
        return no_value
    value_tokens = _TokenFinder(tokens, text).find(0, len(text))
    if isinstance(value, str) and _was_truncated(value, find_max_length(fields, ()), value_tokens):
        return Extraction(data=None, fields=[], is_closed=True, truncated_fields=[_BARE_VALUE_NAME])
    confidence = min((token.probability for token in value_tokens), default=None)
    field = ExtractedField(_BARE_VALUE_NAME, format_value(value), confidence)
    return Extraction(data=value, fields=[field], is_closed=True, truncated_fields=[])


def _was_truncated(value: str, max_length: int | None, tokens: Sequence[Token]) -> bool:
    """Return whether the length limit, and not the model, ended this string."""
    if max_length is None:
        return False
    for token in tokens:
        # `refused` is the text that the model wanted to write here, but that the schema did not allow.
        if token.refused and len(value) + len(token.refused) > max_length:
            return True
    return len(value) == max_length and max_length > _MAX_FIXED_STRING_LENGTH


def _remove_value(data: Any, path: ValuePath) -> None:
    """Delete the value at a path of keys and indices from nested dictionaries and lists."""
    parent = data
    for key in path[:-1]:
        parent = parent[key]
    del parent[path[-1]]


class _TokenFinder:
    """Finds the tokens that wrote a range of characters in an answer's text."""

    def __init__(self, tokens: Sequence[Token], text: str) -> None:
        self._tokens = tokens
        # These are each token's first and end positions, counted from the start of `text`.
        self._starts: list[int] = []
        self._ends: list[int] = []
        # The tokens may begin with reasoning, which is not in `text`. Those tokens get negative positions.
        full_text = "".join(token.text for token in tokens)
        text_offset = full_text.rfind(text)
        position = -text_offset
        for token in tokens:
            self._starts.append(position)
            # A token with no text holds the first bytes of the next character, so it overlaps that character.
            self._ends.append(position + max(len(token.text), 1))
            position += len(token.text)

    def find(self, start: int, end: int) -> list[Token]:
        """Return the tokens that overlap `text[start:end]`. A server's are left out: they have no probability."""
        if start >= end:
            return []
        first_index = bisect_right(self._ends, start)
        end_index = bisect_left(self._starts, end)
        return [token for token in self._tokens[first_index:end_index] if token.id is not None]
