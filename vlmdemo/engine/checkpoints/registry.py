"""The process-wide table of model entries, by name.

There are two sorts of entry. The owner lists some in the settings file. The others are "added": they are the models
of a server whose address was typed in, and `servers_file.py` stores them for later runs.
"""

import logging
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import ModelEntry
from vlmdemo.engine.checkpoints.servers_file import make_unique_entries, read_entries, remember_models

log = logging.getLogger(__name__)

_settings_entries: dict[str, ModelEntry] = {}
_servers_file: Path | None = None
_unsaved_entries: dict[str, ModelEntry] = {}  # Added models that could not be written to the servers file.


def use_entries(entries: Iterable[ModelEntry], servers_file: Path | None = None) -> None:
    """Replace the table's contents by these entries and the added models in `servers_file`."""
    global _settings_entries, _servers_file, _unsaved_entries
    _settings_entries = {entry.name: entry for entry in entries}
    _servers_file = servers_file
    _unsaved_entries = {}


def add_models(url: str, model_ids: Mapping[str, str]) -> list[str]:
    """Add these models of the server at `url`, for later runs too if the file can be written. Return their names.

    `model_ids` gives the id for each name on the server. The two differ for a LoRA, whose id is its base model's.
    """
    if _servers_file:
        try:
            return [entry.name for entry in remember_models(_servers_file, url, model_ids)]
        except UserError as error:
            log.warning("This server is listed only until vlmdemo ends, since %s", error)
    entries = make_unique_entries(url, model_ids, existing=_read_added_entries())
    _unsaved_entries.update({entry.name: entry for entry in entries})
    return [entry.name for entry in entries]


def list_entry_names() -> list[str]:
    return [*_settings_entries, *list_added_names()]


def list_added_names() -> list[str]:
    """Return the names of the models whose servers were added by their address."""
    return list(_read_added_entries())


def find_entry(name: str) -> ModelEntry | None:
    if name in _settings_entries:
        return _settings_entries[name]
    if " at " not in name:  # An added model is always called "ID at HOST", so other names need no look at the disk.
        return None
    return _read_added_entries().get(name)


def has_fixed_precision(name: str) -> bool:
    """Return whether the user has no choice of 4-bit, because the model's entry or its server decides."""
    entry = find_entry(name)
    return bool(entry and (entry.precision or entry.server))


def uses_api_key(name: str) -> bool:
    """Return whether asking this model spends the owner's API key."""
    entry = find_entry(name)
    return bool(entry and entry.server and entry.server.key_env)


def _read_added_entries() -> dict[str, ModelEntry]:
    """Return the added models as they are now, since another process may have added or forgotten a server."""
    if _servers_file is None:
        return _unsaved_entries
    try:
        status = _servers_file.stat()
    except OSError:
        return _unsaved_entries
    file_stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
    return _read_servers_file(_servers_file, file_stamp) | _unsaved_entries


@lru_cache(maxsize=1)
def _read_servers_file(file: Path, file_stamp: tuple[int, ...]) -> dict[str, ModelEntry]:
    """Return the file's entries. `file_stamp` is only a part of the cache's key, so a changed file is read again."""
    try:
        return read_entries(file)
    except UserError as error:
        log.warning("%s", error)  # A warning is enough, since every other model still works.
        return {}
