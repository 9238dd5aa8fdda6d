"""How far two answers agree in their words."""

import re
from html import escape

from rapidfuzz.distance import Indel

_WORD = re.compile(r"\s*+(?:[\u2e80-\u9fff]|\w+(?:[.,'’]\w+)*|\S|\Z)")


def diff_words(one: str, other: str) -> tuple[str, float]:
    """As HTML, with `del` for what only `one` has and `ins` for the other's; and the share of words in common."""
    left, right = ([word for word in _WORD.findall(text) if word.strip()] for text in (one, other))
    bare_left, bare_right = ([word.strip() for word in words] for words in (left, right))
    parts, done, other_done = [], 0, 0
    # Not difflib, which takes cubic time on words that repeat. The last block is empty, and lies at the end of both.
    for start, other_start, size in Indel.editops(bare_left, bare_right).as_matching_blocks():
        for tag, words in (("del", left[done:start]), ("ins", right[other_done:other_start])):
            if words:
                parts.append(f"<{tag}>{escape(''.join(words))}</{tag}>")
        done, other_done = start + size, other_start + size
        parts.append(escape("".join(right[other_start:other_done])))
    return "".join(parts), Indel.normalized_similarity(bare_left, bare_right)
