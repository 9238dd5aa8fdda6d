"""Shows how a run would read a batch's files, before any work: notes, a table's menus, and its first questions."""

import tempfile
from collections.abc import Sequence
from functools import lru_cache
from html import escape
from pathlib import Path
from typing import NamedTuple

from vlmdemo.chat.history.item import Item
from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import write_instruction
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import format_clock, plural
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.evals.batches.preferences.evidence import count_inputs_for_winner
from vlmdemo.evals.batches.questions import CONVERSION_TASK, BatchSpec, Question, TableError
from vlmdemo.evals.batches.reading.sources import read_uploads
from vlmdemo.evals.scoring.places import parse_places
from vlmdemo.evals.spans import decode_spans, describe_spans
from vlmdemo.families.catalog import DOCUMENT_MODEL
from vlmdemo.families.request import TASKS
from vlmdemo.media import Clip, Size, cut_region, open_media, parse_pages
from vlmdemo.ui.batch.choices import TASK_MENU, find_table, render_other_menus, render_reset_button, render_role_menus
from vlmdemo.ui.batch.job import read_batch_spec
from vlmdemo.ui.batch.references import render_references
from vlmdemo.ui.model_picker import ModelPicker, list_strengths
from vlmdemo.ui.parts.tabs.event import TabEvent
from vlmdemo.ui.server.urls import SMALL_SIDE, make_picture_url_template
from vlmdemo.views.images import encode_data_url, shrink_image

_QUESTION_COUNT = 3
_MAX_TEXT_CHARS = 2000
_MAX_DRAWN_PLACES = 500
_POINT_RADIUS = 0.015  # As a share of the picture's longer side.


class _Thumbnail(NamedTuple):
    url: str
    size: Size  # That of the original, in whose pixels the true places are given.
    caption: str


def render_preview(event: TabEvent, settings: Settings, picker: ModelPicker) -> str:
    """Return how a run would read the files, or why it could not, with the menus that can put that right."""
    item = event.item
    if not item.files:
        return ""
    try:
        spec = read_batch_spec(item, event.controls)
    except UserError as error:
        return _render_warning(error)
    try:
        question_set = read_uploads(item.files, spec)
    except UserError as error:
        return _render_warning(error) + (_render_remedies(error, event, spec) if find_table(item) else "")

    table = question_set.table
    sample_line = table.sample_line if table else ""
    # The encoding's menu has the sample line beside it, which makes the note that quotes it needless.
    shown_notes = [note for note in question_set.notes if not (sample_line and sample_line in note)]
    notes = "".join(f'<p class="hint">{escape(note)}</p>' for note in shown_notes)
    notes += render_references(question_set.questions, event.visitor, settings)
    notes += _suggest_document_model(event, spec, picker)
    notes += _explain_voting(item, spec, question_set.questions)
    if table is None:
        return notes + _offer_conversion(item, spec)
    cards = [_render_question(question, spec, event, settings) for question in question_set.questions[:_QUESTION_COUNT]]
    content = f'{render_role_menus(table, spec)}<ol class="questions">{"".join(cards)}</ol>'
    if any(column.prompt for column in item.conversation.columns):
        content += '<p class="hint">A model with a prompt of its own gets that around these, or in their place.</p>'
    is_open = "" if item.state.run else " open"  # After a run, its report matters more.
    details = f"<details{is_open}><summary>The first questions, as they will be asked</summary>{content}</details>"
    return f"<div>{notes}</div>{render_other_menus(table, spec)}{details}{render_reset_button(item)}"


def _suggest_document_model(event: TabEvent, spec: BatchSpec, picker: ModelPicker) -> str:
    """Return a line that names a model for documents, if one is offered and pages would be converted without any."""
    if spec.task != CONVERSION_TASK:
        return ""
    if any("documents" in list_strengths(column.model) for column in event.item.conversation.columns):
        return ""
    if all(info.model != DOCUMENT_MODEL for info in picker.list_models(event.visitor.typed_models)):
        return ""
    return (
        f"<p>No column has a model for documents. Choose <b>{short_name(DOCUMENT_MODEL)}</b> in a column’s menu: "
        "it was trained to convert pages, with their tables and layout.</p>"
    )


def _explain_voting(item: Item, spec: BatchSpec, questions: Sequence[Question]) -> str:
    """Return how to find the better column if nothing will be scored, until the report itself offers that."""
    is_scored = spec.task == CONVERSION_TASK or any(question.expected for question in questions)
    if is_scored or item.state.run or len(item.conversation.columns) < 2:
        return ""
    text = "After the run, press Vote in the report to choose between the answers blind."
    needed_count = count_inputs_for_winner(len(item.conversation.columns))
    if len(questions) < needed_count:
        text += f" A winner takes at least {needed_count} pictures, pages or clips."
    return f'<p class="hint">{text}</p>'


def _offer_conversion(item: Item, spec: BatchSpec) -> str:
    """Return a button that sets the task to Markdown, if there are PDFs and nothing is asked about them yet."""
    has_pdf = any(path.suffix.lower() == ".pdf" for path in item.files)
    if not has_pdf or spec.task or spec.fields or item.state.run or spec.prompts:
        return ""
    button = f'<button type="button" class="link" data-pick="{TASK_MENU}" value="markdown">Convert to Markdown</button>'
    return f'<p class="hint">{button}, and check each page against the PDF’s own text.</p>'


def _render_warning(error: UserError) -> str:
    return f'<p class="warn" role="status">{escape(str(error))}</p>'


def _render_remedies(error: UserError, event: TabEvent, spec: BatchSpec) -> str:
    """Return the menus for a table that could not be read, as far as it was understood."""
    table = error.table if isinstance(error, TableError) else None
    role_menus = render_role_menus(table, spec) if table else ""
    return render_other_menus(table, spec) + role_menus + render_reset_button(event.item)


def _render_question(question: Question, spec: BatchSpec, event: TabEvent, settings: Settings) -> str:
    """Return a card with a question's pictures and text in their order, and under them its right answer."""
    figures = [_render_figure(question, index, event, settings) for index in range(len(question.files))]
    parts = []
    for part in question.arrange_parts(range(len(figures))):
        if isinstance(part, int):
            parts.append(figures[part])
        elif part.strip() or question.task:
            task = f"<b>{TASKS[question.task]}</b> " if question.task else ""
            parts.append(f'<p class="prompt">{task}{_escape_start(part.strip())}</p>')
    if spec.fields:
        parts.append(f'<p class="prompt">{_escape_start(write_instruction(spec.fields))}</p>')
    return f'<li><div class="asked">{"".join(parts)}</div>{_render_right_answer(question)}</li>'


def _render_right_answer(question: Question) -> str:
    if question.is_conversion and not question.expected:
        return ""  # The list of references has it.
    if not question.expected:
        return '<p class="expected hint">No right answer is given.</p>'
    answers = []
    for answer in [describe_spans(question.expected)] if question.is_search else dict.fromkeys(question.expected):
        places = parse_places(answer)
        answers.append(answer if places is None else plural(len(places), "place"))
    return f'<p class="expected"><span class="hint">Right answer:</span> {_escape_start(" or ".join(answers))}</p>'


def _escape_start(text: str) -> str:
    """Return text as HTML, without the end of a very long one."""
    return escape(text if len(text) <= _MAX_TEXT_CHARS else text[:_MAX_TEXT_CHARS] + "…")


def _render_figure(question: Question, index: int, event: TabEvent, settings: Settings) -> str:
    """Return one of a question's files as a picture, or why it cannot be opened. The first has the true places."""
    file = question.files[index]
    try:
        if file.picture:
            thumbnail = _make_embedded_thumbnail(file.picture, settings)
        else:
            thumbnail = _make_thumbnail(question, index, event, settings)
    except UserError as error:
        return f'<p class="warn">{escape(str(error))}</p>'
    width, height = thumbnail.size
    shapes = _draw_shapes(question, thumbnail.size) if index == 0 else ""
    overlay = f'<svg viewBox="0 0 {width} {height}" preserveAspectRatio="none" aria-hidden="true">{shapes}</svg>'
    picture = f'<div><img src="{thumbnail.url}" alt="" style="aspect-ratio:{width}/{height}">{overlay}</div>'
    return f"<figure>{picture}<figcaption>{escape(thumbnail.caption)}</figcaption></figure>"


def _make_thumbnail(question: Question, index: int, event: TabEvent, settings: Settings) -> _Thumbnail:
    """Return the first page or frame that the question asks about in one of its files."""
    file = question.files[index]
    if file.path is None:
        raise UserError(file.problem)
    page, region = (question.page, question.region) if index == 0 else (None, None)
    pages = event.visitor.open_file(file.path, settings, parse_pages(str(page or "")))
    if page and page != (pages[0].page or 1):
        raise UserError(f"{file.file} has no page {page}.")
    media = cut_region(pages[0], region)
    facts = [file.file]
    if len(pages) > 1:
        count = len(pages)
        facts.append(f"all {count} pages at once" if question.is_asked_once else f"each of {count} pages in turn")
    elif page:
        facts.append(f"page {page}")
    if region:
        facts.append(str(region))
    frame_index = media.indices.start if isinstance(media, Clip) else 0
    true_spans = decode_spans(question.expected) if question.is_search else []
    if true_spans and isinstance(media, Clip):  # A frame from the first true span shows whether its times are right.
        middle_s = sum(true_spans[0]) / 2
        frame_index = min(int(middle_s * media.timeline.fps), media.timeline.count - 1)
        facts.append(f"at {format_clock(frame_index / media.timeline.fps)}")
    url = make_picture_url_template(media.whole, SMALL_SIDE).format(frame_index)
    return _Thumbnail(url, media.whole.size, ", ".join(facts))


@lru_cache(maxsize=2 * _QUESTION_COUNT)
def _make_embedded_thumbnail(picture: bytes, settings: Settings) -> _Thumbnail:
    """Return a picture from inside a table as a data URL. It goes through a file, since only workers decode."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "The table's picture")
        path.write_bytes(picture)
        media = open_media(path, settings)[0]
        image = media.load(min_long_side=SMALL_SIDE)
    return _Thumbnail(encode_data_url(shrink_image(image, SMALL_SIDE)), media.size, "From the table")


def _draw_shapes(question: Question, size: Size) -> str:
    """Return the SVG of the region that is asked about, and of the true boxes and points."""
    shapes = []
    if question.region and question.region.box:
        shapes.append(_draw_box(question.region.box, "region"))
    places = [place for answer in question.expected for place in parse_places(answer) or ()]
    for place in places[:_MAX_DRAWN_PLACES]:
        if place.kind == "box":
            shapes.append(_draw_box(place.bounds, "true"))
        else:
            ((x, y),) = place.points
            shapes.append(f'<circle class="true" cx="{x:g}" cy="{y:g}" r="{_POINT_RADIUS * max(size):g}"/>')
    return "".join(shapes)


def _draw_box(box: tuple[float, float, float, float], css_class: str) -> str:
    left, top, right, bottom = box
    return f'<rect class="{css_class}" x="{left:g}" y="{top:g}" width="{right - left:g}" height="{bottom - top:g}"/>'
