"""The kinds of value that a setting can take. Each is read from text, whether it came from a file or a variable."""

import math
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from vlmdemo.core.errors import UserError


class Kind(NamedTuple):
    parse: Callable[[str], Any]  # raises ValueError
    expected: str
    secret: bool = False  # a wrong value is not repeated in the error

    def read(self, value: object, source: str) -> Any:
        try:
            if not isinstance(value, str | int | float):
                raise ValueError
            return self.parse(str(value).strip())
        except ValueError:
            found = "cannot be used" if self.secret else f"is {value!r}"
            raise UserError(f"{source} {found}; it must be {self.expected}.") from None


def matching(pattern: str, expected: str, lower: bool = True, secret: bool = False) -> Kind:
    def parse(text: str) -> str:
        text = text.lower() if lower else text
        if not re.fullmatch(pattern, text):
            raise ValueError
        return text

    return Kind(parse, expected, secret)


def one_of(*words: str) -> Kind:
    return matching("|".join(words), f"{', '.join(words[:-1])} or {words[-1]}")


def number(kind: type, expected: str, allowed: Callable[[float], bool] = lambda value: value > 0) -> Kind:
    def parse(text: str) -> Any:
        if not (allowed(value := kind(text)) and -math.inf < value < 1e12):
            raise ValueError
        return value

    return Kind(parse, expected)


def _switch(text: str) -> bool:
    return one_of("1", "0", "true", "false", "on", "off").parse(text) in ("1", "true", "on")


def _logins(text: str) -> tuple[tuple[str, str], ...]:
    pairs = [each.strip().partition(":") for each in text.split(",")]
    if not all(name and password for name, _, password in pairs):
        raise ValueError
    return tuple((name, password) for name, _, password in pairs)


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
        raise ValueError
    if parts.port == 0:  # reading it also checks it
        raise ValueError
    return text.rstrip("/") if parts.path.strip("/") else text.rstrip("/") + "/v1"


POSITIVE, COUNT = number(float, "a number above 0"), number(int, "a whole number above 0")
NOT_NEGATIVE = number(float, "a number, 0 or more", lambda value: value >= 0)
SWITCH, TEXT = Kind(_switch, "on or off"), matching(".+", "some text", lower=False)
LOGINS = Kind(_logins, "name:password, or several with commas between", secret=True)
URL = Kind(_url, "an address such as http://gpu-box:8000/v1, with no key or password in it", secret=True)


def refuse_unknown(names: Iterable[str], known: Iterable[str], where: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            close = get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(known)}."
            raise UserError(f"{where} has the unknown setting {name}. {hint}")
