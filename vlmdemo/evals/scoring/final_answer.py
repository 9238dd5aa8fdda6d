"""Helps to find where in a reply its final answer stands.

A reply may *declare* its answer, in a LaTeX box or after words such as "the answer is". It may *conclude*, with a
word such as "therefore". And it may *correct* itself, after a word such as "Wait".
"""

import re
from collections.abc import Iterator

from vlmdemo.evals.scoring.text import unify_characters

_MAX_DECLARED_LENGTH = 500
_LOOK_BACK_LENGTH = 60  # How many characters before a number or a letter are searched for words such as "not".

# A LaTeX argument, with up to two more levels of braces inside. The group is its content: {\frac{1}{2}}
_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
# An answer that is set apart, with one group for each form: \boxed{42} or <answer>42</answer>
_BOXED_ANSWER = re.compile(
    rf"\\(?:boxed|fbox)\s*{_BRACED}|<answer>(.{{0,{_MAX_DECLARED_LENGTH}}}?)</answer>", re.DOTALL
)
# The words that announce an answer.
_ANSWER_INTRODUCTION = re.compile(
    r"(?:"
    r"\b(?:answer|(?:correct|right|best|final) (?:option|choice|result))"  # "answer" or "correct option",
    r"(?: to (?:the|this|your) \w+)?"  # perhaps "to the question",
    r"(?:,? (?:is|would be|should be|must be|will be)\b[ :]*|[\"']? ?[:=]| *\n)"  # and "is", a colon or a new line.
    r"|\bI(?:'d| would| will)? (?:choose|pick|select|go with)\b"  # "I would choose"
    r"|^####(?= [-$\d])"  # "#### 42"
    r"|答案[是为]?:?"  # "The answer is", in Chinese.
    r")\s*",
    re.IGNORECASE | re.MULTILINE,
)
# A word that draws a conclusion: "Therefore, it is 5" or "So there are 5".
_CONCLUSION = re.compile(
    r"\b(?:therefore|thus|hence|in total|altogether|in conclusion|actually)\b|^so\b", re.IGNORECASE
)
# A change of mind at the start of a sentence: "It is 4. Wait, it is 5."
_CORRECTION = re.compile(r"(?:^|(?<=[.!?] )|(?<=\n))(?:But wait|Wait|Correction|On second thought)\b")
# Words that rule out what comes next: "not ", "can't be " or "rather than option (".
_NEGATION_BEFORE = re.compile(
    r"(?:\bnot|n't|\bnever|\brather than|\binstead of|\bexcept)(?: be| option| choice)? \(?$", re.IGNORECASE
)
# A list item's bullet or number: "- ", "2) " or "Step 3: ".
_LIST_MARKER = re.compile(r"^[ \t]*(?:[-*•] |(?:step )?\d{1,2}[.):] (?=\D))", re.MULTILINE | re.IGNORECASE)
# A new line, or the space between a full stop and a capital, a quote or a bracket. "approx. 5" stays whole.
_SENTENCE_BREAK = re.compile(r"(?<=[.!?。])\s+(?=[A-Z\"(])|\n")
# A new line, or any space after a full stop.
_PASSAGE_END = re.compile(r"(?<=[.!?。])\s|\n")

# Each pattern with its replacement, applied in this order.
_MARKUP_REPLACEMENTS = (
    (rf"\\(?:text\w*|math(?:rm|bf|it)|mbox|operatorname)\s*{_BRACED}", r"\1"),  # \text{cm} to cm
    (r"(?<=\d)\s*\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2"),  # 2\frac{1}{2} to 2 1/2
    (r"\\[dt]?frac\s*\{(-?[\d.]+)\}\s*\{([\d.]+)\}", r"\1/\2"),  # \frac{1}{2} to 1/2
    (r"\^\s*\{?\\circ\}?", "°"),  # 90^\circ to 90°
    (r"\^\{(-?\d+)\}", r"^\1"),  # 10^{3} to 10^3
    (r"\\(?:times|cdot)\b", "×"),
    (r"\\approx\b", "≈"),
    (r"\{,\}", ","),  # 1{,}000 to 1,000
    (r"\\([%$])", r"\1"),  # \% to %
    (r"\\[,;: ]|~", " "),  # LaTeX's spaces
    # Formula brackets such as \( and $$, Markdown's bold and code, and tags such as <b>.
    (r"\\(?:[()\[\]!]|left\b|right\b)|\$\$|\*\*|`|</?[a-z_]+(?: [^<>\n]*)?>", ""),
)


def strip_markup(text: str) -> str:
    """Return the text without the LaTeX, Markdown and tags that only dress an answer."""
    text = unify_characters(text)
    for pattern, replacement in _MARKUP_REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def split_sentences(text: str) -> list[str]:
    """Return the text's sentences, without the numbers and bullets of any list."""
    pieces = _SENTENCE_BREAK.split(_LIST_MARKER.sub("", text))
    return [piece.strip() for piece in pieces if piece.strip()]


def find_declared_answers(reply: str) -> Iterator[str]:
    """Yield, without markup, each passage that the reply calls its answer.

    The most trustworthy come first: boxed answers before announced ones, and within each kind the later ones.
    """
    for boxed, tagged in reversed(_BOXED_ANSWER.findall(reply)):
        yield strip_markup(boxed or tagged)
    reply = strip_markup(reply)
    later_passage_start = len(reply)  # A passage stops where the next begins, so that no text is yielded twice.
    for introduction in reversed(list(_ANSWER_INTRODUCTION.finditer(reply))):
        start = introduction.end()
        end = min(start + _MAX_DECLARED_LENGTH, later_passage_start)
        yield _PASSAGE_END.split(reply[start:end])[0]
        later_passage_start = start


def find_last_correction(reply: str) -> str:
    """Return what follows the reply's last change of mind, or "" if it had none."""
    parts = _CORRECTION.split(reply)
    return parts[-1] if len(parts) > 1 else ""


def is_conclusion(sentence: str) -> bool:
    return bool(_CONCLUSION.search(sentence))


def is_negated(text: str, position: int) -> bool:
    """Tell whether words such as "not" or "rather than" lead up to this position."""
    return is_preceded_by(_NEGATION_BEFORE, text, position)


def is_preceded_by(pattern: re.Pattern[str], text: str, position: int) -> bool:
    """Tell whether a pattern that ends in `$` matches the last few words before this position."""
    start = max(position - _LOOK_BACK_LENGTH, 0)
    return bool(pattern.search(text, start, position))
