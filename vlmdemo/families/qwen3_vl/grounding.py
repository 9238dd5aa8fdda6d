"""Qwen3-VL's prompts for tasks, and the parser for its marks.

It answers with a JSON list of *entries*, usually in a code fence:

    [{"bbox_2d": [100, 250, 500, 750], "label": "mug"}, {"point_2d": [500, 100], "label": "lamp"}]

On a video, an entry also has a `time`. The entries are found one by one with regular expressions, and not by a JSON
parser, so that one that is cut off or malformed does not spoil the others.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from vlmdemo.families.grounding import (
    PLAIN_PROMPTS,
    Grounding,
    describe_problems,
    guess_input,
    has_clip,
    is_on_picture,
    is_within_clip,
    parse_number,
    parse_seconds,
    sort_corners,
    to_pixels,
)
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer, Mark
from vlmdemo.media import Media

# The patterns use possessive quantifiers (`*+`, `++`), which never backtrack, so that any text takes linear time.
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
# One character between strings, other than a brace. An escaped quote must not open a string, or each brace in escaped
# JSON would begin a search to the end of the text.
_UNQUOTED = r'(?:[^{}"\\]|\\(?!"))'
_FLAT_OBJECT = rf"\{{(?:{_UNQUOTED}|{_STRING})*+\}}"
# An entry may hold objects, such as a name in two languages. But what holds an object with a mark is a container of
# entries, and not an entry itself.
_OBJECT_WITHOUT_MARK = rf'\{{(?:(?!(?:bbox|point)_2d){_UNQUOTED}|(?!"(?:bbox|point)_2d"){_STRING})*+\}}'
_ENTRY = re.compile(rf"\{{(?:{_UNQUOTED}|{_STRING}|{_OBJECT_WITHOUT_MARK})*+\}}")
# A field's value is a string in either kind of quotes, a list, an object, or a bare word.
_VALUE = rf"{_STRING}|'[^'\n]*+'|\[[^\[\]]*+\]|{_FLAT_OBJECT}|[^,}}\s]++"
_FIELD = re.compile(rf"""["']?\b(\w++)["']?\s*+:\s*+({_VALUE})""")
# Each match is a mark that the model began. That includes 3D boxes, which we cannot draw.
_MARK_KEY = re.compile(r"""(?:bbox_[23]d|point_2d)["']?\s*+:""")
# The code fence and the bracket before a list's first entry. Both are optional.
_LIST_OPENING = re.compile(r"(```\w*\s*)?(\[\s*)?\Z")
_MAX_OPENING_CHARS = 40
# What follows the last entry: a comma, then a cut-off entry or the bracket, and then the fence. All are optional.
_LIST_CLOSING = re.compile(r"(\s*,)?(\s*\{[^}]*\Z|\s*\])?(\s*(```|`{1,2}\Z))?")
_EMPTY_LIST = re.compile(r"\s*+(```\w*+\s*+)?\[\s*+\]\s*+`{0,3}\s*+")
_BETWEEN_ENTRIES = "{, \t\r\n"  # A stray opening brace between two entries does not end their list.

_COORDINATE_FIELDS = ("bbox_2d", "point_2d")
_DRAWN_FIELDS = (*_COORDINATE_FIELDS, "time")
_LABEL_FIELDS = ("label", "text_content")

# These are word for word as in Qwen's evaluation on ODinW (an object detection benchmark), and in its cookbooks on
# spatial and video understanding. The timed prompt for points is the cookbook's for boxes, with the field changed.
_BOXES_PROMPT = (
    "Locate every instance that belongs to the following categories: '{object}'. "
    "Report bbox coordinates in JSON format."
)
_POINTS_PROMPT = "Locate the {object} in this image. Output the point coordinates in JSON format."
_TIMED_PROMPT = (
    'Given the query "{object}", for each frame, detect and localize the visual content described by the given '
    "textual query in JSON format. If the visual content does not exist in a frame, skip that frame. Output Format: "
    '[{{"time": 1.0, %(mark)s, "label": ""}}, {{"time": 2.0, %(mark)s, "label": ""}}, ...].'
)
_TIMED_BOXES_PROMPT = _TIMED_PROMPT % {"mark": '"bbox_2d": [x_min, y_min, x_max, y_max]'}
_TIMED_POINTS_PROMPT = _TIMED_PROMPT % {"mark": '"point_2d": [x, y]'}
_VIDEO_PROMPTS = {"point": _TIMED_POINTS_PROMPT, "detect": _TIMED_BOXES_PROMPT, "count": PLAIN_PROMPTS["count"]}


class _ParsedMark(NamedTuple):
    mark: Mark
    details: str  # The entry's fields that are neither drawn nor its label, such as "color: grey".


@dataclass
class _EntryList:
    """Entries that follow each other in the answer: where they start and end, and their marks that can be drawn."""

    start: int
    end: int
    marks: list[_ParsedMark]


class Qwen3VLGrounding(Grounding):
    task_prompts: ClassVar = {
        "point": _POINTS_PROMPT,
        "detect": _BOXES_PROMPT,
        "count": _POINTS_PROMPT + " Then say how many there are.",
        "track": _TIMED_BOXES_PROMPT,
    }
    limitation = "it gives points and boxes only"
    parser_script = r"""
for numbers in re.findall(r'"(?:bbox|point)_2d":\s*\[([^\]]*)\]', answer):
    values = numbers.split(",")
    print([in_pixels(x, y) for x, y in zip(values[::2], values[1::2])])
"""

    def choose_task_prompt(self, task: str, media: Sequence[Media]) -> str:
        if has_clip(media) and task in _VIDEO_PROMPTS:
            return _VIDEO_PROMPTS[task]
        return super().choose_task_prompt(task, media)

    def parse(self, text: str, visuals: Sequence[Visual]) -> GroundedAnswer:
        """Replace each list of entries by mentions of its marks, and note the marks that could not be drawn."""
        if not visuals:
            return GroundedAnswer([text])
        if _EMPTY_LIST.fullmatch(text):
            return GroundedAnswer(["Nothing found."])
        answer = GroundedAnswer()
        prose_start = 0
        parsed_count = 0
        for entry_list in _find_entry_lists(text, visuals):
            search_start = max(prose_start, entry_list.start - _MAX_OPENING_CHARS)
            opening = _LIST_OPENING.search(text, search_start, entry_list.start)
            closing = _LIST_CLOSING.match(text, entry_list.end)
            assert opening and closing  # Both patterns match the empty string.
            answer.parts.append(text[prose_start : opening.start()])
            _add_mentions(answer, entry_list.marks)
            prose_start = closing.end()
            parsed_count += len(entry_list.marks)
        answer.parts.append(text[prose_start:])
        left_out_count = len(_MARK_KEY.findall(text)) - parsed_count
        answer.note = describe_problems(answer, visuals, left_out_count, is_input_guessed=True)
        return answer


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


def _find_entry_lists(text: str, visuals: Sequence[Visual]) -> list[_EntryList]:
    """Return the lists that have a mark that can be drawn. Any other list stays in the prose as it was written."""
    entry_lists: list[_EntryList] = []
    for entry in _ENTRY.finditer(text):
        fields = _read_fields(entry[0])
        if not any(name in fields for name in _COORDINATE_FIELDS):
            continue
        marks = _parse_entry(fields, visuals)
        if entry_lists and _is_only_separators(text[entry_lists[-1].end : entry.start()]):
            entry_lists[-1].end = entry.end()
            entry_lists[-1].marks += marks
        else:
            entry_lists.append(_EntryList(entry.start(), entry.end(), marks))
    return [entry_list for entry_list in entry_lists if entry_list.marks]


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


def _parse_entry(fields: dict[str, str], visuals: Sequence[Visual]) -> list[_ParsedMark]:
    label_field = _choose_label_field(fields)
    label = _decode_value(fields.get(label_field, ""))
    other_fields = [name for name in fields if name not in _DRAWN_FIELDS and name != label_field]
    details = ", ".join(f"{name}: {_decode_value(fields[name])}" for name in other_fields)
    return [_ParsedMark(mark, details) for mark in _build_marks(fields, label, visuals)]


def _choose_label_field(fields: dict[str, str]) -> str:
    """Return the name of the field that labels an entry: a usual one, or else its first string, or else ""."""
    for name in _LABEL_FIELDS:
        if name in fields:
            return name
    for name, value in fields.items():
        if name not in _DRAWN_FIELDS and value.startswith(('"', "'")):
            return name
    return ""


def _build_marks(fields: dict[str, str], label: str, visuals: Sequence[Visual]) -> list[Mark]:
    """Return an entry's box and its point, as far as it has them and they can be drawn."""
    input_index = guess_input(visuals, has_time="time" in fields)
    visual = visuals[input_index]
    time_s = parse_seconds(fields.get("time", ""))
    times: tuple[float, ...] = ()
    if time_s is not None and visual.layout.frames:
        if not is_within_clip(time_s, visual):
            return []
        times = (time_s,)

    marks = []
    match _parse_numbers(fields.get("bbox_2d", "")):
        case [x1, y1, x2, y2] if is_on_picture([(x1, y1), (x2, y2)]):
            corners = sort_corners(to_pixels(x1, y1, visual), to_pixels(x2, y2, visual))
            marks.append(Mark("box", corners, label, input_index, times))
    match _parse_numbers(fields.get("point_2d", "")):
        case [x, y] if is_on_picture([(x, y)]):
            marks.append(Mark("point", (to_pixels(x, y, visual),), label, input_index, times))
    return marks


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
