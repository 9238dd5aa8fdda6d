"""Write a Python script that repeats an answer without vlmdemo, and save it with the frames that it needs."""

import zipfile
from pathlib import Path
from typing import IO

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.inputs import Frames, Locations, Script
from vlmdemo.chat.searches import make_search_refusal
from vlmdemo.core.errors import UserError

SCRIPT_KINDS = ("transformers", "openai")  # Each is the library that the script uses.


def make_script(kind: str, exchange: Exchange, locations: Locations | None = None) -> Script:
    """Return the script of this kind that repeats an exchange's answer."""
    if exchange.question.is_search:
        raise make_search_refusal("script. Its command repeats it")
    from vlmdemo.chat.export import for_openai, for_transformers  # Imported late, since they import torch.

    locations = locations or Locations()
    if kind == "transformers":
        return for_transformers.write_script(exchange, locations)
    return for_openai.write_script(exchange, locations)


def save_source(script: Script, path: Path) -> None:
    """Write a script's source to a new file."""
    _save_new_file(path, _encode_source(script))


def save_frames(frames: Frames, parent: Path) -> Path:
    """Write the frames to their own folder inside `parent`, and return that folder."""
    folder = parent / frames.folder_name
    for name, content in frames.encode():
        _save_new_file(folder / name, content)
    return folder


def write_archive(script: Script, file: IO[bytes]) -> None:
    """Write a ZIP archive of a script and its frames."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("answer.py", _encode_source(script))
        if script.frames:
            for name, content in script.frames.encode():
                archive.writestr(f"{script.frames.folder_name}/{name}", content)


def _encode_source(script: Script) -> bytes:
    return script.source.encode(errors="replace")  # A comment may hold a file's name that is not valid Unicode.


def _save_new_file(path: Path, content: bytes) -> None:
    """Write a file, unless it is there with this content already. One with other content is never overwritten."""
    try:
        if path.exists():
            if path.read_bytes() == content:
                return
            raise UserError(f"{path} exists already, with other content. Move or delete it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"{path} cannot be written ({error.strerror}). Name another place with --code-file.") from error
