"""Draw the labels of shapes where they cover no print, as `static/badges.js` does in a browser.

A *badge* is a label on a coloured rectangle. It tries a few places around its shape, and is left out if none is free.
`PrintFinder` also tells the painter where a layout's lines must fade.
A *level* is one of the 255 steps of grey. Boxes are in the pixels of the picture being painted.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from PIL import Image, ImageDraw

from vlmdemo.families.layout import Box
from vlmdemo.views.fonts import choose_font

_MAX_LABEL_CHARS = 40
_WORKING_SIDE = 1024  # Print is sought in a copy with this longer side, in which a page's small print still shows.
_PAPER_TOLERANCE = 12  # A picture is a page if most of it lies within this many levels of its commonest one.
# A place holds print if its levels differ by more than this. Fur and leaves vary too, so a photo needs more.
_PRINT_CONTRAST_ON_PAPER = 28
_PRINT_CONTRAST_IN_PHOTO = 110
_MASK_SIDE = 128  # A mask of the print has at most this many cells along its longer side.

# A crop's number goes inside its box, a box's label outside it if there is room, and a point's label beside it.
Side = Literal["inside", "outside", "beside"]


class Label(NamedTuple):
    text: str
    colour: str
    box: Box  # The box around the shape that it names.
    side: Side


def draw_badges(picture: Image.Image, labels: Iterable[Label], print_finder: "PrintFinder", font_size: int) -> None:
    """Draw each label in the first of its places that holds neither print nor another badge."""
    draw = ImageDraw.Draw(picture)
    taken: list[Box] = []
    for label in labels:
        text, font = choose_font(_shorten(label.text), font_size)
        width = font.getlength(text) + font_size * 0.7
        for place in _list_places(label, width, height=font_size * 1.35):
            box = _move_into(place, picture.size)
            hides_its_point = label.side == "beside" and _overlap(box, label.box)
            if hides_its_point or any(_overlap(box, other) for other in taken) or print_finder.has_print(box):
                continue
            taken.append(box)
            left, top, right, bottom = box
            draw.rectangle((left, top, right - 1, bottom - 1), fill=label.colour)
            draw.text(((left + right) / 2, (top + bottom) / 2), text, fill="black", font=font, anchor="mm")
            break


class PrintFinder:
    """Tells where a picture has print, by the contrast there."""

    def __init__(self, original: Image.Image, original_box: Box) -> None:
        """`original` is the picture without any shapes, and `original_box` is where it lies in the painted one."""
        self._box = original_box
        self._grey = original.convert("L")
        self._grey.thumbnail((_WORKING_SIDE, _WORKING_SIDE))
        counts = self._grey.histogram()
        commonest = counts.index(max(counts))
        paper_count = sum(counts[max(0, commonest - _PAPER_TOLERANCE) : commonest + _PAPER_TOLERANCE + 1])
        is_page = paper_count > sum(counts) / 2
        self._print_contrast = _PRINT_CONTRAST_ON_PAPER if is_page else _PRINT_CONTRAST_IN_PHOTO

    def has_print(self, box: Box) -> bool:
        left, top = map(math.floor, self._map_to_copy(box[0], box[1]))
        right, bottom = map(math.ceil, self._map_to_copy(box[2], box[3]))
        counts = self._grey.crop((left, top, right, bottom)).histogram()
        levels = [level for level, count in enumerate(counts) if count]
        return bool(levels) and levels[-1] - levels[0] > self._print_contrast

    def make_mask(self, size: tuple[int, int], level: int) -> Image.Image:
        """Return a mask for a painted picture of this size, which has `level` on and near print, and 0 elsewhere."""
        import numpy as np  # It is slow to import, and `vlmdemo inspect` paints only when asked to.

        width, height = self._grey.size
        reach = math.ceil(max(width, height) / _MASK_SIDE / 2)
        cell = 2 * reach
        # Each cell is judged with `reach` more pixels on every side, so that the mask leaves a margin around print.
        padding = [(reach, reach + -side % cell) for side in (height, width)]
        levels = np.pad(np.asarray(self._grey), padding, mode="edge")
        windows = np.lib.stride_tricks.sliding_window_view(levels, (2 * cell, 2 * cell))[::cell, ::cell]
        has_print = np.ptp(windows, axis=(2, 3)) > self._print_contrast
        cells = Image.fromarray((has_print * level).astype(np.uint8))

        left, top, right, bottom = map(round, self._box)
        used_part = (0, 0, width / cell, height / cell)
        mask = Image.new("L", size)
        mask.paste(cells.resize((right - left, bottom - top), Image.Resampling.BILINEAR, used_part), (left, top))
        return mask

    def _map_to_copy(self, x: float, y: float) -> tuple[float, float]:
        left, top, right, bottom = self._box
        share_x = min(max((x - left) / (right - left), 0), 1)
        share_y = min(max((y - top) / (bottom - top), 0), 1)
        return share_x * self._grey.width, share_y * self._grey.height


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_LABEL_CHARS else text[: _MAX_LABEL_CHARS - len("...")] + "..."


def _list_places(label: Label, width: float, height: float) -> list[Box]:
    """Return the boxes in which a badge of this size may lie, the best first."""
    left, top, right, bottom = label.box
    corners = [(left, top), (right - width, top), (left, bottom - height), (right - width, bottom - height)]
    if label.side == "outside":
        above = [(left, top - height), (right - width, top - height)]
        below = [(left, bottom), (right - width, bottom)]  # These come late, since they may seem to name the next box.
        corners = [*above, (right, top), (left - width, top), *below, *corners]
    elif label.side == "beside":
        centred_x = (left + right - width) / 2
        centred_y = (top + bottom - height) / 2
        corners = [(right, centred_y), (left - width, centred_y), (centred_x, top - height), (centred_x, bottom)]
    return [(x, y, x + width, y + height) for x, y in corners]


def _move_into(box: Box, size: tuple[int, int]) -> Box:
    left, top, right, bottom = box
    step_x = max(-left, min(0, size[0] - right))
    step_y = max(-top, min(0, size[1] - bottom))
    return left + step_x, top + step_y, right + step_x, bottom + step_y


def _overlap(first: Box, second: Box) -> bool:
    """Return whether two boxes share more than an edge."""
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    return min(width, height) > 1
