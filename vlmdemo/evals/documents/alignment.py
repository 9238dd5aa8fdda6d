"""Pair the words of a transcription with those of its reference, in whatever order either has them.

Each word is paired at most once, so what is left over is the difference of two multisets. Long runs are paired first,
so that of a word's several occurrences, the one that is left over is the one whose neighbours are missing too.
"""

import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from vlmdemo.evals.documents.words import Word, have_different_units

_RUN_LENGTHS = (12, 5, 3, 2)
_MAX_PIECES = 16  # A heading may have a space after each letter.
_MAX_CANDIDATES = 8  # This many occurrences on either side of the expected place are considered.


class Side:
    """The words of one of the two texts, and what each is paired with."""

    def __init__(self, words: Sequence[Word]) -> None:
        self.words = words
        self.keys = tuple(word.key for word in words)
        self.partners: list[int | None] = [None] * len(words)
        self.is_in_run = [False] * len(words)  # It was paired along with a neighbour, and so not by chance.

    def is_free(self, start: int, length: int = 1) -> bool:
        """Return whether there are this many unpaired words from `start` on."""
        return self.partners[start : start + length].count(None) == length

    def list_missed(self) -> list[int]:
        """Return the positions of the words that needed a partner and have none."""
        return [index for index, word in enumerate(self.words) if self.is_free(index) and not word.is_optional]


def align_words(written: Sequence[Word], expected: Sequence[Word]) -> tuple[Side, Side]:
    """Return the transcription's side and the reference's, with as many words paired as can be."""
    answer = Side(written)
    reference = Side(expected)
    for length in _RUN_LENGTHS:
        _pair_runs(answer, reference, length)
    _pair_pieces(answer, reference)
    _pair_pieces(reference, answer)
    _pair_runs(answer, reference, 1, only_alike=True)
    _pair_runs(answer, reference, 1)
    _separate_different_units(answer, reference)
    _credit_repeated_cells(answer, reference)
    _credit_repeated_cells(reference, answer)
    return answer, reference


def _separate_different_units(answer: Side, reference: Side) -> None:
    """Part numbers that differ in their currency or percent sign, and give each a better partner if one is free."""
    parted = []
    for index, partner in enumerate(answer.partners):
        if partner is None or answer.keys[index] != reference.keys[partner]:
            continue
        if have_different_units(answer.words[index], reference.words[partner]):
            answer.partners[index] = reference.partners[partner] = None
            answer.is_in_run[index] = reference.is_in_run[partner] = False
            parted.append(index)
    for index in parted:
        for start, word in enumerate(reference.words):
            is_candidate = word.key == answer.keys[index] and reference.is_free(start)
            if is_candidate and not have_different_units(answer.words[index], word):
                _pair_run(answer, index, reference, start, is_single=True)
                break


def _credit_repeated_cells(side: Side, other: Side) -> None:
    """Pair a table's missed heading with the partner of an optional copy of it, so that it does not count as lost."""
    copies = defaultdict(list)
    for index, word in enumerate(side.words):
        if word.is_optional and word.span.cell and not side.is_free(index):
            copies[word.span.block, word.key].append(index)
    for index in side.list_missed():
        word = side.words[index]
        if word.span.cell and copies[word.span.block, word.key]:
            copy = copies[word.span.block, word.key].pop()
            partner = side.partners[copy]
            assert partner is not None
            side.partners[index], side.partners[copy] = partner, None
            other.partners[partner] = index


def _pair_runs(answer: Side, reference: Side, length: int, only_alike: bool = False) -> None:
    """Pair runs of at least this many words. With `only_alike`, both or neither of a pair must be optional."""
    starts_by_run = defaultdict(list)
    for position in range(len(reference.keys)):
        if reference.is_free(position, length):
            starts_by_run[reference.keys[position : position + length]].append(position)

    expected_start = 0
    for index, word in enumerate(answer.words):
        if answer.is_free(index, length):
            starts = starts_by_run.get(answer.keys[index : index + length], [])
            start = _choose_start(reference, starts, length, expected_start, word.is_optional)
            if start is not None and (not only_alike or reference.words[start].is_optional == word.is_optional):
                starts.remove(start)
                _pair_run(answer, index, reference, start, is_single=length == 1)
        partner = answer.partners[index]
        if partner is not None and answer.is_in_run[index]:
            expected_start = partner + 1


def _choose_start(reference: Side, starts: list[int], length: int, expected: int, is_optional: bool) -> int | None:
    """Return the free start nearest to the expected one, if possible of a word that is just as optional."""
    while starts:
        middle = bisect_left(starts, expected)
        window = slice(max(middle - _MAX_CANDIDATES, 0), middle + _MAX_CANDIDATES)
        free = [start for start in starts[window] if reference.is_free(start, length)]
        starts[window] = free
        if free:
            return min(free, key=lambda at: (reference.words[at].is_optional != is_optional, abs(at - expected)))
    return None


def _pair_run(answer: Side, index: int, reference: Side, start: int, is_single: bool) -> None:
    while answer.is_free(index) and reference.is_free(start) and answer.keys[index] == reference.keys[start]:
        answer.partners[index] = start
        reference.partners[start] = index
        if is_single:
            return
        answer.is_in_run[index] = True
        reference.is_in_run[start] = True
        index += 1
        start += 1


def _pair_pieces(whole: Side, broken: Side) -> None:
    """Pair words with their pieces on the other side, such as the halves of a word that a line's end divides."""
    free_keys = {key for index, key in enumerate(broken.keys) if broken.is_free(index)}
    positions_by_key = defaultdict(list)
    for index in reversed(range(len(whole.keys))):
        if whole.is_free(index) and whole.keys[index] not in free_keys:
            positions_by_key[_strip_accents(whole.keys[index])].append(index)

    pieces = [_strip_accents(key) for key in broken.keys]
    for start in range(len(pieces)):
        if not broken.is_free(start):
            continue
        joined = pieces[start]
        for end in range(start + 1, min(start + _MAX_PIECES, len(pieces))):
            if not (broken.is_free(end) and _may_continue(broken.words[end - 1], broken.words[end])):
                break
            joined += pieces[end]
            if positions_by_key.get(joined):
                index = positions_by_key[joined].pop()
                whole.partners[index] = start
                whole.is_in_run[index] = True
                for piece in range(start, end + 1):
                    broken.partners[piece] = index
                    broken.is_in_run[piece] = True
                break


def _may_continue(previous: Word, word: Word) -> bool:
    """Return whether a word may be the next piece. A number breaks only between its thousands, as in "12 500"."""
    if not word.key[-1].isdigit():
        return True
    whole_part = word.key.replace(",", ".").partition(".")[0]
    return len(whole_part) == 3 and previous.span.cell == word.span.cell


def _strip_accents(key: str) -> str:
    """Return a key without its accents, at which old text layers break a word."""
    if key.isascii():
        return key
    return "".join(letter for letter in unicodedata.normalize("NFD", key) if not unicodedata.combining(letter))
