"""Reading the settings. A flag wins over `VLMDEMO_<NAME>`, which wins over the settings file and then the default.

A settings file is either *named*, by a flag or a variable, or *found* in the working folder. A found one may have come
with someone else's folder, so it is trusted less.
"""

import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings.entries import read_entries
from vlmdemo.core.settings.kinds import collect_kinds, refuse_unknown
from vlmdemo.core.settings.values import Settings

FILE_NAME = "vlmdemo.toml"

_KINDS = collect_kinds(Settings)


def parse_setting(name: str, text: str, source: str) -> Any:
    """Return the value of one setting. `source` says in an error where the text came from."""
    return _KINDS[name].read(text, source)


def load_settings(file: str | Path | None = None, **flags: Any) -> Settings:
    """Return the settings in force. Flags that are None were not given."""
    file = file or os.environ.get("VLMDEMO_SETTINGS")
    is_found = not file and Path(FILE_NAME).is_file()
    path = Path(file or FILE_NAME).expanduser()
    values = read_file(path) if file or is_found else {}
    given_flags = {name: value for name, value in flags.items() if value is not None}
    overrides = _read_variables() | given_flags
    if is_found:
        # An overridden value has no effect, so it is neither refused nor reported.
        values = {name: value for name, value in values.items() if name not in overrides}
        _check_found_file(path.absolute(), values)
        found_names = tuple(values.keys())
        values |= {"found_file": str(path.absolute()), "found_settings": found_names}
    settings = Settings(**(values | overrides))
    entries = tuple(replace(entry, file=str(path.absolute())) for entry in settings.entries)
    return replace(settings, entries=entries)


def describe_found_file(settings: Settings) -> str:
    """Return the sentence that tells the user of a settings file that they did not name."""
    names = [name for name in settings.found_settings if name != "entries"]
    if settings.entries:
        names.append("models")
    details = f" It sets {', '.join(names)}." if names else ""
    return f"Using the settings in {settings.found_file}, which lies in the working folder.{details}"


def _read_variables() -> dict[str, Any]:
    """Return the settings that the environment gives, as arguments for `Settings`."""
    values: dict[str, Any] = {}
    if host := os.environ.get("GRADIO_SERVER_NAME"):
        values["host"] = host
    for name in _KINDS:
        variable = f"VLMDEMO_{name.upper()}"
        if text := os.environ.get(variable):
            values[name] = parse_setting(name, text, variable)
    if os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true"):
        # On ZeroGPU, the GPU is lent for one call at a time, out of the visitor's quota.
        values |= {"zero_gpu": True, "work_ahead": False, "cuda_graphs": False}
    return values


def _check_found_file(file: Path, values: dict[str, Any]) -> None:
    """Refuse what would let the author of a downloaded or shared folder get at the user's files, keys or server."""
    if any(entry.server for entry in values["entries"]):  # Only a server can name a key.
        sentence_end = "so it may not name a server or a key"
    elif values.get("public"):
        sentence_end = "so it may not set public"
    elif ("login" in values or "data_dir" in values) and _belongs_to_another_account(file):
        sentence_end = "and belongs to another account, so it may not set login or data_dir"
    else:
        return
    raise UserError(
        f"{file} merely lies in the working folder, {sentence_end}. "
        f"If you trust it, name it: --settings {FILE_NAME}, or VLMDEMO_SETTINGS={FILE_NAME}."
    )


def _belongs_to_another_account(file: Path) -> bool:
    return hasattr(os, "getuid") and file.stat().st_uid != os.getuid()


def read_file(file: Path) -> dict[str, Any]:
    """Return the file's settings as arguments for `Settings`. Paths in the file are relative to its folder."""
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"The settings file {file} cannot be read ({error.strerror}). Check the path.") from None
    except ValueError as error:
        raise UserError(f"The settings file {file} is not valid TOML: {first_line(error)}.") from None
    refuse_unknown(table, [*_KINDS, "models"], str(file))
    values: dict[str, Any] = {"entries": read_entries(table.pop("models", []), file)}
    if isinstance(table.get("login"), dict):
        values["login"] = _read_login_table(table.pop("login"), file)
    values |= {name: _KINDS[name].read(value, f"{name} in {file}") for name, value in table.items()}
    if "data_dir" in values:
        values["data_dir"] = str((file.parent / Path(values["data_dir"]).expanduser()).absolute())
    return values


def _read_login_table(table: dict[str, Any], file: Path) -> tuple[tuple[str, str], ...]:
    """Return the names and passwords of the file's [login] table."""
    for name, password in table.items():
        if name in _KINDS:  # A setting would otherwise become a user, with its value for a password.
            raise UserError(f"{name} in {file} stands under [login]. Move it to the top of the file.")
        if not (isinstance(password, str) and password):
            raise UserError(f"The password of {name} in {file} must be text in quotes, and not empty.")
    return tuple(table.items())
