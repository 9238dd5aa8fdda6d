"""The owner's own entries, by name. They belong to the process, as the settings file does."""

from collections.abc import Iterable

from vlmdemo.settings import ModelEntry

_entries: dict[str, ModelEntry] = {}


def use_entries(entries: Iterable[ModelEntry]) -> None:
    global _entries
    _entries = {entry.name: entry for entry in entries}


def add_entry(entry: ModelEntry) -> None:
    _entries.setdefault(entry.name, entry)


def listed_names() -> list[str]:
    return list(_entries)


def entry_of(name: str) -> ModelEntry | None:
    return _entries.get(name)


def has_fixed_precision(name: str) -> bool:
    entry = entry_of(name)
    return bool(entry and (entry.precision or entry.server))
