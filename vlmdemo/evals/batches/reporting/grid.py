"""Writes the data for a report's grid of answers, which `static/report.js` draws.

The grid has a row for each input and prompt, and a cell for each column. An *input* is a picture, a page or a clip, or
a region of one, or else all the files or pages that one question shows together.

The data lies in *blocks*: script tags that hold JSON and are never run. The block "rows" describes the grid. Pictures
and their *scenes*, which say what to draw over them, have blocks of their own. The browser parses those only when their
row is shown, so that a report opens quickly however large it is. They are written one input at a time, so that memory
stays flat.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import IO, Any, NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import format_size, plural
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.evals.batches.reporting.cell_texts import (
    Json,
    count_distinct_answers,
    describe_agreement,
    describe_provenance,
    list_facts,
    list_fields,
    measure_disagreement,
    show_expected,
)
from vlmdemo.evals.batches.reporting.redaction import Redactor
from vlmdemo.evals.batches.reporting.standings import Standing
from vlmdemo.evals.batches.storage.grades import make_answer_id
from vlmdemo.evals.batches.storage.line_marks import parse_line_marks, rebuild_visuals, was_answered_on_closer_region
from vlmdemo.evals.batches.storage.results import (
    Line,
    has_answer,
    is_conversion,
    is_incomplete,
    is_search,
    is_unsure,
    list_files,
)
from vlmdemo.evals.documents.comparison import DocumentCheck
from vlmdemo.evals.masking import make_names_pattern
from vlmdemo.evals.scoring.places import parse_places
from vlmdemo.evals.spans import describe_spans
from vlmdemo.families.documents.parsing import parse_document
from vlmdemo.families.geometry import pick_evenly
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import Mark
from vlmdemo.media import Clip, Media
from vlmdemo.views.answer_html import render_prose
from vlmdemo.views.detail import list_detail_warnings
from vlmdemo.views.images import encode_data_url, shrink_image
from vlmdemo.views.mark_layers import build_ground_truth_layers, build_mark_layers
from vlmdemo.views.markdown import render_markdown
from vlmdemo.views.reading import render_reading_view
from vlmdemo.views.scene import build_scene
from vlmdemo.views.tile_layers import build_tile_layers

# The more inputs a report has, the smaller their pictures are. Sizes are of the longer side, in pixels.
_TOTAL_PICTURE_PIXELS = 150e6
_MIN_PICTURE_SIDE = 320
_MIN_PAGE_SIDE = 1100  # A page that was converted must stay legible, however many there are.
_MAX_PICTURE_SIDE = 1400
_MAX_FRAME_SIDE = 480
_PICTURE_QUALITY = 75
_NO_PICTURE = "data:,"  # The script puts the row's picture in its place, so that all the columns share one copy.

# For each answer about a clip, the report holds some of the frames that the model got, and some that it marked.
_MAX_SAMPLED_FRAMES = 8
_MAX_MARKED_FRAMES = 16

_MAX_LISTED_NUMBERS = 30


class FinishedCell(NamedTuple):
    line: Line
    media: Sequence[Media]  # In the order in which the model got them. Empty if a file could not be opened.
    check: DocumentCheck | None = None  # For a converted page that has a reference.


def write_grid(
    file: IO[str],
    cells: Sequence[FinishedCell],
    standings: Sequence[Standing],
    checkpoints: Mapping[str, Checkpoint],
    redactor: Redactor,
) -> None:
    """Write all the blocks of the grid. The cells about one input must follow each other."""
    blocks = _BlockWriter(file)
    # The reference goes first, since the other columns are read against it and may fill the screen.
    references = {cell.line["compared"]["reference"] for cell in cells if "compared" in cell.line}
    standings = sorted(standings, key=lambda standing: standing.spec not in references)
    column_specs = [standing.spec for standing in standings]
    picture_side = _choose_picture_side(len({media for cell in cells for media in cell.media}))
    if any(is_conversion(cell.line) for cell in cells):
        picture_side = max(picture_side, _MIN_PAGE_SIDE)
    rows = []
    for _, group in groupby(cells, key=lambda cell: _name_input(cell.line)):
        rows += _InputRowsBuilder(blocks, checkpoints, redactor).build_rows(list(group), column_specs, picture_side)
    # The blind view masks these names, which a fine-tuned model may give itself whatever its id is.
    aliases = {alias for checkpoint in checkpoints.values() if checkpoint.family for alias in checkpoint.family.aliases}
    titles = [standing.title for standing in standings]
    grid = {"columns": titles, "familyNames": make_names_pattern(aliases=aliases), "rows": rows}
    redact_grid(grid, redactor)
    file.write(render_data_block("rows", grid))


def redact_grid(grid: Json, redactor: Redactor) -> None:
    """Take the addresses and local paths out of the grid's titles, names of files, errors and commands."""
    grid["columns"] = [redactor.redact_names(title) for title in grid["columns"]]
    for row in grid["rows"]:
        row["file"] = " + ".join(redactor.redact_path(name) for name in row["file"].split(" + "))
        for cell in filter(None, row["cells"]):
            if cell.get("error"):
                cell["error"] = redactor.redact_message(cell["error"])
            if cell.get("command"):
                cell["command"] = redactor.redact_command(cell["command"])


def count_inputs(lines: Iterable[Line]) -> int:
    return len({_name_input(line) for line in lines})


def render_data_block(block_id: str, content: Any) -> str:
    # With no "<" in it, the content cannot end its own tag.
    content_json = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" id="{block_id}">{content_json}</script>\n'


class _BlockWriter:
    """Writes each distinct block once. Inputs of one size have the same tiles, for example, and share that block."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._written_ids: set[str] = set()

    def add(self, content: Any) -> str:
        """Write a block unless it is there already, and return its id."""
        block_id = "b" + hashlib.blake2b(json.dumps(content).encode(), digest_size=8).hexdigest()
        if block_id not in self._written_ids:
            self._written_ids.add(block_id)
            self._file.write(render_data_block(block_id, content))
        return block_id


class _InputRowsBuilder:
    """Builds the rows about one input, and writes the blocks that they refer to."""

    def __init__(self, blocks: _BlockWriter, checkpoints: Mapping[str, Checkpoint], redactor: Redactor) -> None:
        self._blocks = blocks
        self._redactor = redactor
        self._checkpoints = checkpoints
        # The frames of each clip that its cells show. The first is the row's thumbnail.
        self._frame_indices: dict[Media, set[int]] = defaultdict(lambda: {0})

    def build_rows(
        self, finished: Sequence[FinishedCell], column_specs: Sequence[str], picture_side: int
    ) -> list[Json]:
        """Return a row for each prompt."""
        lines_by_prompt: dict[str, dict[str, Line]] = {}  # The inner key is the column's spec.
        cells: dict[tuple[str, str], Json] = {}  # By prompt and column spec.
        media_by_prompt = {cell.line["prompt"]: cell.media for cell in finished}  # A prompt sets their order.
        for cell in finished:
            line = cell.line
            lines_by_prompt.setdefault(line["prompt"], {})[line["column"]] = line
            cells[line["prompt"], line["column"]] = self._build_cell(cell)
        # Only now is it known which frames the cells need.
        all_media = dict.fromkeys(media for cell in finished for media in cell.media)
        picture_block_ids = {media: self._add_pictures(media, picture_side) for media in all_media}

        rows = []
        for prompt, lines_by_column in lines_by_prompt.items():
            row_lines = list(lines_by_column.values())
            right_answers = dict.fromkeys(row_lines[0]["expected"])
            picture, *more_pictures = [picture_block_ids[media] for media in media_by_prompt[prompt]] or [None]
            row: Json = {
                "file": _name_input(row_lines[0]),
                "picture": picture,
                "prompt": prompt,
                "expected": " or ".join(show_expected(answer) for answer in right_answers),
                "answers": count_distinct_answers(row_lines),  # The script sorts and filters by this count.
                "cells": [cells.get((prompt, spec)) for spec in column_specs],
            }
            if is_conversion(row_lines[0]):
                row |= {"isPage": True, "expected": ""}  # A page of expected text would bury the row's name.
            if is_search(row_lines[0]) and right_answers:
                row["expected"] = describe_spans(right_answers)
            if "compared" in row_lines[0]:
                row["disagreement"] = measure_disagreement(row_lines)
            if more_pictures:
                row["morePictures"] = more_pictures
            rows.append(row)
        return rows

    def _build_cell(self, finished: FinishedCell) -> Json:
        """Return what the grid shows of one result line: its answer with its score and facts, or its error."""
        line = finished.line
        if not has_answer(line):
            return {"error": line["error"], "score": line.get("correct")}
        cell = {
            "html": render_markdown(line["text"]),
            "facts": list_facts(line),
            "seconds": line["seconds"],
            "command": line["command"],
            "id": make_answer_id(line),
            # This is the rule's score. The script overrides it with any grade from the report's scores section.
            "score": line["grade"]["by_rule"] if "grade" in line else line.get("correct"),
            "given": line.get("given"),
            "rule": line.get("rule"),
            "fields": list_fields(line),
        }
        if "compared" in line:
            cell["agreement"] = describe_agreement(line)
        if is_incomplete(line):
            cell["incomplete"] = True
        if is_unsure(line) or line.get("grade", {}).get("was_unsure"):
            cell["unsure"] = True
        provenance = self._redactor.redact_message(describe_provenance(line))
        cell["made"] = self._blocks.add(provenance)  # The id of a block on how the answer was made.
        checkpoint = self._checkpoints.get(line["model"])
        if finished.media and checkpoint:
            cell |= self._draw_answer(finished, checkpoint)
        if is_conversion(line):
            cell |= _show_converted_page(finished, checkpoint)
        return cell

    def _draw_answer(self, finished: FinishedCell, checkpoint: Checkpoint) -> Json:
        """Return the fields of a cell that show how the model tiled its inputs, and what it marked there."""
        line = finished.line
        visuals = rebuild_visuals(line, finished.media, checkpoint)
        grounded = parse_line_marks(line, visuals, checkpoint)
        facts = list_facts(line)
        if grounded.assumed_format:
            facts.append(f"box format assumed: {grounded.assumed_format}")
        ground_truth = [mark for answer in line["expected"] for mark in parse_places(answer) or ()]
        if len(finished.media) > 1:
            ground_truth = []  # They are only counted then, and nothing says which picture they are on.
        # A closer look shows the model a region of one input, and none of the others.
        first_input = line["closer"]["input"] if was_answered_on_closer_region(line) else 0
        drawings = [
            self._draw_input(finished.media[first_input + index], visual, index, grounded.marks, ground_truth, line)
            for index, visual in enumerate(visuals)
        ]
        drawn = {"html": render_prose(grounded), "facts": facts, **drawings[0]}
        if first_input:
            drawn["firstInput"] = first_input
        if len(drawings) > 1:
            drawn["moreDrawings"] = drawings[1:]
        return drawn

    def _draw_input(
        self, media: Media, visual: Visual, index: int, marks: Sequence[Mark], ground_truth: Sequence[Mark], line: Line
    ) -> Json:
        """Return the scene, the marks and the notes of the input that has this index. `marks` are on any input."""
        verb = "Resized to" if visual.layout.has_known_crops else "Sent at"
        notes = [f"{verb} {format_size(visual.layout.resized)}."]
        notes += [str(warning) for warning in list_detail_warnings(visual)]
        notes += [str(note) for note in visual.layout.notes]
        own_marks = [mark for mark in marks if mark.input == index]
        if isinstance(media, Clip):
            notes.append(f"The model got {plural(len(visual.layout.frames), 'frame')}; this report holds a selection.")
            marked_times_s = [time for mark in own_marks for time in mark.times]
            marked_times_s += [(start_s + end_s) / 2 for start_s, end_s in line.get("moments", ())]
            visual = _select_frames(visual, marked_times_s)
            self._frame_indices[media].update(visual.layout.frames)

        has_marks = bool(own_marks or ground_truth)
        tile_layers = build_tile_layers(visual.layout, on=not has_marks)  # With marks, the tiles start out hidden.
        scene = build_scene(visual, tile_layers)
        return {
            "notes": self._blocks.add(notes),
            # Without its name, the scene can be shared by all inputs of this size. The script puts the name back.
            "scene": self._blocks.add(scene | {"name": ""}),
            "marks": build_ground_truth_layers(ground_truth) + build_mark_layers(marks, input_index=index),
        }

    def _add_pictures(self, shown: Media, side: int) -> str | None:
        """Write a picture, or a clip's frames, as a block of data URLs by frame index, and return its id."""
        media = shown.whole
        try:
            if isinstance(media, Clip):
                indices = sorted(self._frame_indices[shown])
                frames = (shrink_image(frame, min(side, _MAX_FRAME_SIDE)) for frame in media.load_frames(indices))
                urls = [encode_data_url(frame, _PICTURE_QUALITY) for frame in frames]
            else:
                indices = [0]
                image = media.load(min_long_side=2 * side)  # A large picture loads faster if it may come scaled down.
                urls = [encode_data_url(shrink_image(image, side), _PICTURE_QUALITY)]
        except UserError:
            return None  # The file has gone since it was answered.
        return self._blocks.add(dict(zip(indices, urls, strict=True)))


def _show_converted_page(finished: FinishedCell, checkpoint: Checkpoint | None) -> Json:
    """Return the fields of a cell that show its reading view, and what was found against the reference."""
    line, (page,), check = finished
    # The layout only places the blocks' boxes on the page, so the text is shown even if the model is not known.
    visual = rebuild_visuals(line, [page], checkpoint)[0] if checkpoint else None
    html = render_reading_view(
        parse_document(line["text"], visual),
        _NO_PICTURE,
        page.whole.size,
        lost_boxes=check.lost_boxes if check else (),
        invented_spans=check.invented_spans if check else (),
        title="Lost text is marked on the page, and invented text in the result" if check else "The page",
    )
    figures = []
    for label, numbers in (("Lost", line.get("lost_numbers")), ("Invented", line.get("invented_numbers"))):
        if numbers:
            more = f" and {len(numbers) - _MAX_LISTED_NUMBERS:,} more" if len(numbers) > _MAX_LISTED_NUMBERS else ""
            figures.append(
                f"{label} {plural(len(numbers), 'number')}: {'; '.join(numbers[:_MAX_LISTED_NUMBERS])}{more}"
            )
        elif check:
            figures.append(f"{label} no number")
    if line.get("table_score") is not None:
        figures.append(f"Table score {line['table_score']:.0%}")
    return {"html": html, "figures": figures, "findings": line["findings"], "fields": []}


def _choose_picture_side(input_count: int) -> int:
    side = round((_TOTAL_PICTURE_PIXELS / max(input_count, 1)) ** 0.5)
    return min(max(side, _MIN_PICTURE_SIDE), _MAX_PICTURE_SIDE)


def _name_input(line: Line) -> str:
    """Return a name such as "scan.pdf, page 2, region 0,0,200,100"."""
    parts = [" + ".join(list_files(line))]
    if line["page"]:
        parts.append(f"page {line['page']}")
    if line.get("asked_region"):
        parts.append(line["asked_region"])
    return ", ".join(parts)


def _select_frames(visual: Visual, marked_times_s: list[float]) -> Visual:
    """Return a clip's visual with only the frames that the report holds."""
    layout = visual.layout
    last_frame = layout.timeline.count - 1
    marked_frames = sorted({min(round(time * layout.timeline.fps), last_frame) for time in marked_times_s})
    frames = {*pick_evenly(layout.frames, _MAX_SAMPLED_FRAMES), *pick_evenly(marked_frames, _MAX_MARKED_FRAMES)}
    # A model may encode neighbouring frames as one group. The selected frames no longer make up those groups.
    return replace(visual, layout=replace(layout, frames=tuple(sorted(frames)), frames_per_group=1))
