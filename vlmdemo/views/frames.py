"""The frames that a model gets from a clip."""

from collections.abc import Iterator

from PIL import Image

from vlmdemo.families.geometry import spread
from vlmdemo.families.layout import Visual
from vlmdemo.media import Clip
from vlmdemo.views.tiles import draw_tiles

_MOST_SHOWN = 32


def draw_frames(visual: Visual, width: int = 320) -> Iterator[tuple[float, Image.Image]]:
    """Each sampled frame with its time and its token grid; of very many, an even selection."""
    clip, layout = visual.media, visual.layout
    assert isinstance(clip, Clip)
    count = len(layout.frames)
    shown = [layout.frames[round(at)] for at in spread(0, count - 1, min(count, _MOST_SHOWN))]
    for index, frame in zip(shown, clip.frames(shown), strict=True):
        yield index / clip.timeline.fps, draw_tiles(frame, visual, width)
