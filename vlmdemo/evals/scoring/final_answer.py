"""Helps to find where in a reply its final answer stands.

A reply may *declare* its answer, in a LaTeX box or after words such as "the answer is". It may *conclude*, with a
word such as "therefore". And it may *correct* itself, after a word such as "Wait".
"""

import re
import unicodedata
from collections.abc import Iterator

from vlmdemo.evals.scoring.text import collapse_spaces, unify_characters

_MAX_DECLARED_LENGTH = 500

# A LaTeX argument, with up to two more levels of braces inside. The group is its content: {\frac{1}{2}}
_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
# An answer that is set apart, with one group for each form: \boxed{42} or <answer>42</answer>
BOXED_ANSWER = re.compile(rf"(?s)\\(?:boxed|fbox)\s*{_BRACED}|<answer>(.{{0,{_MAX_DECLARED_LENGTH}}}?)</answer>")
# The words that announce an answer.
_ANSWER_INTRODUCTION = re.compile(
    r"(?:"
    r"\b(?:answer|(?:correct|right|best|final) (?:option|choice|result))"  # "answer" or "correct option",
    r"(?: to (?:the|this|your) \w+)?"  # perhaps "to the question",
    r"(?:,? (?:is|would be|should be|must be|will be)\b[ :]*|[\"']? ?[:=]| *\n)"  # and "is", a colon or a new line.
    r"|\bI(?:'d| would| will)? (?:choose|pick|select|go with)\b"  # "I would choose"
    r"|^####(?= [-$\d])"  # "#### 42"
    r"|(?:答案|正解|答え|정답)[是为為は은]?:?"  # "The answer is", in Chinese, Japanese and Korean.
    r")\s*",
    re.IGNORECASE | re.MULTILINE,
)
# A word that draws a conclusion: "Therefore, it is 5" or "So there are 5".
CONCLUSION = re.compile(
    r"\b(?:therefore|thus|hence|in total|altogether|in conclusion|(?:that|this|which) (?:makes|gives|leaves))\b"
    r"|^(?:so\b|(?:total|result|left|remaining):)|\b(?:leaves|leaving|left with) \d|所以|因此",
    re.IGNORECASE,
)
# A second thought at the start of a sentence. The group is set if it corrects: "It is 4. Wait, it is 5."
_AFTERTHOUGHT = re.compile(
    r"(?:(?<=[.!?] )|(?<=\n))"
    r"(?:(But wait|Wait|Actually|Correction|Sorry|I mean|On second thought|On closer)|However|But|Hmm)\b"
)
# The start of a sentence that only presents what follows: "The formula is ".
LEAD = re.compile(r"^(?:The(?: [a-z]+){1,5}|It|They) (?:is|are|reads):?\s+")
_OTHER_DIGIT = re.compile(r"(?![0-9])\d")  # A digit of another script, such as Arabic.
# A list item's bullet or number: "- ", "2) " or "Step 3: ".
_LIST_MARKER = re.compile(r"^[ \t]*(?:[-*•] |(?:step )?\d{1,2}[.):] (?=\D))", re.MULTILINE | re.IGNORECASE)
# A new line, or the space between a full stop and a capital, a quote or a bracket. "approx. 5" stays whole.
# So does "B. Blue".
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])(?<!^[A-Z]\.)\s+(?=[A-Z\"(])|\n|(?<=。)", re.MULTILINE)
# What ends a declared answer: the end of its sentence, or the start of its reasons.
_PASSAGE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z][a-z]\.)\s(?![a-z\d])|\n|。|,? (?:because|since) ")

# Each pattern with its replacement, applied in this order.
_MARKUP_REPLACEMENTS = (
    (rf"\\(?:text\w*|math(?:rm|bf|it)|mbox|operatorname)\s*{_BRACED}", r"\1"),  # \text{cm} to cm
    (r"(?<=\d)\s*\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2"),  # 2\frac{1}{2} to 2 1/2
    (r"\\[dt]?frac\s*\{(-?[\d.]+)\}\s*\{([\d.]+)\}", r"\1/\2"),  # \frac{1}{2} to 1/2
    (r"\^\s*\{?\\circ\}?", "°"),  # 90^\circ to 90°
    (r"\^\{(-?\d+)\}", r"^\1"),  # 10^{3} to 10^3
    (r"\\(?:times|cdot)\b", "×"),
    (r"(?<![\w%] )(?<![\w%])[–—](?=[$€£]?\d)|(?<=[a-z] )–(?=\d)", "-"),  # A dash as a minus sign
    (r"\\approx\b", "≈"),
    (r"\{,\}|\u066c", ","),  # 1{,}000 to 1,000, and Arabic's separator
    (r"\u066b", "."),  # Arabic's decimal point
    (r"\\([%$])", r"\1"),  # \% to %
    (r"\\[,;: ]|\\q?quad|~", " "),  # LaTeX's spaces
    # Formula brackets such as \( and $$, Markdown's bold and code, and tags such as <b>.
    (r"\\(?:[()\[\]!]|left\b|right\b)|\$\$|\*\*|`|</?[a-z_]+(?: [^<>\n]*)?>", ""),
)


def strip_markup(text: str) -> str:
    """Return the text without the LaTeX, Markdown and tags that only dress an answer."""
    text = _OTHER_DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0])), unify_characters(text))
    for pattern, replacement in _MARKUP_REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def split_sentences(text: str) -> list[str]:
    """Return the text's sentences, without the numbers and bullets of any list."""
    pieces = _SENTENCE_BREAK.split(_LIST_MARKER.sub("", text))
    return [collapse_spaces(piece) for piece in pieces if piece.strip()]


def find_declared_answers(reply: str) -> Iterator[str]:
    """Yield, without markup, each passage that the reply calls its answer.

    The most trustworthy come first: boxed answers before announced ones, and within each kind the later ones.
    """
    for boxed, tagged in reversed(BOXED_ANSWER.findall(reply)):
        yield strip_markup(boxed or tagged)
    reply = strip_markup(reply)
    later_passage_start = len(reply)  # A passage stops where the next begins, so that no text is yielded twice.
    for introduction in reversed(list(_ANSWER_INTRODUCTION.finditer(reply))):
        start = introduction.end()
        end = min(start + _MAX_DECLARED_LENGTH, later_passage_start)
        yield _PASSAGE_END.split(reply[start:end])[0]
        later_passage_start = start


def find_final_passage(reply: str) -> str:
    """Return, without markup, the answer that the reply declares, or else all of it."""
    return next(find_declared_answers(reply), "") or strip_markup(reply)


def find_afterthought(reply: str) -> tuple[str, bool]:
    """Return what follows the reply's last second thought, or "", and whether that is a change of mind."""
    matches = list(_AFTERTHOUGHT.finditer(reply))
    return (reply[matches[-1].end() :], bool(matches[-1][1])) if matches else ("", False)
