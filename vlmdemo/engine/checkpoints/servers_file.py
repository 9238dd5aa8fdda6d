"""The file in the data folder that remembers the models of servers that were added by their address."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import ModelEntry, Server
from vlmdemo.core.settings.kinds import URL

VERSION = 1
_LOCK_WAIT_S = 30


def read_remembered(file: Path) -> dict[str, ModelEntry]:
    """Return the remembered models by name. This needs no lock, since the file is only ever replaced whole."""
    try:
        stored = json.loads(file.read_text(encoding="utf-8"))
        if stored["version"] > VERSION:
            raise UserError(f"{file} was written by a newer vlmdemo. Upgrade to use the servers in it.")
        entries = [
            _make_entry(str(model["name"]), URL.parse(str(model["url"])), str(model["served_as"]))
            for model in stored["models"]
        ]
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UserError(f"{file} cannot be read ({error.strerror}).") from None
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{file} is damaged. Delete it, and add its servers again.") from None
    return {entry.name: entry for entry in entries}


def remember(file: Path, url: str, ids: Iterable[str]) -> list[ModelEntry]:
    """Add these models of the server at `url` to the file, and return their entries."""
    with _editing(file) as entries:
        added = name_models(url, ids, entries)
        entries.update({entry.name: entry for entry in added})
    return added


def forget_server(file: Path, server: str) -> list[str]:
    """Remove a server, given by its address, its host or one of its models' names. Return the models' names."""
    with _editing(file) as entries:
        urls = {name: entry.server.url for name, entry in entries.items() if entry.server}
        wanted = URL.read(server, "The address") if "://" in server else urls.get(server, server)
        names = [name for name, url in urls.items() if wanted in (url, urlsplit(url).netloc)]
        if not names:
            known = f"These models are: {', '.join(urls)}." if urls else "None has been added by its address."
            raise UserError(f"No such server is remembered in {file}. {known}")
        for name in names:
            del entries[name]
    return names


def name_models(url: str, ids: Iterable[str], taken: Mapping[str, ModelEntry]) -> list[ModelEntry]:
    """Return an entry for each id, under a name that stands for no other server or model."""
    named: dict[str, ModelEntry] = {}
    for id in ids:
        # A column is written ID,4bit,budget=N.
        plain_name = f"{id} at {urlsplit(url).netloc}".replace(",", " ").replace("=", " ").strip()
        entry, number = _make_entry(plain_name, url, id), 1
        while (named.get(entry.name) or taken.get(entry.name, entry)) != entry:
            number += 1
            entry = _make_entry(f"{plain_name} ({number})", url, id)
        named[entry.name] = entry
    return list(named.values())


def _make_entry(name: str, url: str, id: str) -> ModelEntry:
    return ModelEntry(name, id, server=Server(url, id))


@contextmanager
def _editing(file: Path) -> Iterator[dict[str, ModelEntry]]:
    """Yield the file's entries and then store them, while other processes wait to do the same."""
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock"), timeout=_LOCK_WAIT_S):
            entries = read_remembered(file)
            yield entries
            _write(file, entries.values())
    except OSError as error:
        raise UserError(f"{file} cannot be written ({error.strerror or first_line(error)}).") from None


def _write(file: Path, entries: Iterable[ModelEntry]) -> None:
    models = [{"name": entry.name, "url": entry.server.url, "served_as": entry.id} for entry in entries if entry.server]
    # Only its owner can read a temporary file, which suits addresses whose path may be a secret.
    descriptor, temporary = tempfile.mkstemp(dir=file.parent, prefix=f"{file.name}.")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as out:
            json.dump({"version": VERSION, "models": models}, out, indent=2)
            out.flush()
            os.fsync(descriptor)
        Path(temporary).replace(file)
    finally:
        Path(temporary).unlink(missing_ok=True)
