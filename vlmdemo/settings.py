"""Every option and limit of the process. A flag wins over `VLMDEMO_<NAME>`, which wins over the default."""

import ipaddress
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vlmdemo.errors import UserError


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int | None = None  # None: the first free one from 7860
    models: tuple[str, ...] = ()
    four_bit: bool = False
    device: str = "auto"
    dtype: str = "auto"
    memory_gb: float | None = None  # a cap on what loaded models may take together
    four_bit_method: str = "auto"  # int4 on a CPU, nf4 elsewhere
    cache_gb: float | None = None  # for all models together; None: a tenth of the device's memory
    work_ahead: bool = True
    cuda_graphs: bool = True
    video_reader: str = "pyav"
    max_pages: int = 50
    data_dir: str = ""  # for votes; empty: the user's data folder
    keep_prompts: bool = False  # whether a vote also stores its conversation, media included

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"


def _matching(pattern: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text.lower()):
            raise ValueError
        return text.lower()

    return check


def _positive(kind: type) -> Callable[[str], Any]:
    def check(text: str) -> Any:
        if not 0 < kind(text) < float("inf"):
            raise ValueError
        return kind(text)

    return check


def _gigabytes(text: str) -> float:
    return 0.0 if float(text) == 0 else _positive(float)(text)


def _switch(text: str) -> bool:
    return _matching("1|0|true|false|on|off")(text) in ("1", "true", "on")


_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "device": (_matching(r"auto|cpu|mps|cuda(:\d+)?"), "auto, cpu, mps, cuda or cuda:N"),
    "dtype": (_matching("auto|float32|bfloat16|float16"), "auto, float32, bfloat16 or float16"),
    "memory_gb": (_positive(float), "a number above 0"),
    "four_bit_method": (_matching("auto|int4|nf4"), "auto, int4 or nf4"),
    "cache_gb": (_gigabytes, "a number, or 0 to keep nothing"),
    "work_ahead": (_switch, "on or off"),
    "cuda_graphs": (_switch, "on or off"),
    "video_reader": (_matching("pyav|decord"), "pyav or decord"),
    "max_pages": (_positive(int), "a whole number above 0"),
    "data_dir": (str, "a folder"),
    "keep_prompts": (_switch, "on or off"),
}


def parse_setting(name: str, text: str, source: str) -> Any:
    parse, expected = _PARSERS[name]
    try:
        return parse(text.strip())
    except ValueError:
        raise UserError(f"{source} is {text!r}; it must be {expected}.") from None


def load_settings(**flags: Any) -> Settings:
    """Settings from the environment, overridden by the flags that are not None."""
    values: dict[str, Any] = {}
    if host := os.environ.get("GRADIO_SERVER_NAME"):
        values["host"] = host
    for name in _PARSERS:
        variable = f"VLMDEMO_{name.upper()}"
        if text := os.environ.get(variable):
            values[name] = parse_setting(name, text, variable)
    if os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true"):
        # There the GPU is lent for one call at a time, out of the visitor's quota.
        values |= {"work_ahead": False, "cuda_graphs": False}
    return Settings(**values | {name: value for name, value in flags.items() if value is not None})
