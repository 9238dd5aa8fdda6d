"""Reading the `[[models]]` tables of the settings file."""

from pathlib import Path
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings.kinds import collect_kinds, refuse_unknown
from vlmdemo.core.settings.values import ModelEntry, Server

# One table holds the settings of the model and those of its server.
_SERVER_KINDS = collect_kinds(Server)
_KINDS = collect_kinds(ModelEntry) | _SERVER_KINDS
_LOCAL_ONLY = ("precision", "adapter", "adapter_revision")


def read_entries(tables: object, file: Path) -> tuple[ModelEntry, ...]:
    """Return the models in the file's `models` list, in which a plain string stands for a table with that id."""
    if not isinstance(tables, list):
        raise UserError(f"models in {file} must be a list of tables, each under its own line [[models]].")
    entries: dict[str, ModelEntry] = {}
    for number, table in enumerate(tables, 1):
        where = f"Model {number} in {file}"
        entry = _read_entry(table if isinstance(table, dict) else {"id": table}, where, file.parent)
        if entry.name in entries:
            raise UserError(f"{where} is also called {entry.name}. Give it a name of its own.")
        entries[entry.name] = entry
    return tuple(entries.values())


def _read_entry(table: dict[str, Any], where: str, folder: Path) -> ModelEntry:
    """Return one table's model. `where` names the table in errors, and its paths are relative to `folder`."""
    if "key" in table or "api_key" in table:
        raise UserError(f"{where} holds a key. Put the key in an environment variable, and name that in key_env.")
    # In TOML, a general setting that is written below [[models]] lands in that table. The message hints at this.
    refuse_unknown(table, _KINDS, f"{where}, like all that follows a line [[models]],")
    values = {name: _KINDS[name].read(value, f"{where}: {name}") for name, value in table.items()}
    _check_combination(values, where)

    server_values = {name: values.pop(name) for name in _SERVER_KINDS if name in values}
    server = None
    if server_values:
        server_values.setdefault("served_as", values["id"])
        server = Server(**server_values)
    default_name = values.get("adapter", values["id"])
    values.setdefault("name", default_name)
    for name in ("id", "adapter", "like"):
        if name in values and _is_folder(folder / values[name]):
            values[name] = str((folder / values[name]).absolute())
    return ModelEntry(**values, server=server)


def _check_combination(values: dict[str, Any], where: str) -> None:
    """Raise a UserError if a table's settings are each valid, but do not go together."""
    server_names = [name for name in _SERVER_KINDS if name in values]
    local_names = [name for name in _LOCAL_ONLY if name in values]
    if "id" not in values:
        raise UserError(f"{where} has no id. Give a hub id or a folder; for a server, the name of its model.")
    if server_names and "url" not in values:
        raise UserError(f"{where} has {server_names[0]}, which needs a url.")
    if server_names and local_names:
        raise UserError(f"{where} has a url, so its {local_names[0]} is up to that server. Remove it here.")
    if ("price_in" in values) != ("price_out" in values):
        raise UserError(f"{where} has only one of price_in and price_out. Give both, or neither.")
    if "adapter_revision" in values and "adapter" not in values:
        raise UserError(f"{where} has adapter_revision, which needs an adapter.")


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:  # The name may be too long for a path, for instance.
        return False
