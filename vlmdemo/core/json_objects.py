"""Finding the JSON object in a model's answer, even a broken or unfinished one, and walking through its values.

A *leaf* is a value that holds no others: a string, a number, a boolean, null, or an empty list or object.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import json_repair

# An object, a list of objects, or any list at the very start of the text.
_OBJECT_START = re.compile(r"(?:\[\s*)?\{|^\s*\[")
# One token of loose JSON. A quote closes a string only where JSON could go on after it, since models forget to escape
# a quote inside a value, such as that in: 12" pipe
_JSON_TOKEN = re.compile(
    r"""
    (?P<quote>["']) (?: \\.? | (?!(?P=quote)[ \t]*(?:[,:}\]\r\n]|//|\Z)) . )*+ (?P<closed>(?P=quote))?  # a string
    | (?P<empty> \[\s*\] | \{\s*\} )  # an empty list or object
    | [\[\]{},:]  # punctuation
    | [^\s\[\]{},:]+  # a number, or a word such as true
    """,
    re.VERBOSE | re.DOTALL,
)
_CLOSING_BRACKETS = {"{": "}", "[": "]"}

ValuePath = tuple[str | int, ...]  # the keys and list positions that lead to a value


class WrittenObject(NamedTuple):
    """The object or list that a text holds."""

    data: dict[str, Any] | list[Any] | None  # None if the text holds neither.
    is_closed: bool  # Whether the first object closes. An unfinished one after it is ignored.
    # Where each leaf starts and ends in the text. If the model wrote the object again to correct it, `data` has only
    # the later version, but the spans cover both.
    spans: list[tuple[int, int]]


class _Scan(NamedTuple):
    end: int  # Where the object ends in the text, or if it never closes, where its last whole value does.
    missing_brackets: str  # Those that would close it there.
    spans: list[tuple[int, int]]


def read_object_data(text: str) -> dict[str, Any] | list[Any] | None:
    """Return only the data of `read_object`."""
    return read_object(text).data


def read_object(text: str) -> WrittenObject:
    """Return the object in a text, also amid prose or in single quotes.

    One that never closes is read up to its last whole value.
    """
    opening = _OBJECT_START.search(text)
    if opening is None:
        return WrittenObject(None, False, [])
    start = opening.end() - len(opening[0].lstrip())  # The match may begin with whitespace.
    scan = _scan(text, start)
    # A model may correct itself with a further object, so all the complete objects that follow are taken too.
    # json_repair returns a list of them, in which an object replaces the one before it if both have the same shape.
    while not scan.missing_brackets and (next_start := text.find("{", scan.end)) >= 0:
        next_scan = _scan(text, next_start)
        if next_scan.missing_brackets:
            break
        scan.spans.extend(next_scan.spans)
        scan = scan._replace(end=next_scan.end)
    try:
        data = json_repair.loads(text[start : scan.end] + scan.missing_brackets)
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict | list):
        return WrittenObject(None, False, [])
    return WrittenObject(data, is_closed=not scan.missing_brackets, spans=scan.spans)


def _scan(text: str, start: int) -> _Scan:
    """Go through the object or list that opens at `start`, until it closes or the text ends."""
    closing_brackets: list[str] = []  # One for each bracket that is open, the outermost first.
    spans = []
    previous_token = ""
    # The last place at which the text could be cut with no value left half written, and the open brackets there.
    safe_end = start + 1
    safe_depth = 1
    for match in _JSON_TOKEN.finditer(text, start):
        token = match[0]
        is_in_object = bool(closing_brackets) and closing_brackets[-1] == "}"
        is_key = is_in_object and previous_token != ":"
        if token in _CLOSING_BRACKETS:
            closing_brackets.append(_CLOSING_BRACKETS[token])
        elif token in ("}", "]"):
            closing_brackets.pop()
            safe_end, safe_depth = match.end(), len(closing_brackets)
        elif token == ",":
            safe_end, safe_depth = match.start(), len(closing_brackets)
        elif token != ":" and not is_key:
            spans.append(match.span())
            # The text cannot be cut after a number, which is known to be whole only once something follows it.
            if match["closed"] or match["empty"] or token in ("true", "false", "null"):
                safe_end, safe_depth = match.end(), len(closing_brackets)
        if not closing_brackets:
            break
        previous_token = token
    return _Scan(safe_end, "".join(reversed(closing_brackets[:safe_depth])), spans)


def walk_leaves(value: Any, path: ValuePath = ()) -> Iterator[tuple[ValuePath, Any]]:
    """Yield each leaf with its path, in the order in which they were written."""
    if isinstance(value, dict | list) and value:
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for step, child in children:
            yield from walk_leaves(child, (*path, step))
    else:
        yield path, value


def format_path(path: ValuePath, name: str = "") -> str:
    """Return a name such as items[2].price. `name` is that of the value from which the path starts."""
    for step in path:
        if isinstance(step, int):
            name += f"[{step}]"
        else:
            name += f".{step}" if name else step
    return name


def walk_named_leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its name, as `format_path` writes it."""
    for path, leaf in walk_leaves(value):
        yield format_path(path, name), leaf


def format_value(value: Any) -> str:
    """Return a value for a table's cell: a string as it is, nothing for an empty value, and anything else as JSON."""
    if isinstance(value, str):
        return value
    if value in (None, [], {}):
        return ""
    return json.dumps(value, ensure_ascii=False)
