"""Read an answer's text piece by piece while it grows, at a cost that follows only the new text.

`Answer.text` goes through all the tokens, so reading it after each one would take quadratic time.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from vlmdemo.engine.answer import Answer
from vlmdemo.engine.reasoning import (
    CLOSE_ANSWER,
    OPEN_ANSWER,
    OPEN_FINAL,
    OPEN_REASONING,
    REASONING_TAGS,
    find_opening_tag,
    remove_final_markers,
)

_ALL_TAGS = (*REASONING_TAGS, *REASONING_TAGS.values())


class SplitText(NamedTuple):
    """A new piece of an answer's reasoning, and one of its text."""

    reasoning: str
    text: str


class AnswerReader:
    """Follows one answer. The pieces of text that it gives add up to `Answer.text`, with one exception.

    A piece cannot be taken back, so whitespace and a possible start of a tag wait until what follows them is known, and
    a marked final answer waits for the end. The exception is reasoning that only a closing tag reveals. If some of it
    has been given as text, then so are the rest and the tag, by which the receiver can still tell the two apart.
    """

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._tokens_read = 0
        self._section: Literal["opening", "reasoning", "after reasoning", "text", "held"] = "opening"
        self._undecided = ""  # A section's first characters, while they may be the start of a tag.
        self._closing_tag = MarkerFinder([])
        self._final_marker = MarkerFinder([OPEN_FINAL])
        self._reasoning = _StrippedText()
        self._text = _StrippedText()
        self._has_streamed_text = False

    def read_new(self) -> SplitText:
        """Return the reasoning and the text that have come since the last call."""
        answer = self._answer
        if answer.finish:
            return self._read_rest()
        new_tokens = answer.tokens[self._tokens_read :]
        self._tokens_read += len(new_tokens)
        written = "".join(token.text for token in new_tokens)
        reasoning = text = ""
        if self._section == "opening":
            written = self._read_opening(written)
        if self._section == "reasoning":
            reasoning, written = self._closing_tag.add(written)
            if self._closing_tag.is_found:
                self._section = "after reasoning" if answer.may_wrap_answer else "text"
        if self._section == "after reasoning":
            written = self._read_answer_tag(written)
        if self._section == "text":
            text, _ = self._final_marker.add(written)
            if self._final_marker.is_found:
                self._section = "held"
        new_text = self._text.add(text)
        self._has_streamed_text |= bool(new_text)
        return SplitText(self._reasoning.add(reasoning), new_text)

    def _read_opening(self, written: str) -> str:
        """Choose the section in which the answer begins, once that is known, and return what belongs to it."""
        opening = self._undecided = (self._undecided + written).lstrip()
        if any(tag.startswith(opening) for tag in _ALL_TAGS):
            return ""
        self._undecided = ""
        started = self._answer.started
        opening_tag = find_opening_tag(opening)
        if opening_tag or (started and started.reasoning_open):
            self._section = "reasoning"
            self._closing_tag = MarkerFinder([REASONING_TAGS[opening_tag or OPEN_REASONING]])
            return opening.removeprefix(opening_tag or "")
        may_have_lone_tag = any(tag in opening for tag in REASONING_TAGS.values())
        self._section = "held" if may_have_lone_tag else "text"
        return opening

    def _read_answer_tag(self, written: str) -> str:
        """Begin the text once it is known whether `<answer>` opens it, and return what follows that tag."""
        opening = self._undecided = (self._undecided + written).lstrip()
        if OPEN_ANSWER.startswith(opening):
            return ""
        self._section = "text"
        if opening.startswith(OPEN_ANSWER):
            self._final_marker = MarkerFinder([OPEN_FINAL, CLOSE_ANSWER])
        return opening.removeprefix(OPEN_ANSWER)

    def _read_rest(self) -> SplitText:
        """Return all of a finished answer that has not been given yet."""
        answer = self._answer
        reply = answer.reply
        has_given_reasoning_as_text = reply.lone_tag and self._has_streamed_text
        if has_given_reasoning_as_text:
            whole_text, _ = remove_final_markers(answer.written.strip(), answer.finish == "stop")
            return SplitText("", self._text.finish(whole_text))
        return SplitText(self._reasoning.finish(reply.reasoning), self._text.finish(reply.text))


class MarkerFinder:
    """Looks for the first of some markers in a text that comes in pieces."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self.is_found = False
        self.held_back = ""  # The text's end, while it may be the start of a marker.

    def add(self, piece: str) -> tuple[str, str]:
        """Take the next piece. Return the new text that is known to precede the marker, and any that follows it."""
        text = self.held_back + piece
        found = [marker for marker in self._markers if marker in text]
        if found:
            self.is_found = True
            self.held_back = ""
            before, _, after = text.partition(min(found, key=text.index))
            return before, after
        held_from = min((_find_partial_marker(text, marker) for marker in self._markers), default=len(text))
        self.held_back = text[held_from:]
        return text[:held_from], ""


def _find_partial_marker(text: str, marker: str) -> int:
    """Return where the text's longest ending that is a start of the marker begins, or else the text's length."""
    for start in range(max(len(text) - len(marker) + 1, 0), len(text)):
        if marker.startswith(text[start:]):
            return start
    return len(text)


class _StrippedText:
    """Passes a text on in pieces, without the whitespace at its two ends."""

    def __init__(self) -> None:
        self._given_chars = 0
        self._trailing_whitespace: list[str] = []

    def add(self, piece: str) -> str:
        """Take the next piece, and return what can be passed on now."""
        if not self._given_chars:
            piece = piece.lstrip()
        visible = piece.rstrip()
        if not visible:
            if piece:
                self._trailing_whitespace.append(piece)
            return ""
        new_text = "".join(self._trailing_whitespace) + visible
        self._trailing_whitespace = [piece[len(visible) :]]
        self._given_chars += len(new_text)
        return new_text

    def finish(self, whole_text: str) -> str:
        """Return the part of the finished text that has not been passed on."""
        rest = whole_text[self._given_chars :]
        self._given_chars += len(rest)
        return rest
