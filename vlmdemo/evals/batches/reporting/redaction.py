"""Keeps keys, server addresses and local paths out of a file that is meant to be sent to others.

This is for the texts that vlmdemo writes: names of models and files, errors, notes and commands. What the user asked
and what a model answered are shown as they are.

A model's *public name* is the same in a report and in an export. It is the last part of its id, folder or URL, without
its own server's host. "ID at HOST" becomes "ID on a server".
"""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from html import escape, unescape
from pathlib import Path, PurePosixPath, PureWindowsPath
from urllib.parse import urlsplit

from vlmdemo.engine.checkpoints import short_name
from vlmdemo.engine.checkpoints.registry import find_entry

UNNAMED_MODEL = "A model on a server"

# A model that was added by its server's address is called "ID at HOST", with a number after it if that was taken.
_HOST_IN_NAME = re.compile(r" at \S++(?=(?: [^\s\d]*+\d\S*+)?$)")
_URL = re.compile(r"(?<![a-z])[a-z]+://[^/\s]*(?P<path>[^?\s]*)\S*", re.IGNORECASE)
# A saved answer may come from a server that is not known here, so these forms go from any name. They are narrow, since
# "dots.ocr", "llava:13" and "gemma-3@q4_k_m" are names of models.
_ADDRESSES_IN_NAME = (
    re.compile(r"(?<![^\W_])\d{1,3}([.-])\d{1,3}(?:\1\d{1,3}){2}(?::\d+)?(?![^\W_])"),  # IPv4
    re.compile(r"\[[0-9A-Fa-f]*:[0-9A-Fa-f:]+\](?::\d+)?"),  # IPv6
    re.compile(r"@[A-Za-z][A-Za-z0-9.-]*(?::\d+)?(?![\w.-])"),  # a host after an at sign
    re.compile(r"(?<=[ (])[\w.-]+:(?:80|443|\d{4,5})(?![\w.-])"),  # a later word with a port
    re.compile(r"(?<=[ (])(?:[\w-]+\.)+[A-Za-z][\w-]*\.[A-Za-z]{2,}(?![\w.-])"),  # or with a host and a domain
)
_ADDRESS = re.compile(r"\bhttps?://(?!huggingface\.co/)[^\s'\"<>]*[^\s'\"<>.,;:)]")
# The folders of an absolute path in a sentence. A folder's name may have a few words, if it has no dot.
_FOLDER_NAME = r"(?:[^\s/\\'\"]+|[\w-]+(?: [\w()-]+){1,3})"
_FOLDERS = re.compile(rf"(?<![^\s'\"(=@])(?:~|[A-Za-z]:|\\)?[/\\](?:{_FOLDER_NAME}[/\\]+)+(?=[^\s/\\])")
_SERVER_WORDS = re.compile(r" on (?:a server|server (?P<number>\d+))")  # See `_name_hosts`.
_ADDRESS_PLACEHOLDER = "SERVER_ADDRESS"
_PLACEHOLDER_COMMENT = (
    f"# Add the server in the model selector, and put its host and port in place of {_ADDRESS_PLACEHOLDER}."
)
_TAG = re.compile(r"(<[^<>]*>)")
_PATH_FLAGS = ("--settings", "--files")
_MODEL_FLAGS = ("--model", "--column", "--reference", "--judge")
_MIN_KEY_LENGTH = 8  # A shorter value, such as "none", is a placeholder and may be an ordinary word.


class Redactor:
    """Rewrites texts about some models. A path in one of the `folders` keeps the part that lies inside it."""

    def __init__(self, models: Iterable[str], folders: Iterable[Path] = ()) -> None:
        names = list(dict.fromkeys(models))
        self._folders = [folder for folder in folders if folder.is_absolute() and folder.name]
        self._secrets = _list_server_secrets(names)
        host_words = _name_hosts(names)
        plain_names = {model: _make_public_name(model, host_words) for model in names}
        self._public_names = _number_namesakes(plain_names)
        self._replacements = dict(host_words)
        for model, public_name in self._public_names.items():
            if short_name(model) != plain_names[model]:  # This is how a column's title has it.
                self._replacements[short_name(model)] = public_name
            if _is_absolute(model) or _URL.search(model):
                self._replacements[model] = public_name

    def name_model(self, model: str) -> str:
        """Return the public name of one of the models."""
        return self._public_names[model]

    def redact_names(self, text: str) -> str:
        """Return a text in which no model is named by its folder or by its server's address."""
        if not self._replacements:
            return text
        longest_first = sorted(self._replacements, key=len, reverse=True)
        pattern = "|".join(_match_whole_words(private) for private in longest_first)
        return re.sub(pattern, lambda match: self._replacements[match[0]], text)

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
        """Return a `vlmdemo` command that names files and models as a reader may see them. Prompts stay whole.

        A server's address becomes a placeholder, which a comment above the command explains.
        """
        words = shlex.split(command)
        first_positional = words.index("--") + 1 if "--" in words else 2
        prompt_index = first_positional if words[1:2] == ["ask"] else None
        redacted = [word if index == prompt_index else self._redact_word(word) for index, word in enumerate(words)]
        if redacted == words:
            return command
        has_placeholder = any(_ADDRESS_PLACEHOLDER in word for word in set(redacted) - set(words))
        return f"{_PLACEHOLDER_COMMENT}\n{shlex.join(redacted)}" if has_placeholder else shlex.join(redacted)

    def _redact_word(self, word: str) -> str:
        flag, _, value = word.partition("=")
        if flag in _PATH_FLAGS:
            return f"{flag}={self.redact_path(value)}"
        if flag in _MODEL_FLAGS:
            return f"{flag}={self._redact_spec(value)}"
        return self.redact_path(word)

    def _redact_spec(self, spec: str) -> str:
        redacted = self.redact_names(spec)
        if not has_host_in_name(spec.partition(",")[0]):
            return redacted
        return _SERVER_WORDS.sub(_write_placeholder, redacted, count=1)


def has_host_in_name(model: str) -> bool:
    """Tell whether a model is called "ID at HOST", so that its public name selects no model."""
    return _find_host_ending(model) is not None


def _write_placeholder(server_words: re.Match[str]) -> str:
    number = server_words["number"]
    return f" at {_ADDRESS_PLACEHOLDER}_{number}" if number else f" at {_ADDRESS_PLACEHOLDER}"


def strip_location(name: str, model: str) -> str:
    """Return the last part of an id, a path or a URL, without the host of this model's server or any other address."""
    last_part = PureWindowsPath(_URL.sub(r"\g<path>", name)).name  # This kind of path splits at both kinds of slash.
    stripped = last_part
    for address in _ADDRESSES_IN_NAME:
        stripped = address.sub("", stripped)
    for host in _list_host_names(model):
        stripped = re.sub(_match_whole_words(host), "", stripped, flags=re.IGNORECASE)
    if stripped != last_part:
        stripped = " ".join(stripped.replace("()", "").split()).strip(" -_:@")
    return stripped or UNNAMED_MODEL


def _match_whole_words(text: str) -> str:
    """Return a pattern that finds a text, unless it is a part of a longer word or number."""
    start = r"(?<![^\W_])" if text[:1].isalnum() else ""
    return rf"{start}{re.escape(text)}(?![^\W_])"


def _is_absolute(path: str) -> bool:
    return path.startswith("~/") or PurePosixPath(path).is_absolute() or PureWindowsPath(path).is_absolute()


def _make_public_name(model: str, host_words: Mapping[str, str]) -> str:
    ending = _find_host_ending(model)
    if ending is None:
        return strip_location(model, model)
    name = strip_location(model[: ending.start()], model)
    return name + ("" if name == UNNAMED_MODEL else host_words[ending[0]]) + model[ending.end() :]


def _number_namesakes(names: Mapping[str, str]) -> dict[str, str]:
    """Return each model's name, with a number if only what is hidden tells it from another."""
    shortened = [model for model, name in names.items() if _is_absolute(model) or name != short_name(model)]
    numbered = dict(names)
    for model in shortened:
        namesakes = [other for other in names if names[other] == names[model]]
        if len(namesakes) > 1:
            numbered[model] = f"{names[model]} ({namesakes.index(model) + 1})"
    return numbered


def _find_host_ending(model: str) -> re.Match[str] | None:
    """Return the " at HOST" in a model's name. A listed model without a server has none, whatever it is called."""
    entry = find_entry(model)
    return None if entry and entry.server is None else _HOST_IN_NAME.search(model)


def _list_host_names(model: str) -> list[str]:
    """Return the ways to write the host of a model's server, the longest first."""
    entry = find_entry(model)
    if entry is None or entry.server is None:
        return []
    address = urlsplit(entry.server.url)
    host = address.hostname or ""
    machine = host.partition(".")[0]
    names = [f"{host}:{address.port}", host] if machine.isdigit() else [f"{host}:{address.port}", host, machine]
    return [name for name in names if name]


def _name_hosts(models: Sequence[str]) -> dict[str, str]:
    """Return the words that replace each " at HOST" in the models' names."""
    matches = (_find_host_ending(model) for model in models)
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
