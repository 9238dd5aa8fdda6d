"""How a family is asked to do a task, and how the marks in its answer are parsed.

*Grounding* is a model's ability to say where in a picture something is. Each family that has it subclasses
`Grounding`, and builds its parser from the functions at the end of this module.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from vlmdemo.core.units import plural
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer, Mark, Point
from vlmdemo.families.page_prompts import PLAIN_PAGE_PROMPT
from vlmdemo.families.request import TASKS, TASKS_WITH_OBJECT, Turn
from vlmdemo.media import Clip, Media

COORDINATE_SCALE = 1000  # Every family gives coordinates in thousandths of the picture.

Extent = tuple[float, float]  # The x and y that a model writes for the bottom right corner of its picture.
_THOUSANDTHS = (COORDINATE_SCALE, COORDINATE_SCALE)
# Takes two or four numbers as a model wrote them, a label and any time. Returns None if they cannot be drawn.
BuildMark = Callable[[Sequence[float], str, float | None], Mark | None]

# The prompts for the tasks that any model can do in words. `{medium}` becomes "image" or "video".
PLAIN_PROMPTS = {
    "describe": "Describe this {medium} in detail.",
    "read": "Read all the text in this {medium}.",
    "markdown": PLAIN_PAGE_PROMPT,
    "count": "How many {object} are there?",
    "when": "Find the moments of this {medium} that show: {object}",  # Only a follow-up question gets these words.
}

# Prompts round their times, so a model may name one a little past the end of the clip.
TIME_TOLERANCE_S = 0.5
# A number that may be in quotes, and may be followed by "s" or "seconds".
_NUMBER = re.compile(r"""[\s"']*(-?\d{1,9}(?:\.\d{0,20})?)\s*+(?:s|seconds?)?[\s"']*""", re.ASCII)
_CLOCK_TIME = re.compile(r"(?:(?P<hours>\d{1,3}):)?(?P<minutes>\d{1,4}):(?P<seconds>\d\d?(?:\.\d{1,9})?)", re.ASCII)


class ParsedAnswer(NamedTuple):
    answer: GroundedAnswer
    left_out_count: int  # The marks that the model began, but that cannot be drawn.


class Grounding:
    """A family's prompts for tasks, and its parser for marks. This base class is for a model that cannot point."""

    # The family's prompt for each task. These add to `PLAIN_PROMPTS`, and win over them.
    task_prompts: ClassVar[dict[str, str]] = {}
    # Why it cannot do the other tasks. This ends the sentence "X cannot point: ...".
    limitation: ClassVar[str] = "it answers in words only"

    def write_parser_script(self) -> str:
        """Return Python that prints the marks, for the scripts that chat/export writes for a user to repeat an answer.

        It may use `re`, the text `answer`, `areas`, which has an entry for each image, and `in_pixels(x, y, index)`,
        which takes the model's coordinates as strings or numbers. Without an index, that assumes the image that
        `parse` did.
        """
        return ""

    def measure_extent(self, visual: Visual) -> Extent:
        """Return the coordinates that the model writes for the bottom right corner of this input."""
        return _THOUSANDTHS

    def can_do(self, task: str) -> bool:
        return task in self.task_prompts or task in PLAIN_PROMPTS

    def phrase_tasks(self, turns: Sequence[Turn], system: str) -> tuple[list[Turn], str]:
        """Return the turns and the system prompt, with each task put in this family's words."""
        phrased_turns = []
        latest_media: tuple[Media, ...] = ()  # A task without media of its own is about the ones before it.
        for turn in turns:
            if turn.media:
                latest_media = turn.media
            if turn.task:
                turn = self._phrase_task(turn, turn.task, latest_media)
            phrased_turns.append(turn)
        last_turn = turns[-1]
        if last_turn.task:
            system = self.build_system_prompt(last_turn.task, _read_object_name(last_turn), system)
        return phrased_turns, system

    def choose_task_prompt(self, task: str, media: Sequence[Media]) -> str:
        """Return the prompt for a task on these media, with `{object}` and `{medium}` still to be filled in."""
        if task in self.task_prompts:
            return self.task_prompts[task]
        if task in PLAIN_PROMPTS:
            return PLAIN_PROMPTS[task]
        # This model cannot do the task, but the user asked it of another before switching. It stays in the history.
        return TASKS[task] + ": {object}."

    def build_system_prompt(self, task: str, object_name: str, system: str) -> str:
        """Return the user's system prompt with whatever the family needs there for this task."""
        return system

    def is_reasoning_requested(self, system: str) -> bool:
        """Return whether this system prompt switches the model's reasoning on."""
        return False

    def parse(self, text: str, visuals: Sequence[Visual]) -> GroundedAnswer:
        """Turn the markup in an answer into marks. This takes any text, cut off anywhere, and never raises."""
        return GroundedAnswer([text])

    def _phrase_task(self, turn: Turn, task: str, media: Sequence[Media]) -> Turn:
        medium = "video" if has_clip(media) else "image"
        prompt = self.choose_task_prompt(task, media).format(object=_read_object_name(turn), medium=medium)
        if task in TASKS_WITH_OBJECT:
            phrased = _replace_object_name(turn, prompt)
        else:
            phrased = turn.wrap_text(before=f"{prompt} ")
        return replace(phrased, task=None)


def has_clip(media: Sequence[Media]) -> bool:
    return any(isinstance(item, Clip) for item in media)


def _find_object_part(turn: Turn) -> int | None:
    """Return the index of the part that names a task's object, which is the last text that is not blank.

    Any earlier texts, such as captions between pictures, are context and stay as they are.
    """
    indices = [index for index, part in enumerate(turn.parts) if isinstance(part, str) and part.strip()]
    return indices[-1] if indices else None


def _read_object_name(turn: Turn) -> str:
    index = _find_object_part(turn)
    if index is None:
        return ""
    return _strip_determiners(str(turn.parts[index]))


def _replace_object_name(turn: Turn, prompt: str) -> Turn:
    index = _find_object_part(turn)
    if index is None:
        return turn.with_text(prompt)
    return replace(turn, parts=(*turn.parts[:index], prompt, *turn.parts[index + 1 :]))


def _strip_determiners(object_name: str) -> str:
    """Return the name without a leading "all", "every" or "the", since each task's prompt brings its own."""
    object_name = object_name.strip().rstrip(".?")
    first_word, _, rest = object_name.partition(" ")
    # Two capitalized words in a row begin a proper name, such as All Stars.
    is_proper_name = first_word[:1].isupper() and rest[:1].isupper() and not rest.lower().startswith("the ")
    if first_word.lower() in ("all", "every") and rest.strip() and not is_proper_name:
        object_name = rest.lstrip()
    return re.sub(r"^the (?=\S)", "", object_name, flags=re.IGNORECASE)


def to_pixels(x: float, y: float, visual: Visual, extent: Extent = _THOUSANDTHS) -> Point:
    """Convert a model's coordinates to the pixels of the whole original, clamped so that they lie within the input.

    The model measures what it sees. That is the padded canvas, less what its processor crops away, of an input that
    may be only a region of the original.
    """
    left, top, right, bottom = visual.layout.seen
    width, height = visual.media.size
    input_x = min(max(left + x * (right - left) / extent[0], left), right, width)
    input_y = min(max(top + y * (bottom - top) / extent[1], top), bottom, height)
    original_x, original_y = visual.media.map_to_whole(input_x, input_y)
    return round(original_x, 2), round(original_y, 2)


def sort_corners(corner: Point, opposite: Point) -> tuple[Point, Point]:
    """Return a box's top left and bottom right, given any two opposite corners."""
    left, right = sorted((corner[0], opposite[0]))
    top, bottom = sorted((corner[1], opposite[1]))
    return (left, top), (right, bottom)


def is_on_picture(points: Sequence[Point], extent: Extent = _THOUSANDTHS) -> bool:
    """Return whether a mark, in the model's coordinates, touches the picture. What sticks out is cut off later."""
    xs, ys = zip(*points, strict=True)
    return max(xs) >= 0 and max(ys) >= 0 and min(xs) <= extent[0] and min(ys) <= extent[1]


def is_within_clip(time_s: float, visual: Visual) -> bool:
    return 0 <= time_s <= visual.layout.timeline.duration + TIME_TOLERANCE_S


def parse_number(text: str) -> float | None:
    """Return the number that a model wrote, or None if the text is anything else."""
    match = _NUMBER.fullmatch(text)
    return float(match[1]) if match else None


def parse_seconds(text: str) -> float | None:
    """Return the seconds in a number or in a clock time such as 00:02.50 or 1:02:03, or None if it is neither."""
    text = text.strip(" \"'<>")
    clock = _CLOCK_TIME.fullmatch(text)
    if clock is None:
        return parse_number(text)
    return int(clock["hours"] or 0) * 3600 + int(clock["minutes"]) * 60 + float(clock["seconds"])


def guess_input(visuals: Sequence[Visual], has_time: bool) -> int:
    """Return the index of the input that a mark is on, for a format that does not say.

    That is the last clip if the mark has a time, and otherwise the last input.
    """
    clip_indices = [index for index, visual in enumerate(visuals) if visual.layout.frames]
    if has_time and clip_indices:
        return clip_indices[-1]
    return len(visuals) - 1


def describe_problems(
    answer: GroundedAnswer, visuals: Sequence[Visual], left_out_count: int, is_input_guessed: bool
) -> str:
    """Return the note that says what became of the marks that could not be drawn as the model wrote them."""
    sentences = []
    if is_input_guessed and answer.marks and len(visuals) > 1:
        sentences.append("This model does not say which input it means, so its marks are drawn on the last.")
    if left_out_count:
        sentences.append(f"Left out as malformed or out of range: {plural(left_out_count, 'mark')}.")
    untimed = [mark for mark in answer.marks if visuals[mark.input].layout.frames and not mark.times]
    if untimed:
        count = plural(len(untimed), "mark")
        sentences.append(f"With no time that fits the clip, and so shown on every frame: {count}.")
    return " ".join(sentences)
