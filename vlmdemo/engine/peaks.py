"""Where to look closer: regions around the peaks of a picture's attention."""

from collections.abc import Sequence
from itertools import pairwise, product
from statistics import fmean, median
from typing import NamedTuple

from vlmdemo.engine.answer import Attention
from vlmdemo.families.heat import relative
from vlmdemo.families.layout import Box, Visual
from vlmdemo.media import Media, Region, Size, cut
from vlmdemo.media.regions import covering

# Width and height, in shares of the picture's long side. Print runs in lines, and a label often stands far to the left.
_WIDE, _SQUARE = (1 / 2, 1 / 4), (1 / 3, 1 / 3)


class _Cell(NamedTuple):
    value: float
    x: float
    y: float

    def is_in(self, box: Box) -> bool:
        return box[0] <= self.x <= box[2] and box[1] <= self.y <= box[3]


def most_attended(pictures: Sequence[int], attention: Attention) -> int:
    """Return the one of these inputs' numbers whose attention has the highest peak."""
    return max(pictures, key=lambda at: max(relative(attention.weights[at], attention.neutral[at])))


def peak_regions(visual: Visual, weights: Sequence[float], neutral: Sequence[float], count: int) -> list[Media]:
    """Up to three: the highest peak in two shapes, which are seldom misread alike, then the next peak."""
    media, values = visual.media, relative(weights, neutral)
    usual = median(values)
    spans = (span for grid in visual.layout.grids for span in product(pairwise(grid.ys), pairwise(grid.xs)))
    cells = [
        _Cell(max(value - usual, 0), min(fmean(across), media.size[0]), min(fmean(down), media.size[1]))
        for value, (down, across) in zip(values, spans, strict=True)
    ]
    boxes = [_at_peak(cells, shape, media.size) for shape in (_WIDE, _SQUARE)]
    if others := [cell for cell in cells if not cell.is_in(boxes[0])]:
        boxes.append(_at_peak(others, _WIDE, media.size))
    found = (covering(round(at, 6) for at in (*media.in_whole(*box[:2]), *media.in_whole(*box[2:]))) for box in boxes)
    return [cut(media, Region(box)) for box in list(dict.fromkeys(found))[:count]]


def _at_peak(cells: Sequence[_Cell], shape: tuple[float, float], size: Size) -> Box:
    """A token is coarse, and its neighbours tell on which side of it the thing lies."""
    peak = max(cells)
    rough = _around(peak.x, peak.y, shape, size)
    near = [cell for cell in cells if cell is peak or cell.is_in(rough)]
    pull = [cell.value**2 or 1e-12 for cell in near]
    return _around(fmean([cell.x for cell in near], pull), fmean([cell.y for cell in near], pull), shape, size)


def _around(x: float, y: float, shape: tuple[float, float], size: Size) -> Box:
    """Moved back inside where it would reach over an edge."""
    width, height = (min(share * max(size), side) for share, side in zip(shape, size, strict=True))
    left, top = min(max(x - width / 2, 0), size[0] - width), min(max(y - height / 2, 0), size[1] - height)
    return left, top, left + width, top + height
