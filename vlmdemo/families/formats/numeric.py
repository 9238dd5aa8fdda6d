"""The grounding of any model that writes plain numbers, whose order and scale the user can therefore correct."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from vlmdemo.core.box_format import BoxFormat
from vlmdemo.families.formats.json_entries import EntryParser, is_empty_list
from vlmdemo.families.formats.number_lists import Untagged, parse_number_lists
from vlmdemo.families.grounding import (
    BuildMark,
    Extent,
    Grounding,
    ParsedAnswer,
    describe_problems,
    guess_input,
    is_on_picture,
    is_within_clip,
    sort_corners,
    to_pixels,
)
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer, Mark

_SPECK_PX = 4
_USUAL_ENTRIES = EntryParser(
    box_keys=("bbox_2d", "box_2d", "bbox", "box", "bounding_box"), point_keys=("point_2d", "point")
)

_FIND_NUMBERS_SCRIPT = r"""
pair = r"-?\d+\.?\d*\s*,\s*-?\d+\.?\d*"
for numbers in re.findall(rf"[\[(<]\s*({pair}(?:BETWEEN_PAIRS{pair})?)\s*[\])>]", answer):
    values = [float(number) for number in re.findall(r"-?\d+\.?\d*", numbers)]
"""
_ARRANGE_SCRIPTS = {
    "xyxy": "    points = list(zip(values[::2], values[1::2]))\n",
    "yxyx": "    points = list(zip(values[1::2], values[::2]))  # The model writes y first.\n",
    "xywh": (
        "    values[2:] = [start + length for start, length in zip(values, values[2:])]  # A size becomes a corner.\n"
        "    points = list(zip(values[::2], values[1::2]))\n"
    ),
}
_CENTRE_SCRIPT = "    points = [[sum(axis) / len(axis) for axis in zip(*points)]]  # The centre of a box.\n"
_PRINT_SCRIPT = "    print([in_pixels(x, y) for x, y in points])\n"


@dataclass(frozen=True)
class NumericGrounding(Grounding):
    """A format's prompts, and the parser for one answer. The prompts never depend on the two fields."""

    stated_format: BoxFormat | None = None  # What the user says that the numbers mean.
    task: str | None = None  # What the answer was asked for.

    own_format: ClassVar[BoxFormat] = BoxFormat("xyxy", "1000")
    is_documented: ClassVar[bool] = True  # Whether the model's maker states `own_format`. If not, we assume it.
    is_correctable: ClassVar[bool] = True  # If not, its markup fixes what the numbers mean.
    entry_parser: ClassVar[EntryParser] = _USUAL_ENTRIES
    writes_bare_boxes: ClassVar[bool] = False  # Whether its boxes may arrive with neither JSON nor tags around them.
    writes_points: ClassVar[bool] = True  # If not, Point asks it for boxes and takes their centres.
    limitation = "it gives points and boxes only"

    @property
    def box_format(self) -> BoxFormat:
        return self.stated_format if self.stated_format and self.is_correctable else self.own_format

    @property
    def is_assumed(self) -> bool:
        return not (self.stated_format or self.is_documented)

    def measure_extent(self, visual: Visual) -> Extent:
        if self.box_format.scale == "pixels":
            layout = visual.layout
            left, top, right, bottom = layout.seen
            sent_width, sent_height = layout.sent_size
            canvas_width, canvas_height = layout.canvas
            seen_width = round(sent_width * (right - left) / canvas_width)
            seen_height = round(sent_height * (bottom - top) / canvas_height)
            return max(seen_width, 1), max(seen_height, 1)
        scale = int(self.box_format.scale)
        return scale, scale

    def parse(self, text: str, visuals: Sequence[Visual]) -> GroundedAnswer:
        if not visuals:
            return GroundedAnswer([text])
        if is_empty_list(text) and (self.is_documented or self._is_asked_for_marks):
            return GroundedAnswer(["Nothing found."])
        answer, left_out_count = self.find_marks(text, partial(self._build_mark, visuals))
        answer.has_coordinates = self.is_correctable and bool(answer.marks or left_out_count)
        answer.note = describe_problems(answer, visuals, left_out_count, is_input_guessed=True)
        if answer.has_coordinates and self.is_assumed:
            answer.assumed_format = str(self.box_format)
            assumption = f"The box format is assumed to be {self.box_format}: this model's own is not known."
            if _are_all_specks(answer.marks):
                assumption += " Its boxes are too small to see, so it may have written fractions: try xyxy/1."
            answer.note = f"{assumption} {answer.note}".strip()
        return answer

    def find_marks(self, text: str, build_mark: BuildMark) -> ParsedAnswer:
        """Parse the answer's JSON entries, or its lists of numbers if it has no entry."""
        # A model whose format has to be stated may be a fine-tune, with other keys than its base model's.
        entry_parser = _USUAL_ENTRIES if self.stated_format else self.entry_parser
        parsed = entry_parser.parse(text, build_mark)
        if parsed.answer.marks or parsed.left_out_count:
            return parsed
        return parse_number_lists(text, build_mark, self._choose_untagged(), self._expects_points)

    def write_parser_script(self) -> str:
        between_pairs = r"\s*,\s*" if self._expects_points else r"\)?\s*,\s*\(?"
        return _FIND_NUMBERS_SCRIPT.replace("BETWEEN_PAIRS", between_pairs) + self.write_printing_script()

    def write_printing_script(self) -> str:
        """Return the body of the script's loop, which prints the mark whose numbers are in `values`."""
        centre = _CENTRE_SCRIPT if self._takes_centres else ""
        return _ARRANGE_SCRIPTS[self.box_format.order] + centre + _PRINT_SCRIPT

    @property
    def _is_asked_for_marks(self) -> bool:
        return self.task in ("point", "detect")

    @property
    def _expects_points(self) -> bool:
        return self.task == "point" and self.writes_points

    @property
    def _takes_centres(self) -> bool:
        return self.task == "point" and not self.writes_points

    def _choose_untagged(self) -> Untagged:
        if self._is_asked_for_marks:
            return "marks"
        return "boxes" if self.writes_bare_boxes or self.stated_format else "nothing"

    def _build_mark(
        self, visuals: Sequence[Visual], numbers: Sequence[float], label: str, time_s: float | None
    ) -> Mark | None:
        """Return the point or box that these numbers stand for, or None if it lies outside the picture or the clip."""
        input_index = guess_input(visuals, has_time=time_s is not None)
        visual = visuals[input_index]
        times: tuple[float, ...] = ()
        if time_s is not None and visual.layout.frames:
            if not is_within_clip(time_s, visual):
                return None
            times = (time_s,)

        extent = self.measure_extent(visual)
        points = self.box_format.arrange(numbers)
        if self._takes_centres:
            xs, ys = zip(*points, strict=True)
            points = [(sum(xs) / len(xs), sum(ys) / len(ys))]
        if not is_on_picture(points, extent):
            return None
        pixels = [to_pixels(x, y, visual, extent) for x, y in points]
        if len(pixels) == 1:
            return Mark("point", (pixels[0],), label, input_index, times)
        return Mark("box", sort_corners(*pixels), label, input_index, times)


def _are_all_specks(marks: Sequence[Mark]) -> bool:
    """Return whether there are boxes, and each is under a few pixels both wide and high."""
    bounds = [mark.bounds for mark in marks if mark.kind == "box"]
    return bool(bounds) and all(max(right - left, bottom - top) < _SPECK_PX for left, top, right, bottom in bounds)


class AssumedGrounding(NumericGrounding):
    """Asks a model of no known format for boxes in a stated form, and assumes that it keeps to that form."""

    task_prompts: ClassVar = {
        "detect": (
            "Find every {object} in this image. Answer only with a JSON list that has one entry for each, in the form "
            '{{"bbox_2d": [x_min, y_min, x_max, y_max], "label": "name"}}. Scale the coordinates from 0 at the left '
            "and top edges to 1000 at the right and bottom edges. If there is none, answer []."
        ),
        "point": (
            "Point to every {object} in this image. Answer only with a JSON list that has one entry for each, in the "
            'form {{"point_2d": [x, y], "label": "name"}}. Scale the coordinates from 0 at the left and top edges to '
            "1000 at the right and bottom edges. If there is none, answer []."
        ),
    }
    is_documented = False
