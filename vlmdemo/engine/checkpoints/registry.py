"""The owner's own entries, by name: those of the settings file, and the models of servers added by their address.

They belong to the process, as the settings file does.
"""

import logging
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import ModelEntry
from vlmdemo.engine.checkpoints.servers_file import name_models, read_remembered, remember

log = logging.getLogger(__name__)

_entries: dict[str, ModelEntry] = {}
_servers_file: Path | None = None
_unstored: dict[str, ModelEntry] = {}  # added models that could not be written to the file


def use_entries(entries: Iterable[ModelEntry], servers_file: Path | None = None) -> None:
    """Put these entries in force, along with the models that the file remembers."""
    global _entries, _servers_file, _unstored
    _entries = {entry.name: entry for entry in entries}
    _servers_file = servers_file
    _unstored = {}


def add_models(url: str, ids: Sequence[str]) -> list[str]:
    """List these models of the server at `url`, in later runs too if the file can be written. Return their names."""
    if _servers_file:
        try:
            return [entry.name for entry in remember(_servers_file, url, ids)]
        except UserError as error:
            log.warning("This server is listed only until vlmdemo ends, since %s", error)
    added = {entry.name: entry for entry in name_models(url, ids, _added_entries())}
    _unstored.update(added)
    return list(added)


def listed_names() -> list[str]:
    return [*_entries, *list_added_names()]


def list_added_names() -> list[str]:
    """Return the names of the models whose servers were added by their address."""
    return list(_added_entries())


def find_entry(name: str) -> ModelEntry | None:
    # Only an added model is called "ID at HOST", so other names cost no look at the disk.
    if name in _entries or " at " not in name:
        return _entries.get(name)
    return _added_entries().get(name)


def has_fixed_precision(name: str) -> bool:
    entry = find_entry(name)
    return bool(entry and (entry.precision or entry.server))


def uses_api_key(name: str) -> bool:
    """Return whether asking this model spends the owner's API key."""
    entry = find_entry(name)
    return bool(entry and entry.server and entry.server.key_env)


def _added_entries() -> dict[str, ModelEntry]:
    """Return them as they are now, since another process may have added or forgotten a server."""
    if _servers_file is None:
        return _unstored
    try:
        status = _servers_file.stat()
    except OSError:
        return _unstored
    return _read_once(_servers_file, (status.st_ino, status.st_mtime_ns, status.st_size)) | _unstored


@lru_cache(maxsize=1)
def _read_once(file: Path, stamp: tuple[int, ...]) -> dict[str, ModelEntry]:
    try:
        return read_remembered(file)
    except UserError as error:  # every other model still works
        log.warning("%s", error)
        return {}
