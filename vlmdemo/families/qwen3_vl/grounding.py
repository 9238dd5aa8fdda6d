"""Qwen3-VL answers with JSON objects that hold `bbox_2d` or `point_2d`, and on video `time`."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import ClassVar

from vlmdemo.families import grounding
from vlmdemo.families.grounding import Grounding, corners, in_pixels, number, touches_picture
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer, Mark
from vlmdemo.media import Media

# Entry by entry and not with a JSON parser, so that a cut or a slip in one spares the others.
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
# What lies between strings. An escaped quote opens none, or each brace of escaped JSON would begin a search to the end.
_BARE = r'(?:[^{}"\\]|\\(?!"))'
_FLAT = rf"\{{(?:{_BARE}|{_STRING})*+\}}"
# An entry may hold objects, such as a name in two languages. One that holds a mark is a container, not an entry.
_INNER = rf'\{{(?:(?!(?:bbox|point)_2d){_BARE}|(?!"(?:bbox|point)_2d"){_STRING})*+\}}'
_ENTRY = re.compile(rf"\{{(?:{_BARE}|{_STRING}|{_INNER})*+\}}")
_FIELD = re.compile(rf"""["']?\b(\w++)["']?\s*+:\s*+({_STRING}|'[^'\n]*+'|\[[^\[\]]*+\]|{_FLAT}|[^,}}\s]++)""")
_KEY = re.compile(r"""(?:bbox_[23]d|point_2d)["']?\s*+:""")
_OPENING = re.compile(r"(```\w*\s*)?(\[\s*)?\Z")
_CLOSING = re.compile(r"(\s*,)?(\s*\{[^}]*\Z|\s*\])?(\s*(```|`{1,2}\Z))?")
_EMPTY = re.compile(r"\s*+(```\w*+\s*+)?\[\s*+\]\s*+`{0,3}\s*+")
_DRAWN, _LABELS = ("bbox_2d", "point_2d", "time"), ("label", "text_content")

# Word for word as in Qwen's ODinW evaluation and its cookbooks on spatial and video understanding.
_BOXES = (
    "Locate every instance that belongs to the following categories: '{object}'. "
    "Report bbox coordinates in JSON format."
)
_POINTS = "Locate the {object} in this image. Output the point coordinates in JSON format."
_TIMED = (
    'Given the query "{object}", for each frame, detect and localize the visual content described by the given '
    "textual query in JSON format. If the visual content does not exist in a frame, skip that frame. Output Format: "
    '[{{"time": 1.0, %(mark)s, "label": ""}}, {{"time": 2.0, %(mark)s, "label": ""}}, ...].'
)
_TIMED_BOXES = _TIMED % {"mark": '"bbox_2d": [x_min, y_min, x_max, y_max]'}
_TIMED_POINTS = _TIMED % {"mark": '"point_2d": [x, y]'}


class Qwen3VLGrounding(Grounding):
    parser_script = r"""
for numbers in re.findall(r'"(?:bbox|point)_2d":\s*\[([^\]]*)\]', answer):
    values = numbers.split(",")
    print([in_pixels(x, y) for x, y in zip(values[::2], values[1::2])])
"""
    wordings: ClassVar = {
        "point": _POINTS,
        "detect": _BOXES,
        "count": _POINTS + " Then say how many there are.",
        "track": _TIMED_BOXES,
    }
    limitation = "it gives points and boxes only"

    def wording(self, task: str, media: Sequence[Media]) -> str:
        on_video = {"point": _TIMED_POINTS, "detect": _TIMED_BOXES, "count": Grounding().wording(task, ())}
        return (grounding.has_clip(media) and on_video.get(task)) or super().wording(task, media)

    def parse(self, text: str, visuals: Sequence[Visual]) -> GroundedAnswer:
        if not visuals:
            return GroundedAnswer([text])
        if _EMPTY.fullmatch(text):
            return GroundedAnswer(["Nothing found."])
        grounded, done, read = GroundedAnswer(), 0, 0
        for start, end, entries in _lists(text, visuals):
            opening = _OPENING.search(text, max(done, start - 40), start)
            closing = _CLOSING.match(text, end)
            assert opening and closing  # both may be empty
            grounded.parts.append(text[done : opening.start()])
            alike: dict[tuple[str, str], dict[Mark, None]] = {}
            for mark, more in entries:
                if mark:
                    alike.setdefault((mark.label, more), {})[mark] = None
            for at, ((label, more), marks) in enumerate(alike.items()):
                grounded.parts += [", "] if at else []
                grounded.add_mention(label, list(marks))
                grounded.parts += [f" ({more})"] if more else []
            done, read = closing.end(), read + sum(mark is not None for mark, _ in entries)
        grounded.parts.append(text[done:])
        return grounding.noted(grounded, visuals, left_out=len(_KEY.findall(text)) - read)


def _lists(text: str, visuals: Sequence[Visual]) -> list[tuple[int, int, list[tuple[Mark | None, str]]]]:
    """Each run of entries that has a readable one: where it starts and ends, and each one's mark and other fields."""
    runs: list[tuple[int, int, list[tuple[Mark | None, str]]]] = []
    for entry in _ENTRY.finditer(text):
        fields = _fields(entry[0])
        if "bbox_2d" in fields or "point_2d" in fields:
            joined = runs and not text[runs[-1][1] : entry.start()].strip("{, \t\r\n")
            start, _, entries = runs.pop() if joined else (entry.start(), 0, [])
            strings = (name for name, value in fields.items() if name not in _DRAWN and value[0] in "\"'")
            named_by = next((name for name in _LABELS if name in fields), None) or next(strings, "")
            others = (name for name in fields if name not in (*_DRAWN, named_by))
            more = ", ".join(f"{name}: {_text(fields[name])}" for name in others)
            label = _text(fields.get(named_by, ""))
            entries += [(mark, more) for mark in _marks(fields, label, visuals)]
            runs.append((start, entry.end(), entries))
    return [run for run in runs if any(mark for mark, _ in run[2])]


def _fields(entry: str) -> dict[str, str]:
    """Those of an inner object count as the entry's own, unless it has one of that name."""
    fields = dict(_FIELD.findall(entry))
    for name, value in list(fields.items()):
        if value.startswith("{"):
            del fields[name]
            fields |= {key if key not in fields else f"{name} {key}": each for key, each in _FIELD.findall(value)}
    return fields


def _marks(fields: dict[str, str], label: str, visuals: Sequence[Visual]) -> Iterator[Mark | None]:
    """None for one that cannot be drawn."""
    time = grounding.seconds(fields.get("time"))
    at = grounding.unnumbered(visuals, timed="time" in fields)
    visual = visuals[at]
    times = (time,) if time is not None and visual.layout.frames else ()
    for key in (key for key in ("bbox_2d", "point_2d") if key in fields):
        mark = None
        match key, _numbers(fields[key]):
            case "bbox_2d", [x1, y1, x2, y2] if touches_picture([(x1, y1), (x2, y2)]):
                mark = Mark("box", corners(in_pixels(x1, y1, visual), in_pixels(x2, y2, visual)), label, at, times)
            case "point_2d", [x, y] if touches_picture([(x, y)]):
                mark = Mark("point", (in_pixels(x, y, visual),), label, at, times)
        yield None if times and not grounding.within(times[0], visual) else mark


def _numbers(value: str) -> list[float]:
    values = [number(each) for each in value.strip("[]\"', ").split(",")]
    return [each for each in values if each is not None] if None not in values else []


def _text(value: str) -> str:
    with suppress(ValueError):
        if value.startswith('"'):  # an escape may name half a character, which no encoder takes
            return json.loads(value).encode(errors="replace").decode()
    return "" if value == "null" else value.strip("\"'")
