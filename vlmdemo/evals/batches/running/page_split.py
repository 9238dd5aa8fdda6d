"""Divides the reference for a whole document among its pages, so that each page's answer is held against its own part.

A page's *guide* is text that is known to be on it: its text layer, or else the model's answer. Every word of the
reference goes to exactly one page, so nothing that a model lost can fall between two of them.
"""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from vlmdemo.families.documents.structure import Block, Document

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_MIN_SHARED_PAIRS = 0.2  # A guide with a smaller share of its pairs of words in the reference is made up.
_MIN_WORDS_OF_SKIPPED_PAGE = 20  # Fewer unmatched words beside an empty guide are taken to be a neighbour's.


class _Place(NamedTuple):
    """A place at which a document can be cut."""

    block: int
    offset: int  # The index of a character, or in a table of a row.


def split_among_pages(reference: Document, guides: Sequence[str]) -> list[Document]:
    """Return the part of the reference that belongs to each guide's page. A blank page's part has no blocks."""
    words, places = _list_words(reference)
    places.append(_Place(len(reference.blocks), 0))
    known_pairs = set(pairwise(words))
    guide_words = [_split_words(guide) for guide in guides]
    guide_words = [[] if _is_made_up(page_words, known_pairs) else page_words for page_words in guide_words]
    cuts = [0, *_estimate_cuts(words, guide_words), len(words)]
    for page in range(1, len(guides)):
        if not guide_words[page - 1] or not guide_words[page]:
            continue
        start, estimate, end = cuts[page - 1 : page + 2]
        kept_before = _count_matches(words[start:end], guide_words[page - 1])
        kept_after = _count_matches(words[start:end][::-1], guide_words[page][::-1])[::-1]
        # Of the cuts that leave most words on a page that has them, one between two blocks is the likeliest.
        ranks = {
            cut: (kept_before[cut - start] + kept_after[cut - start], places[cut].offset == 0, -abs(cut - estimate))
            for cut in range(start, end + 1)
        }
        cuts[page] = max(ranks, key=ranks.__getitem__)
    bounds = [_Place(0, 0), *(places[cut] for cut in cuts[1:])]
    return [_slice_document(reference, start, end) for start, end in pairwise(bounds)]


def _is_made_up(guide: Sequence[str], known_pairs: set[tuple[str, str]]) -> bool:
    return sum(pair in known_pairs for pair in pairwise(guide)) < _MIN_SHARED_PAIRS * (len(guide) - 1)


def _split_words(text: str) -> list[str]:
    return [_fold(word) for word in _WORD.findall(text)]


def _fold(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()


def _list_words(document: Document) -> tuple[list[str], list[_Place]]:
    """Return the document's words, and for each the nearest place before it at which a page can begin."""
    words, places = [], []
    for index, block in enumerate(document.blocks):
        offset = 0
        previous_end = None
        for word in _WORD.finditer(block.text):
            if previous_end is not None:
                gap = block.text[previous_end : word.start()]
                if not gap or " " in gap or "\n" in gap:  # A page never begins inside "1,250.00".
                    offset = previous_end + max(gap.rfind(" "), gap.rfind("\n")) + 1
            previous_end = word.end()
            words.append(_fold(word[0]))
            places.append(_Place(index, offset))
        for row_index, row in enumerate(block.rows):
            row_words = _split_words(" ".join(cell.text for cell in row))
            words += row_words
            places += [_Place(index, row_index)] * len(row_words)
    return words, places


def _estimate_cuts(words: Sequence[str], guide_words: Sequence[Sequence[str]]) -> list[int]:
    """Return the index of the word at which each page after the first begins, by aligning the two texts in order."""
    all_guide_words = [word for page_words in guide_words for word in page_words]
    # For each word of the guides, the index of the reference's word that it is aligned with or stands before.
    aligned = []
    for step in Levenshtein.opcodes(all_guide_words, words):
        is_paired = step.tag in ("equal", "replace")
        aligned += [step.dest_start + is_paired * index for index in range(step.src_end - step.src_start)]
    starts = list(accumulate(map(len, guide_words), initial=0))
    cuts = []
    for page in range(1, len(guide_words)):
        start = starts[page]
        latest = aligned[start] if start < len(aligned) else len(words)
        earliest = min(aligned[start - 1] + 1, latest) if start else 0
        # Words that no guide has are shared among the pages with empty guides, if any lie there: they were skipped.
        first_here = bisect_left(starts, start)
        empty_count = bisect_right(starts, start) - first_here - 1
        if empty_count and latest - earliest >= _MIN_WORDS_OF_SKIPPED_PAGE:
            cuts.append(earliest + (latest - earliest) * (page - first_here) // empty_count)
        else:
            cuts.append(latest if start else 0)
    return cuts


def _count_matches(words: Sequence[str], guide: Sequence[str]) -> list[int]:
    """Return, for each count of leading words from 0, how many of them and of their pairs the guide has.

    Their order does not matter beyond the pairs, since a text layer may have a page's blocks in any order.
    """
    unused = Counter[object]([*guide, *pairwise(guide)])
    counts = [0]
    for index, word in enumerate(words):
        count = counts[-1]
        for item in (word, (words[index - 1], word)) if index else (word,):
            if unused[item]:
                unused[item] -= 1
                count += 1
        counts.append(count)
    return counts


def _slice_document(document: Document, start: _Place, end: _Place) -> Document:
    blocks = []
    for index in range(start.block, min(end.block + 1, len(document.blocks))):
        first = start.offset if index == start.block else 0
        last = end.offset if index == end.block else None
        block = _slice_block(document.blocks[index], first, last)
        if block.text or block.rows:
            blocks.append(block)
    return Document(tuple(blocks))


def _slice_block(block: Block, start: int, end: int | None) -> Block:
    if block.rows:
        return replace(block, rows=block.rows[start:end])
    return replace(block, text=block.text[start:end].strip())
