"""Isaac's prompts for tasks, and the parser for its marks.

A *hint* in the system prompt, such as `<hint>BOX</hint>`, tells it which kind of mark to give. It then writes
`<point>`, `<point_box>` and `<polygon>` tags inside its prose, alone or in a `<collection>`:

    A <point_box mention="blue mug"> (120,340) (415,790) </point_box> sits there.
    <collection mention="bolt"> <point> (10,20) </point> <point> (990,1000) </point> </collection>

The attribute `mention` is the label, and `t` is a time. A shape inherits both from its collection.
"""

import html
import re
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from vlmdemo.families.grounding import (
    Grounding,
    describe_problems,
    guess_input,
    is_on_picture,
    is_within_clip,
    parse_seconds,
    sort_corners,
    to_pixels,
)
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer, Mark, Point

# A group for all of a tag's attributes. A value in quotes may hold `>`.
_ATTRIBUTES = r"""((?:[^"'<>]|"[^"]*+"|'[^']*+')*+)"""
# Its groups are the tag's name, its attributes and its body.
_SHAPE_SOURCE = rf"<(point_box|point|polygon)\b{_ATTRIBUTES}>([^<]*+)</\s*(?:point_box|point|polygon)\s*>"
# Its groups are the tag's attributes and its body. Collections do not nest.
_COLLECTION_SOURCE = rf"<collection\b{_ATTRIBUTES}>((?:(?!</?collection\b).)*+)</collection\s*>"
_SHAPE = re.compile(_SHAPE_SOURCE, re.IGNORECASE | re.DOTALL)
_COLLECTION_OR_SHAPE = re.compile(f"{_COLLECTION_SOURCE}|{_SHAPE_SOURCE}", re.IGNORECASE | re.DOTALL)
# The opening tag of a collection that is not closed, at the end of the prose before its first shape.
_UNCLOSED_COLLECTION = re.compile(rf"<collection\b{_ATTRIBUTES}>\s*\Z", re.IGNORECASE)
# Each match is a shape whose coordinates the model began, whether or not it can be drawn.
_SHAPE_START = re.compile(rf"<(?:point_box|point|polygon)\b{_ATTRIBUTES}>\s*+[(\[\d]", re.IGNORECASE)
# A name, and then a value in double quotes, in single quotes or bare.
_ATTRIBUTE = re.compile(r"""\b(\w++)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""")
_COORDINATE_PAIR = re.compile(r"\(\s*(\d{1,9})\s*,\s*(\d{1,9})\s*\)", re.ASCII)
_HINT_TAG = re.compile(r"<hint>([A-Z ]*)</hint>")
# Values are cut to this length, because Python refuses to read a character reference of thousands of digits.
_MAX_ATTRIBUTE_CHARS = 1000

_HINT_BY_TASK = {"point": "POINT", "count": "POINT", "detect": "BOX", "outline": "POLYGON"}
# These two are word for word as in Perceptron's SDK.
_SEGMENT_INSTRUCTION = "Your goal is to segment out the following categories: "
_OCR_INSTRUCTION = (
    "You are an OCR (Optical Character Recognition) system. "
    "Accurately detect, extract, and transcribe all readable text from the image."
)

_PARSER_SCRIPT = r"""
for shape in re.findall(r"<(?:point|point_box|polygon)\b[^>]*>([^<]*)", answer):
    print([in_pixels(x, y) for x, y in re.findall(r"\((\d+),\s*(\d+)\)", shape)])
"""


class _ShapeTag(NamedTuple):
    """The three groups of `_SHAPE`."""

    name: str
    attributes: str
    body: str


class IsaacGrounding(Grounding):
    task_prompts: ClassVar = {
        "point": "Point to the {object}.",
        "detect": "Find the {object}.",
        "outline": "Outline the {object}.",
        "count": "How many {object} are there? Point to each.",
    }
    limitation = "it sees only stills"  # The only task that it lacks is tracking.

    def write_parser_script(self) -> str:
        return _PARSER_SCRIPT

    def build_system_prompt(self, task: str, object_name: str, system: str) -> str:
        """Return the hints, then Perceptron's instruction for the task, and then the user's own system prompt."""
        if task == "read":
            instruction = _OCR_INSTRUCTION
        elif task == "count":
            instruction = ""
        elif task in _HINT_BY_TASK:
            instruction = _SEGMENT_INSTRUCTION + object_name
        else:
            return system
        # The task's hint and the user's own must share one tag.
        hints = _read_hints(system)
        if task in _HINT_BY_TASK:
            hints.add(_HINT_BY_TASK[task])
        hint_tag = f"<hint>{' '.join(sorted(hints))}</hint>" if hints else ""
        paragraphs = (hint_tag, instruction, _HINT_TAG.sub("", system))
        return "\n\n".join(paragraph.strip() for paragraph in paragraphs if paragraph.strip())

    def is_reasoning_requested(self, system: str) -> bool:
        return "THINK" in _read_hints(system)

    def parse(self, text: str, visuals: Sequence[Visual]) -> GroundedAnswer:
        if not visuals:
            return GroundedAnswer([text])
        answer = GroundedAnswer()
        prose_start = 0
        for tag in _COLLECTION_OR_SHAPE.finditer(text):
            inherited_attributes, shapes = _split_tag(tag)
            parsed_marks = [_build_mark(shape, inherited_attributes, visuals) for shape in shapes]
            marks = [mark for mark in parsed_marks if mark is not None]
            if not marks:
                continue  # The tag stays in the prose as it was written.
            answer.parts.append(_UNCLOSED_COLLECTION.sub("", text[prose_start : tag.start()]))
            answer.add_mention(inherited_attributes.get("mention") or marks[0].label, marks)
            prose_start = tag.end()
        answer.parts.append(text[prose_start:])
        left_out_count = len(_SHAPE_START.findall(text)) - len(answer.marks)
        answer.note = describe_problems(answer, visuals, left_out_count, is_input_guessed=True)
        return answer


def _read_hints(system: str) -> set[str]:
    return {hint for tag_body in _HINT_TAG.findall(system) for hint in tag_body.split()}


def _split_tag(tag: re.Match[str]) -> tuple[dict[str, str], list[_ShapeTag]]:
    """Return a collection's attributes and its shapes. A shape on its own is like a collection without attributes."""
    collection_attributes, collection_body, *shape_groups = tag.groups()
    if collection_body is None:
        return {}, [_ShapeTag(*shape_groups)]
    shapes = [_ShapeTag(*groups) for groups in _SHAPE.findall(collection_body)]
    return _parse_attributes(collection_attributes), shapes


def _parse_attributes(text: str) -> dict[str, str]:
    """Return those of a tag's attributes that a mark uses."""
    attributes = {}
    for name, double_quoted, single_quoted, bare in _ATTRIBUTE.findall(text):
        if name.lower() in ("mention", "t"):
            value = double_quoted or single_quoted or bare
            attributes[name.lower()] = html.unescape(value[:_MAX_ATTRIBUTE_CHARS])
    return attributes


def _build_mark(shape: _ShapeTag, inherited_attributes: dict[str, str], visuals: Sequence[Visual]) -> Mark | None:
    """Return a shape as a mark, or None if it cannot be drawn."""
    attributes = inherited_attributes | _parse_attributes(shape.attributes)
    label = attributes.get("mention", "")
    time_s = parse_seconds(attributes.get("t", ""))
    input_index = guess_input(visuals, has_time=time_s is not None)
    visual = visuals[input_index]
    times: tuple[float, ...] = ()
    if time_s is not None and visual.layout.frames and is_within_clip(time_s, visual):
        times = (time_s,)

    points = _parse_points(shape.body, visual)
    name = shape.name.lower()
    if name == "point" and len(points) == 1:
        return Mark("point", points, label, input_index, times)
    if name == "point_box" and len(points) == 2:
        return Mark("box", sort_corners(*points), label, input_index, times)
    if name == "polygon" and len(points) >= 3:
        return Mark("polygon", points, label, input_index, times)
    return None


def _parse_points(body: str, visual: Visual) -> tuple[Point, ...]:
    """Return a shape's points, rounded to pixels, or none at all if it is malformed or off the picture."""
    coordinates = [(int(x), int(y)) for x, y in _COORDINATE_PAIR.findall(body)]
    # One unreadable pair spoils them all, since a polygon that lacks a corner would be another shape.
    if not coordinates or len(coordinates) != body.count("("):
        return ()
    if not is_on_picture(coordinates):
        return ()
    # As in Perceptron's SDK, a point is rounded, and is at most the last pixel.
    _, _, right, bottom = visual.media.box
    points = []
    for model_x, model_y in coordinates:
        x, y = to_pixels(model_x, model_y, visual)
        points.append((min(round(x), right - 1), min(round(y), bottom - 1)))
    return tuple(points)
