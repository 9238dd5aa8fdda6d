"""Reads a clip's frames as pictures that a model can be asked about, and tells whether two of them differ.

A frame's picture has the same identity in every search, so the feature cache finds it again. Its *thumbnail* is kept
here. With both, a second search of a clip decodes nothing.
"""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from PIL import Image, ImageChops

from vlmdemo.media import Clip, Picture, Size

# Each pixel of a thumbnail averages a patch of the frame. That evens out noise, while a small object still shows.
_THUMBNAIL_SIDE_PX = 128
_MAX_NOISE_LEVELS = 10  # Out of 255. A frame has changed if any one pixel of its thumbnail differs by more.
_MAX_KEPT_THUMBNAILS = 700  # They take about 25 MB.

_thumbnails: dict[Hashable, Image.Image] = {}  # The oldest come first.
_thumbnails_lock = threading.Lock()


class Frame(NamedTuple):
    picture: Picture
    thumbnail: Image.Image
    is_repeat: bool  # Whether an earlier search has read it for the same model.

    def looks_like(self, other: "Frame") -> bool:
        """Return whether no part of the two frames differs by more than noise."""
        difference = ImageChops.difference(self.thumbnail, other.thumbnail)
        return max(difference.tobytes()) <= _MAX_NOISE_LEVELS


@dataclass(frozen=True)
class FrameReader:
    """Reads the frames of one clip for one model. It can be pickled."""

    clip: Clip
    needed_size: Size  # The size at which the model takes a frame. No more pixels than those are held.
    # Whose feature cache holds the frames once they are encoded: a visitor and a model. None if nothing keeps them.
    owner: Hashable | None

    def has_read(self, indices: Sequence[int]) -> bool:
        """Return whether an earlier search has read all these frames."""
        return all(self._make_key(index) in _thumbnails for index in indices)

    def read(self, indices: Sequence[int]) -> dict[int, Frame]:
        """Return the frames at these ascending indices. One that was read before is decoded only if it is loaded."""
        frames = {}
        for index in indices:
            if thumbnail := _thumbnails.get(self._make_key(index)):
                frames[index] = Frame(self._make_picture(index, None), thumbnail, is_repeat=True)

        new_indices = [index for index in indices if index not in frames]
        images = self.clip.load_frames(new_indices) if new_indices else ()
        for index, image in zip(new_indices, images, strict=True):
            thumbnail_size = _scale_down(image.size, _THUMBNAIL_SIDE_PX / max(image.size))
            thumbnail = image.resize(thumbnail_size, Image.Resampling.BOX)
            frames[index] = Frame(self._make_picture(index, self._shrink(image)), thumbnail, is_repeat=False)
        return frames

    def remember(self, index: int, frame: Frame) -> None:
        """Keep the thumbnail of a frame that has been checked, for the next search."""
        if self.owner is None:
            return
        with _thumbnails_lock:
            _thumbnails[self._make_key(index)] = frame.thumbnail
            if len(_thumbnails) > _MAX_KEPT_THUMBNAILS:
                del _thumbnails[next(iter(_thumbnails))]

    def make_picture(self, index: int) -> Picture:
        """Return a frame as a picture that is decoded when it is loaded."""
        return self._make_picture(index, None)

    def _make_picture(self, index: int, image: Image.Image | None) -> Picture:
        clip = self.clip
        frame_number = clip.timeline.find_frame_number(index)
        digest = sha256(repr((clip.digest, clip.box, frame_number, self._size)).encode()).hexdigest()
        return Picture(clip.path, digest, self._size, (), partial(self._load, index, image))

    def _load(self, index: int, image: Image.Image | None, min_long_side: int | None = None) -> Image.Image:
        if image is not None:
            return image.copy()
        (whole_frame,) = self.clip.load_frames([index])
        return self._shrink(whole_frame)

    @property
    def _size(self) -> Size:
        width, height = self.clip.size
        needed_width, needed_height = self.needed_size
        return _scale_down(self.clip.size, max(needed_width / width, needed_height / height))

    def _shrink(self, image: Image.Image) -> Image.Image:
        return image.resize(self._size, Image.Resampling.LANCZOS)

    def _make_key(self, index: int) -> Hashable:
        return self.owner, self.clip.digest, self.clip.box, self.needed_size, index


def _scale_down(size: Size, factor: float) -> Size:
    factor = min(factor, 1)
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)
