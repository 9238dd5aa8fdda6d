"""Make the reference that a transcription is checked against, from a text or from a PDF's text layer."""

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

from vlmdemo.core.errors import UserError
from vlmdemo.evals.documents.page_layout import find_figures, find_margin_words, is_footnote_mark
from vlmdemo.evals.documents.words import Word, list_words, split_words
from vlmdemo.families.documents.parsing import parse_document
from vlmdemo.families.documents.structure import Box, Document
from vlmdemo.media import Media
from vlmdemo.media.text_layer import TextLayer, is_centred_in, measure_gap, read_text_layer

ReferenceKind = Literal["file", "expected", "text layer", "OCR layer"]


@dataclass(frozen=True)
class Reference:
    """What a page says. An OCR layer is the weakest kind, since it has the mistakes of the software that made it."""

    kind: ReferenceKind
    text: str = field(repr=False)
    words: tuple[Word, ...] = field(repr=False)
    document: Document | None = field(default=None, repr=False)  # Only a text has a structure.
    figures: tuple[Box, ...] = ()  # Only a layer has figures, and boxes for its words.


def make_text_reference(text: str, kind: ReferenceKind) -> Reference:
    """Return the reference for a text in any format that a model may write."""
    document = parse_document(text)
    return Reference(kind, text, tuple(list_words(document)), document)


def read_text_layer_reference(media: Media) -> Reference | None:
    """Return the reference for a PDF's page or a region of it, or None if it has no text that can be read."""
    try:
        return _read_reference(media)
    except UserError:  # An answer outlives its file, and can be shown without a score.
        return None


@lru_cache(maxsize=64)
def _read_reference(media: Media) -> Reference | None:
    layer = read_text_layer(media)
    if layer is None:
        return None
    figures = find_figures(layer)
    optional_positions = _find_optional_words(layer, figures)

    text = ""
    starts = []
    for page_word in layer.words:
        text += "\n" if page_word.starts_line else " "
        starts.append(len(text))
        text += page_word.text

    words = []
    for word in split_words(text):
        position = bisect_right(starts, word.span.start) - 1
        box = layer.words[position].box
        if measure_gap(box, media.box) >= 0:
            continue
        is_cut = media.region is not None and not _lies_within(box, media.box)
        is_optional = word.is_optional or is_cut or position in optional_positions
        words.append(replace(word, box=box, is_optional=is_optional))
    if all(word.is_optional for word in words):
        return None
    return Reference("OCR layer" if layer.is_ocr else "text layer", text, tuple(words), figures=tuple(figures))


def _find_optional_words(layer: TextLayer, figures: list[Box]) -> set[int]:
    """Return the positions of the words in margins, figures and watermarks, and of the marks of footnotes."""
    positions = find_margin_words(layer)
    for index, word in enumerate(layer.words):
        is_in_figure = any(is_centred_in(word.box, figure) for figure in figures)
        if is_in_figure or word.is_slanted or is_footnote_mark(layer, index):
            positions.add(index)
    return positions


def _lies_within(box: Box, outer: Box) -> bool:
    """Return whether a word can be read in a region. Its box has some room above and below its letters."""
    return outer[0] <= box[0] + 1 and box[2] - 1 <= outer[2] and is_centred_in(box, outer)
