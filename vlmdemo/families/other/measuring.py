"""Measures a model's processor and remembers the results. Importing this module imports torch and transformers."""

import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from PIL import Image

from vlmdemo.families.other.blocks import Array
from vlmdemo.families.other.probe import TracedCrop, trace_crops
from vlmdemo.families.other.processor import PictureProcessor
from vlmdemo.media import Size

T = TypeVar("T")
FileTexts = tuple[tuple[str, str], ...]  # The name and the text of each settings file.

# What processors call the most crops, patches or tokens that they make of a picture.
_LIMIT_NAMES = ("max_patches", "max_tiles", "max_image_tiles", "max_crops", "max_slice_nums", "max_soft_tokens")
# A processor that scales the short side to a fixed length would make gigabytes of a thinner picture.
_MAX_ASPECT_RATIO = 200

_lock = threading.Lock()  # One measurement at a time, which bounds their memory too.


class Limit(NamedTuple):
    """A processor's option for the most crops or tokens of a picture, with a value."""

    name: str
    value: int


@lru_cache(maxsize=64)
def find_limit(files: FileTexts) -> Limit | None:
    """Return the processor's limit with the checkpoint's own value, or None if it has none."""
    image_processor = _run_safely(files, lambda processor: processor.image_processor)
    for name in _LIMIT_NAMES:
        value = getattr(image_processor, name, None)
        if isinstance(value, int) and value > 0:
            return Limit(name, value)
    return None


@lru_cache(maxsize=8192)
def count_tokens(files: FileTexts, size: Size, limit: Limit | None) -> int | None:
    """Return the visual tokens of a picture of this size, or None if the processor refuses it or cannot tell."""
    if _is_too_thin(size):
        return None
    return _run_safely(files, lambda processor: processor.run(Image.new("RGB", size), _to_options(limit)).token_count)


@lru_cache(maxsize=1024)
def find_crops(files: FileTexts, size: Size, limit: Limit | None) -> list[TracedCrop] | None:
    """Return the crops of a picture of this size, or None if the processor refuses it or the probe does not fit."""
    if _is_too_thin(size):
        return None
    return _run_safely(files, lambda processor: trace_crops(lambda probe: _process(processor, probe, limit), size))


def render_crops(files: FileTexts, image: Image.Image, limit: Limit | None) -> list[Image.Image] | None:
    """Return the crops that the processor makes of this picture, with their padding, or None if they are unknown."""
    crops = find_crops(files, image.size, limit)
    tensors = _run_safely(files, lambda processor: _process(processor, image, limit)) if crops else None
    return [crop.extract(tensors) for crop in crops] if crops and tensors else None


def _is_too_thin(size: Size) -> bool:
    return max(size) > _MAX_ASPECT_RATIO * min(size)


def _to_options(limit: Limit | None) -> dict[str, int]:
    return {limit.name: limit.value} if limit else {}


def _process(processor: PictureProcessor, image: Image.Image, limit: Limit | None) -> dict[str, Array]:
    tensors = processor.run(image, _to_options(limit)).tensors
    return {name: tensor.float().numpy() for name, tensor in tensors.items()}


def _run_safely(files: FileTexts, work: Callable[[PictureProcessor], T]) -> T | None:
    """Return what `work` makes of the processor, or None if either fails: a layout is then simply unknown.

    It runs on a thread that ends with it. A lasting thread would keep torch's workers alive, which slows decoding.
    """

    def load_and_work() -> T | None:
        processor = _load_processor(files)
        return work(processor) if processor else None

    with _lock, ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(load_and_work).result()
        except MemoryError:  # This says nothing about the processor, so it must not be remembered.
            raise
        except Exception:  # Each of a hundred processors has its own ways to refuse a picture.
            return None


@lru_cache(maxsize=16)
def _load_processor(files: FileTexts) -> PictureProcessor | None:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files:
            Path(folder, name).write_text(text, encoding="utf-8")
        try:
            return PictureProcessor(Path(folder))
        except (OSError, ValueError, ImportError):  # It has no image processor, or one that needs its own code.
            return None
