"""Scores a reply against an expected JSON object, field by field."""

import json
import re
from collections.abc import Iterator
from typing import Any, TypedDict

from vlmdemo.core.json_objects import format_value, read_object_data, walk_named_leaves
from vlmdemo.evals.scoring.choices import parse_letter, parse_yes_no
from vlmdemo.evals.scoring.final_answer import strip_markup
from vlmdemo.evals.scoring.text import normalize
from vlmdemo.evals.scoring.values import check_value

_EMPTY_VALUES = ("", "null", "none", "n/a")
_LIST_MARKER_CHARACTERS = "-*•|0123456789. \t"

# The start of a JSON object, or of a list of them: {"total" or [{"total"
_OBJECT_START = re.compile(r'(\[\s*)?\{\s*"')
# A name and a value, on a line such as "Total: 5" or in a table's row such as "Total | 5".
_NAME_AND_VALUE = re.compile(r"([^:|]++)[:|](.+)")
# A full stop or a comma between digits: "1.5"
_POSSIBLE_DECIMAL_POINT = re.compile(r"\d[.,]\d")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]")


class FieldScore(TypedDict):
    name: str  # The path to the field, such as "items[2].price".
    expected: str
    given: str
    right: bool


def parse_object(text: str) -> Any:
    """Return the JSON object, or list of objects, that the text is, or else None. Numbers stay text, as written."""
    if not _OBJECT_START.match(text):
        return None
    try:
        return json.loads(text, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        return None


def score_fields(reply: str, expected: Any) -> list[FieldScore]:
    """Return a score for each field of the expected object.

    A reply with no JSON may give its fields as "name: value" lines, or as a table of two columns.
    """
    given = read_object_data(reply)
    if isinstance(given, list) and isinstance(expected, dict):  # Of several objects, the last one counts.
        given = given[-1] if given else None
    if given is None:
        given = _parse_named_lines(strip_markup(reply))
    return list(_compare(given, expected, name=""))


def _parse_named_lines(text: str) -> dict[str, str]:
    """Return the values of a text's "name: value" lines and table rows, by their names."""
    values = {}
    for line in text.split("\n"):
        match = _NAME_AND_VALUE.match(line.lstrip(_LIST_MARKER_CHARACTERS))
        if not match:  # What looked like a list's number may be the whole name, as in "2020: 5".
            match = _NAME_AND_VALUE.match(line.lstrip("| "))
        if match:
            name = match[1].rstrip(" ")
            values[name] = match[2].lstrip(" ").rstrip(" |")
    return values


def _compare(given: Any, expected: Any, name: str) -> Iterator[FieldScore]:
    """Yield a score for each field inside an expected value, which has this name."""
    if isinstance(expected, dict):
        yield from _compare_objects(given if isinstance(given, dict) else {}, expected, name)
    elif isinstance(expected, list) and expected:
        yield from _compare_lists(_convert_to_list(given), expected, name)
    else:
        yield _compare_values(given, expected, name)


def _compare_objects(given: dict[str, Any], expected: dict[str, Any], name: str) -> Iterator[FieldScore]:
    given_by_loose_key = {_fold_to_alphanumeric(key): value for key, value in given.items()}
    for key, expected_value in expected.items():
        given_value = given_by_loose_key.get(_fold_to_alphanumeric(key))
        yield from _compare(given_value, expected_value, f"{name}.{key}" if name else key)


def _compare_lists(given: list[Any], expected: list[Any], name: str) -> Iterator[FieldScore]:
    """Pair the items in any order, the most alike first. Every field of a surplus item counts as wrong."""
    pairs = []
    for given_index, given_item in enumerate(given):
        for expected_index, expected_item in enumerate(expected):
            right_count = sum(score["right"] for score in _compare(given_item, expected_item, name=""))
            pairs.append((-right_count, given_index, expected_index))  # The minus sorts the best pairs first.

    unpaired_items = dict(enumerate(given))
    partners_by_expected_index = {}
    for _, given_index, expected_index in sorted(pairs):
        if given_index in unpaired_items and expected_index not in partners_by_expected_index:
            partners_by_expected_index[expected_index] = unpaired_items.pop(given_index)

    for index, expected_item in enumerate(expected):
        yield from _compare(partners_by_expected_index.get(index), expected_item, f"{name}[{index}]")
    for index, extra_item in enumerate(unpaired_items.values(), start=len(expected)):
        for field_name, value in walk_named_leaves(extra_item, f"{name}[{index}]"):
            yield FieldScore(name=field_name, expected="", given=format_value(value), right=False)


def _compare_values(given: Any, expected: Any, name: str) -> FieldScore:
    given_text = format_value(given)
    expected_text = format_value(expected)
    if not expected_text:
        is_right = normalize(given_text) in _EMPTY_VALUES
    elif isinstance(given, dict | list):
        is_right = False  # A list of guesses would hold the right one sooner or later.
    else:
        is_right = _is_same_value(given_text, expected_text)
    return FieldScore(name=name, expected=expected_text, given=given_text, right=is_right)


def _is_same_value(given: str, expected: str) -> bool:
    """Tell whether a field has the expected value. A field is no sentence, so containing the value is not enough."""
    if expected_word := parse_yes_no(expected):
        return parse_yes_no(given) == expected_word
    if expected_letter := parse_letter(expected):
        return parse_letter(normalize(given)) == expected_letter
    check = check_value(given, expected)
    if check.rule != "text":  # It is a date or a number.
        return check.is_right
    return _is_same_text(normalize(given), normalize(expected))


def _is_same_text(given: str, expected: str) -> bool:
    """Tell whether two normalized texts are equal. Punctuation counts only if either could have a decimal point."""
    if _POSSIBLE_DECIMAL_POINT.search(given) or _POSSIBLE_DECIMAL_POINT.search(expected):
        return given == expected
    return _fold_to_alphanumeric(given) == _fold_to_alphanumeric(expected)


def _fold_to_alphanumeric(text: str) -> str:
    """Return only the text's letters and digits, in lower case. A text that has none stays as it is."""
    return _NOT_ALPHANUMERIC.sub("", text).casefold() or text


def _convert_to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
