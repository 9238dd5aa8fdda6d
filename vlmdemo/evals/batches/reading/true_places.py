"""Converts a table's true boxes and points to corners in pixels, and checks them against their pictures.

A *place* is the four numbers of a box or the two of a point. Errors about one cell lack a subject, as those of
`cell_values` do.
"""

import json
import math
import tempfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from vlmdemo.core.box_format import ORDERS, BoxFormat
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.controls import ControlNames
from vlmdemo.evals.batches.questions import BatchSpec, Question
from vlmdemo.evals.batches.reading.cell_values import check_corners, parse_container, parse_coordinates
from vlmdemo.evals.batches.reading.headings import normalize_heading
from vlmdemo.evals.batches.reading.sheets import Row
from vlmdemo.media import Size, open_media, parse_pages

Place = list[float]

_CORNERS_IN_PIXELS = BoxFormat("xyxy", "pixels")
_COCO_FORMAT = BoxFormat("xywh", "pixels")
_CORNERS_IN_FRACTIONS = BoxFormat("xyxy", "1")
# These headings stand for corners. COCO's `bbox` is used for both corners and sizes, so it says nothing.
_CORNER_HEADINGS = ("boxes", "box", "points", "point")
# The headings by which a benchmark is known, with the format of its `bbox`.
_FORMATS_BY_LAYOUT = {
    ("img_filename", "ui_type", "img_size"): _CORNERS_IN_PIXELS,  # ScreenSpot-Pro
    ("img_filename", "instruction", "data_type"): _COCO_FORMAT,  # ScreenSpot and its second version
    ("image", "instruction", "data_type", "data_source"): _CORNERS_IN_FRACTIONS,  # Their copies on Hugging Face
}
_MAX_OVERSHOOT = 0.1  # People draw boxes a little past the edge, but not by more than this share of the picture.
_MAX_SHAPE_DIFFERENCE = 0.02  # A resized copy keeps the ratio of its sides to within this share.
_DECIMALS = 2
_MAX_CHECKED_FILES = 200  # A wrong format shows in the first pictures, so the rest are opened only for their scale.
_MAX_CACHED_SIZES = 2**14


class PlaceReader:
    """Reads the places of one table, which are all in one format."""

    def __init__(self, spec: BatchSpec, cells: Sequence[tuple[Row, Any]], heading: str | None) -> None:
        """Settle the format from the user's choice, or else from each row and its cell of places.

        `heading` is that of the places, if they have one column that is only for them.
        """
        stated_format = BoxFormat.parse(spec.label_format) if spec.label_format else None
        known_format = stated_format or _find_evident_format(cells, spec.controls)
        layout_format = None if known_format else _find_format_of_layout(cells)
        self._format = known_format or layout_format or _CORNERS_IN_PIXELS
        self._controls = spec.controls
        self._is_format_stated = bool(stated_format)
        self._is_format_assumed = not known_format
        has_telling_heading = heading is None or normalize_heading(heading) in _CORNER_HEADINGS
        # A count is the same in either reading.
        self._may_be_sizes = not (known_format or layout_format or has_telling_heading or spec.task == "count")
        self._box_with_two_readings: Place | None = None
        # For a sample, the stated sizes of a large set are trusted once the first pictures have borne them out.
        self._doubts_stated_sizes = spec.limit is None
        self._checked_files: set[str] = set()
        self._notes: dict[str, str] = {}  # One of each kind.

    @property
    def notes(self) -> list[str]:
        return list(self._notes.values())

    def read(self, cell: Any, question: Question, stated_size: Size | None) -> str | None:
        """Return a cell's places in pixels as JSON, or None if they do not belong to the question's picture.

        `stated_size` is the size of the picture on which they were drawn, if the table gives it.
        """
        written = parse_coordinates(cell)
        places = [[number for point in self._format.arrange(place) for number in point] for place in written]
        self._check_corners(places)
        if places and not self._is_format_stated:
            self._note_format(places)

        is_in_pixels = self._format.scale == "pixels"
        if len(self._checked_files) < _MAX_CHECKED_FILES:
            self._checked_files.add(question.file)
        is_checked = question.file in self._checked_files or (stated_size and self._doubts_stated_sizes)
        needs_size = places and (is_checked or not is_in_pixels)
        size = _measure_picture(question) if needs_size else None
        if size is None:  # If the file cannot be opened, its cells fail without being scored.
            return json.dumps(places)
        if not is_in_pixels:
            places = _scale(places, (int(self._format.scale),) * 2, size)
        elif stated_size and stated_size != size:
            self._doubts_stated_sizes = True
            if not self._note_other_size(question.file, stated_size, size):
                return None
            places = _scale(places, stated_size, size)
        self._check_inside(places, question.file, size)
        self._try_as_sizes(places, size)
        return json.dumps(places)

    def refuse_two_readings(self) -> None:
        """Raise an error if all the boxes that were read fit their pictures both as corners and as sizes."""
        if self._may_be_sizes and self._box_with_two_readings:
            control = self._controls.name_label_format(_CORNERS_IN_PIXELS, _COCO_FORMAT)
            raise UserError(
                f"does not show whether a box such as {_show(self._box_with_two_readings)} ends in a corner, "
                f"or in a width and a height. Choose {control}."
            )

    def _try_as_sizes(self, places: Sequence[Place], size: Size) -> None:
        """Record what a picture shows about reading the last two numbers of its boxes as a width and a height."""
        for left, top, width, height in (place for place in places if len(place) == 4):
            if _is_outside([left, top, left + width, top + height], size):
                self._may_be_sizes = False
            elif (left or top) and not self._box_with_two_readings:  # From the origin, both readings are one box.
                self._box_with_two_readings = [left, top, width, height]

    def _check_corners(self, places: list[Place]) -> None:
        try:
            check_corners(places, may_be_small=not self._is_format_assumed or self._format.scale != "pixels")
        except UserError as error:
            are_fractions = all(max(place) <= 1 for place in places)
            likely_formats = [_CORNERS_IN_FRACTIONS, BoxFormat("xywh", "1")] if are_fractions else [_COCO_FORMAT]
            control = self._controls.name_label_format(*likely_formats)
            raise UserError(f"{error}. Say how it is written, such as with {control}") from None

    def _note_format(self, places: Sequence[Place]) -> None:
        unit = "pixels" if self._format.scale == "pixels" else "fractions of the picture"
        if any(len(place) == 4 for place in places):
            reading = f"boxes are read as {ORDERS[self._format.order]}"
        else:
            reading = "points are read as x, y"
        control = self._controls.name_label_format()
        note = f"The true {reading}, in {unit} ({self._format}). If they are not, say so with {control}."
        self._notes.setdefault("format", note)

    def _note_other_size(self, file: str, stated_size: Size, size: Size) -> bool:
        """Note that a picture has another size than the table states, and return whether it is merely resized."""
        (stated_width, stated_height), (width, height) = stated_size, size
        is_resized = math.isclose(stated_width * height, stated_height * width, rel_tol=_MAX_SHAPE_DIFFERENCE)
        if is_resized:
            outcome = "The boxes of such pictures are scaled to fit."
        else:
            outcome = "Pictures of another shape are left out, since they were turned or cropped."
        note = f"It states {stated_width}x{stated_height} for {file}, which is {width}x{height}. {outcome}"
        self._notes.setdefault(outcome, note)
        return is_resized

    def _check_inside(self, places: Sequence[Place], file: str, size: Size) -> None:
        """Raise an error for a place outside the picture. If the format is known, only note it."""
        width, height = size
        for place in places:
            if _is_outside(place, size):
                where = f"{_show(place)} outside {file}, which is {width}x{height}"
                if self._is_format_assumed:
                    control = self._controls.name_label_format()
                    raise UserError(
                        f"reaches {where}. Say how it is written with {control}, such as xyxy/1000, "
                        "or xyxy/pixels to keep it as it is"
                    )
                self._notes.setdefault("outside", f"A true place reaches {where}.")


def _is_outside(place: Place, size: Size) -> bool:
    width, height = size
    starts_outside = place[0] > width or place[1] > height
    return starts_outside or max(place[-2] / width, place[-1] / height) > 1 + _MAX_OVERSHOOT


def _show(place: Place) -> str:
    return f"({', '.join(f'{number:g}' for number in place)})"


def _find_format_of_layout(cells: Sequence[tuple[Row, Any]]) -> BoxFormat | None:
    """Return the format of the benchmark whose headings the first row has, unless its box is on another scale."""
    if not cells:
        return None
    row, cell = cells[0]
    try:
        are_fractions = all(max(place) <= 1 for place in parse_coordinates(cell))
    except UserError:
        return None  # Its row reports the problem.
    for headings, box_format in _FORMATS_BY_LAYOUT.items():
        if row.cells.keys() >= {"bbox", *headings} and are_fractions == (box_format.scale == "1"):
            return box_format
    return None


def _find_evident_format(cells: Sequence[tuple[Row, Any]], controls: ControlNames) -> BoxFormat | None:
    """Return the format of the places if the table shows it: points in fractions, or boxes beside their outlines."""
    all_places = []
    has_coco_columns = False
    for row, cell in cells:
        try:
            places = parse_coordinates(cell)
        except UserError:
            continue  # Its row reports the problem.
        all_places += places
        if len(places) == 1 and len(places[0]) == 4 and row.cells.keys() & {"segmentation", "iscrowd"}:
            has_coco_columns = True
            if evident_format := _compare_with_outline(places[0], row.cells.get("segmentation")):
                return evident_format
    if has_coco_columns:
        raise UserError(
            "has columns from COCO, whose boxes end in a width and a height, where others end in a corner. "
            f"Choose {controls.name_label_format(_COCO_FORMAT, _CORNERS_IN_PIXELS)}."
        )
    numbers = [number for place in all_places for number in place]
    are_points = all(len(place) == 2 for place in all_places)
    if are_points and all(0 <= number <= 1 for number in numbers) and any(0 < number < 1 for number in numbers):
        return _CORNERS_IN_FRACTIONS
    return None


def _compare_with_outline(box: Place, segmentation: Any) -> BoxFormat | None:
    """Return the one format in which a box ends where its outline does, or None."""
    outline = parse_container(segmentation)
    try:
        polygons = outline if isinstance(outline[0], list) else [outline]
        numbers = [float(number) for polygon in polygons for number in polygon]
        corner = max(numbers[0::2]), max(numbers[1::2])
    except (TypeError, ValueError, LookupError):
        return None
    fitting = [form for form in (_CORNERS_IN_PIXELS, _COCO_FORMAT) if math.dist(form.arrange(box)[1], corner) < 2]
    return fitting[0] if len(fitting) == 1 else None


def _scale(places: Sequence[Place], old_size: Sequence[int], new_size: Size) -> list[Place]:
    return [
        [round(number * new_size[index % 2] / old_size[index % 2], _DECIMALS) for index, number in enumerate(place)]
        for place in places
    ]


def _measure_picture(question: Question) -> Size | None:
    """Return the upright size of the picture, page or clip that a question is about, or None if it cannot be opened."""
    try:
        if question.path:
            return _measure_file(question.path, question.page, question.path.stat().st_mtime_ns)
        if question.picture:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, Path(question.file).name)
                path.write_bytes(question.picture)
                return open_media(path)[0].size
    except (UserError, OSError):
        pass
    return None


@lru_cache(maxsize=_MAX_CACHED_SIZES)
def _measure_file(path: Path, page: int | None, _modified_ns: int) -> Size:
    """Return a file's size in pixels. The time of its last change is only part of the cache's key."""
    return open_media(path, pages=parse_pages(str(page or 1)))[0].size
