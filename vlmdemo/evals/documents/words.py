"""Split a text into words and numbers that compare equal however they were typeset or marked up."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import regex
from latex2mathml.symbols_parser import convert_symbol

from vlmdemo.families.documents.structure import Block, Box, Document, Rows, TextSpan

_MAX_RUNNING_WORDS = 60  # Headers and footers that go on for longer are a loop, or the page's body.
_MAX_PICTURE_WORDS = 300
_MAX_HEADER_ROWS = 3

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
_RIGHT_TO_LEFT = r"[\p{Arabic}\p{Hebrew}\u0640]"
_INSIDE_WORD = r"[\p{M}\p{Cf}--\u200b]"  # Accents, soft hyphens and joiners.
_MINUS = r"[\-\u2010-\u2013\u2212\uff0d]"
_WORD = regex.compile(
    rf"""
    (?P<sign> \( [ ]{{0,8}} \p{{Sc}}? ) (?P<digits> \d++ (?:[.,]\d{{2,}}+)++ ) [ ]{{0,8}} \)  # A loss in accounts.
    # A whole number in brackets is one too, unless it looks like a year, an item's number or an area code.
    | (?P<sign> \( [ ]{{0,8}} (?: \p{{Sc}} | (?! (?:1[5-9]|20)\d\d\b | \d\b | 0 ) ) ) (?P<digits> \d++ ) [ ]{{0,8}} \)
    | (?P<sign> (?<![\p{{L}}\p{{N}})\]%\-\u2013--{_UNSPACED}]) {_MINUS} \p{{Sc}}? )?
    (?P<digits> \d+ (?:[.,\u066b\u066c\uff0e]\d+)* | (?<![\w.)\]]|\.[ ]) \.\d+ )
    | (?P<script> [⁻₋]? (?:[⁰¹²³⁴-⁹]+ | [₀-₉]+) )
    | [{_UNSPACED}&&\p{{L}}] [\p{{M}}\uff9e\uff9f]*
    | [{_RIGHT_TO_LEFT}&&\p{{L}}] [[{_RIGHT_TO_LEFT}&&\p{{L}}]{_INSIDE_WORD}]*
    | \p{{L}} [[\p{{L}}--{_UNSPACED}--{_RIGHT_TO_LEFT}]{_INSIDE_WORD}]*
    """,
    regex.VERBOSE | regex.V1,
)
_UNIT = regex.compile(r"[\p{Sc}%‰\uff05]")
_UNIT_BEFORE = regex.compile(r"(?<=(\p{Sc}|(?<!\d ?)\p{Sc} ))")
_UNIT_AFTER = regex.compile(r" ?[%‰\uff05]|\p{Sc}| \p{Sc}(?! ?\d)")
_DIVISION = regex.compile(r"(?<=\p{L})[\-\u2010\u00ad]\s(?!(?:and|or|to)\b)(?=\p{Ll})|\u00ad")
_SPACE_IN_UNSPACED = regex.compile(rf"(?<={_UNSPACED}) (?={_UNSPACED})")
_THOUSANDS = regex.compile(r"\d{1,3}(,\d{2,3})*,\d{3}(\.\d+)?")
_UNWRITTEN = regex.compile(r"[\p{Cf}\u0640\u064b-\u065f\u0670\u0591-\u05c7]")  # Also Arabic and Hebrew vowel signs.
_ALEFS_AND_LAMS = regex.compile(r"[\u0622\u0623\u0625\u0627\u0644]{2,}")

_CITATION = regex.compile(r"\[\^?[1-9]\d{0,2}(?:\s?[,;\-–]\s?\d{1,3}){0,20}\]")
_NAME_BEFORE_NUMBER = regex.compile(
    r"(?<=\b(?:table|tab|figure|fig|section|chapter|equation|eq|example|appendix)\.?\s{1,2}(?:\d+[\-–])?)", regex.I
)
_LETTER_BEFORE_NUMBER = regex.compile(r"(?<=\p{Latin})\d+(?![.,]?\d)")
# Symbol fonts draw some bullets with these letters.
_LIST_MARKER = regex.compile(r"^(?:\(?(?:\d{1,3}|[a-zA-Z]|[ivx]{2,4})[.)]|[lnoqv])(?=\s)", regex.M)

_INLINE_FORMULA = regex.compile(r"\\\((?:(?!\\[()]).)*+(?:\\\))?", regex.S)
_LATEX_COMMAND = regex.compile(
    r"\\begin\s*\{(?:array|tabular)\}\s*\{[^{}]*\} | \\(?:begin|end|label|color|[hv]space)\s*\{[^{}]*\} | \\[a-zA-Z]+",
    regex.VERBOSE,
)
_LATEX_SPACED_NUMBER = regex.compile(r"(?<![\d^_]|[\^_] )\d(?: (?:\. )?\d(?!\d))+|(?<!\d)\d++(?:\{[,.]\}\d+)+")
_LATEX_TAG = regex.compile(r"\\tag\{(\d+)\}")
_LATEX_SPACED_SIGN = regex.compile(r"(?<=[{=(] ?)- (?=\d)")
_LATEX_FUNCTIONS = regex.compile(r"(arc)?(sin|cos|tan|cot|sec|csc)h?|log|ln|lg|exp|min|max|lim|sup|inf|det|dim|arg|mod")


@dataclass(frozen=True, slots=True)
class Word:
    """A word, a number, or one character of a script that has no spaces."""

    key: str  # Two words are the same if their keys are.
    text: str
    span: TextSpan
    is_number: bool  # It states an amount. A number that only names something, as in "Table 2" or "[9]", does not.
    is_optional: bool  # A transcription is as good with it as without it.
    box: Box | None = None
    source: str = field(default="", repr=False, compare=False)  # The text that the span points into.


def attach_unit(word: Word) -> str:
    """Return a number as it is written, with the currency or percent sign beside it."""
    before = _UNIT_BEFORE.match(word.source, word.span.start)
    after = _UNIT_AFTER.match(word.source, word.span.end)
    return (before[1] if before else "") + word.text + (after[0] if after else "")


def have_different_units(first: Word, second: Word) -> bool:
    """Return whether two numbers both have a currency or percent sign, and not the same one."""
    if not (first.is_number and second.is_number):
        return False
    first_units = set(_UNIT.findall(unicodedata.normalize("NFKC", attach_unit(first))))
    second_units = set(_UNIT.findall(unicodedata.normalize("NFKC", attach_unit(second))))
    return bool(first_units and second_units) and first_units.isdisjoint(second_units)


def quote_words(words: Sequence[Word]) -> str:
    """Return consecutive words as their text has them, on one line and with divided words joined."""
    parts = []
    for (_, _, source), group in groupby(words, key=lambda word: (word.span.block, word.span.cell, word.source)):
        spans = [word.span for word in group]
        parts.append(_DIVISION.sub("", source[spans[0].start : spans[-1].end]))
    return _SPACE_IN_UNSPACED.sub("", " ".join(" ".join(parts).split()))


def split_words(text: str, block: int = 0, cell: tuple[int, int] | None = None) -> Iterator[Word]:
    """Yield the words of a plain text, leaving out punctuation and symbols."""
    citations = {index for match in _CITATION.finditer(text) for index in range(*match.span())}
    markers = {index for match in _LIST_MARKER.finditer(text) for index in range(*match.span())}
    source = text
    text = _CITATION.sub(lambda match: match[0].replace(",", " "), text)  # "[1,2]" holds no decimal comma.
    for match in _WORD.finditer(text):
        start = match.start()
        is_name = (
            start in citations or _NAME_BEFORE_NUMBER.match(text, start) or _LETTER_BEFORE_NUMBER.match(text, start)
        )
        key = _make_number_key(match) if match["digits"] else _make_word_key(match[0])
        if key:
            yield Word(
                key=key,
                text=match[0],
                span=TextSpan(block, cell, start, match.end()),
                is_number=bool(match["digits"]) and not is_name,
                is_optional=start in markers,
                source=source,
            )


def _make_number_key(match: regex.Match[str]) -> str:
    digits = "".join(str(unicodedata.decimal(character, character)) for character in match["digits"])
    digits = digits.replace("\u066b", ".").replace("\uff0e", ".").replace("\u066c", ",")
    if _THOUSANDS.fullmatch(digits) and not digits.startswith("0"):
        digits = digits.replace(",", "")
    return f"-{digits}" if match["sign"] else digits


def _make_word_key(text: str) -> str:
    if text.isascii():
        return text.lower()
    key = _UNWRITTEN.sub("", unicodedata.normalize("NFKC", text)).casefold().replace("\u2212", "-")
    # Text layers often give the two letters of Arabic's lam-alef ligature in the wrong order.
    return _ALEFS_AND_LAMS.sub(lambda match: "".join(sorted(match[0])), key)


def list_words(document: Document) -> list[Word]:
    """Return all the words of a document. Those of its headers, footers and pictures are optional, within limits."""
    words = []
    running_allowance = _MAX_RUNNING_WORDS
    picture_allowance = _MAX_PICTURE_WORDS
    for index, block in enumerate(document.blocks):
        for word in _split_block(block, index):
            is_free = False
            if block.kind in ("page_header", "page_footer"):
                running_allowance -= 1
                is_free = running_allowance >= 0
            elif block.kind == "picture":
                picture_allowance -= 1
                is_free = picture_allowance >= 0
            words.append(replace(word, is_optional=True) if is_free else word)
    return words


def _split_block(block: Block, index: int) -> Iterator[Word]:
    if block.kind == "formula":
        text = _typeset_latex(block.text)
    elif block.kind == "code":
        text = block.text
    else:
        text = _typeset_inline_formulas(block.text)
    yield from split_words(text, index)

    repeated_cells = _find_repeated_cells(block.rows)
    for row_index, row in enumerate(block.rows):
        for cell_index, cell in enumerate(row):
            place = (row_index, cell_index)
            for word in split_words(_typeset_inline_formulas(cell.text), index, place):
                yield replace(word, is_optional=True) if place in repeated_cells else word


def _find_repeated_cells(rows: Rows) -> set[tuple[int, int]]:
    """Return the headings of columns and rows that repeat a neighbour, which is how Markdown writes a merged cell."""
    if any(cell.row_span > 1 or cell.column_span > 1 for row in rows for cell in row):
        return set()
    repeated = set()
    is_header = True
    above: list[str] = []
    for row_index, row in enumerate(rows):
        texts = [cell.text for cell in row]
        has_amount = any(text and not has_letters(text) for text in texts)
        is_header = row_index == 0 or (is_header and row_index < _MAX_HEADER_ROWS and not has_amount)
        for index, text in enumerate(texts if is_header else texts[:1]):
            neighbours = texts[max(index - 1, 0) : index] + above[index : index + 1]
            if text in neighbours and has_letters(text) and len(texts) > 1:
                repeated.add((row_index, index))
        above = texts
    return repeated


def has_letters(text: str) -> bool:
    """Return whether a text has a letter of any script."""
    return any(character.isalpha() for character in text)


def _typeset_inline_formulas(text: str) -> str:
    return _INLINE_FORMULA.sub(lambda match: _typeset_latex(match[0]), text)


def _typeset_latex(latex: str) -> str:
    """Return the letters and digits that a formula prints. The length stays the same, so that spans still fit."""
    text = _LATEX_TAG.sub(lambda match: f"({match[1]})".rjust(len(match[0])), latex)
    text = _LATEX_COMMAND.sub(lambda match: _typeset_command(match[0]).ljust(len(match[0])), text)
    text = _LATEX_SPACED_NUMBER.sub(lambda match: regex.sub(r"[ {}]", "", match[0]).ljust(len(match[0])), text)
    return _LATEX_SPACED_SIGN.sub(" -", text)


def _typeset_command(command: str) -> str:
    name = command[1:]
    if _LATEX_FUNCTIONS.fullmatch(name):
        return f" {name}"
    code = convert_symbol(command)
    is_font = name.startswith(("math", "text"))
    return f" {chr(int(code, 16))}" if code and not is_font else ""
