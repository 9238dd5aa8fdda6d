"""A flag wins over `VLMDEMO_<NAME>`, which wins over the settings file, which wins over the default."""

import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlmdemo.errors import UserError, first_line
from vlmdemo.settings.entries import read_entries
from vlmdemo.settings.kinds import COUNT, LOGINS, POSITIVE, SWITCH, TEXT, matching, number, one_of, refuse_unknown
from vlmdemo.settings.values import Settings

FILE_NAME = "vlmdemo.toml"

_KINDS = {
    "login": LOGINS,
    "four_bit": SWITCH,
    "device": matching(r"auto|cpu|mps|cuda(:\d+)?", "auto, cpu, mps, cuda or cuda:N"),
    "dtype": one_of("auto", "float32", "bfloat16", "float16"),
    "memory_gb": POSITIVE,
    "four_bit_method": one_of("auto", "int4", "nf4"),
    "cache_gb": number(float, "a number, or 0 to keep nothing", lambda value: value >= 0),
    "work_ahead": SWITCH,
    "cuda_graphs": SWITCH,
    "stop_on_repeat": SWITCH,
    "video_reader": one_of("pyav", "decord"),
    "data_dir": TEXT,
    "keep_prompts": SWITCH,
    "history": SWITCH,
    "history_gb": POSITIVE,
    "keep_hours": POSITIVE,
    "max_file_mb": POSITIVE,
    "max_uploads_gb": POSITIVE,
    "max_saved_mb": POSITIVE,
    "max_megapixels": POSITIVE,
    "max_pages": COUNT,
    "max_minutes": POSITIVE,
    "max_attachments": COUNT,
    "max_prompt_chars": COUNT,
    "max_answer_tokens": COUNT,
    "max_queue": COUNT,
    "max_running": COUNT,
    "decode_seconds": POSITIVE,
}


def parse_setting(name: str, text: str, source: str) -> Any:
    return _KINDS[name].read(text, source)


def load_settings(file: str | Path | None = None, **flags: Any) -> Settings:
    """Flags that are None were not given."""
    file = file or os.environ.get("VLMDEMO_SETTINGS") or (FILE_NAME if Path(FILE_NAME).is_file() else None)
    values = read_file(Path(file).expanduser()) if file else {}
    if host := os.environ.get("GRADIO_SERVER_NAME"):
        values["host"] = host
    for name in _KINDS:
        variable = f"VLMDEMO_{name.upper()}"
        if text := os.environ.get(variable):
            values[name] = parse_setting(name, text, variable)
    if os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true"):
        # There the GPU is lent for one call at a time, out of the visitor's quota.
        values |= {"zero_gpu": True, "work_ahead": False, "cuda_graphs": False}
    settings = Settings(**values | {name: value for name, value in flags.items() if value is not None})
    path = Path(file or "").expanduser().absolute()
    named = str(path) if settings.on_loopback else path.name  # a visitor is not told this machine's folders
    return replace(settings, entries=tuple(replace(entry, file=named) for entry in settings.entries))


def read_file(file: Path) -> dict[str, Any]:
    """As arguments for `Settings`. Paths in it are relative to its folder."""
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"The settings file {file} cannot be read ({error.strerror}). Check the path.") from None
    except ValueError as error:
        raise UserError(f"The settings file {file} is not valid TOML: {first_line(error)}.") from None
    refuse_unknown(table, [*_KINDS, "models"], str(file))
    values: dict[str, Any] = {"entries": read_entries(table.pop("models", []), file)}
    if isinstance(table.get("login"), dict):
        values["login"] = _logins(table.pop("login"), file)
    values |= {name: _KINDS[name].read(value, f"{name} in {file}") for name, value in table.items()}
    if "data_dir" in values:
        values["data_dir"] = str((file.parent / Path(values["data_dir"]).expanduser()).absolute())
    return values


def _logins(table: dict[str, Any], file: Path) -> tuple[tuple[str, str], ...]:
    for name, password in table.items():
        if name in _KINDS:  # it would become a user, with its value for a password
            raise UserError(f"{name} in {file} stands under [login]. Move it to the top of the file.")
        if not (isinstance(password, str) and password):
            raise UserError(f"The password of {name} in {file} must be text in quotes, and not empty.")
    return tuple(table.items())
