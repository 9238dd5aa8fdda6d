"""Decide where a script gets its inputs from, and write the code for that.

If all are plain pictures (see `media/plain.py`), the script opens the user's own files. Otherwise it opens *frames*:
the pictures, pages and frames of clips as we decoded them, which are saved with it in a folder.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vlmdemo.chat.export.source_code import format_call, format_value
from vlmdemo.families.layout import Visual
from vlmdemo.media import Size
from vlmdemo.media.plain import is_plain_picture

# `is_plain_picture` opens a file in the same way.
PICTURE_HELPER = """def picture(path):
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")"""
PICTURE_IMPORT = "from PIL import Image, ImageOps"
FRAMES_IMPORT = "from pathlib import Path"

_FOLDER_HASH_CHARS = 10


@dataclass(frozen=True)
class Locations:
    """The paths at which an exported script will find its files."""

    # The paths of the attachments, as the script is to write them. One that is not listed goes by its file name.
    files: Sequence[str] = ()
    has_files: bool = True  # It is false if the attachments exist only inside a saved conversation.
    frames_parent: Path | None = None  # The folder that will hold the folder of frames, or None for the script's own.


class Frames(NamedTuple):
    """The decoded inputs that a script needs."""

    folder_name: str
    encode: Callable[[], Iterable[tuple[str, bytes]]]  # It yields each file's name and content.


class Script(NamedTuple):
    """A script's source, and its frames unless it opens the user's own files."""

    source: str
    frames: Frames | None


def find_plain_paths(visuals: Sequence[Visual], locations: Locations) -> list[str] | None:
    """Return the path by which a script opens each input, or None if it needs frames."""
    if visuals and not locations.has_files:
        return None
    written_paths = {Path(file).resolve(): file for file in locations.files}
    paths = []
    digests_by_path: dict[str, str] = {}
    for visual in visuals:
        media = visual.media
        path = written_paths.get(media.path.resolve(), media.path.name)
        is_name_taken = digests_by_path.setdefault(path, media.digest) != media.digest
        is_padded = visual.layout.canvas != media.size
        if is_name_taken or is_padded or not is_plain_picture(media):
            return None
        paths.append(path)
    return paths


def write_plain_picture(path: str, visual: Visual, size: Size) -> str:
    """Return an expression that opens a plain picture at this size."""
    opened = format_call("picture", path)
    return opened if size == visual.media.size else f"{opened}.resize({size}, Image.Resampling.BICUBIC)"


def name_frames_folder(identity: object) -> str:
    """Return a name with a hash of all that decides the frames, so that no two scripts' frames overwrite each other."""
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()
    return f"frames-{digest[:_FOLDER_HASH_CHARS]}"


def write_frames_variable(frames: Frames, locations: Locations) -> str:
    """Return the line that sets `frames` to their folder."""
    if locations.frames_parent is None:
        return f"frames = Path(__file__).parent / {format_value(frames.folder_name)}"
    path = locations.frames_parent / frames.folder_name
    return f"frames = {format_call('Path', path.as_posix())}"
