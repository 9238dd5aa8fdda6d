"""The parser for marks that are written as numbers in brackets, with or without tags around them.

    <ref>mug</ref><box>[[100, 250, 500, 750], [520, 250, 900, 750]]</box>
    <|object_ref_start|>mug<|object_ref_end|><|box_start|>(100,250),(500,750)<|box_end|>
    mug[[100, 250, 500, 750]]

The tags are special tokens, which most servers drop, so the last form is what the first one often arrives as.
"""

import re
from typing import Literal

from vlmdemo.families.grounding import BuildMark, ParsedAnswer
from vlmdemo.families.marks import GroundedAnswer

# What numbers without tags are taken for. "boxes" leaves them in the prose too, since they may be something else.
Untagged = Literal["nothing", "boxes", "marks"]

# Every repeat that can fail is bounded, so that any text takes linear time.
_SPACE = r"\s{0,40}+"
_NUMBER = r"-?\d{1,9}+(?:\.\d{1,20}+)?+"
_PAIR = rf"{_NUMBER}{_SPACE},{_SPACE}{_NUMBER}"
_GROUP = rf"[\[(<]{_SPACE}{_PAIR}(?:{_SPACE},{_SPACE}{_PAIR})?+{_SPACE}[\])>]"
_REFERENCE = r"(?:<ref>|<\|object_ref_start\|>)(?P<label>[^<]{0,200}+)(?:</ref>|<\|object_ref_end\|>)"
_RUN = re.compile(
    rf"(?:{_REFERENCE}{_SPACE})?"
    rf"(?P<tag>(?:<box>|<point>|<\|box_start\|>|<\|begin_of_box\|>){_SPACE})?"
    rf"(?P<bracket>\[{_SPACE})?(?P<groups>{_GROUP}(?:{_SPACE},{_SPACE}{_GROUP})*+)(?(bracket)(?:{_SPACE}\])?)"
    rf"(?:{_SPACE}(?:</box>|</point>|<\|box_end\|>|<\|end_of_box\|>))?",
    re.ASCII,
)
_MAX_LABEL_CHARS = 60
_WORDS_BEFORE = re.compile(rf"\w[\w '-]{{0,{_MAX_LABEL_CHARS}}}+\Z")
_CODE_FENCE = re.compile(r"^```\w*+\n?", re.MULTILINE)


def parse_number_lists(text: str, build_mark: BuildMark, untagged: Untagged, has_points: bool) -> ParsedAnswer:
    """Replace each run of coordinates by a mention of its marks, and count those that could not be drawn.

    `has_points` says that the model was asked for points, so that two pairs of numbers are not one box.
    """
    answer = GroundedAnswer()
    prose_start = 0
    left_out_count = 0
    for run in _RUN.finditer(text):
        is_certain = bool(run["tag"]) or untagged == "marks"
        groups = _read_groups(run["groups"], has_points)
        if not is_certain:
            groups = [numbers for numbers in groups if untagged == "boxes" and len(numbers) == 4]
        before = text[max(prose_start, run.start() - _MAX_LABEL_CHARS) : run.start()]
        attached_words = "" if run["label"] or not is_certain else _find_attached_words(before)
        label = (run["label"] or attached_words).strip()
        built_marks = [build_mark(numbers, label, None) for numbers in groups]
        marks = list(dict.fromkeys(mark for mark in built_marks if mark))  # A mark that the model repeats counts once.
        left_out_count += built_marks.count(None)
        if marks:
            answer.parts.append(text[prose_start : run.start() - len(attached_words)])
            answer.add_mention(label if is_certain else run[0], marks)
            prose_start = run.end()
    answer.parts.append(text[prose_start:])
    if answer.marks and untagged == "marks":  # A mention inside a block of code could not be shown as one.
        answer.parts = [_CODE_FENCE.sub("", part) if isinstance(part, str) else part for part in answer.parts]
    return ParsedAnswer(answer, left_out_count)


def _read_groups(text: str, has_points: bool) -> list[list[float]]:
    """Return the numbers of each mark in a run: four for a box, and two for a point."""
    groups = [[float(number) for number in re.findall(_NUMBER, group)] for group in re.findall(_GROUP, text)]
    are_corners = not has_points and len(groups) % 2 == 0 and all(len(numbers) == 2 for numbers in groups)
    if are_corners:
        return [corner + opposite for corner, opposite in zip(groups[::2], groups[1::2], strict=True)]
    return groups


def _find_attached_words(before: str) -> str:
    """Return the words that run into the coordinates without a space, as a label does once its tags are dropped."""
    words = _WORDS_BEFORE.search(before)
    return words[0] if words and not before.endswith(" ") else ""
