"""The kinds of value that a setting can take, each with its parser and the words for an error message.

Every value is parsed from text, so a TOML file and an environment variable are held to the same rules.
"""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple, get_type_hints
from urllib.parse import urlsplit

from vlmdemo.core.errors import UserError

_MAX_NUMBER = 1e12


class Kind(NamedTuple):
    """How to parse a setting's value, and what to say if it is wrong."""

    parse: Callable[[str], Any]  # It raises ValueError for a wrong value.
    expected: str  # Completes the sentence "it must be ...".
    is_secret: bool = False  # If so, a wrong value is not repeated in the error.

    def read(self, value: object, source: str) -> Any:
        """Return the parsed value, or raise a UserError that names `source`, the place where it was written."""
        try:
            if not isinstance(value, str | int | float):
                raise ValueError
            return self.parse(str(value).strip())
        except ValueError:
            problem = "cannot be used" if self.is_secret else f"is {value!r}"
            raise UserError(f"{source} {problem}; it must be {self.expected}.") from None


def collect_kinds(dataclass: type) -> dict[str, Kind]:
    """Return the kind of each field that is declared as `Annotated[type, kind]`, by the field's name."""
    hints = get_type_hints(dataclass, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}


def text_matching(pattern: str, expected: str, keep_case: bool = False, is_secret: bool = False) -> Kind:
    """Return the kind of a text that matches the pattern. Unless `keep_case` is set, it is put in lower case first."""

    def parse(text: str) -> str:
        if not keep_case:
            text = text.lower()
        if not re.fullmatch(pattern, text):
            raise ValueError
        return text

    return Kind(parse, expected, is_secret)


def one_of(*words: str) -> Kind:
    """Return the kind of a value that is one of these words, in any case."""
    return text_matching("|".join(words), f"{', '.join(words[:-1])} or {words[-1]}")


def bounded_number(number_type: type, expected: str, allow_zero: bool = False) -> Kind:
    """Return the kind of an int or float above 0 and below `_MAX_NUMBER`. `allow_zero` also lets it be 0."""

    def parse(text: str) -> Any:
        value = number_type(text)
        if not (0 < value < _MAX_NUMBER or (allow_zero and value == 0)):
            raise ValueError
        return value

    return Kind(parse, expected)


def _parse_switch(text: str) -> bool:
    if text.lower() in ("1", "true", "on"):
        return True
    if text.lower() in ("0", "false", "off"):
        return False
    raise ValueError


def _parse_logins(text: str) -> tuple[tuple[str, str], ...]:
    logins = []
    for login in text.split(","):
        name, _, password = login.strip().partition(":")
        if not (name and password):
            raise ValueError
        logins.append((name, password))
    return tuple(logins)


def _parse_server_url(text: str) -> str:
    """Return the address of an OpenAI-compatible API. One with no path gets the usual /v1."""
    parts = urlsplit(text)
    may_hold_secret = "@" in parts.netloc or parts.query
    if parts.scheme not in ("http", "https") or not parts.hostname or may_hold_secret:
        raise ValueError
    if parts.port == 0:  # Reading the port also raises ValueError if it is no valid number.
        raise ValueError
    url = text.rstrip("/")
    return url if parts.path.strip("/") else f"{url}/v1"


POSITIVE = bounded_number(float, "a number above 0")
COUNT = bounded_number(int, "a whole number above 0")
NOT_NEGATIVE = bounded_number(float, "a number, 0 or more", allow_zero=True)
SWITCH = Kind(_parse_switch, "on or off")
TEXT = text_matching(".+", "some text", keep_case=True)
LOGINS = Kind(_parse_logins, "name:password, or several with commas between", is_secret=True)
URL = Kind(
    _parse_server_url, "an address such as http://gpu-box:8000/v1, with no key or password in it", is_secret=True
)


def refuse_unknown(names: Iterable[str], known_names: Iterable[str], where: str) -> None:
    """Raise a UserError for the first name that is not known, and suggest the closest one that is."""
    known_names = list(known_names)
    for name in names:
        if name not in known_names:
            closest = get_close_matches(name, known_names, 1)
            hint = f"Did you mean {closest[0]}?" if closest else f"The settings are {', '.join(known_names)}."
            raise UserError(f"{where} has the unknown setting {name}. {hint}")
