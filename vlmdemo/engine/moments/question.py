"""Turns the user's words into a yes-or-no question about one frame, and the model's reply into a probability."""

import re

from vlmdemo.engine.answer import Token

YES_AND_NO = ("yes", "no")

_AUXILIARY = r"(?:is|are|was|were|does|do|did|can|has|have|will)"
_WHEN = r"(?:when|where|at (?:what|which) (?:time|point|moment))"
_REQUEST = re.compile(r"^(?:please )?(?:find|show me|tell me|search for|look for) (?:the moments? )?")
_WHEN_BEFORE_QUESTION = re.compile(rf"^{_WHEN} (?={_AUXILIARY} )")
_WHEN_BEFORE_CLAUSE = re.compile(r"^(?:when|where) ")
_IN_THE_CLIP = re.compile(r" (?:in|during) (?:the|this) (?:video|clip|footage)$")
_SHOWS = r"(?:(?:first )?(?:appears?|shows? up|visible|seen|shown|present|on (?:the )?screen|in view))"
# These ask for no more than that a thing is there.
_PRESENCE_QUESTIONS = (
    re.compile(rf"^(?:{_AUXILIARY} )?(?:there )?(?P<thing>.+?) (?:is |are |be )?{_SHOWS}$"),
    re.compile(r"^(?:(?:can|do) (?:i|we|you) (?:first )?see|(?:is|are) there|there (?:is|are)) (?P<thing>.+)$"),
)
_QUESTION = re.compile(rf"^{_AUXILIARY} ")
# A rough sign of a verb. A wrong guess does little harm, since both wordings can be understood for either kind of text.
_STATEMENT = re.compile(rf" {_AUXILIARY} |^(?:(?:the|an?) \w+|someone|somebody|he|she|it) \w+[^\Wsu]s\b")

_REPLY_OPENING = re.compile(r"^\W*(?:(?:the )?answer(?: is)?\W+)?(yes|no)\b(?! (?:or|idea|way|image|picture)\b)")
_REPLY_ENDING = re.compile(r"(?:[.:,\n]|\bis)[\s*\"']{0,20}(yes|no)\W*$")
# A denial is a single clause, since a second one may take it back.
_DENIAL = re.compile(
    r"\W*(?:there(?: is| are|'s) not?|there (?:is|are)n't|i see no|i (?:do not|don't) see"
    r"|(?:the|this) (?:image|picture|frame) (?:does not|doesn't) (?:show|contain)) (?P<thing>[\w' -]+)[.!*\"]*"
)
# These deny that the model can tell, or that it got a picture, and not that the thing is there.
_NOT_A_THING = re.compile(
    r"^(?:(?:an?|any|the|your) )?(?:image|picture|photo|frame|video|attachment|way|telling|doubt|question)s?\b"
    r"|\b(?:but|except|other|enough|sufficient|clear|clearly|well|whether|if|tell|determine)\b"
)


def write_question(text: str) -> str:
    """Return the question for each frame. The text may be a thing, a statement, or a question about when it shows."""
    words = " ".join(text.split()).rstrip("?.! ")
    if not words[1:2].isupper():  # An abbreviation keeps its capitals.
        words = words[:1].lower() + words[1:]
    for wrapping in (_REQUEST, _WHEN_BEFORE_QUESTION, _WHEN_BEFORE_CLAUSE, _IN_THE_CLIP):
        words = wrapping.sub("", words)

    for pattern in _PRESENCE_QUESTIONS:
        if match := pattern.match(words):
            return _ask_whether_there(match["thing"])
    if _QUESTION.match(words):
        return f"{words[0].upper()}{words[1:]} in this image? Answer yes or no."
    if _STATEMENT.search(words):
        return f"Does this image show {words}? Answer yes or no."
    return _ask_whether_there(words)


def _ask_whether_there(thing: str) -> str:
    return f"Is there {thing} in this image? Answer yes or no."


def read_probability(token: Token) -> float | None:
    """Return the probability of yes against no at an answer's first token, or None if neither was considered."""
    totals = dict.fromkeys(YES_AND_NO, 0.0)
    for text, probability in ((token.text, token.probability), *token.runners_up):
        opening = text.strip().lower()
        for word in YES_AND_NO:
            if opening and word.startswith(opening):  # A tokenizer may need several tokens for the word.
                totals[word] += probability
    total = sum(totals.values())
    return totals["yes"] / total if total else None


def read_words(reply: str) -> float | None:
    """Return 1 for a reply that says yes, 0 for one that says no or plainly denies, and None for any other."""
    reply = reply.strip().lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    match = _REPLY_OPENING.match(reply) or _REPLY_ENDING.search(reply[-40:])
    if match:
        return 1.0 if match[1] == "yes" else 0.0
    denial = _DENIAL.fullmatch(reply)
    if denial and not _NOT_A_THING.search(denial["thing"]):
        return 0.0
    return None
