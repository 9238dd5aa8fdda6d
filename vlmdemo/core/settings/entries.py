"""The `[[models]]` tables of the settings file."""

from pathlib import Path
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings.kinds import COUNT, NOT_NEGATIVE, POSITIVE, TEXT, URL, matching, one_of, refuse_unknown
from vlmdemo.core.settings.values import ModelEntry, Server

_HOSTED = {"precision": one_of("full", "4bit"), "adapter": TEXT, "adapter_revision": TEXT}
_SERVED = {
    "url": URL,
    "served_as": TEXT,
    "api": one_of("vllm", "openai"),
    "key_env": matching(r"[A-Z_][A-Z0-9_]*", "the name of the variable that holds the key", lower=False, secret=True),
    "timeout_s": POSITIVE,
    "concurrency": COUNT,
    "price_in": NOT_NEGATIVE,
    "price_out": NOT_NEGATIVE,
}
# A column is written ID,4bit,budget=N.
_KINDS = {"id": TEXT, "name": matching("[^,=]+", "text with no comma or =", lower=False), "revision": TEXT}
_KINDS |= _HOSTED | _SERVED


def read_entries(tables: object, file: Path) -> tuple[ModelEntry, ...]:
    if not isinstance(tables, list):
        raise UserError(f"models in {file} must be a list of tables, each under its own line [[models]].")
    entries: dict[str, ModelEntry] = {}
    for number, table in enumerate(tables, 1):
        where = f"Model {number} in {file}"
        entry = _entry(table if isinstance(table, dict) else {"id": table}, where, file.parent)
        if entries.setdefault(entry.name, entry) is not entry:
            raise UserError(f"{where} is also called {entry.name}. Give it a name of its own.")
    return tuple(entries.values())


def _entry(table: dict[str, Any], where: str, folder: Path) -> ModelEntry:
    if {"key", "api_key"} & table.keys():
        raise UserError(f"{where} holds a key. Put the key in an environment variable, and name that in key_env.")
    refuse_unknown(table, _KINDS, f"{where}, like all that follows a line [[models]],")
    values = {name: _KINDS[name].read(value, f"{where}: {name}") for name, value in table.items()}
    if "id" not in values:
        raise UserError(f"{where} has no id. Give a hub id or a folder; for a server, the name of its model.")
    served = {name: values.pop(name) for name in _SERVED if name in values}
    if served and "url" not in served:
        raise UserError(f"{where} has {next(iter(served))}, which needs a url.")
    if served and (hosted := [name for name in _HOSTED if name in values]):
        raise UserError(f"{where} has a url, so its {hosted[0]} is up to that server. Remove it here.")
    if ("price_in" in served) != ("price_out" in served):
        raise UserError(f"{where} has only one of price_in and price_out. Give both, or neither.")
    if "adapter_revision" in values and "adapter" not in values:
        raise UserError(f"{where} has adapter_revision, which needs an adapter.")
    values.setdefault("name", values.get("adapter", values["id"]))
    server = Server(**{"served_as": values["id"]} | served) if served else None
    for name in ("id", "adapter"):
        if name in values and _is_folder(folder / values[name]):
            values[name] = str((folder / values[name]).absolute())
    return ModelEntry(**values, server=server)


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:
        return False
