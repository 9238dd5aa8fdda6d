"""`report.html`: one file that opens offline.

It is written an input at a time, so memory stays flat. Pictures and scenes lie in inert blocks that the browser
reads only when their row is shown, so it opens quickly however many there are.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from html import escape, unescape
from itertools import groupby, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from vlmdemo.chat.stored.reader import FindCheckpoint
from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import leaves, shown
from vlmdemo.core.units import plural, show_money, show_size
from vlmdemo.evals.batches.reporting.standings import Standing
from vlmdemo.evals.batches.reporting.summary import standings_html
from vlmdemo.evals.batches.storage.grades import answer_id
from vlmdemo.evals.batches.storage.results import Line, cut_in_reasoning, is_incomplete, visual_tokens
from vlmdemo.evals.scoring.objects import parse_object
from vlmdemo.evals.scoring.places import as_marks
from vlmdemo.evals.scoring.text import normal
from vlmdemo.families.geometry import pick_evenly
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import plan
from vlmdemo.media import Clip, Media, cut_region, parse_region
from vlmdemo.views.answer_html import render_prose
from vlmdemo.views.detail import list_detail_warnings
from vlmdemo.views.images import encode_data_url, shrink_image
from vlmdemo.views.mark_layers import build_ground_truth_layers, build_mark_layers
from vlmdemo.views.markdown import render_markdown
from vlmdemo.views.scene import build_scene
from vlmdemo.views.tile_layers import build_tile_layers
from vlmdemo.views.viewer_html import join_files, read_viewer_script, read_viewer_style

VERSION = 2
_STATIC = Path(__file__).parent / "static"
_SCRIPTS = ("grading.js", "report.js")  # In load order.
_START, _END = "<!--scores-->", "<!--/scores-->"
_FIRST_VERSION = '<meta name="vlmdemo-report" content="1">'
_COLUMNS = '<meta name="vlmdemo-columns" content="'
_ROWS = '<script type="application/json" id="rows">'
_PIXELS = 150e6  # for all pictures together
_SIDES = 320, 1400
_MOST_FRAMES, _MOST_MARKED_FRAMES, _FRAME_SIDE = 8, 16, 480

Cell = tuple[Line, Media | None]


class About(NamedTuple):
    total: int  # cells, done or not
    command: str
    notes: Sequence[str]
    warnings: Sequence[str]


class Scores(NamedTuple):
    """All of a report that a grade changes."""

    standings: Sequence[Standing]
    metric: str | None
    grades: dict[str, Line]  # by answer id

    @property
    def summary(self) -> str:
        return standings_html(self.standings, self.metric)

    @property
    def section(self) -> str:
        return f'{_START}<div id="scores">{self.summary}</div>{_block("grades", self.grades)}{_END}'


def write_report(
    file: IO[str], cells: Sequence[Cell], standings: Sequence[Standing], about: About, find: FindCheckpoint
) -> None:
    """`cells` come input by input."""
    count = len({_input_name(line) for line, _ in cells})
    side = min(max(round((_PIXELS / max(count, 1)) ** 0.5), _SIDES[0]), _SIDES[1])
    state = f"{plural(count, 'input')}, {plural(len(standings), 'column')}, {plural(len(cells), 'cell')}"
    if len(cells) < about.total:
        state += f" of {about.total:,}. The batch is not finished: run it again to go on"
    if looped := sum(line.get("finish") == "repeat" for line, _ in cells):
        state += f". {plural(looped, 'answer')} ended in a loop, which sampling usually avoids"
    metric = next((line.get("metric") for line, _ in cells), None)
    grades = {answer_id(line): line["grade"] for line, _ in cells if "grade" in line}
    page = (_STATIC / "report.html").read_text(encoding="utf-8")
    file.write(
        page.format(
            version=VERSION,
            columns=escape(json.dumps([each.spec for each in standings])),
            style=read_viewer_style() + join_files(_STATIC, ["report.css"]),
            state=escape(state),
            command=escape(about.command),
            notes="".join(f"<li>{escape(note)}</li>" for note in about.notes),
            warnings="".join(f'<p class="warning">{escape(warning)}</p>' for warning in about.warnings),
            scores=Scores(standings, metric, grades).section,
        )
    )
    blocks, rows, specs = _Blocks(file), list[Any](), [each.spec for each in standings]
    for _, group in groupby(cells, lambda cell: _input_name(cell[0])):
        rows += _rows(list(group), specs, blocks, side, find)
    blocks.write("rows", {"columns": [each.title for each in standings], "rows": rows})
    file.write(_ending())


def read_columns(path: Path) -> list[str]:
    """Return the specs of a report's columns, which include any with no answers yet. Version 1 does not list them."""
    with path.open(encoding="utf-8") as file:
        for line in islice(file, 10):
            if line.startswith(_COLUMNS):
                return json.loads(unescape(line.removeprefix(_COLUMNS).removesuffix('">\n')))
    return []


def update(page: str, scores: Scores, lines: Iterable[Line]) -> str:
    """Return a report with new scores, and its pictures as they are. `lines` are read only for one of version 1."""
    before, start, rest = page.partition(_START)
    if not start:
        return page  # It was written before there were grades.
    written, _, after = rest.partition(_END)
    if _FIRST_VERSION not in before:
        return before + scores.section + after
    # Only its own summary knows of a column that has no answers yet, so that stays until there are grades.
    is_ungraded = not scores.grades and _block("grades", {}) in written
    return before + (_START + written + _END if is_ungraded else scores.section) + _upgrade_grid(after, lines)


def _upgrade_grid(page: str, lines: Iterable[Line]) -> str:
    """Give the answers their ids, and the page the script that grades by them. Version 1 went by the key alone."""
    ids = defaultdict(list)
    for line in lines:
        if "text" in line:
            ids[line["key"]].append(answer_id(line))
    before, _, rest = page.rpartition(_ROWS)
    grid = json.loads(rest.partition("</script>")[0])
    for row in grid["rows"]:
        for cell in row["cells"]:
            if cell and ids.get(cell.get("key")):
                cell["id"] = ids[cell["key"]].pop(0)  # Lines with one key come in the order of their columns.
    return before + _block("rows", grid) + _ending()


def _ending() -> str:
    return f"<script>{read_viewer_script()}\n{join_files(_STATIC, _SCRIPTS)}</script></body></html>\n"


def _block(id: str, content: Any) -> str:
    text = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" id="{id}">{text}</script>\n'


class _Blocks:
    def __init__(self, file: IO[str]) -> None:
        self._file, self._written = file, set[str]()

    def add(self, content: Any) -> str:
        """Returns its id. Inputs of one size share their tiles."""
        id = "b" + hashlib.blake2b(json.dumps(content).encode(), digest_size=8).hexdigest()
        if id not in self._written:
            self._written.add(id)
            self.write(id, content)
        return id

    def write(self, id: str, content: Any) -> None:
        self._file.write(_block(id, content))


def _input_name(line: Line) -> str:
    return ", ".join(filter(None, [line["file"], line["page"] and f"page {line['page']}", line.get("asked_region")]))


def _rows(
    cells: list[Cell], specs: list[str], blocks: _Blocks, side: int, find: FindCheckpoint
) -> Iterator[dict[str, Any]]:
    """One input's, a row for each prompt."""
    media, frames = cells[0][1], set[int]()
    by_prompt: dict[str, dict[str, Any]] = {}
    for line, _ in cells:
        by_prompt.setdefault(line["prompt"], {})[line["column"]] = line, _cell(line, media, blocks, frames, find)
    picture = media and _picture(media.whole, frames, side)
    for prompt, found in by_prompt.items():
        lines = [line for line, _ in found.values()]
        answers = [line for line in lines if "text" in line]
        all_right = all(line.get("correct") == 1 for line in answers)
        yield {
            "file": _input_name(lines[0]),
            "picture": picture and blocks.add(picture),
            "prompt": prompt,
            "expected": " or ".join(map(_shown, dict.fromkeys(lines[0]["expected"]))),
            "answers": 1 if all_right else len({normal(line["text"]) for line in answers}),  # that differ
            "cells": [found[spec][1] if spec in found else None for spec in specs],
        }


def _shown(expected: str) -> str:
    if (places := as_marks(expected)) is not None:
        return plural(len(places), "place")
    shape = parse_object(expected)
    return "; ".join(f"{name}: {shown(value)}" for name, value in leaves(shape)) if shape else expected


def _cell(line: Line, media: Media | None, blocks: _Blocks, frames: set[int], find: FindCheckpoint) -> dict[str, Any]:
    if "text" not in line:
        return {"error": line["error"], "score": line.get("correct")}
    facts = [f"{line['seconds']:.1f} s"]
    if tokens := visual_tokens(line):
        facts.append(plural(tokens, "visual token"))
    if line.get("cost") is not None:
        facts.append(show_money(line["cost"]))
    if closer := line.get("closer"):
        facts.append("first answer kept" if closer["kept"] is None else f"at first: {closer['first_text'][:200]}")
    if cut_in_reasoning(line):
        facts.append("cut off while reasoning: raise the answer length")
    elif line["finish"] != "stop":
        facts.append("repeated itself" if line["finish"] == "repeat" else "cut off")
    names = "revision", "served_model", "precision", "device", "budget", "seed"
    made = [f"{name.replace('_', ' ')} {line[name]}" for name in names if line.get(name)]
    cell = {
        "html": render_markdown(line["text"]),
        "facts": facts,
        "seconds": line["seconds"],
        "command": line["command"],
    }
    cell |= {"id": answer_id(line), "score": line["grade"]["by_rule"] if "grade" in line else line.get("correct")}
    cell |= {"given": line.get("given"), "rule": line.get("rule"), "fields": _fields(line)}
    if is_incomplete(line):
        cell["incomplete"] = True
    cell["made"] = blocks.add(", ".join([*made, *map(" ".join, line["versions"].items())]))
    if not (media and (checkpoint := find(line["model"]))):
        return cell
    budget = None if line["budget"] == "released" else line["budget"]
    box = line.get("region")  # which trimming may have narrowed
    if closer and closer["kept"] is not None:
        box, budget = closer["regions"][closer["kept"]], line["visual_tokens"]
    (visual,) = plan(
        checkpoint.geometry, [cut_region(media, parse_region(box, line.get("span")))], budget, line["pruning"]
    )
    grounded = checkpoint.family.grounding.parse(line["text"], [visual])
    notes = [
        f"Resized to {show_size(visual.layout.resized)}.",
        *map(str, (*list_detail_warnings(visual), *visual.layout.notes)),
    ]
    if isinstance(media, Clip):
        sampled = len(visual.layout.frames)
        visual = _with_few_frames(visual, [time for mark in grounded.marks for time in mark.times])
        frames.update(visual.layout.frames)
        notes.append(f"The model got {plural(sampled, 'frame')}; this report holds a selection.")
    true = [mark for each in line["expected"] for mark in as_marks(each) or ()]
    tiles = build_scene(visual, build_tile_layers(visual.layout, on=not (grounded.marks or true))) | {"name": ""}
    marks = build_ground_truth_layers(true) + build_mark_layers(grounded.marks, 0)
    return cell | {
        "html": render_prose(grounded),
        "notes": blocks.add(notes),
        "scene": blocks.add(tiles),
        "marks": marks,
    }


def _fields(line: Line) -> list[dict[str, Any]]:
    if scores := line.get("field_scores"):
        return scores
    return [{"name": name, "given": shown(value)} for name, value in leaves(line.get("data") or {}) if name]


def _with_few_frames(visual: Visual, marked: list[float]) -> Visual:
    layout, timeline = visual.layout, visual.layout.timeline
    at_marks = sorted({min(round(time * timeline.fps), timeline.count - 1) for time in marked})
    frames = {*pick_evenly(layout.frames, _MOST_FRAMES), *pick_evenly(at_marks, _MOST_MARKED_FRAMES)}
    return replace(visual, layout=replace(layout, frames=tuple(sorted(frames)), frames_per_group=1))


def _picture(media: Media, frames: set[int], side: int) -> dict[int, str] | None:
    """By frame index; a picture is frame 0."""
    try:
        if not isinstance(media, Clip):
            return {0: encode_data_url(shrink_image(media.load(2 * side), side), 75)}
        indices = sorted(frames | {0})
        views = (
            encode_data_url(shrink_image(frame, min(side, _FRAME_SIDE)), 75) for frame in media.load_frames(indices)
        )
        return dict(zip(indices, views, strict=True))
    except UserError:
        return None  # it has gone since it was answered
