"""Define what the app, the worker processes and the decoders share: jobs and replies, errors, limits and heartbeats.

The app sends a `WorkerJob`. The worker answers with any number of `HEARTBEAT` and `ITEM` replies, and then with
`DONE` or `FAILED`. A heartbeat says only that a slow decoder is still at work, so that it is not killed for hanging.

The app imports this module, so it must import no decoder.
"""

import errno
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

from PIL import Image

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import format_duration, format_size
from vlmdemo.media.items import Size, Timeline

MAX_TIMER_S = 1e6  # A timer overflows on a huge number of seconds, which the settings allow.
_HEARTBEAT_INTERVAL_S = 0.2

_heartbeat_listener: Callable[[], None] | None = None
_last_heartbeat_time = 0.0


class WorkerJob(NamedTuple):
    """A call of a generator function, for a worker to make."""

    file_name: str  # Errors name the file by it.
    pickled_function: bytes  # The app never unpickles it, because that would import a decoder.
    timeout_s: float  # The longest that the worker may go without a reply.
    max_pixels: int
    arguments: tuple[object, ...] = ()


class ReplyKind(Enum):
    HEARTBEAT = auto()
    ITEM = auto()  # The reply's value is something that the job yielded.
    DONE = auto()
    FAILED = auto()  # The reply's value is a `UserError`.


class Reply(NamedTuple):
    kind: ReplyKind
    value: Any = None


class MediaInfo(NamedTuple):
    """What a decoder finds out about one picture, page or clip when it opens the file."""

    size: Size
    notes: tuple[str, ...]
    # This picklable function decodes the pixels. For a clip, it takes frame numbers and yields those frames. For a
    # picture, it takes the `min_long_side` of `Media.load`, and if it is scalable also a region's box and size.
    read: Callable[..., Any]
    page: int | None = None
    page_count: int = 0
    scalable: bool = False
    timeline: Timeline | None = None  # Only a clip has one.


@contextmanager
def explain_errors(file_name: str, max_pixels: int = 0) -> Iterator[None]:
    """Turn whatever the block raises into a `UserError` that names the file, the cause and what to do.

    `max_pixels` is only quoted in the error, so a block that decodes nothing need not give it.
    """
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{file_name}: no such file. Check the path, or attach it again.") from None
    except PermissionError:
        raise UserError(f"{file_name}: no permission to read it. Check the file's permissions.") from None
    except MemoryError:
        raise UserError(f"{file_name} needs more memory to decode than there is for it. Scale it down.") from None
    except Image.DecompressionBombError as error:
        first_number = re.search(r"\d+", str(error))  # Pillow gives the number of pixels only in its message.
        pixels = int(first_number[0]) if first_number else 0
        raise _make_pixel_limit_error(f"{file_name} has {pixels / 1e6:,.1f} megapixels", max_pixels) from None
    except Exception as error:
        if getattr(error, "errno", None) == errno.ENOTSUP:  # FFmpeg raises it for a rare colour encoding, like YCgCo.
            raise UserError(
                f"{file_name} has colours that cannot be converted. Export it as H.264 in BT.709."
            ) from None
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"{file_name} is damaged or cut short ({cause}). Copy or export it again.") from error


def check_pixels(file_name: str, size: Size, settings: Settings) -> None:
    """Refuse a picture or frame that has more pixels than the settings allow."""
    width, height = size
    pixels = width * height
    max_pixels = settings.max_megapixels * 1e6
    if pixels > max_pixels:
        finding = f"{file_name} is {format_size(size)}, or {pixels / 1e6:,.1f} megapixels"
        raise _make_pixel_limit_error(finding, max_pixels)


def _make_pixel_limit_error(finding: str, max_pixels: float) -> UserError:
    return UserError(f"{finding}; the limit is {max_pixels / 1e6:g}. Scale it down, or raise VLMDEMO_MAX_MEGAPIXELS.")


def check_duration(file_name: str, duration_s: float, settings: Settings, is_lower_bound: bool = False) -> None:
    """Refuse a clip that is too long. With `is_lower_bound`, it may go on past `duration_s`, so no length is quoted."""
    if duration_s <= settings.max_minutes * 60:
        return
    comparison = "longer than" if is_lower_bound else f"{format_duration(duration_s)} long, over"
    raise UserError(
        f"{file_name} is {comparison} the limit of {settings.max_minutes:g} minutes. "
        "Trim it, or raise VLMDEMO_MAX_MINUTES."
    )


@contextmanager
def forward_heartbeats(listener: Callable[[], None]) -> Iterator[None]:
    """Have `send_heartbeat` call this function during the block."""
    global _heartbeat_listener
    _heartbeat_listener = listener
    try:
        yield
    finally:
        _heartbeat_listener = None


def send_heartbeat() -> None:
    """Tell the app that decoding goes on. A long loop calls this on every pass, and only a few calls a second count."""
    global _last_heartbeat_time
    if _heartbeat_listener and time.monotonic() - _last_heartbeat_time > _HEARTBEAT_INTERVAL_S:
        _last_heartbeat_time = time.monotonic()
        _heartbeat_listener()
