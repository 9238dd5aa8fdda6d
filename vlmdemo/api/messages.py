"""The messages of OpenAI's chat completions protocol, and how they become turns with their parts in order."""

import base64
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from pydantic import BaseModel

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.job import check_message
from vlmdemo.families.request import Turn, TurnPart
from vlmdemo.media import Media, check_range_applies, open_media, parse_pages

# The subtype becomes a file's suffix, so only a few letters and digits of it are taken.
_DATA_URL_PREFIX = re.compile(r"data:\w+/(?P<subtype>[a-z0-9]{1,8})?[^,]{0,100};base64,", re.IGNORECASE)
_UNSAFE_IN_FILE_NAME = re.compile(r"[^\w.-]")
_MAX_FILE_NAME_CHARS = 50  # At four bytes each, these still fit in a file system's 255.
# A client sends the whole conversation each time, so a request may hold the files of this many full messages.
_MAX_FULL_MESSAGES = 10


class _Url(BaseModel):
    url: str


class _File(BaseModel):
    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None


class _Part(BaseModel):
    type: Literal["text", "image_url", "video_url", "file"]
    text: str = ""
    image_url: _Url | str = ""
    video_url: _Url | str = ""
    file: _File = _File()

    @property
    def is_text(self) -> bool:
        return self.type == "text"

    @property
    def url(self) -> str:
        value = self.image_url or self.video_url
        return value if isinstance(value, str) else value.url


class ChatMessage(BaseModel):
    """One message. A chat that began with another model may hold that model's tool calls and their results."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[Any] | None = None

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")

    @property
    def is_for_model(self) -> bool:
        """Whether the model gets this as a user's turn, which it does with a tool's result too."""
        return self.role in ("user", "tool")

    @property
    def parts(self) -> list[_Part]:
        if isinstance(self.content, list):
            return self.content
        return [_Part(type="text", text=self.content or "")]

    @property
    def text(self) -> str:
        return _join_texts(self.parts)

    @property
    def file_count(self) -> int:
        return sum(not part.is_text for part in self.parts)


def _join_texts(parts: Sequence[_Part]) -> str:
    return "\n".join(part.text for part in parts if part.is_text and part.text)


def build_turns(
    messages: Sequence[ChatMessage], folder: Path, settings: Settings, pages: str = "", task: str | None = None
) -> list[Turn]:
    """Return a turn for each message but the system's. Their files are written to `folder`.

    `pages` is a page range for every document, and `task` is for the last turn.
    """
    _check_messages(messages, settings, task)
    opener = _FileOpener(folder, settings, pages)
    turns = []
    for message in messages:
        if message.is_for_model:
            turns.append(_build_user_turn(message, opener))
        elif not message.is_system:
            turns.append(Turn.from_assistant(message.text))
    check_range_applies([item for turn in turns for item in turn.media], opener.pages)
    turns[-1] = replace(turns[-1], task=task or None)
    return turns


def _check_messages(messages: Sequence[ChatMessage], settings: Settings, task: str | None) -> None:
    """Run every check that needs no file to be decoded."""
    dialogue = [message for message in messages if not message.is_system]
    if not dialogue or not dialogue[-1].is_for_model:
        raise UserError("The last message must be the user's.")
    question = dialogue[-1]
    if not (question.text.strip() or question.file_count or task):
        raise UserError("There is nothing to ask: the last message is empty and has no file.")
    for message in messages:
        if message.file_count and not message.is_for_model:
            raise UserError("Only the user's messages may hold pictures and files.")
        check_message(message.text, message.file_count, settings)
    file_count = sum(message.file_count for message in messages)
    max_files = _MAX_FULL_MESSAGES * settings.max_attachments
    if file_count > max_files:
        raise UserError(
            f"The messages have {file_count:,} attachments in all; the limit is {max_files:,}. "
            "Start a new conversation, or raise VLMDEMO_MAX_ATTACHMENTS."
        )


def _build_user_turn(message: ChatMessage, opener: "_FileOpener") -> Turn:
    parts: list[TurnPart] = []
    for is_text, neighbours in groupby(message.parts, key=lambda part: part.is_text):
        if is_text:
            parts.append(_join_texts(list(neighbours)))
        else:
            for part in neighbours:
                parts += opener.open(part)
    turn = Turn(role="user", parts=tuple(parts))
    return turn.wrap_text()  # This strips the whitespace around the question, as the page does.


class _FileOpener:
    """Writes the files of one request to a folder, under numbered names, and opens them."""

    def __init__(self, folder: Path, settings: Settings, pages: str) -> None:
        self.pages = parse_pages(pages)
        self._folder = folder
        self._settings = settings
        self._file_count = 0

    def open(self, part: _Part) -> list[Media]:
        """Return the picture or clip in a part, or the pages of its document."""
        name_ending, encoded = _read_file(part.file) if part.type == "file" else _read_data_url(part.url)
        self._file_count += 1
        path = self._folder / f"input-{self._file_count}{name_ending}"
        try:
            content = base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            raise UserError(f"{path.name} is not valid base64. No address is fetched, and no path read.") from None
        path.write_bytes(content)
        return open_media(path, self._settings, self.pages)


def _read_data_url(url: str) -> tuple[str, str]:
    """Return the suffix for a data URL's file, and its base64."""
    prefix = _DATA_URL_PREFIX.match(url)
    if not prefix:
        raise UserError(
            "A picture must be a data URL, data:image/png;base64,... No address is fetched, and no path read."
        )
    return f".{prefix['subtype'] or 'file'}", url[prefix.end() :]


def _read_file(file: _File) -> tuple[str, str]:
    """Return the ending for the name of a `file` part's file, and its base64."""
    if not file.file_data:
        cause = "This server stores no files, so it cannot take a file_id." if file.file_id else "A file has no data."
        raise UserError(f"{cause} Send the file in file_data, as data:application/pdf;base64,...")
    name_ending = ".file"
    encoded = file.file_data
    if _DATA_URL_PREFIX.match(encoded):
        name_ending, encoded = _read_data_url(encoded)
    # The client's name is only for errors and notes. A Windows path splits at both kinds of slash.
    name = PureWindowsPath(file.filename or "").name[-_MAX_FILE_NAME_CHARS:].strip(".")
    if name:
        name_ending = "-" + _UNSAFE_IN_FILE_NAME.sub("_", name)
    return name_ending, encoded
