"""Qwen3-VL answers with JSON objects that hold `bbox_2d` or `point_2d`, and on video `time`."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar

from vlmdemo.families import grounding
from vlmdemo.families.grounding import SCALE, Grounding, corners, in_pixels, number
from vlmdemo.families.layout import Visual
from vlmdemo.marks import Grounded, Mark
from vlmdemo.media import Media
from vlmdemo.units import plural

# Entry by entry and not with a JSON parser, so that a cut or a slip in one spares the others.
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_ENTRY = re.compile(rf'\{{(?:[^{{}}"]|{_STRING})*+\}}')
_FIELD = re.compile(rf"""["']?(\w++)["']?\s*+:\s*+({_STRING}|'[^'\n]*+'|\[[^\[\]]*+\]|[^,}}\s]++)""")
_OPENING = re.compile(r"(```\w*\s*)?(\[\s*)?\Z")
_CLOSING = re.compile(r"(\s*,)?(\s*\{[^}]*\Z|\s*\])?(\s*(```|`{1,2}\Z))?")
_EMPTY = re.compile(r"\s*+(```\w*+\s*+)?\[\s*+\]\s*+`{0,3}\s*+")
_DRAWN = "bbox_2d", "point_2d", "time"

_POINTS = "Locate every instance of {object} in the image and give the point coordinates as JSON"
_TIMED = (
    "Locate every instance of {object} in the video. Answer with a JSON list with the keys time, %s and label, "
    "one entry per frame where it shows."
)


class Qwen3VLGrounding(Grounding):
    wordings: ClassVar = {
        "point": _POINTS + ".",
        "detect": "Locate every instance of {object} in the image and give the bbox coordinates as JSON.",
        "count": _POINTS + ", then say how many there are.",
        "track": _TIMED % "bbox_2d",
    }
    limit = "it gives points and boxes only"

    def wording(self, task: str, media: Sequence[Media]) -> str:
        on_video = {"point": _TIMED % "point_2d", "detect": _TIMED % "bbox_2d", "count": Grounding().wording(task, ())}
        return (grounding.has_clip(media) and on_video.get(task)) or super().wording(task, media)

    def read(self, text: str, visuals: Sequence[Visual]) -> Grounded:
        if visuals and _EMPTY.fullmatch(text):
            return Grounded(["Nothing found."])
        grounded, done, unread = Grounded(), 0, 0
        for start, end, entries in _lists(text, visuals) if visuals else ():
            opening = _OPENING.search(text, max(done, start - 40), start)
            closing = _CLOSING.match(text, end)
            assert opening and closing  # both may be empty
            grounded.parts.append(text[done : opening.start()])
            alike: dict[tuple[str, str], dict[Mark, None]] = {}
            for mark, more in entries:
                if mark:
                    alike.setdefault((mark.label, more), {})[mark] = None
            for at, ((label, more), marks) in enumerate(alike.items()):
                grounded.parts += [", "] * bool(at)
                grounded.mention(label, list(marks))
                grounded.parts += [f" ({more})"] * bool(more)
            done, unread = closing.end(), unread + sum(mark is None for mark, _ in entries)
        grounded.parts.append(text[done:])
        grounding.note_guess(grounded, visuals)
        if unread:
            grounded.note += f" Left out as malformed or out of range: {plural(unread, 'mark')}."
        return grounded


def _lists(text: str, visuals: Sequence[Visual]) -> list[tuple[int, int, list[tuple[Mark | None, str]]]]:
    """Each run of entries that has a readable one: where it starts and ends, and each one's mark and other fields."""
    runs: list[tuple[int, int, list[tuple[Mark | None, str]]]] = []
    for entry in _ENTRY.finditer(text):
        fields = dict(_FIELD.findall(entry[0]))
        if "bbox_2d" in fields or "point_2d" in fields:
            joined = runs and not text[runs[-1][1] : entry.start()].strip(", \t\r\n")
            start, _, entries = runs.pop() if joined else (entry.start(), 0, [])
            said = {*_DRAWN, "label" if "label" in fields else "text_content"}
            more = ", ".join(f"{name}: {_text(value)}" for name, value in fields.items() if name not in said)
            runs.append((start, entry.end(), [*entries, (_mark(fields, visuals), more)]))
    return [run for run in runs if any(mark for mark, _ in run[2])]


def _mark(fields: dict[str, str], visuals: Sequence[Visual]) -> Mark | None:
    time = number(fields.get("time"))
    at = grounding.unnumbered(visuals, timed=time is not None)
    visual = visuals[at]
    times = (time,) if time is not None and visual.layout.frames else ()
    if times and not grounding.within(times[0], visual):
        return None
    label = _text(fields.get("label") or fields.get("text_content") or "")
    match _numbers(fields.get("bbox_2d", "")), _numbers(fields.get("point_2d", "")):
        case [x1, y1, x2, y2], _:
            (left, top), (right, bottom) = corners((x1, y1), (x2, y2))
            if right >= 0 and bottom >= 0 and left <= SCALE and top <= SCALE:  # what sticks out is cut off
                return Mark("box", (in_pixels(left, top, visual), in_pixels(right, bottom, visual)), label, at, times)
        case _, [x, y] if 0 <= x <= SCALE and 0 <= y <= SCALE:
            return Mark("point", (in_pixels(x, y, visual),), label, at, times)
    return None


def _numbers(value: str) -> list[float]:
    values = [number(each) for each in value.strip("[]\"', ").split(",")]
    return [each for each in values if each is not None] if None not in values else []


def _text(value: str) -> str:
    with suppress(ValueError):
        if value.startswith('"'):  # an escape may name half a character, which no encoder takes
            return json.loads(value).encode(errors="replace").decode()
    return "" if value == "null" else value.strip("\"'")
