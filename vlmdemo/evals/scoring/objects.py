"""Scores a reply against an expected JSON object, field by field."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NotRequired, TypedDict

from vlmdemo.core.json_objects import format_value, read_object_data, walk_named_leaves
from vlmdemo.evals.scoring.dates import DateOrder
from vlmdemo.evals.scoring.final_answer import strip_markup
from vlmdemo.evals.scoring.judging import Check
from vlmdemo.evals.scoring.text import find_phrase, fold, normalize
from vlmdemo.evals.scoring.values import check_field, make_value_key

EMPTY_VALUES = ("", "null", "none", "n/a")
_LIST_MARKER_CHARACTERS = "-*•|0123456789. \t"

# The start of a JSON object, or of a list of them: {"total" or [{"total"
_OBJECT_START = re.compile(r'(\[\s*)?\{\s*"')
# A name and a value, on a line such as "Total: 5" or in a table's row such as "Total | 5".
_NAME_AND_VALUE = re.compile(r"([^:|]++)[:|](.+)")
_LIST_INDEX = re.compile(r"\[\d+\]")


class FieldScore(TypedDict):
    name: str  # The path to the field, such as "items[2].price".
    expected: str
    given: str
    right: bool
    unsure: NotRequired[bool]  # It is there only where `right` is a guess.


def parse_object(text: str) -> Any:
    """Return the JSON object, or list of objects, that the text is, or else None. Numbers stay text, as written."""
    if not _OBJECT_START.match(text):
        return None
    try:
        return json.loads(text, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        return None


def score_fields(reply: str, expected: Any, date_order: DateOrder | None = None) -> list[FieldScore]:
    """Return a score for each field of the expected object.

    A reply with no JSON may give its fields as "name: value" lines, or as a table of two columns.
    """
    given = read_object_data(reply)
    if isinstance(given, list) and isinstance(expected, dict):  # Of several objects, the last one counts.
        given = given[-1] if given else None
    if given is not None:
        return list(_compare(given, expected, "", date_order))
    text = strip_markup(reply)
    scores = list(_compare(_parse_named_lines(text), expected, "", date_order))
    for score in scores:
        if not score["given"] and find_phrase(text, normalize(score["expected"])):  # A sentence may give the value.
            score["unsure"] = True
    return scores


def _parse_named_lines(text: str) -> dict[str, str]:
    """Return the values of a text's "name: value" lines and table rows, by their names."""
    values = {}
    for line in text.split("\n"):
        # What looks like a list's number may be the whole name, as in "2020: 5".
        match = _NAME_AND_VALUE.match(line.lstrip(_LIST_MARKER_CHARACTERS)) or _NAME_AND_VALUE.match(line.lstrip("| "))
        if match:
            values[match[1].rstrip(" ")] = match[2].lstrip(" ").rstrip(" |")
    return values


def _compare(given: Any, expected: Any, name: str, date_order: DateOrder | None) -> Iterator[FieldScore]:
    """Yield a score for each field inside an expected value, which has this name. A surplus item's are all wrong."""
    if isinstance(expected, dict):
        if isinstance(given, list) and len(given) == 1:  # Labels often write a list of one item as that item.
            given = given[0]
        given_by_loose_key = {fold(key): value for key, value in given.items()} if isinstance(given, dict) else {}
        for key, value in expected.items():
            yield from _compare(given_by_loose_key.get(fold(key)), value, f"{name}.{key}" if name else key, date_order)
    elif isinstance(expected, list) and expected:
        items = given if isinstance(given, list) else [given] if given is not None else []
        partners = _pair_items(items, expected)
        for index, expected_item in enumerate(expected):
            item = items[partners[index]] if index in partners else None
            yield from _compare(item, expected_item, f"{name}[{index}]", date_order)
        surplus = sorted(set(range(len(items))) - set(partners.values()))
        for index, given_index in enumerate(surplus, start=len(expected)):
            for field_name, value in walk_named_leaves(items[given_index], f"{name}[{index}]"):
                yield FieldScore(name=field_name, expected="", given=format_value(value), right=False)
    else:
        yield _compare_values(given, expected, name, date_order)


def _pair_items(given: list[Any], expected: list[Any]) -> dict[int, int]:
    """Return the index of each expected item's given partner. Equal items pair first, and then the most alike."""
    given_keys = [_collect_keys(item) for item in given]
    expected_keys = [_collect_keys(item) for item in expected]
    waiting = defaultdict(list)
    for index in reversed(range(len(given))):
        waiting[given_keys[index]].append(index)
    partners = {index: waiting[keys].pop() for index, keys in enumerate(expected_keys) if waiting[keys]}

    unpaired = {index for indexes in waiting.values() for index in indexes}
    pairs = [
        (-len(given_keys[given_index] & keys), given_index, index)  # The minus sorts the best pairs first.
        for index, keys in enumerate(expected_keys)
        if index not in partners
        for given_index in unpaired
    ]
    for _, given_index, index in sorted(pairs):
        if given_index in unpaired and index not in partners:
            partners[index] = given_index
            unpaired.remove(given_index)
    return partners


def _collect_keys(item: Any) -> frozenset[Hashable]:
    """Return an item's fields in a form that is quick to compare, so that no value is parsed once for each pair."""
    leaves = walk_named_leaves(item, "item")
    return frozenset((fold(_LIST_INDEX.sub("", name)), make_value_key(format_value(value))) for name, value in leaves)


def _compare_values(given: Any, expected: Any, name: str, date_order: DateOrder | None) -> FieldScore:
    given_text = format_value(given)
    expected_text = format_value(expected)
    if not expected_text:
        check = Check(normalize(given_text) in EMPTY_VALUES, is_sure=True)
    elif isinstance(given, dict | list):
        check = Check(is_right=False, is_sure=True)  # A list of guesses would hold the right one sooner or later.
    else:
        check = check_field(given_text, expected_text, date_order)
    score = FieldScore(name=name, expected=expected_text, given=given_text, right=check.is_right)
    if not check.is_sure:
        score["unsure"] = True
    return score
