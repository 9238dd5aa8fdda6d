"""Reads and writes `servers.json`, which remembers the models of servers that were added by their address.

The file is in the data folder. It holds a `version`, and `models`: a list of `name`, `url` and `served_as`. From
version 2 on, a LoRA also has the `id` of its base model.
"""

import json
import os
import tempfile
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import ModelEntry, Server
from vlmdemo.core.settings.kinds import URL

VERSION = 2
_LOCK_TIMEOUT_S = 30


def read_entries(file: Path) -> dict[str, ModelEntry]:
    """Return the remembered models by name. This needs no lock, since the file is only ever replaced whole."""
    try:
        stored = json.loads(file.read_text(encoding="utf-8"))
        if stored["version"] > VERSION:
            raise UserError(f"{file} was written by a newer vlmdemo. Upgrade to use the servers in it.")
        entries = [_parse_entry(model) for model in stored["models"]]
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UserError(f"{file} cannot be read ({error.strerror}).") from None
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{file} is damaged. Delete it, and add its servers again.") from None
    return {entry.name: entry for entry in entries}


def remember_models(file: Path, url: str, model_ids: Mapping[str, str]) -> list[ModelEntry]:
    """Add these models of the server at `url` to the file, and return their entries."""
    with _edit_entries(file) as entries:
        new_entries = make_unique_entries(url, model_ids, existing=entries)
        entries.update({entry.name: entry for entry in new_entries})
    return new_entries


def forget_server(file: Path, server: str) -> list[str]:
    """Remove a server, given by its address, its host or one of its models' names. Return the models' names."""
    with _edit_entries(file) as entries:
        urls_by_name = {name: entry.server.url for name, entry in entries.items() if entry.server}
        is_address = "://" in server
        url_or_host = URL.read(server, "The address") if is_address else urls_by_name.get(server, server)
        names = [name for name, url in urls_by_name.items() if url_or_host in (url, urlsplit(url).netloc)]
        if not names:
            hint = "None has been added by its address."
            if urls_by_name:
                hint = f"These models are: {', '.join(urls_by_name)}."
            raise UserError(f"No such server is remembered in {file}. {hint}")
        for name in names:
            del entries[name]
    return names


def make_unique_entries(url: str, model_ids: Mapping[str, str], existing: Mapping[str, ModelEntry]) -> list[ModelEntry]:
    """Return an entry for each model, named "ID at HOST". A number is appended if another model has that name."""
    new_entries: dict[str, ModelEntry] = {}
    all_entries = ChainMap(new_entries, dict(existing))
    for served_as, model_id in model_ids.items():
        # A name must have no comma or equals sign, because the command line takes a model as NAME,4bit,budget=N.
        plain_name = f"{served_as} at {urlsplit(url).netloc}".replace(",", " ").replace("=", " ").strip()
        entry = _make_entry(plain_name, url, served_as, model_id)
        number = 1
        while entry.name in all_entries and all_entries[entry.name].server != entry.server:
            number += 1
            entry = _make_entry(f"{plain_name} ({number})", url, served_as, model_id)
        new_entries[entry.name] = entry
    return list(new_entries.values())


def _make_entry(name: str, url: str, served_as: str, model_id: str) -> ModelEntry:
    return ModelEntry(name=name, id=model_id, server=Server(url, served_as=served_as))


def _parse_entry(model: dict[str, str]) -> ModelEntry:
    served_as = str(model["served_as"])
    return _make_entry(str(model["name"]), URL.parse(str(model["url"])), served_as, str(model.get("id", served_as)))


def _dump_entry(entry: ModelEntry) -> dict[str, str]:
    assert entry.server
    model = {"name": entry.name, "url": entry.server.url, "served_as": entry.server.served_as}
    if entry.id != entry.server.served_as:
        model["id"] = entry.id
    return model


@contextmanager
def _edit_entries(file: Path) -> Iterator[dict[str, ModelEntry]]:
    """Yield the file's entries and then store them, while other processes wait to do the same."""
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S):
            entries = read_entries(file)
            yield entries
            _write_entries(file, entries.values())
    except OSError as error:
        raise UserError(f"{file} cannot be written ({error.strerror or first_line(error)}).") from None


def _write_entries(file: Path, entries: Iterable[ModelEntry]) -> None:
    """Replace the file in one step, so that a reader never sees half of it."""
    models = [_dump_entry(entry) for entry in entries]
    # Only its owner can read a file from mkstemp, which suits addresses whose path may be a secret.
    descriptor, temporary_name = tempfile.mkstemp(dir=file.parent, prefix=f"{file.name}.")
    temporary_file = Path(temporary_name)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as output:
            json.dump({"version": VERSION, "models": models}, output, indent=2)
            output.flush()
            os.fsync(descriptor)
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)
