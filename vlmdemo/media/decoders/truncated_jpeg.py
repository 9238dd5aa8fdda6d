"""Repair a JPEG that is cut short, so that it is shown as far as it goes, as a browser shows it.

A JPEG is a series of *segments*. Each begins with a *marker*, which is 0xFF and one more byte, and a length. The
segment SOS (start of scan) is followed by the compressed pixels of one *scan*. A progressive JPEG has several scans.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image

_SIGNATURE = b"\xff\xd8\xff"  # This is the marker SOI (start of image), and the first byte of the next marker.
_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"
_RESTART_MARKERS = [bytes([0xFF, code]) for code in range(0xD0, 0xD8)]  # RST0 to RST7
_LENGTH_BYTES = 2
# This matches a marker that begins a segment or ends the picture. It passes over stuffed bytes (00) and restart
# markers (D0 to D7), which belong to a scan's data, and over TEM (01), SOI (D8) and fill bytes (FF).
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
# This is arbitrary data for a scan. It has each restart marker, since the decoder skips to the one that it expects.
_FILLER = b"".join(bytes(range(1, 255)) * 8 + marker for marker in _RESTART_MARKERS)


class _Segment(NamedTuple):
    marker: bytes
    start: int
    end: int  # This is the end that its length states, which may lie past the end of the file.


def is_truncated_jpeg(path: Path) -> bool:
    """Return whether the file begins as a JPEG and lacks the marker that ends one."""
    with path.open("rb") as file:
        if file.read(len(_SIGNATURE)) != _SIGNATURE:
            return False
    return all(segment.marker != _END_OF_IMAGE for segment in _find_segments(path.read_bytes()))


def repair_truncated_jpeg(content: bytes) -> bytes | None:
    """Return a JPEG that is cut short as a well-formed one, or None if more than its last few rows are lost."""
    scan_count = 0
    for segment in _find_segments(content):
        # A cut segment must go, or the decoder would read our end marker as the rest of it, and then wait for more.
        # It draws a progressive picture only at that marker, so the picture would stay black.
        is_cut = segment.end > len(content)
        if is_cut or segment.marker == _END_OF_IMAGE:
            content = content[: segment.start]
            break
        if segment.marker == _START_OF_SCAN:
            scan_count += 1
    # The first scan covers every row, and later ones only add colour or detail.
    first_scan_is_complete = scan_count > 1
    if not first_scan_is_complete and _has_missing_rows(content):
        return None
    return content + _END_OF_IMAGE


def _find_segments(content: bytes) -> Iterator[_Segment]:
    end = 0
    while marker := _MARKER.search(content, end):
        length = int.from_bytes(content[marker.end() : marker.end() + _LENGTH_BYTES])
        end = marker.end() + max(length, _LENGTH_BYTES)  # The length includes its own bytes.
        yield _Segment(marker[0], marker.start(), end)


def _has_missing_rows(content: bytes) -> bool:
    """Return whether further data would change the picture above its last few rows."""
    extended = content + b"\0" + _FILLER  # The zero keeps a last 0xFF from becoming a marker.
    return _decode_upper_rows(content + _END_OF_IMAGE) != _decode_upper_rows(extended + _END_OF_IMAGE)


def _decode_upper_rows(content: bytes) -> bytes:
    """Return the pixels of the picture without the last few rows, which it can do without."""
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        expendable_rows = max(16, image.height // 50)
        needed_rows = max(image.height - expendable_rows, 1)
        return image.crop((0, 0, image.width, needed_rows)).tobytes()
