"""Keeps keys, server addresses and local paths out of a file that is meant to be sent to others.

This is for the texts that vlmdemo writes: names of models and files, errors, notes and commands. What the user asked
and what a model answered are shown as they are.
"""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from html import escape, unescape
from pathlib import Path, PurePosixPath, PureWindowsPath
from urllib.parse import urlsplit

from vlmdemo.engine.checkpoints.registry import find_entry

# A model that was added by its server's address is called "ID at HOST", with a number after it if that was taken.
_HOST_IN_NAME = re.compile(r" at \S+(?=(?: \S*\d\S*)?$)")
_ADDRESS = re.compile(r"\bhttps?://(?!huggingface\.co/)[^\s'\"<>]*[^\s'\"<>.,;:)]")
# The folders of an absolute path in a sentence. A folder's name may have a few words, if it has no dot.
_FOLDER_NAME = r"(?:[^\s/\\'\"]+|[\w-]+(?: [\w()-]+){1,3})"
_FOLDERS = re.compile(rf"(?<![^\s'\"(=@])(?:~|[A-Za-z]:|\\)?[/\\](?:{_FOLDER_NAME}[/\\]+)+(?=[^\s/\\])")
_TAG = re.compile(r"(<[^>]*>)")
_PATH_FLAGS = ("--settings", "--files")
_MODEL_FLAGS = ("--model", "--column", "--reference", "--judge")
_MIN_KEY_LENGTH = 8  # A shorter value, such as "none", is a placeholder and may be an ordinary word.


class Redactor:
    """Rewrites texts about some models. A path in one of the `folders` keeps the part that lies inside it."""

    def __init__(self, models: Iterable[str], folders: Iterable[Path] = ()) -> None:
        names = list(dict.fromkeys(models))
        self._folders = [folder for folder in folders if folder.is_absolute() and folder.name]
        self._public_names = _shorten_model_folders(names) | _name_hosts(names)
        self._secrets = _list_server_secrets(names)

    def redact_names(self, text: str) -> str:
        """Return a text in which no model is named by its folder or by its server's address."""
        for private in sorted(self._public_names, key=len, reverse=True):
            text = text.replace(private, self._public_names[private])
        return text

    def redact_path(self, path: str) -> str:
        """Return a relative path as it is, and of any other only the end."""
        if not _is_absolute(path):
            return path
        for folder in self._folders:
            if Path(path).is_relative_to(folder) and Path(path) != folder:
                return Path(path).relative_to(folder).as_posix()
        return PureWindowsPath(path).name  # This kind of path splits at both kinds of slash.

    def redact_message(self, text: str) -> str:
        """Return an error or a note without any key, address or folder."""
        text = _ADDRESS.sub("(address hidden)", self.redact_names(text))
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", self._secrets[secret], text)
        for folder in self._folders:
            text = text.replace(f"{folder}{os.sep}", "")
        text = re.sub(rf"{re.escape(str(Path.home()))}(?![\w-])", "~", text) if Path.home().name else text
        return _FOLDERS.sub("", text)

    def redact_html(self, html: str) -> str:
        """Return HTML of our own making, with each text between its tags redacted as a message."""
        parts = []
        for part in _TAG.split(html):
            if part.startswith("<"):
                parts.append(self.redact_names(part))
                continue
            text = unescape(part)
            redacted = self.redact_message(text)
            parts.append(part if redacted == text else escape(redacted))
        return "".join(parts)

    def redact_command(self, command: str) -> str:
        """Return a `vlmdemo` command that names files and models as a reader may see them. Prompts stay whole."""
        words = shlex.split(command)
        first_positional = words.index("--") + 1 if "--" in words else 2
        prompt_index = first_positional if words[1:2] == ["ask"] else None
        redacted = [word if index == prompt_index else self._redact_word(word) for index, word in enumerate(words)]
        return command if redacted == words else shlex.join(redacted)

    def _redact_word(self, word: str) -> str:
        flag, _, value = word.partition("=")
        if flag in _PATH_FLAGS:
            return f"{flag}={self.redact_path(value)}"
        if flag in _MODEL_FLAGS:
            return f"{flag}={self.redact_names(value)}"
        return self.redact_path(word)


def _is_absolute(path: str) -> bool:
    return path.startswith("~/") or PurePosixPath(path).is_absolute() or PureWindowsPath(path).is_absolute()


def _shorten_model_folders(models: Sequence[str]) -> dict[str, str]:
    """Return a name for each model that is a folder: the folder's own, with a number if two have the same."""
    names = {model: PureWindowsPath(model).name for model in models if _is_absolute(model)}
    shortened = {}
    for model, name in names.items():
        namesakes = [other for other in names if names[other] == name]
        shortened[model] = name if len(namesakes) == 1 else f"{name} ({namesakes.index(model) + 1})"
    return shortened


def _name_hosts(models: Sequence[str]) -> dict[str, str]:
    """Return the words that replace each " at HOST" in the models' names."""
    matches = (_HOST_IN_NAME.search(model) for model in models if not _is_absolute(model))
    endings = list(dict.fromkeys(match[0] for match in matches if match))
    if len(endings) == 1:
        return {endings[0]: " on a server"}
    return {ending: f" on server {number}" for number, ending in enumerate(endings, start=1)}


def _list_server_secrets(models: Sequence[str]) -> dict[str, str]:
    """Return the words that replace the host and the key of each model's server."""
    secrets = {}
    for model in models:
        entry = find_entry(model)
        if entry is None or entry.server is None:
            continue
        address = urlsplit(entry.server.url)
        secrets[address.netloc] = "(address hidden)"
        if address.hostname and "." in address.hostname:  # A name of one word, such as "vllm", may mean other things.
            secrets[address.hostname] = "(address hidden)"
        key = os.environ.get(entry.server.key_env, "").strip() if entry.server.key_env else ""
        if len(key) >= _MIN_KEY_LENGTH:
            secrets[key] = "(key hidden)"
    return secrets
