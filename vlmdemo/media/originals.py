"""Give a picture as its file already encodes it, without the metadata. That saves decoding it and encoding it again.

Nothing is decoded here. A JPEG's segments and a PNG's chunks are only sorted by their names.
"""

import hashlib
import re
import zlib
from typing import NamedTuple

from vlmdemo.media.items import Media, Picture

_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # The bytes left out are stuffing, restarts and padding.
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive, which every decoder reads.
_JPEG_HUFFMAN_TABLE = 0xC4
_JPEG_TABLES = (_JPEG_HUFFMAN_TABLE, 0xDB, 0xDD)  # The others are for quantization and restarts.
_JPEG_SCAN = 0xDA
_JPEG_METADATA = (*range(0xE0, 0xF0), 0xFE)
# Decoders tell YCbCr from RGB by these segments. One that is longer than its usual bytes may hold a thumbnail.
_JPEG_COLOUR_HINT_BYTES = {b"JFIF\x00": 18, b"Adobe": 16}

_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"IDAT", b"IEND")
_PNG_PIXEL_FORMAT = slice(24, 26)  # The bit depth and the colour type.
_PNG_RGB = b"\x08\x02"
_PNG_CHUNK_FRAME_BYTES = 12  # A chunk's length, name and checksum.


class EncodedPicture(NamedTuple):
    format: str  # "jpeg" or "png"
    content: bytes


def read_original(media: Media) -> EncodedPicture | None:
    """Return an RGB JPEG or PNG that decodes to the pixels of `media.load()`, or None if the file is no such thing."""
    # There is a note for each thing that loading does to a picture, such as turning it or converting its colours.
    if not isinstance(media, Picture) or media.notes or media.region or media.page_count:
        return None
    try:
        with media.path.open("rb") as file:
            start = file.read(len(_PNG_START))
            if not start.startswith((_JPEG_START, _PNG_START)):
                return None
            content = start + file.read()
    except OSError:
        return None
    if hashlib.sha256(content).hexdigest() != media.digest:  # It is no longer the file that a worker has checked.
        return None
    return _strip_png(content) if start == _PNG_START else _strip_jpeg(content)


def _strip_jpeg(content: bytes) -> EncodedPicture | None:
    """Return the JPEG without its metadata, or None if it is unusual enough that some decoder may not read it."""
    kept = [_JPEG_START]
    position = len(_JPEG_START)
    while not content.startswith(_JPEG_END, position):
        if not _JPEG_MARKER.match(content, position):
            return None
        marker = content[position + 1]
        end = position + 2 + int.from_bytes(content[position + 2 : position + 4])
        if marker == _JPEG_SCAN:  # Its coded pixels follow, up to the next marker.
            next_marker = _JPEG_MARKER.search(content, end)
            if next_marker is None:
                return None
            end = next_marker.start()
        segment = content[position:end]
        position = end
        if marker in _JPEG_METADATA and segment[4:9] not in _JPEG_COLOUR_HINT_BYTES:
            continue
        if not _is_usual_jpeg_segment(segment):
            return None
        kept.append(segment)
    if not any(segment[1] == _JPEG_HUFFMAN_TABLE for segment in kept):  # A webcam leaves it to the decoder.
        return None
    return EncodedPicture("jpeg", b"".join([*kept, _JPEG_END]))  # What follows the end, such as a video, is left out.


def _is_usual_jpeg_segment(segment: bytes) -> bool:
    marker = segment[1]
    if marker in _JPEG_METADATA:
        return len(segment) == _JPEG_COLOUR_HINT_BYTES[segment[4:9]]
    if marker in _JPEG_FRAMES:
        return segment[4:5] == b"\x08" and segment[9:10] == b"\x03"  # It has 8 bits for each of 3 channels.
    return marker == _JPEG_SCAN or marker in _JPEG_TABLES


def _strip_png(content: bytes) -> EncodedPicture | None:
    """Return the PNG without its metadata, or None if it is not 8-bit RGB or is damaged."""
    if content[_PNG_PIXEL_FORMAT] != _PNG_RGB:
        return None
    kept = [_PNG_START]
    position = len(_PNG_START)
    while position < len(content):
        name = content[position + 4 : position + 8]
        end = position + _PNG_CHUNK_FRAME_BYTES + int.from_bytes(content[position : position + 4])
        if name in _PNG_PIXEL_CHUNKS:
            chunk = content[position:end]
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):  # Pillow overlooks this, and others do not.
                return None
            kept.append(chunk)
        if name == b"IEND":
            return EncodedPicture("png", b"".join(kept))
        position = end
    return None
