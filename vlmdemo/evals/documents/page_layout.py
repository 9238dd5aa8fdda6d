"""Tell from the places of a page's words which are in its margins or its figures, or mark footnotes."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from vlmdemo.media.text_layer import (
    Box,
    Graphic,
    PageWord,
    TextLayer,
    is_centred_in,
    join_boxes,
    measure_area,
    measure_gap,
)

# These are shares of the page.
_MARGIN = 0.1
_MARGIN_WITH_PAGE_NUMBER = 0.2
_SIDE_MARGIN = 0.07
_MIN_FIGURE_AREA = 0.002
_MAX_ILLUSTRATION_AREA = 0.35

# These are multiples of a line's height.
_MIN_HEADER_GAP = 0.7
_MAX_HEADER_HEIGHT = 1.25
_MAX_CAPTION_GAP = 4

_MAX_HEADER_LINES = 3
_MIN_FIGURE_CURVES = 6
_MAX_ILLUSTRATION_WORDS = 60
_MAX_FIGURE_TEXT_SHARE = 0.12  # A graphic that is fuller of text is a table or a frame.
_PAGE_NUMBER = re.compile(r"[-–]?(\d{1,4}|[ivxl]{1,6})[-–]?")
_PRICE = re.compile(r"\d[.,]\d\d\b|[$€£¥]")
_FIGURE_CAPTION = re.compile(r"(fig(ure|ura)?|abb(ildung)?|[图図圖])\.? ?[a-z]?\d[\d.\-–]*[a-z]? ?", re.IGNORECASE)


def measure_height(box: Box) -> float:
    """Return a box's height."""
    return box[3] - box[1]


def group_lines(boxes: Sequence[Box]) -> list[list[int]]:
    """Return the positions of the boxes on each line across the page, from top to bottom and left to right."""
    lines: list[list[int]] = []
    line_bottom = 0.0
    for index in sorted(range(len(boxes)), key=lambda index: boxes[index][1] + boxes[index][3]):
        _, top, _, bottom = boxes[index]
        middle = (top + bottom) / 2
        if not lines or middle > line_bottom:
            lines.append([])
            line_bottom = middle + 0.4 * (bottom - top)
        lines[-1].append(index)
    return [sorted(line, key=lambda index: boxes[index][0]) for line in lines]


def find_margin_words(layer: TextLayer) -> set[int]:
    """Return the positions of the words of running headers, footers, page numbers and stamps along a side."""
    width, _ = layer.size
    boxes = [word.box for word in layer.words]
    lines = group_lines(boxes)
    found = {*_find_running_words(layer, lines), *_find_running_words(layer, lines[::-1])}
    for index, (left, top, right, bottom) in enumerate(boxes):
        is_at_side = right < _SIDE_MARGIN * width or left > (1 - _SIDE_MARGIN) * width
        is_sideways = len(layer.words[index].text) > 3 and bottom - top > 1.5 * (right - left)
        if is_at_side and is_sideways:
            found.add(index)
    return found


def _find_running_words(layer: TextLayer, lines: list[list[int]]) -> list[int]:
    """Return the words of the first few of these lines, if those are small, near the edge and apart from the rest."""
    _, height = layer.size
    line_height = median(measure_height(word.box) for word in layer.words)
    running: list[int] = []
    candidates: list[int] = []
    for line, next_line in pairwise(lines[: _MAX_HEADER_LINES + 1]):
        words = [layer.words[index] for index in line]
        box = join_boxes(*(word.box for word in words))
        has_page_number = _PAGE_NUMBER.fullmatch(words[0].text) or _PAGE_NUMBER.fullmatch(words[-1].text)
        margin = _MARGIN_WITH_PAGE_NUMBER if has_page_number and not candidates and not running else _MARGIN
        is_near_edge = min(box[3], height - box[1]) <= margin * height
        is_small = median(measure_height(word.box) for word in words) <= _MAX_HEADER_HEIGHT * line_height
        if not (is_near_edge and is_small) or any(_PRICE.search(word.text) for word in words):
            break
        candidates += line
        next_box = join_boxes(*(layer.words[index].box for index in next_line))
        if max(next_box[1] - box[3], box[1] - next_box[3]) >= _MIN_HEADER_GAP * line_height:
            running += candidates
            candidates = []
    return running


def find_figures(layer: TextLayer) -> list[Box]:
    """Return the boxes of the graphics with a figure's caption, and of pictures and drawings with little text."""
    captions = _find_captions(layer)
    return [
        graphic.box
        for graphic in layer.graphics
        if measure_area(graphic.box) >= _MIN_FIGURE_AREA * math.prod(layer.size)
        and (any(_is_caption_of(caption, graphic.box) for caption in captions) or _is_illustration(graphic, layer))
    ]


def _find_captions(layer: TextLayer) -> list[PageWord]:
    """Return the first word of each line such as "Figure 2: Sales", but not of a sentence such as "Figure 2 shows"."""
    captions = []
    for index, word in enumerate(layer.words):
        if word.starts_line:
            opening = " ".join(other.text for other in layer.words[index : index + 3])
            match = _FIGURE_CAPTION.match(opening)
            if match and not opening[match.end() :][:1].islower():
                captions.append(word)
    return captions


def _is_illustration(graphic: Graphic, layer: TextLayer) -> bool:
    """Return whether a graphic without a caption is a picture or a drawing, and not a frame around text or a form."""
    # The pictures under an OCR layer are the scan itself.
    is_drawn = (graphic.has_picture and not layer.is_ocr) or graphic.curve_count >= _MIN_FIGURE_CURVES
    area = measure_area(graphic.box)
    if not is_drawn or area > _MAX_ILLUSTRATION_AREA * math.prod(layer.size):
        return False
    words = [word for word in layer.words if is_centred_in(word.box, graphic.box)]
    is_sparse = sum(measure_area(word.box) for word in words) <= _MAX_FIGURE_TEXT_SHARE * area
    has_prices = any(_PRICE.search(word.text) for word in words)
    return is_sparse and len(words) <= _MAX_ILLUSTRATION_WORDS and not has_prices


def is_footnote_mark(layer: TextLayer, index: int) -> bool:
    """Return whether a word is a small number after a word or at the start of a line. An exponent is no such mark."""
    word = layer.words[index]
    if not word.text[0].isdigit():
        return False
    if word.is_script:
        return not layer.words[index - 1].text[-1].isdigit()
    if not word.text.isdigit() or len(word.text) > 2 or index + 1 == len(layer.words):
        return False
    height = measure_height(word.box)
    next_box = layer.words[index + 1].box
    is_raised = next_box[1] - height < word.box[1] and word.box[3] < next_box[3] - height / 5
    return is_raised and height < measure_height(next_box) and 0 <= next_box[0] - word.box[0] < 3 * height


def _is_caption_of(caption: PageWord, box: Box) -> bool:
    """Return whether the caption's first word is just below the box."""
    line_height = measure_height(caption.box)
    is_below = -line_height <= caption.box[1] - box[3] <= _MAX_CAPTION_GAP * line_height
    return is_below and measure_gap(caption.box, box) <= 3 * _MAX_CAPTION_GAP * line_height
