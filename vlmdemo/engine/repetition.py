"""Ends an answer that has fallen into a loop: one whose last stretch is a single piece of text, over and over.

Rows of a table and boxes in a list differ in their values, so they are no loop however alike they look. What can
rightly repeat exactly, such as dots, empty rows or a receipt's equal line items, must go on for much longer
before it counts.
"""

import re
from collections.abc import Generator
from contextlib import closing
from typing import Any

from vlmdemo.engine.answer import Finished, Started, Token

# Lengths are in UTF-8 bytes, which follow tokens more evenly across scripts than characters do.
_FEWEST_REPEATS, _LONGEST_PIECE = 5, 2000
_SHORTEST_LOOP, _SHORTEST_FILLER_LOOP = 800, 6000
_MOST_EQUAL_ITEMS, _LONGEST_ITEM_RUN = 200, 16_000
_KEPT_CHARACTERS = 2 * _FEWEST_REPEATS * _LONGEST_PIECE
_CHECK_EVERY = 8  # tokens

_ITEM_NUMBER = re.compile(r"(?m)^[ \t]*\d+[.)] ")  # a model that loops in a numbered list goes on counting
_WORDS = re.compile(r"[^\W\d_]|\ufffd")  # bytes that make no character are no filler either
_TABLE_ROW = re.compile(r"\|.*\||\S\t.*\t|</t[dh]>|&[^&\n]*\\\\")  # in Markdown, TSV, HTML or LaTeX
_JSON_ITEMS = re.compile(r'["}\]]\s*,\s*["{\[]')
_COORDINATES = re.compile(r"\[\s*[\d.]+\s*,\s*\d")  # no two things are in one place, so equal boxes are a loop


def stop_at_repetition(events: Generator[Any, None, None], text: str = "") -> Generator[Any, None, None]:
    """`text` is the part of the answer that came before these events."""
    count, has_fields = 0, False
    with closing(events):
        for event in events:
            yield event
            if isinstance(event, Started):
                has_fields = bool(event.options.fields)
            elif isinstance(event, Token):
                text, count = (text + event.text)[-_KEPT_CHARACTERS:], count + 1
                if count % _CHECK_EVERY == 0 and ends_in_loop(text, has_fields):
                    yield Finished("repeat")
                    return


def ends_in_loop(text: str, has_fields: bool) -> bool:
    # The last line may be an item's number that is not whole yet.
    text = _ITEM_NUMBER.sub("", re.sub(r"(?<=\n)[ \t]*\d+[.)]?\Z", "", text))
    backwards = text.encode(errors="replace")[::-1]
    # In any loop, the last half of the shortest one occurs again exactly one piece earlier.
    tail, size = backwards[: _SHORTEST_LOOP // 2], 0
    while (size := backwards.find(tail, size + 1, _LONGEST_PIECE + len(tail))) > 0:
        if _repeats(backwards, size, _FEWEST_REPEATS * size):
            piece = backwards[: 2 * size][::-1].decode(errors="ignore")  # twice, since it may begin in mid-row
            return _repeats(backwards, size, _shortest_loop(piece, size, has_fields))
    return False


def _shortest_loop(piece: str, size: int, has_fields: bool) -> int:
    """Return over how many bytes a piece of `size` bytes must repeat to count as a loop."""
    if _JSON_ITEMS.search(piece) and (has_fields or not _COORDINATES.search(piece)):
        return max(_SHORTEST_FILLER_LOOP, min(_MOST_EQUAL_ITEMS * size, _LONGEST_ITEM_RUN))
    is_filler = not _WORDS.search(piece) or _TABLE_ROW.search(piece)
    return _SHORTEST_FILLER_LOOP if is_filler else _SHORTEST_LOOP


def _repeats(text: bytes, size: int, span: int) -> bool:
    """Whether the first `span` bytes are a piece of this size, over and over."""
    return len(text) >= span and text[size:span] == text[: max(span - size, 0)]
