"""The parser for marks that are written as JSON.

Such an answer is a list of *entries*, usually in a code fence:

    [{"bbox_2d": [100, 250, 500, 750], "label": "mug"}, {"point_2d": [500, 100], "label": "lamp"}]

On a video, an entry also has a `time`. The entries are found one by one with regular expressions, and not by a JSON
parser, so that one that is cut off or malformed does not spoil the others.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from vlmdemo.families.grounding import BuildMark, ParsedAnswer, parse_number, parse_seconds
from vlmdemo.families.marks import GroundedAnswer, Mark

# The patterns use possessive quantifiers (`*+`, `++`), which never backtrack, so that any text takes linear time.
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
# One character between strings, other than a brace. An escaped quote must not open a string, or each brace in escaped
# JSON would begin a search to the end of the text.
_UNQUOTED = r'(?:[^{}"\\]|\\(?!"))'
_FLAT_OBJECT = rf"\{{(?:{_UNQUOTED}|{_STRING})*+\}}"
# A field's value is a string in either kind of quotes, a list, an object, or a bare word.
_VALUE = rf"{_STRING}|'[^'\n]*+'|\[[^\[\]]*+\]|{_FLAT_OBJECT}|[^,}}\s]++"
_FIELD = re.compile(rf"""["']?\b(\w++)["']?\s*+:\s*+({_VALUE})""")
# The code fence and the bracket before a list's first entry. Both are optional.
_LIST_OPENING = re.compile(r"(```\w*\s*)?(\[\s*)?\Z")
_MAX_OPENING_CHARS = 40
# What follows the last entry: a comma, then a cut-off entry or the bracket, and then the fence. All are optional.
_LIST_CLOSING = re.compile(r"(\s*,)?(\s*\{[^}]*\Z|\s*\])?(\s*(```|`{1,2}\Z))?")
_EMPTY_LIST = re.compile(r"\s*+(```\w*+\s*+)?\[\s*+\]\s*+`{0,3}\s*+")
_BETWEEN_ENTRIES = "{, \t\r\n"  # A stray opening brace between two entries does not end their list.

_LABEL_FIELDS = ("label", "text_content")


class _ParsedMark(NamedTuple):
    mark: Mark
    details: str  # The entry's fields that are neither drawn nor its label, such as "color: grey".


@dataclass
class _EntryList:
    """Entries that follow each other in the answer: where they start and end, and their marks that can be drawn."""

    start: int
    end: int
    marks: list[_ParsedMark]


class EntryParser:
    """Parses the entries whose coordinates are under these keys."""

    def __init__(self, box_keys: Sequence[str], point_keys: Sequence[str]) -> None:
        self._number_counts = dict.fromkeys(box_keys, 4) | dict.fromkeys(point_keys, 2)
        key = f"(?:{'|'.join(self._number_counts)})"
        # An entry may hold objects, such as a name in two languages. But what holds an object with a mark is a
        # container of entries, and not an entry itself.
        object_without_mark = rf'\{{(?:(?!\b{key}\b){_UNQUOTED}|(?!"{key}"){_STRING})*+\}}'
        self._entry = re.compile(rf"\{{(?:{_UNQUOTED}|{_STRING}|{object_without_mark})*+\}}")
        # Each match is a mark that the model began. That includes 3D boxes, which we cannot draw. A key that is an
        # ordinary word, such as "box", counts only if coordinates follow it, as a list or by their names.
        coordinates = r"""(?:\[|\{\s*+["']?(?:[xy]|left|top))"""
        self._mark_start = re.compile(rf"""\b(?:(?:b?box_[23]d|point_2d)["']?\s*+:|{key}["']\s*+:\s*+{coordinates})""")

    def parse(self, text: str, build_mark: BuildMark) -> ParsedAnswer:
        """Replace each list of entries by mentions of its marks, and count the marks that could not be drawn."""
        answer = GroundedAnswer()
        prose_start = 0
        parsed_count = 0
        for entry_list in self._find_entry_lists(text, build_mark):
            search_start = max(prose_start, entry_list.start - _MAX_OPENING_CHARS)
            opening = _LIST_OPENING.search(text, search_start, entry_list.start)
            closing = _LIST_CLOSING.match(text, entry_list.end)
            assert opening and closing  # Both patterns match the empty string.
            answer.parts.append(text[prose_start : opening.start()])
            _add_mentions(answer, entry_list.marks)
            prose_start = closing.end()
            parsed_count += len(entry_list.marks)
        answer.parts.append(text[prose_start:])
        left_out_count = len(self._mark_start.findall(text)) - parsed_count
        return ParsedAnswer(answer, max(left_out_count, 0))

    def _find_entry_lists(self, text: str, build_mark: BuildMark) -> list[_EntryList]:
        """Return the lists that have a mark that can be drawn. Any other list stays in the prose as it was written."""
        entry_lists: list[_EntryList] = []
        for entry in self._entry.finditer(text):
            fields = _read_fields(entry[0])
            if not any(key in fields for key in self._number_counts):
                continue
            marks = self._parse_entry(fields, build_mark)
            if entry_lists and _is_only_separators(text[entry_lists[-1].end : entry.start()]):
                entry_lists[-1].end = entry.end()
                entry_lists[-1].marks += marks
            else:
                entry_lists.append(_EntryList(entry.start(), entry.end(), marks))
        return [entry_list for entry_list in entry_lists if entry_list.marks]

    def _parse_entry(self, fields: dict[str, str], build_mark: BuildMark) -> list[_ParsedMark]:
        """Return an entry's box and its point, as far as it has them and they can be drawn."""
        words = {name: value for name, value in fields.items() if name not in self._number_counts and name != "time"}
        label = _decode_value(words.pop(_choose_label_field(words), ""))
        details = ", ".join(f"{name}: {_decode_value(value)}" for name, value in words.items())
        time_s = parse_seconds(fields.get("time", ""))
        parsed_marks = []
        for key, number_count in self._number_counts.items():
            numbers = _parse_numbers(fields.get(key, ""))
            mark = build_mark(numbers, label, time_s) if len(numbers) == number_count else None
            if mark:
                parsed_marks.append(_ParsedMark(mark, details))
        return parsed_marks


def is_empty_list(text: str) -> bool:
    return _EMPTY_LIST.fullmatch(text) is not None


def _add_mentions(answer: GroundedAnswer, parsed_marks: list[_ParsedMark]) -> None:
    """Append a list's marks as prose such as "mug, wall (color: grey)". Marks that read the same share a mention."""
    marks_by_words: dict[tuple[str, str], list[Mark]] = {}
    for mark, details in dict.fromkeys(parsed_marks):  # A mark that the model repeats counts once.
        marks_by_words.setdefault((mark.label, details), []).append(mark)
    for index, ((label, details), marks) in enumerate(marks_by_words.items()):
        if index > 0:
            answer.parts.append(", ")
        answer.add_mention(label, marks)
        if details:
            answer.parts.append(f" ({details})")


def _is_only_separators(text: str) -> bool:
    return not text.strip(_BETWEEN_ENTRIES)


def _read_fields(entry: str) -> dict[str, str]:
    """Return an entry's values as they are written, by name.

    The fields of an inner object count as the entry's own. If a name is taken, the object's name is put before it.
    """
    fields = dict(_FIELD.findall(entry))
    for name, value in list(fields.items()):
        if not value.startswith("{"):
            continue
        del fields[name]
        inner_fields = {}
        for inner_name, inner_value in _FIELD.findall(value):
            if inner_name in fields:
                inner_name = f"{name} {inner_name}"
            inner_fields[inner_name] = inner_value
        fields |= inner_fields
    return fields


def _choose_label_field(fields: dict[str, str]) -> str:
    """Return the name of the field that labels an entry: a usual one, or else its first string, or else ""."""
    for name in _LABEL_FIELDS:
        if name in fields:
            return name
    for name, value in fields.items():
        if value.startswith(('"', "'")):
            return name
    return ""


def _parse_numbers(value: str) -> list[float]:
    """Return the numbers of a list, or none at all if any item is not a number."""
    numbers = []
    for item in value.strip("[]\"', ").split(","):
        number = parse_number(item)
        if number is None:
            return []
        numbers.append(number)
    return numbers


def _decode_value(value: str) -> str:
    """Return a field's value as text for the user, without its quotes and escapes."""
    if value.startswith('"'):
        with suppress(ValueError):
            # An escape may name half of a surrogate pair, which could not be encoded later.
            return json.loads(value).encode(errors="replace").decode()
    if value == "null":
        return ""
    return value.strip("\"'")
