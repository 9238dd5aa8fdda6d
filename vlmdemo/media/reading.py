"""What every decoder shares: its findings, its errors and limits, and its sign of life."""

import errno
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from PIL import Image

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import show_duration, show_size
from vlmdemo.media.items import Size, Timeline

_report: Callable[[], None] | None = None
_reported = 0.0


class Found(NamedTuple):
    """A picture or, with a timeline, a clip."""

    size: Size
    notes: tuple[str, ...]
    read: Callable[..., object]  # picklable; takes the least side for a picture, or the numbers of a clip's frames
    page: int | None = None
    timeline: Timeline | None = None
    scalable: bool = False  # `read` then also takes a box, and the size at which to draw it
    page_count: int = 0  # of the document that it is a page of


@contextmanager
def explained(name: str, max_pixels: int = 0) -> Iterator[None]:
    """Report whatever a decoder raises as a fault of this file."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{name}: no such file. Check the path, or attach it again.") from None
    except PermissionError:
        raise UserError(f"{name}: no permission to read it. Check the file's permissions.") from None
    except MemoryError:
        raise UserError(f"{name} needs more memory to decode than there is for it. Scale it down.") from None
    except Image.DecompressionBombError as error:
        pixels = re.search(r"\d+", str(error))
        raise _too_many_pixels(name, f"has {int(pixels[0]) / 1e6 if pixels else 0:,.1f}", max_pixels) from None
    except Exception as error:
        if getattr(error, "errno", None) == errno.ENOTSUP:
            raise UserError(f"{name} has colours that cannot be converted. Export it as H.264 in BT.709.") from None
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"{name} is damaged or cut short ({cause}). Copy or export it again.") from error


def check_pixels(name: str, size: Size, settings: Settings) -> None:
    if (pixels := size[0] * size[1]) > settings.max_megapixels * 1e6:
        raise _too_many_pixels(name, f"is {show_size(size)}, or {pixels / 1e6:,.1f}", settings.max_megapixels * 1e6)


def check_duration(name: str, seconds: float, settings: Settings, so_far: bool = False) -> None:
    if seconds > settings.max_minutes * 60:
        length = "longer than" if so_far else f"{show_duration(seconds)} long, over"
        raise UserError(
            f"{name} is {length} the limit of {settings.max_minutes:g} minutes. Trim it, or raise VLMDEMO_MAX_MINUTES."
        )


def _too_many_pixels(name: str, has: str, limit: float) -> UserError:
    return UserError(
        f"{name} {has} megapixels; the limit is {limit / 1e6:g}. Scale it down, or raise VLMDEMO_MAX_MEGAPIXELS."
    )


@contextmanager
def reporting_to(report: Callable[[], None]) -> Iterator[None]:
    global _report
    _report = report
    try:
        yield
    finally:
        _report = None


def still_alive() -> None:
    """For long loops, so that a slow file is not taken for one that hangs."""
    global _reported
    if _report and time.monotonic() - _reported > 0.2:
        _reported = time.monotonic()
        _report()
