"""JPEGs that are cut short, which are shown as far as they go, as a browser shows them."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

_START = b"\xff\xd8\xff"
_SCAN = b"\xff\xda"
_END = b"\xff\xd9"
# A marker that begins a segment or ends the picture. Stuffed bytes and restart markers belong to a scan's data.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
# Arbitrary data for a scan. It has each restart marker, since the decoder skips to the one that it expects.
_FILLER = b"".join(bytes(range(1, 255)) * 8 + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8))


def is_cut_jpeg(path: Path) -> bool:
    """Return whether the file begins as a JPEG and lacks the marker that ends one."""
    with path.open("rb") as file:
        if file.read(len(_START)) != _START:
            return False
    return all(marker != _END for marker, _, _ in _segments(path.read_bytes()))


def close_jpeg(content: bytes) -> bytes | None:
    """Return a JPEG that is cut short as a well-formed one, or None if more than its last few rows are lost."""
    scans = 0
    for marker, start, end in _segments(content):
        if marker == _END or end > len(content):
            # The decoder would read the end marker as the rest of a cut segment, and then wait for more. It draws a
            # progressive picture only at that marker, so the picture would stay black.
            content = content[:start]
            break
        scans += marker == _SCAN
    # The first scan covers every row, and later ones only add colour or detail.
    if scans < 2 and _lacks_rows(content):
        return None
    return content + _END


def _segments(content: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield each segment's marker, its start, and the end that its header states."""
    end = 0
    while marker := _MARKER.search(content, end):
        length = int.from_bytes(content[marker.end() : marker.end() + 2])
        end = marker.end() + max(length, 2)
        yield marker[0], marker.start(), end


def _lacks_rows(content: bytes) -> bool:
    """Return whether further data would change the picture above its last few rows."""
    continued = content + b"\0" + _FILLER  # The zero keeps a last 0xFF from becoming a marker.
    return _decode_top(content + _END) != _decode_top(continued + _END)


def _decode_top(content: bytes) -> bytes:
    """Return the pixels of the picture without the last few rows, which it can do without."""
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        rows = max(image.height - max(16, image.height // 50), 1)
        return image.crop((0, 0, image.width, rows)).tobytes()
