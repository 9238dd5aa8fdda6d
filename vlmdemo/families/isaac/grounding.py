"""Isaac answers with `<point>`, `<point_box>` and `<polygon>`, alone or in a `<collection>`, when a hint asks it to."""

import html
import re
from collections.abc import Sequence
from typing import ClassVar

from vlmdemo.families import grounding
from vlmdemo.families.grounding import Grounding, corners, in_pixels
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer, Kind, Mark

_ATTRIBUTES = r"""((?:[^"'<>]|"[^"]*+"|'[^']*+')*+)"""
_SHAPE = rf"<(point_box|point|polygon)\b{_ATTRIBUTES}>([^<]*+)</\s*(?:point_box|point|polygon)\s*>"
_COLLECTION = rf"<collection\b{_ATTRIBUTES}>((?:(?!</?collection\b).)*+)</collection\s*>"
_SHAPES, _TAGS = (re.compile(each, re.IGNORECASE | re.DOTALL) for each in (_SHAPE, f"{_COLLECTION}|{_SHAPE}"))
_OPEN_COLLECTION = re.compile(rf"<collection\b{_ATTRIBUTES}>\s*\Z", re.IGNORECASE)
_BEGUN = re.compile(rf"<(?:point_box|point|polygon)\b{_ATTRIBUTES}>\s*+[(\[\d]", re.IGNORECASE)
_ATTRIBUTE = re.compile(r"""\b(\w++)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""")
_PAIR = re.compile(r"\(\s*(\d{1,9})\s*,\s*(\d{1,9})\s*\)", re.ASCII)
_HINT = re.compile(r"<hint>([A-Z ]*)</hint>")

_HINTS = {"point": "POINT", "count": "POINT", "detect": "BOX", "outline": "POLYGON"}
# Word for word as in Perceptron's SDK.
_GOAL = "Your goal is to segment out the following categories: "
_OCR = (
    "You are an OCR (Optical Character Recognition) system. "
    "Accurately detect, extract, and transcribe all readable text from the image."
)


class IsaacGrounding(Grounding):
    parser_script = r"""
for shape in re.findall(r"<(?:point|point_box|polygon)\b[^>]*>([^<]*)", answer):
    print([in_pixels(x, y) for x, y in re.findall(r"\((\d+),\s*(\d+)\)", shape)])
"""
    wordings: ClassVar = {
        "point": "Point to the {object}.",
        "detect": "Find the {object}.",
        "outline": "Outline the {object}.",
        "count": "How many {object} are there? Point to each.",
    }
    limitation = "it sees only stills"

    def system(self, task: str, target: str, system: str) -> str:
        if task not in (*_HINTS, "read"):
            return system
        hints = " ".join(sorted({_HINTS.get(task, ""), *" ".join(_HINT.findall(system)).split()})).strip()
        goal = {"read": _OCR, "count": ""}.get(task, _GOAL + target)
        lines = f"<hint>{hints}</hint>" if hints else "", goal, _HINT.sub("", system)  # all hints share one tag
        return "\n\n".join(line.strip() for line in lines if line.strip())

    def is_reasoning_requested(self, system: str) -> bool:
        return "THINK" in " ".join(_HINT.findall(system)).split()

    def parse(self, text: str, visuals: Sequence[Visual]) -> GroundedAnswer:
        if not visuals:
            return GroundedAnswer([text])
        grounded, done = GroundedAnswer(), 0
        for tag in _TAGS.finditer(text):
            shared, members, *alone = tag.groups()
            inherited = _attributes(shared or "")
            shapes = [alone] if members is None else _SHAPES.findall(members)
            marks = [
                mark
                for name, own, body in shapes
                if (mark := _mark(name.lower(), inherited | _attributes(own), body, visuals))
            ]
            if marks:
                grounded.parts.append(_OPEN_COLLECTION.sub("", text[done : tag.start()]))
                grounded.add_mention(inherited.get("mention") or marks[0].label, marks)
                done = tag.end()
        grounded.parts.append(text[done:])
        return grounding.noted(grounded, visuals, len(_BEGUN.findall(text)) - len(grounded.marks))


def _attributes(text: str) -> dict[str, str]:
    """Return the attributes that a mark uses."""
    found = {name.lower(): "".join(values) for name, *values in _ATTRIBUTE.findall(text)}
    # The length is bounded because Python refuses to read a character reference of thousands of digits.
    return {name: html.unescape(found[name][:1000]) for name in ("mention", "t") if name in found}


def _mark(name: str, attributes: dict[str, str], body: str, visuals: Sequence[Visual]) -> Mark | None:
    time = grounding.seconds(attributes.get("t"))
    at = grounding.unnumbered(visuals, timed=time is not None)
    right, bottom = visuals[at].media.box[2:]
    written = [(int(x), int(y)) for x, y in _PAIR.findall(body)]
    if not written or body.count("(") != len(written):  # a polygon that lacks a corner would be another shape
        return None
    if not grounding.touches_picture(written):
        return None
    exact = (in_pixels(x, y, visuals[at]) for x, y in written)
    points = tuple((min(round(x), right - 1), min(round(y), bottom - 1)) for x, y in exact)
    label = attributes.get("mention", "")
    times = (time,) if time is not None and visuals[at].layout.frames and grounding.within(time, visuals[at]) else ()
    if name == "point_box":
        return Mark("box", corners(*points), label, at, times) if len(points) == 2 else None
    kind: Kind = "point" if name == "point" else "polygon"
    return Mark(kind, points, label, at, times) if (len(points) == 1 if kind == "point" else len(points) > 2) else None
