"""Ends an answer that has fallen into a loop, which means that its end is one piece of text, over and over.

The rows of a table and the boxes in a list differ in their values, so they are no loop however alike they look. Some
text can rightly repeat exactly: *filler*, which is a table's rows or text without letters, and equal JSON items such as
a receipt's lines. That must go on for much longer before it counts as a loop.

Lengths are in UTF-8 bytes, which follow the number of tokens more evenly across scripts than characters do.
"""

import re
from collections.abc import Generator
from contextlib import closing
from typing import Any

from vlmdemo.engine.answer import Finished, Started, Token

_MIN_REPEATS = 5
_MAX_PIECE_BYTES = 2000
_MIN_LOOP_BYTES = 800
_MIN_FILLER_LOOP_BYTES = 6000
# Equal JSON items count as a loop from this many items or this many bytes, but never sooner than filler does.
_MAX_EQUAL_ITEMS = 200
_MAX_EQUAL_ITEMS_BYTES = 16_000

_WINDOW_CHARS = 2 * _MIN_REPEATS * _MAX_PIECE_BYTES  # How much of the answer's end is kept for the check.
_TOKENS_BETWEEN_CHECKS = 8

# These two begin with a literal line break, which `re` finds many times faster than a line's start.
_ITEM_NUMBER = re.compile(r"\n[ \t]*\d+[.)] ")
_UNFINISHED_ITEM_NUMBER = re.compile(r"\n[ \t]*\d+[.)]?\Z")
# U+FFFD counts as a letter here, so that a run of undecodable bytes is not taken for filler.
_LETTER = re.compile(r"[^\W\d_]|\ufffd")
_ENDLESS_NUMBER = re.compile(r"\.*+\d[\d.]*+")  # Such as 3.3.3.3, in which each byte is a token.
# In Markdown, TSV, HTML, LaTeX or DocTags.
_TABLE_ROW = re.compile(r"\|.*\||\S\t.*\t|</t[dh]>|&[^&\n]*\\\\|<[felux]cel>")
_JSON_ITEM_SEPARATOR = re.compile(r'["}\]]\s*,\s*["{\[]')
_COORDINATES = re.compile(r"\[\s*[\d.]+\s*,\s*\d")


def stop_at_repetition(events: Generator[Any, None, None], earlier_text: str = "") -> Generator[Any, None, None]:
    """Pass an answer's events on, and end it with `Finished("repeat")` if it falls into a loop.

    `earlier_text` is the part of a continued answer that came before these events.
    """
    recent_text = earlier_text
    unchecked_texts: list[str] = []
    has_fields = False
    with closing(events):
        for event in events:
            yield event
            if isinstance(event, Started):
                has_fields = bool(event.options.fields)
            elif isinstance(event, Token):
                unchecked_texts.append(event.text)
            if len(unchecked_texts) == _TOKENS_BETWEEN_CHECKS:
                recent_text = (recent_text + "".join(unchecked_texts))[-_WINDOW_CHARS:]
                unchecked_texts.clear()
                if _is_looping(recent_text, has_fields):
                    yield Finished("repeat")
                    return


def _is_looping(text: str, has_fields: bool) -> bool:
    """Return whether the text ends in a loop. `has_fields` tells whether the answer must fit a schema."""
    # A model that loops in a numbered list goes on counting, so the items' numbers are ignored.
    text = _UNFINISHED_ITEM_NUMBER.sub("\n", text)
    text = _ITEM_NUMBER.sub("\n", "\n" + text).removeprefix("\n")
    reversed_bytes = text.encode(errors="replace")[::-1]  # A loop at the text's end is now at the start.
    piece_bytes = _find_piece_length(reversed_bytes)
    if piece_bytes is None:
        return False
    # Two pieces are taken, since a single one may begin in the middle of a row.
    sample = reversed_bytes[: 2 * piece_bytes][::-1].decode(errors="ignore")
    min_loop_bytes = _choose_min_loop_bytes(sample, piece_bytes, has_fields)
    return _is_periodic(reversed_bytes, piece_bytes, min_loop_bytes)


def _find_piece_length(text: bytes) -> int | None:
    """Return the length of the shortest piece that is repeated at the text's start, or None if there is none."""
    # In any loop, its first bytes occur again exactly one piece later. So only those distances need to be tried.
    probe = text[: _MIN_LOOP_BYTES // 2]
    search_end = _MAX_PIECE_BYTES + len(probe)
    distance = text.find(probe, 1, search_end)
    while distance > 0:
        if _is_periodic(text, distance, _MIN_REPEATS * distance):
            return distance
        distance = text.find(probe, distance + 1, search_end)
    return None


def _choose_min_loop_bytes(sample: str, piece_bytes: int, has_fields: bool) -> int:
    """Return over how many bytes a piece must repeat to count as a loop, given a `sample` of the repeated text."""
    # Equal JSON items may be right. Equal bounding boxes are not, since no two things are in one place,
    # so those do not get the longer limit.
    # In an answer with fields, a list of numbers is not taken for a box.
    is_list_of_boxes = not has_fields and _COORDINATES.search(sample)
    if _JSON_ITEM_SEPARATOR.search(sample) and not is_list_of_boxes:
        equal_items_bytes = min(_MAX_EQUAL_ITEMS * piece_bytes, _MAX_EQUAL_ITEMS_BYTES)
        return max(_MIN_FILLER_LOOP_BYTES, equal_items_bytes)
    if _ENDLESS_NUMBER.fullmatch(sample):
        return _MIN_LOOP_BYTES
    is_filler = not _LETTER.search(sample) or _TABLE_ROW.search(sample)
    return _MIN_FILLER_LOOP_BYTES if is_filler else _MIN_LOOP_BYTES


def _is_periodic(text: bytes, piece_bytes: int, span_bytes: int) -> bool:
    """Return whether the text's first `span_bytes` are one piece of `piece_bytes`, over and over."""
    if len(text) < span_bytes:
        return False
    shifted_by_one_piece = text[piece_bytes:span_bytes]
    return text.startswith(shifted_by_one_piece)
