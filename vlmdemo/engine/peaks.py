"""Where to look closer: regions around the peaks of a picture's attention."""

from collections.abc import Sequence
from itertools import pairwise, product
from statistics import fmean, median
from typing import NamedTuple

from vlmdemo.answer import Attention
from vlmdemo.families.heat import relative
from vlmdemo.families.layout import Box, Visual
from vlmdemo.media import Media, Picture, Region, cut
from vlmdemo.media.regions import covering

_SHAPE = 1 / 2, 1 / 4  # width and height in shares of the picture's long side: wide, as print runs in lines


class _Cell(NamedTuple):
    value: float
    x: float
    y: float

    def is_in(self, box: Box) -> bool:
        return box[0] <= self.x <= box[2] and box[1] <= self.y <= box[3]


def most_attended(visuals: Sequence[Visual], attention: Attention) -> int:
    """The number of the picture with the highest peak."""
    pictures = (at for at, visual in enumerate(visuals) if isinstance(visual.media, Picture))
    return max(pictures, key=lambda at: max(relative(attention.weights[at], attention.neutral[at])))


def peak_regions(visual: Visual, weights: Sequence[float], neutral: Sequence[float], count: int) -> list[Media]:
    """The highest first. A peak inside an earlier region is passed over."""
    media, values = visual.media, relative(weights, neutral)
    usual = median(values)
    spans = (span for grid in visual.layout.grids for span in product(pairwise(grid.ys), pairwise(grid.xs)))
    cells = [
        _Cell(max(value - usual, 0), min(fmean(across), media.size[0]), min(fmean(down), media.size[1]))
        for value, (down, across) in zip(values, spans, strict=True)
    ]
    regions: list[Media] = []
    while cells and len(regions) < count:
        peak = max(cells)
        near = [cell for cell in cells if cell.is_in(_around(peak.x, peak.y, media))] if peak.value else [peak]
        # A token is coarse, and its neighbours tell on which side of it the thing lies.
        pull = [cell.value**2 or 1e-12 for cell in near]
        box = _around(fmean([cell.x for cell in near], pull), fmean([cell.y for cell in near], pull), media)
        cells = [cell for cell in cells if cell is not peak and not cell.is_in(box)]
        corners = *media.in_whole(*box[:2]), *media.in_whole(*box[2:])
        regions.append(cut(media, Region(covering(round(at, 6) for at in corners))))
    return list(dict.fromkeys(regions))


def _around(x: float, y: float, media: Media) -> Box:
    """Moved back inside where it would reach over an edge."""
    width, height = (min(share * max(media.size), side) for share, side in zip(_SHAPE, media.size, strict=True))
    left = min(max(x - width / 2, 0), media.size[0] - width)
    top = min(max(y - height / 2, 0), media.size[1] - height)
    return left, top, left + width, top + height
