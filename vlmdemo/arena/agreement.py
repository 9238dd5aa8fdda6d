"""How far two answers agree in their words."""

import re
from difflib import SequenceMatcher
from html import escape


def word_diff(one: str, other: str) -> tuple[str, float]:
    """As HTML, with `del` for what only `one` has and `ins` for the other's; and the share of words in common."""
    left, right = (re.findall(r"\s*(?:[\u2e80-\u9fff]|\w+(?:[.,'’]\w+)*|\S)", text) for text in (one, other))
    bare_left, bare_right = ([word.strip() for word in words] for words in (left, right))
    matcher = SequenceMatcher(None, bare_left, bare_right, autojunk=len(left) > 2000)
    parts = []
    for change, start, end, other_start, other_end in matcher.get_opcodes():
        gone, come = escape("".join(left[start:end])), escape("".join(right[other_start:other_end]))
        if change == "equal":
            parts.append(come)
        else:
            parts += [f"<{tag}>{words}</{tag}>" for tag, words in (("del", gone), ("ins", come)) if words]
    return "".join(parts), matcher.ratio()
