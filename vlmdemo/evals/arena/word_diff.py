"""Compares two answers word by word."""

import re
from html import escape

from rapidfuzz.distance import Indel

# One word with the space before it. A word is a Chinese or Japanese character, a run of letters and digits such as
# "don't" or "1,234.5", or any other single sign. `\Z` lets trailing space match once, or the search would start again
# at each of its characters and take quadratic time.
_WORD = re.compile(r"\s*+(?:[\u2e80-\u9fff]|\w+(?:[.,'’]\w+)*|\S|\Z)")


def diff_words(first: str, second: str) -> tuple[str, float]:
    """Return the two texts merged as HTML, and the share of their words that they have in common.

    Words that only the first text has are in <del>, and words that only the second has are in <ins>.
    """
    first_words = _split_words(first)
    second_words = _split_words(second)
    first_stripped = [word.strip() for word in first_words]
    second_stripped = [word.strip() for word in second_words]
    # difflib would take cubic time on words that repeat.
    matching_blocks = Indel.editops(first_stripped, second_stripped).as_matching_blocks()

    html_parts = []
    first_position = 0
    second_position = 0
    # The last block is empty and lies at the end of both texts, so the loop also covers any unmatched last words.
    for first_start, second_start, length in matching_blocks:
        removed = first_words[first_position:first_start]
        added = second_words[second_position:second_start]
        html_parts.append(_wrap_words("del", removed))
        # A text's first word has no space before it, and nor has a word after a bracket or a hyphen.
        following = added or (second_words if second_position == 0 else [])
        if removed and following and not following[0][0].isspace():
            html_parts.append(" ")
        html_parts.append(_wrap_words("ins", added))
        first_position = first_start + length
        second_position = second_start + length
        html_parts.append(escape("".join(second_words[second_start:second_position])))
    return "".join(html_parts), Indel.normalized_similarity(first_stripped, second_stripped)


def _split_words(text: str) -> list[str]:
    return [word for word in _WORD.findall(text) if word.strip()]


def _wrap_words(tag: str, words: list[str]) -> str:
    return f"<{tag}>{escape(''.join(words))}</{tag}>" if words else ""
