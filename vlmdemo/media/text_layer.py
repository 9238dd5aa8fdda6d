"""Read the words that a PDF's page carries, with their places on its picture."""

import pickle
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from vlmdemo.core.settings import Settings
from vlmdemo.media.decoding import WorkerJob
from vlmdemo.media.items import Media, Picture, Size
from vlmdemo.media.worker_pool import run_in_worker

Box = tuple[float, float, float, float]  # left, top, right, bottom, in the pixels of the whole upright page


class PageWord(NamedTuple):
    """Characters of one size that stand together. Each Chinese or Japanese character is a word of its own."""

    text: str
    box: Box
    starts_line: bool = False
    is_script: bool = False  # It is a superscript or a subscript of the word before it.
    is_slanted: bool = False  # It runs at an angle across the page, as a watermark does.


class Graphic(NamedTuple):
    """An embedded picture, or lines and shapes that touch each other."""

    box: Box
    has_picture: bool
    curve_count: int  # The number of its shapes that have a curved or slanted side, which a table's rules do not.


class TextLayer(NamedTuple):
    """A page's words in the file's own order, without those where the page shows nothing."""

    words: tuple[PageWord, ...]
    graphics: tuple[Graphic, ...]
    size: Size
    is_ocr: bool  # Much of the text is hidden, as that which OCR software lays over a scan.


def read_text_layer(media: Media) -> TextLayer | None:
    """Return the text of the whole page, or None if it is no PDF's page or has no text that stands for it."""
    page = media.whole
    if not (isinstance(page, Picture) and page.scalable):
        return None
    return _read_page(page)


@lru_cache(maxsize=64)
def _read_page(page: Picture) -> TextLayer | None:
    width, height = page.size
    job = WorkerJob(
        file_name=page.path.name,
        pickled_function=pickle.dumps(_read_in_worker),
        timeout_s=Settings().decode_seconds,
        max_pixels=2 * width * height,
        arguments=(page.path, (page.page or 1) - 1, page.size),
    )
    (layer,) = run_in_worker(job)
    return layer


def _read_in_worker(path: Path, page_index: int, size: Size) -> Iterator[TextLayer | None]:
    from vlmdemo.media.decoders.pdf_text import extract_text_layer

    yield extract_text_layer(path, page_index, size)


def join_boxes(*boxes: Box) -> Box:
    """Return the smallest box that covers all of these."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def measure_area(box: Box) -> float:
    """Return a box's area."""
    return (box[2] - box[0]) * (box[3] - box[1])


def measure_gap(first: Box, second: Box) -> float:
    """Return the wider of the horizontal and the vertical gap between two boxes, which is negative if they overlap."""
    return max(first[0] - second[2], second[0] - first[2], first[1] - second[3], second[1] - first[3])


def is_centred_in(box: Box, outer: Box) -> bool:
    """Return whether the middle of a box lies in another."""
    x = (box[0] + box[2]) / 2
    y = (box[1] + box[3]) / 2
    return outer[0] <= x <= outer[2] and outer[1] <= y <= outer[3]
