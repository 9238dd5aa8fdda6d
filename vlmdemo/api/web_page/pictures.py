"""Stores each picture of a web page once, and makes the elements that show it.

A picture lies in the first `<img>` that shows it, so that it is seen without scripts. One that only viewers show lies
in a data block. Everything else names it by its *key*, and `static/page.js` puts the picture in.
"""

import json
from collections.abc import Iterable, Sequence
from html import escape

from PIL import Image

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.reporting.grid import render_data_block
from vlmdemo.families.layout import Visual
from vlmdemo.media import Clip, Media
from vlmdemo.views.images import encode_data_url, shrink_image
from vlmdemo.views.scene import Layer, build_scene

# The limits are areas, since a limit on the longer side would make a long receipt or screenshot illegible.
_MAX_PIXELS = 4e6  # An A4 page at 200 dpi.
_MAX_PIXELS_OF_MANY = 2e6  # At 145 dpi.
_MANY_PICTURES = 12
_MAX_FRAME_PIXELS = 0.4e6
_MAX_SIDE = 16_000
_QUALITY = 80


class Pictures:
    """The pictures and frames of one file. One whose file is gone or damaged has no key, and is not shown."""

    def __init__(self, picture_count: int) -> None:
        self._max_pixels = _MAX_PIXELS if picture_count <= _MANY_PICTURES else _MAX_PIXELS_OF_MANY
        self._keys: dict[object, str] = {}  # By an input's identity and the frame's index.
        self._unwritten_urls: dict[str, str] = {}  # By key.

    def add(self, media: Media, indices: Sequence[int] = (0,)) -> dict[int, str]:
        """Store a picture, or these frames of a clip, and return the key for each index."""
        new_indices = sorted({index for index in indices if (media.identity, index) not in self._keys})
        try:
            for index, url in zip(new_indices, self._encode(media, new_indices), strict=True):
                key = f"p{len(self._keys)}"
                self._keys[media.identity, index] = key
                self._unwritten_urls[key] = url
        except (UserError, OSError):
            return {}
        return {index: self._keys[media.identity, index] for index in indices}

    def render_image(self, media: Media, index: int = 0) -> str:
        """Return the `<img>` of a picture, or of a clip's frame."""
        keys = self.add(media, [index])
        if not keys:
            return '<p class="missing">The file is missing</p>'
        url = self._unwritten_urls.pop(keys[index], None)
        source = f' src="{url}"' if url else ""
        return f'<img data-picture="{keys[index]}"{source} alt="{escape(media.name)}">'

    def render_viewer(self, visual: Visual, layers: Iterable[Layer], title: str = "", link: str = "") -> str:
        """Return a viewer that draws layers over an input. It is empty until the script gives it its scene."""
        whole = visual.media.whole
        keys = self.add(whole, visual.layout.frames or [0])
        if not keys:
            return ""
        scene = {**build_scene(visual, layers), "title": title, "view": keys, "input": f"{whole.digest}:{whole.page}"}
        scene_json = json.dumps(scene, separators=(",", ":"))
        return f'<vlm-viewer data-scene="{escape(scene_json)}" link="{escape(link)}" brief></vlm-viewer>'

    def render_block(self) -> str:
        """Return the data block with the pictures that no `<img>` holds. It must be rendered last."""
        return render_data_block("pictures", self._unwritten_urls)

    def _encode(self, media: Media, indices: Sequence[int]) -> list[str]:
        if not indices:
            return []
        if isinstance(media, Clip):
            return [_encode_pixels(frame, _MAX_FRAME_PIXELS) for frame in media.load_frames(indices)]
        image = media.load(min_long_side=_fit_long_side(media.size, self._max_pixels))
        return [_encode_pixels(image, self._max_pixels)]


def _fit_long_side(size: tuple[int, int], max_pixels: float) -> int:
    width, height = size
    scale = min(1, (max_pixels / (width * height)) ** 0.5)
    return min(round(max(size) * scale), _MAX_SIDE)


def _encode_pixels(image: Image.Image, max_pixels: float) -> str:
    shrunk = shrink_image(image, _fit_long_side(image.size, max_pixels))
    shrunk.info = {}  # Pillow would write a comment from here into the JPEG.
    return encode_data_url(shrunk, _QUALITY)
