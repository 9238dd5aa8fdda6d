"""Checks a reply against the expected letters of options, or against a yes or a no."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from vlmdemo.evals.scoring.amounts import compare_amounts, find_amounts, is_rounded, parse_amount
from vlmdemo.evals.scoring.final_answer import CONCLUSION, find_final_passage, split_sentences, strip_markup
from vlmdemo.evals.scoring.judging import CLAUSE_BREAK, EXPLICIT, INCIDENTAL, NEGATION, REFUSAL, Check, Mention, judge
from vlmdemo.evals.scoring.phrases import is_stated_plainly, list_rivals
from vlmdemo.evals.scoring.text import count_shared_keywords, extract_keywords, find_phrase, fold_formula, normalize

_CAPITAL = re.compile(r"(?<![a-z])[A-Z](?![a-z])")
_ONE_LETTER = re.compile(r"\W*(?:(?:option|choice|letter) \W?)?([a-z])[\s.):\]}$*\"']*", re.IGNORECASE | re.ASCII)
_JOINT = r"\)?(?:,? (?:and|&) |[,;、和] ?| )\(?"
_SEVERAL_LETTERS = re.compile(rf"[(\[]?[A-H](?:{_JOINT}[A-H]){{1,7}}[)\].]?|(?=..)A?B?C?D?E?F?")
# Capitals that stand by themselves, alone or in a row: "B" or "A, C and D". Before a word, A and I are words too.
_LETTER = r"(?:[B-HJ-Z]|[AI](?! (?!is\b|are\b|or\b|and\b|because\b)[a-z]))(?![\w'-]|\.[a-zA-Z])"
_LETTERS = re.compile(rf"(?<![\w'\\∠△-]){_LETTER}(?:{_JOINT}{_LETTER}){{0,7}}", re.ASCII)
# What presents a letter as an option: "(B)", "option B" or "it is B", and "B. blue" or "B is correct".
_PRESENTED_BEFORE = re.compile(
    r"(?:(?<![a-z])\(|\b(?:options?|choices?|letter|is|are|be|it's) [\"'$]?|[选選择是为项は은] ?)$", re.IGNORECASE
)
_PRESENTED_AFTER = re.compile(r" (?:is|are) (?:the )?(?:correct|right|best|answer)|です|입니다")
_NAMING = re.compile(r"(?i)\b(?:angle|point|vertex|side|line|circle|vitamin) $")  # The letter after it is a name.
_CALLED_FALSE = re.compile(r"\b([A-H])\)? is (?:false|wrong|incorrect)")
_OPENING = re.compile(r"[\W_]{0,3}[A-Z](?:[.):\],]| [-–(]| because| since)")
# A line of a list of the options: "B. blue" or "- (B) blue".
_OPTION_LINE = re.compile(r"^[ \t*-]{0,8}(?:Option )?\(?[A-H][.):]\** .*", re.MULTILINE)

# What a question and its echo need not share.
_GRAMMAR = re.compile(r"\bin th\w+ (?:image|picture|photo)|\b(?:is|are|do|does|can?|there|an?|the|any)\b|[,!]|\.$")
_NEGATING_PREFIXES = ("un", "in", "im", "dis", "non")
_YES = "yes|yeah|yep|true|ja|oui|sí|是的|是|有|对|はい|네|예|对的|有的|sim|да"
_NO = "no|nope|false|nein|non|不是|不是的|没有|沒有|不对|否|不|错|いいえ|아니요|아니오|não|нет"
# A yes or no that opens a sentence or clause, or follows "is". It must end there, since "no dog" is another use.
_YES_OR_NO = re.compile(
    rf"(?:^\W{{0,3}}|[,:] |\b(?:so|is|or|and) \W?|/)(yes\b(?!-)|(?:{_YES}|{_NO})(?= ?[^\w\s-]| -|$| or | and ))",
    re.IGNORECASE,
)


def parse_letters(text: str) -> frozenset[str]:
    """Return the capitals of a text that is just one letter or several, such as "(b)" or "A, C". Others give none."""
    if one := _ONE_LETTER.fullmatch(text):
        return frozenset(one[1].upper())
    return frozenset(_CAPITAL.findall(text) if _SEVERAL_LETTERS.fullmatch(text) else ())


def parse_yes_no(text: str) -> str:
    """Return "yes" or "no" if the text is just one word that means either, or else ""."""
    word = normalize(text)
    if word in _YES.split("|"):
        return "yes"
    return "no" if word in _NO.split("|") else ""


def check_choice(reply: str, expected: frozenset[str], question: str, options: Sequence[str]) -> Check:
    """Return the verdict on the options that a reply chose, by their letters or else by their words."""
    texts = {letter: strip_markup(option) for letter, option in zip(ascii_uppercase, options, strict=False)}
    valid_letters = set(texts or ascii_uppercase) | expected
    keywords = extract_keywords(question)
    question_letters = set(_CAPITAL.findall(question))
    right_amount = parse_amount(texts.get(min(expected), ""))

    def mention(start: int, end: int, letters: frozenset[str], is_sure: bool, weight: int) -> Mention:
        return Mention(start, end, Check(letters == expected, is_sure, ", ".join(sorted(letters))), weight)

    def find(sentence: str) -> list[Mention]:
        alone = parse_letters(sentence)
        if alone and alone <= valid_letters:
            return [mention(0, len(sentence), alone, is_sure=True, weight=EXPLICIT)]
        by_words = _find_options(sentence, texts)
        worded = {letter for _, _, letter in by_words}
        presented, others = [], []
        for match in _LETTERS.finditer(sentence):
            letters = frozenset(_CAPITAL.findall(match[0]))
            if not letters <= valid_letters or (worded and _NAMING.search(sentence, match.start() - 9, match.start())):
                continue
            if _is_presented(sentence, match):
                is_part = letters != expected and bool(letters & expected)
                is_contradicted = bool(worded) and not worded & letters and bool((worded | letters) & expected)
                presented.append(mention(*match.span(), letters, not is_part and not is_contradicted, EXPLICIT))
            elif not (worded and letters <= question_letters):  # It may name a point or a quantity.
                others.append(mention(*match.span(), letters, is_sure=False, weight=INCIDENTAL))
        if presented:
            return presented + others
        for start, end, letter in by_words:
            is_sure = is_stated_plainly(sentence, start, end, keywords) or bool(right_amount and letter not in expected)
            others.append(Mention(start, end, Check({letter} == expected, is_sure, letter)))
        if not others and right_amount and (amount := parse_amount(sentence)):  # A number that is no option.
            is_sure = compare_amounts(amount, right_amount).is_sure and not is_rounded(amount, right_amount)
            return [Mention(0, len(sentence), Check(False, is_sure, sentence))]
        return others

    goes_through_options = len(expected) == 1 and len(_OPTION_LINE.findall(reply)) > 1
    check = judge(_OPTION_LINE.sub("", reply) if goes_through_options else reply, find, question)
    if goes_through_options and not check.given:
        return judge(reply, find, question)._replace(is_sure=False)
    if len(expected) > 1 and not (check.is_right and check.is_sure):  # The letters may stand apart, as in a list.
        passage = find_final_passage(reply)
        rows = [passage.upper()] if len(passage) <= 3 * len(expected) + 2 else _LETTERS.findall(passage)  # "c, a"
        named = {letter for row in rows for letter in _CAPITAL.findall(row)}
        if expected in (named, named - set(_CALLED_FALSE.findall(passage))):
            return Check(is_right=True, is_sure=False, given=", ".join(sorted(expected)))
    meanings = {parse_yes_no(text): letter for letter, text in texts.items()}
    if (check.given or not check.is_sure) and {"yes", "no"} <= meanings.keys():
        said = check_yes_no(reply, "yes" if meanings["yes"] in expected else "no", question)
        letter = meanings[said.given] if said.given else ""
        if check.given not in meanings.values() or (check.given == letter and not _LETTERS.search(reply)):
            return Check(letter in expected, said.is_sure, letter)
    if check.given and _do_words_disagree(reply, texts, expected, check.is_right):
        return check._replace(is_sure=False)
    return check


def _do_words_disagree(reply: str, texts: dict[str, str], expected: frozenset[str], is_right: bool) -> bool:
    """Tell whether the options that a short reply names in words would give the other verdict, as in "B. cat"."""
    sentences = split_sentences(strip_markup(reply))
    if len(sentences) != 2:  # `find` compares the two within a sentence, and a longer reply discusses its options.
        return False
    worded = {letter for sentence in sentences for _, _, letter in _find_options(sentence, texts)}
    return not worded & expected and bool(worded) if is_right else worded == expected


def _is_presented(sentence: str, match: re.Match[str]) -> bool:
    if (opening := _OPENING.match(sentence)) and match.start() < opening.end():
        return True
    before = sentence[max(match.start() - 20, 0) : match.start()]
    return bool(_PRESENTED_BEFORE.search(before) or _PRESENTED_AFTER.match(sentence, match.end()))


def _find_options(sentence: str, texts: dict[str, str]) -> list[tuple[int, int, str]]:
    """Return the start, end and letter of each option that a sentence gives by its words or its value."""
    whole = fold_formula(sentence)
    if same := [letter for letter, text in texts.items() if fold_formula(text) == whole]:
        return [(0, len(sentence), same[0])]
    places = []
    alone = parse_amount(sentence)  # It may be in words.
    amounts = [alone._replace(start=0, end=len(sentence))] if alone else find_amounts(sentence)
    for letter, text in texts.items():
        if value := parse_amount(text):
            spans = [(given.start, given.end) for given in amounts if compare_amounts(given, value).is_right]
        elif parse_yes_no(text):
            spans = [match.span(1) for match in _YES_OR_NO.finditer(sentence) if normalize(match[1]) == normalize(text)]
        else:
            spans = find_phrase(sentence, normalize(text.strip("$"))) if len(text) > 1 else []
        places += [(start, end, letter) for start, end in spans]

    outermost: list[tuple[int, int, str]] = []  # "Dark red" also holds the option "red", which then does not count.
    for place in sorted(places, key=lambda place: (place[0], -place[1])):
        if not outermost or place[1] > outermost[-1][1]:
            outermost.append(place)
    return outermost


def check_yes_no(reply: str, expected: str, question: str) -> Check:
    """Return the verdict on a reply's yes or no. What a statement implies is a guess, unless it echoes the question."""

    def find(sentence: str) -> list[Mention]:
        words = [(match, parse_yes_no(match[1])) for match in _YES_OR_NO.finditer(sentence)]
        return [Mention(*match.span(1), Check(word == expected, True, word), EXPLICIT) for match, word in words]

    check = judge(reply, find, question)
    keywords = extract_keywords(question)
    if check.given and _is_contradicted(check.given, reply, question):
        return check._replace(is_sure=False)
    if check.given or check.is_sure:
        return check
    sentences = split_sentences(strip_markup(reply))
    if len(sentences) == 1 and (word := _read_echo(sentences[0], question)):
        return Check(word == expected, is_sure=True, given=word)
    conclusions = [sentence for sentence in reversed(sentences) if CONCLUSION.search(sentence)]
    # "A dog with no collar" denies only the collar, so just the clause about the question is read.
    clauses = [clause for sentence in conclusions or sentences for clause in CLAUSE_BREAK.split(sentence.lower())]
    clause = max(clauses, key=lambda clause: count_shared_keywords(clause, keywords), default="")
    if NEGATION.search(clause):
        return Check(expected == "no", is_sure=False, given="no")
    if 2 * count_shared_keywords(clause, keywords) >= len(keywords) and not REFUSAL.search(clause):
        return Check(expected == "yes", is_sure=False, given="yes")
    return check


def _is_contradicted(word: str, reply: str, question: str) -> bool:
    """Tell whether a reply may state the opposite of its yes or no, as "Yes, the form is unsigned" does."""
    if word == "no":
        return _read_echo(reply.partition(" ")[2], question) == "yes"
    asked, said = (set(re.findall(r"\w+", text.lower())) for text in (question, reply))
    opposites = {prefix + each for each in asked - said for prefix in _NEGATING_PREFIXES if len(each) > 3}
    return bool(said & opposites.union(*map(list_rivals, asked - said)))


def _read_echo(sentence: str, question: str) -> str:
    """Return "yes" if a sentence only restates the question, "no" if it denies or reverses it, or else ""."""
    asked = _list_content_words(question.partition("?")[0].rpartition("\n")[2])
    said = _list_content_words(sentence)
    affirmed = [word for word in said if word not in ("no", "not", "never")]
    if not asked or len(affirmed) != len(asked) or len(said) > len(asked) + 1:
        return ""
    changes = [(one, other) for one, other in zip(asked, affirmed, strict=True) if other not in (one, one + "s")]
    if not changes:
        return "yes" if said == affirmed else "no"
    may_hold_both = len(asked) == 1 or "have" in asked or "there" in question.lower()  # A dog may be beside a cat.
    is_opposite = len(changes) == 1 and changes[0][1] in list_rivals(changes[0][0]) and not may_hold_both
    is_swapped = "than" in asked and len(changes) == 2 and changes[0] == changes[1][::-1]
    return "no" if said == affirmed and (is_opposite or is_swapped) else ""


def _list_content_words(text: str) -> list[str]:
    return _GRAMMAR.sub(" ", text.lower().replace("n't", " not").replace(" has ", " have ")).split()
