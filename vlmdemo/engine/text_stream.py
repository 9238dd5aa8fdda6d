"""Read an answer's text piece by piece while it grows, at a cost that follows only the new text.

`Answer.text` goes through all the tokens, so reading it after each one would take quadratic time.
"""

from collections.abc import Sequence
from typing import Literal

from vlmdemo.engine.answer import CLOSE_REASONING, OPEN_REASONING, Answer, SplitText


class AnswerReader:
    """Follows one answer. The pieces of text that it gives add up to `Answer.text`.

    A piece cannot be taken back, so whitespace and a possible start of a tag wait until what follows them is known.
    """

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._tokens_read = 0
        self._section: Literal["opening", "reasoning", "text"] = "opening"
        self._opening = ""  # The answer's first characters, while they may be the start of the opening tag.
        self._closing_tag = MarkerFinder([CLOSE_REASONING])
        self._reasoning = _StrippedText()
        self._text = _StrippedText()

    def read_new(self) -> SplitText:
        """Return the reasoning and the text that have come since the last call."""
        answer = self._answer
        if answer.finish:
            return SplitText(self._reasoning.finish(answer.reasoning), self._text.finish(answer.text))
        new_tokens = answer.tokens[self._tokens_read :]
        self._tokens_read += len(new_tokens)
        written = "".join(token.text for token in new_tokens)
        reasoning = ""
        if self._section == "opening":
            written = self._read_opening(written)
        if self._section == "reasoning":
            reasoning, written = self._closing_tag.add(written)
            if self._closing_tag.is_found:
                self._section = "text"
        return SplitText(self._reasoning.add(reasoning), self._text.add(written))

    def _read_opening(self, written: str) -> str:
        """Choose the section in which the answer begins, once that is known, and return what belongs to it."""
        self._opening = (self._opening + written).lstrip()
        if OPEN_REASONING.startswith(self._opening):
            return ""
        started = self._answer.started
        is_opened_by_prompt = started is not None and started.reasoning_open
        if is_opened_by_prompt or self._opening.startswith(OPEN_REASONING):
            self._section = "reasoning"
        else:
            self._section = "text"
        return self._opening.removeprefix(OPEN_REASONING)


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
