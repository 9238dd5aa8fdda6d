"""A chat or a comparison as one file: a ZIP of `conversation.json` and of the attachments, byte for byte.

The archive's comment is the conversation's title, if it has one.
"""

import shutil
import zipfile
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO

from pydantic import ValidationError

from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.stored.reader import FindCheckpoint, NewerFormat, from_json
from vlmdemo.chat.stored.schema import StoredFile
from vlmdemo.chat.stored.writer import to_json
from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import Settings

SUFFIX = ".vlmdemo"
_JSON_NAME = "conversation.json"
_MAX_COMPRESSION_RATIO = 200  # No real conversation unpacks to more than this many times its size.
_BYTES_PER_MB = 1e6


def write(conversation: Conversation, file: IO[bytes], title: str = "") -> None:
    """Write a conversation and its attachments to an open file. It holds what `copy_without_undo` keeps."""
    conversation = conversation.copy_without_undo()
    media_by_digest = {media.digest: media for media in conversation.media}
    with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        archive.comment = title.encode(errors="replace")
        archive.writestr(_JSON_NAME, to_json(conversation), zipfile.ZIP_DEFLATED)
        for digest, media in media_by_digest.items():
            if not media.path.exists():
                raise UserError(f"{media.path.name} is no longer on the server, so the conversation cannot be saved.")
            archive.write(media.path, f"media/{digest}")


def read(path: Path, folder: Path, settings: Settings, find_checkpoint: FindCheckpoint) -> Conversation:
    """Return the conversation in a saved file, and unpack its attachments into `folder`. Damage raises UserError."""
    try:
        with zipfile.ZipFile(path) as archive:
            _check_unpacked_size(archive, path, settings)
            unpack = partial(_unpack_attachment, archive, folder, settings)
            conversation = from_json(archive.read(_JSON_NAME), unpack, settings, find_checkpoint)
        conversation.mark_interrupted("This answer had not ended when the file was saved.")
        return conversation
    except FileNotFoundError:
        raise UserError(f"{path.name}: no such file. Check the path.") from None
    except NewerFormat as error:
        raise UserError(error.describe(path.name)) from None
    except UserError:
        raise
    except Exception as error:
        cause = _describe_damage(error)
        raise UserError(f"{path.name} is not a saved conversation, or is damaged ({cause}). Save it again.") from error


def read_title(path: Path) -> str:
    """Return the title in a file that `read` has accepted. It is empty if the file was saved without one."""
    with zipfile.ZipFile(path) as archive:
        return archive.comment.decode(errors="replace")


def _check_unpacked_size(archive: zipfile.ZipFile, path: Path, settings: Settings) -> None:
    unpacked_bytes = sum(member.file_size for member in archive.infolist())
    if unpacked_bytes > _MAX_COMPRESSION_RATIO * path.stat().st_size:
        raise ValueError("it unpacks to an unlikely size")
    json_mb = archive.getinfo(_JSON_NAME).file_size / _BYTES_PER_MB
    if json_mb > settings.max_saved_mb:
        raise UserError(
            f"{path.name} holds {json_mb:,.0f} MB of text and figures; the limit is {settings.max_saved_mb:g} MB. "
            "If you trust it, raise VLMDEMO_MAX_SAVED_MB."
        )


def _unpack_attachment(archive: zipfile.ZipFile, folder: Path, settings: Settings, file: StoredFile) -> Path:
    """Copy an attachment out of the archive under its original name, and return its path."""
    # Only the name's last part is used, so that it cannot lead out of the folder. PureWindowsPath splits at / and \.
    name = PureWindowsPath(file.name).name
    is_only_dots = not name.strip(".")  # Such as "..", or an empty name.
    safe_name = "file" if is_only_dots else name
    path = folder / file.sha256[:16] / safe_name
    member = archive.getinfo(f"media/{file.sha256}")
    if member.file_size > settings.max_file_mb * _BYTES_PER_MB:
        raise UserError(f"{name}, in this conversation, is over the limit on files. Raise VLMDEMO_MAX_FILE_MB.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with archive.open(member) as source, path.open("wb") as copy:
        shutil.copyfileobj(source, copy)
    return path


def _describe_damage(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return first_line(error)
    first_error = error.errors()[0]
    location = ".".join(str(key) for key in first_error["loc"])
    return f"{location}: {first_error['msg']}"
