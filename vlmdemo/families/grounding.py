"""How a family is asked to do a task, and how its answer is read. The base class is a model that cannot point."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from vlmdemo.core.units import plural
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer, Point
from vlmdemo.families.request import TASKS, TASKS_WITH_OBJECT, Turn
from vlmdemo.media import Clip, Media

SCALE = 1000  # every family gives coordinates in thousandths of the picture

_PLAIN = {
    "describe": "Describe this {medium} in detail.",
    "read": "Read all the text in this {medium}.",
    "count": "How many {object} are there?",
}


class Grounding:
    wordings: ClassVar[dict[str, str]] = {}  # by task, in place of the plain ones or beyond them
    limitation: ClassVar[str] = "it answers in words only"  # why it cannot do the others
    parser_script: ClassVar[str] = (
        ""  # Python for a user's own program, which prints the places in `answer` by `in_pixels`
    )

    def can_do(self, task: str) -> bool:
        return task in self.wordings or task in _PLAIN

    def phrase_tasks(self, turns: Sequence[Turn], system: str) -> tuple[list[Turn], str]:
        """The conversation with each task put in this family's words."""
        worded, media = list[Turn](), tuple[Media, ...]()
        for turn in turns:
            media = turn.media or media
            worded.append(self._phrase_task(turn, turn.task, media) if turn.task else turn)
        last = turns[-1]
        return worded, self.system(last.task, _bare(_find_object(last)), system) if last.task else system

    def wording(self, task: str, media: Sequence[Media]) -> str:
        # A task that only an earlier model could do stays in the history in everyday words.
        return self.wordings.get(task) or _PLAIN.get(task) or TASKS[task] + ": {object}."

    def system(self, task: str, target: str, system: str) -> str:
        return system

    def is_reasoning_requested(self, system: str) -> bool:
        """Whether this system prompt switches reasoning on."""
        return False

    def parse(self, text: str, visuals: Sequence[Visual]) -> GroundedAnswer:
        """Takes any text, cut off anywhere, and never raises."""
        return GroundedAnswer([text])

    def _phrase_task(self, turn: Turn, task: str, media: Sequence[Media]) -> Turn:
        medium = "video" if has_clip(media) else "image"
        words = self.wording(task, media).format(object=_bare(_find_object(turn)), medium=medium)
        if task in TASKS_WITH_OBJECT:
            return replace(_replace_object(turn, words), task=None)
        return replace(turn.wrap_text(before=f"{words} "), task=None)


def _find_object_index(turn: Turn) -> int | None:
    """Return which part names the task's object: the last text that is not blank. Earlier texts are context."""
    indices = [index for index, part in enumerate(turn.parts) if isinstance(part, str) and part.strip()]
    return indices[-1] if indices else None


def _find_object(turn: Turn) -> str:
    index = _find_object_index(turn)
    return "" if index is None else str(turn.parts[index])


def _replace_object(turn: Turn, prompt: str) -> Turn:
    index = _find_object_index(turn)
    if index is None:
        return turn.with_text(prompt)
    return replace(turn, parts=(*turn.parts[:index], prompt, *turn.parts[index + 1 :]))


def has_clip(media: Sequence[Media]) -> bool:
    return any(isinstance(item, Clip) for item in media)


def in_pixels(x: float, y: float, visual: Visual) -> Point:
    """The model measures the padded canvas; the result is in the whole original's pixels, and lies within the input."""
    (width, height), (right, bottom) = visual.layout.canvas, visual.media.size
    x, y = visual.media.map_to_whole(min(max(x * width / SCALE, 0), right), min(max(y * height / SCALE, 0), bottom))
    return round(x, 2), round(y, 2)


def corners(one: Point, other: Point) -> tuple[Point, Point]:
    (left, right), (top, bottom) = sorted((one[0], other[0])), sorted((one[1], other[1]))
    return (left, top), (right, bottom)


def touches_picture(points: Sequence[Point]) -> bool:
    """Return whether a mark, in the model's coordinates, can be drawn. What only sticks out is cut off at the edge."""
    xs, ys = zip(*points, strict=True)
    return max(xs) >= 0 and max(ys) >= 0 and min(xs) <= SCALE and min(ys) <= SCALE


def number(text: object) -> float | None:
    found = re.fullmatch(r"""[\s"']*(-?\d{1,9}(?:\.\d{0,20})?)\s*+(?:s|seconds?)?[\s"']*""", str(text), re.ASCII)
    return float(found[1]) if found else None


def seconds(text: object) -> float | None:
    """A number, or a clock's reading such as 00:02.50 or 1:02:03."""
    bare = str(text).strip(" \"'<>")
    if found := re.fullmatch(r"(?:(\d{1,3}):)?(\d{1,4}):(\d\d?(?:\.\d{1,9})?)", bare, re.ASCII):
        return int(found[1] or 0) * 3600 + int(found[2]) * 60 + float(found[3])
    return number(bare)


def within(time: float, visual: Visual) -> bool:
    """Prompts round their times, so a model may name one a little past the end."""
    return 0 <= time <= visual.layout.timeline.duration + 0.5


def unnumbered(visuals: Sequence[Visual], timed: bool) -> int:
    """The input meant by a format that names none: the last clip if there is a time, or else the last input."""
    clips = [at for at, visual in enumerate(visuals) if visual.layout.frames]
    return clips[-1] if timed and clips else len(visuals) - 1


def noted(
    grounded: GroundedAnswer, visuals: Sequence[Visual], left_out: int, names_input: bool = False
) -> GroundedAnswer:
    """Says what became of the marks that could not be drawn as the model wrote them."""
    notes = []
    if grounded.marks and len(visuals) > 1 and not names_input:
        notes.append("This model does not say which input it means, so its marks are drawn on the last.")
    if left_out:
        notes.append(f"Left out as malformed or out of range: {plural(left_out, 'mark')}.")
    if untimed := sum(bool(visuals[mark.input].layout.frames) and not mark.times for mark in grounded.marks):
        notes.append(f"With no time that fits the clip, and so shown on every frame: {plural(untimed, 'mark')}.")
    grounded.note = " ".join(notes)
    return grounded


def _bare(target: str) -> str:
    """Return the object without a leading "all", "every" or "the", since each wording brings its own."""
    target = target.strip().rstrip(".?")
    first, _, rest = target.partition(" ")
    # Two capitals in a row begin a name, such as All Stars.
    begins_name = first[:1].isupper() and rest[:1].isupper() and not rest.lower().startswith("the ")
    if first.lower() in ("all", "every") and rest.strip() and not begins_name:
        target = rest.lstrip()
    return re.sub(r"^the (?=\S)", "", target, flags=re.IGNORECASE)
