"""An object against a reply, field by field."""

import json
import re
from collections.abc import Iterator
from typing import Any, TypedDict

from vlmdemo.core.fields import leaves, object_in, shown
from vlmdemo.evals.scoring.choices import as_letter, as_yes_no
from vlmdemo.evals.scoring.final import plain
from vlmdemo.evals.scoring.text import normal
from vlmdemo.evals.scoring.values import rule_on

_EMPTY = ("", "null", "none", "n/a")
_LABELLED = re.compile(r"([^:|]++)[:|](.+)")


class FieldScore(TypedDict):
    name: str  # such as items[2].price
    expected: str
    given: str
    right: bool


def parse_object(text: str) -> Any:
    """None unless the text is a JSON object, or a list of them. Numbers keep their spelling."""
    try:
        return json.loads(text, parse_float=str, parse_int=str) if re.match(r'(\[\s*)?\{\s*"', text) else None
    except (ValueError, RecursionError):
        return None


def score_fields(text: str, wanted: Any) -> list[FieldScore]:
    """A reply with no JSON may give its fields as `name: value` lines, or as a table of two columns."""
    given = object_in(text)
    if isinstance(given, list) and isinstance(wanted, dict):
        given = given[-1] if given else None
    if given is None:
        given = dict(_labelled_lines(plain(text)))
    return list(_compare(given, wanted, ""))


def _labelled_lines(text: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each `name: value` line, and of each row of a table."""
    for line in text.split("\n"):
        # A list's bullet or number is no part of the name, unless it is all of it.
        found = _LABELLED.match(line.lstrip("-*•|0123456789. \t")) or _LABELLED.match(line.lstrip("| "))
        if found:
            yield found[1].rstrip(" "), found[2].lstrip(" ").rstrip(" |")


def _compare(given: Any, wanted: Any, name: str) -> Iterator[FieldScore]:
    if isinstance(wanted, dict):
        found = {_key(key): value for key, value in given.items()} if isinstance(given, dict) else {}
        for key, value in wanted.items():
            yield from _compare(found.get(_key(key)), value, f"{name}.{key}" if name else key)
    elif isinstance(wanted, list) and wanted:
        yield from _compare_lists(given if isinstance(given, list) else [] if given is None else [given], wanted, name)
    else:
        text, value = shown(given), shown(wanted)
        # A list of guesses would hold the right one sooner or later.
        single = not isinstance(given, dict | list)
        right = single and _same(text, value) if value else normal(text) in _EMPTY
        yield FieldScore(name=name, expected=value, given=text, right=right)


def _compare_lists(given: list[Any], wanted: list[Any], name: str) -> Iterator[FieldScore]:
    """In any order, the likest items first. An item too many is wrong in all its fields."""
    pairs = [
        (-sum(each["right"] for each in _compare(one, other, "")), at, wanted_at)
        for at, one in enumerate(given)
        for wanted_at, other in enumerate(wanted)
    ]
    partners, spare = dict[int, Any](), dict(enumerate(given))
    for _, at, wanted_at in sorted(pairs):
        if at in spare and wanted_at not in partners:
            partners[wanted_at] = spare.pop(at)
    for at, item in enumerate(wanted):
        yield from _compare(partners.get(at), item, f"{name}[{at}]")
    for at, item in enumerate(spare.values(), len(wanted)):
        for path, value in leaves(item, f"{name}[{at}]"):
            yield FieldScore(name=path, expected="", given=shown(value), right=False)


def _same(text: str, wanted: str) -> bool:
    """Return whether a field has the wanted value. A field is no sentence, so containing the value is not enough."""
    if word := as_yes_no(wanted):
        return as_yes_no(text) == word
    if letter := as_letter(wanted):
        return as_letter(normal(text)) == letter
    ruling = rule_on(text, wanted)
    if ruling.rule != "text":
        return ruling.right
    return _same_text(normal(text), normal(wanted))


def _same_text(text: str, wanted: str) -> bool:
    """Return whether two normalized texts are equal. Punctuation counts only where it could be a decimal point."""
    if re.search(r"\d[.,]\d", f"{text} {wanted}"):
        return text == wanted
    return _key(text) == _key(wanted)


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold() or name
