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
    video_reader: str = "pyav"
    max_pages: int = 50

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


_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "device": (_matching(r"auto|cpu|mps|cuda(:\d+)?"), "auto, cpu, mps, cuda or cuda:N"),
    "dtype": (_matching("auto|float32|bfloat16|float16"), "auto, float32, bfloat16 or float16"),
    "memory_gb": (_positive(float), "a number above 0"),
    "video_reader": (_matching("pyav|decord"), "pyav or decord"),
    "max_pages": (_positive(int), "a whole number above 0"),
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
    return Settings(**values | {name: value for name, value in flags.items() if value is not None})
