"""A chat or a comparison as one file: a ZIP of `conversation.json` and the media, byte for byte."""

import shutil
import zipfile
from pathlib import Path, PureWindowsPath
from typing import IO

from pydantic import ValidationError

from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.stored.reader import File, FindCheckpoint, NewerFormat, from_json
from vlmdemo.chat.stored.writer import to_json
from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import Settings

SUFFIX = ".vlmdemo"
_INDEX = "conversation.json"
_MOST_GROWTH = 200  # from the file's size to its content's; more is no conversation


def write(conversation: Conversation, file: IO[bytes]) -> None:
    conversation = conversation.copy_without_undo()
    with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        archive.writestr(_INDEX, to_json(conversation), zipfile.ZIP_DEFLATED)
        for digest, item in {item.digest: item for item in conversation.media}.items():
            if not item.path.exists():
                raise UserError(f"{item.path.name} is no longer on the server, so the conversation cannot be saved.")
            archive.write(item.path, f"media/{digest}")


def read(path: Path, folder: Path, settings: Settings, find: FindCheckpoint) -> Conversation:
    """The media are unpacked into `folder`."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > _MOST_GROWTH * path.stat().st_size:
                raise ValueError("it unpacks to an unlikely size")
            if (size := archive.getinfo(_INDEX).file_size / 1e6) > settings.max_saved_mb:
                raise UserError(
                    f"{path.name} holds {size:,.0f} MB of text and figures; the limit is {settings.max_saved_mb:g} MB. "
                    "If you trust it, raise VLMDEMO_MAX_SAVED_MB."
                )
            conversation = from_json(
                archive.read(_INDEX), lambda file: _unpack(archive, file, folder, settings), settings, find
            )
        conversation.mark_interrupted("This answer had not ended when the file was saved.")
        return conversation
    except FileNotFoundError:
        raise UserError(f"{path.name}: no such file. Check the path.") from None
    except NewerFormat as error:
        raise UserError(f"{path.name} {error}") from None
    except UserError:
        raise
    except Exception as error:
        cause = first_line(error)
        if isinstance(error, ValidationError):
            cause = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
        raise UserError(f"{path.name} is not a saved conversation, or is damaged ({cause}). Save it again.") from error


def _unpack(archive: zipfile.ZipFile, file: File, folder: Path, settings: Settings) -> Path:
    name = PureWindowsPath(file.name).name  # which knows both kinds of slash
    path = folder / file.sha256[:16] / (name if name.strip(".") else "file")
    if archive.getinfo(f"media/{file.sha256}").file_size > settings.max_file_mb * 1e6:
        raise UserError(f"{name}, in this conversation, is over the limit on files. Raise VLMDEMO_MAX_FILE_MB.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with archive.open(f"media/{file.sha256}") as source, path.open("wb") as copy:
        shutil.copyfileobj(source, copy)
    return path
