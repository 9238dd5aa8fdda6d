"""Renders one answer of a web page: its text, what it marked or found, how its model saw the inputs, its settings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from html import escape

from vlmdemo.api.web_page.pictures import Pictures
from vlmdemo.chat.conversion import find_document, find_page
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.extraction import extract_fields, extract_from_answer
from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import is_schema
from vlmdemo.core.options import OPTIONS, format_budget
from vlmdemo.core.units import format_clock, format_money, plural
from vlmdemo.engine.answer import Answer, Closer, Scan, Started
from vlmdemo.engine.moments.hits import find_hits
from vlmdemo.evals.arena.differences import get_plain_prose, render_diff, render_marks_together
from vlmdemo.evals.documents.comparison import DocumentCheck, check_document
from vlmdemo.evals.documents.references import read_text_layer_reference
from vlmdemo.families.documents.structure import Document
from vlmdemo.families.geometry import pick_evenly
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import plan_without_tokens
from vlmdemo.media import Clip, Media, MissingFile
from vlmdemo.views.answer_html import render_field_table, render_letter, render_prose
from vlmdemo.views.closer_look import build_regions_layer, choose_shown_look, describe_looks
from vlmdemo.views.detail import list_detail_warnings, list_losses
from vlmdemo.views.framing import trim_for_display
from vlmdemo.views.mark_layers import build_mark_layers
from vlmdemo.views.reading import render_reading_view
from vlmdemo.views.scene import Layer, pick_colour
from vlmdemo.views.summary import describe_layout, format_precision
from vlmdemo.views.tile_layers import build_tile_layers
from vlmdemo.views.timeline import render_timeline
from vlmdemo.views.times import link_times
from vlmdemo.views.token_layers import build_pruning_layer

_MAX_FRAMES = 32  # The file holds this many of the frames that a model got, and as many again that it marked.
_MAX_MOMENT_PICTURES = 12
_NO_PICTURE = "data:,"  # The script puts the page's picture in its place.
_FOLDED_NOTE_KINDS = ("file", "layout")  # These are mostly routine, and stand with the settings.
_ENDINGS = {
    None: "This answer had not ended when the file was made.",
    "length": "This answer is cut off at its length limit.",
    "context": "This answer is cut off, since the model’s context was full.",
    "time": "This answer is cut off, since its time on the GPU ran out.",
    "repeat": "This answer was ended, since it was repeating itself.",
    "stopped": "This answer was stopped.",
    "error": "This answer failed. The error is left out, since it may name a server or a folder.",
}


def render_answer(exchange: Exchange, pictures: Pictures, link: str) -> str:
    """Return the HTML of an answer. Viewers with the same `link` zoom together."""
    answer = exchange.answer
    if answer.started is None:
        text = _ENDINGS["error"] if answer.finish == "error" else "Not answered."
        return f'<p class="warn">{text}</p>'

    html = ""
    if answer.reasoning:
        html += (
            f'<details><summary>Reasoning</summary><p class="own" dir="auto">{escape(answer.reasoning)}</p></details>'
        )
    document = _find_document(exchange)
    if answer.scan:
        html += _render_text(exchange) + _render_search(exchange, answer.scan, pictures)
    elif document:
        html += _render_page(exchange, document, pictures)
    else:
        html += _render_text(exchange) + _render_marks(exchange, pictures, link)
    html += "".join(f'<p class="warn">{escape(note)}</p>' for note in _list_notes(exchange, document))
    if answer.closer and not exchange.has_missing_files:
        html += _render_closer_look(answer.closer, pictures)
    if not answer.scan:
        has_own_picture = bool(document or answer.closer or exchange.grounding_result.marks)
        html += _render_tiles(exchange, pictures, link, is_open=not has_own_picture)
    return html + _render_settings(answer)


def render_differences(exchanges: Sequence[Exchange], pictures: Pictures) -> str:
    """Return the word diff from the first answer to each other, and all the marks together, if there are any."""
    texts = [
        (render_letter(position), get_plain_prose(exchange, _find_document(exchange)))
        for position, exchange in enumerate(exchanges)
        if exchange.answer.text
    ]
    if len(texts) < 2:
        return ""
    (first_letter, first_text), *others = texts
    diffs = "".join(render_diff(first_text, text, first_letter, letter) for letter, text in others)
    marked_times_s = [time_s for exchange in exchanges for mark in exchange.marks for time_s in mark.times]

    def render_viewer(visual: Visual, layers: Sequence[Layer]) -> str:
        return pictures.render_viewer(_limit_frames(visual, marked_times_s), layers)

    marks = render_marks_together(exchanges, render_viewer)
    return f'<div class="together"><details><summary>Word diff</summary>{diffs}</details>{marks}</div>'


def _find_document(exchange: Exchange) -> Document | None:
    """Return an answer's document, unless it is an extraction, which is shown as its fields."""
    return None if extract_fields(exchange.answer) else find_document(exchange)


def _render_text(exchange: Exchange) -> str:
    fields = extract_fields(exchange.answer)
    html = render_field_table(fields) if fields else render_prose(exchange.grounding_result)
    clips = [media for media in exchange.question.media if isinstance(media, Clip)]
    if len(clips) == 1 and not exchange.answer.scan:
        html = link_times(html, clips[0])
    return f'<div class="prose-text">{html}</div>'


def _list_notes(exchange: Exchange, document: Document | None) -> list[str]:
    """Return what a reader must know in order not to take a doubtful or partial answer for a whole one."""
    answer = exchange.answer
    stored_notes = answer.started.notes if answer.started else ()
    notes = [
        _ENDINGS.get(answer.finish, ""),
        *(note.text for note in stored_notes if note.kind not in _FOLDED_NOTE_KINDS),
    ]
    if answer.finish:
        notes.append(extract_from_answer(answer).note)
    if answer.finish == "stop":
        notes.append(exchange.page_problem)
    if document is None:  # A reading view shows its own.
        notes.append(exchange.grounding_result.note)
    return [note for note in notes if note]


# Viewers.


def _render_marks(exchange: Exchange, pictures: Pictures, link: str) -> str:
    """Return a viewer for each input on which the answer has marks."""
    marks = exchange.grounding_result.marks
    viewers = ""
    for index, visual in enumerate(exchange.visuals):
        own_marks = [mark for mark in marks if mark.input == index]
        if own_marks:
            shown = _limit_frames(visual, [time_s for mark in own_marks for time_s in mark.times])
            layers = [*build_tile_layers(shown.layout, on=False), *build_mark_layers(marks, index)]
            viewers += pictures.render_viewer(shown, layers, link=f"{link} marks")
    return f'<div class="viewers">{viewers}</div>' if viewers else ""


def _render_tiles(exchange: Exchange, pictures: Pictures, link: str, is_open: bool) -> str:
    """Return the section that shows how the model resized and cut the files of this question."""
    started = exchange.answer.first_look.started
    assert started
    # The model received the inputs of the whole conversation. Those of this question come last.
    first_index = max(len(started.visuals) - len(exchange.question.media), 0)
    figures = ""
    losses = []
    for visual in started.visuals[first_index:]:
        if isinstance(visual.media, MissingFile):
            continue
        # Gaps between frames have a stored note, which stands under the answer already.
        losses += [f"{visual.media.name}: {loss}" for loss in list_losses(visual) if loss.kind != "gaps"]
        shown = _limit_frames(visual)
        layers = build_tile_layers(shown.layout)
        if shown is visual:  # The mask is by frame group, so it does not fit a selection of the frames.
            layers = [build_pruning_layer(visual.layout, exchange.find_pruning_mask(visual)), *layers]
        facts = [f"{heading}: {fact}." for heading, fact in describe_layout(visual).items()]
        if shown is not visual:
            facts.append("This file holds a selection of those frames.")
        warnings = " ".join(warning.text for warning in list_detail_warnings(visual))
        caption = f'{escape(" ".join(facts))} <span class="warn">{escape(warnings)}</span>'
        viewer = pictures.render_viewer(shown, layers, started.model, f"{link} tiles")
        figures += f"<figure>{viewer}<figcaption>{caption}</figcaption></figure>"
    if not figures:
        return ""
    opening = "<details open>" if is_open else "<details>"
    closer = exchange.answer.closer
    if not is_open and not (closer and closer.kept):  # The fold must not hide what the kept answer may have missed.
        opening = "".join(f'<p class="warn">{escape(loss)}</p>' for loss in losses) + opening
    return f'{opening}<summary>What the model saw</summary><div class="viewers">{figures}</div></details>'


def _limit_frames(visual: Visual, marked_times_s: Iterable[float] = ()) -> Visual:
    """Return an input with the frames that the file is to hold. If those are the model's own, it is the same object."""
    layout = visual.layout
    if not layout.frames:
        return visual
    last_frame = layout.timeline.count - 1
    marked = sorted({min(round(time_s * layout.timeline.fps), last_frame) for time_s in marked_times_s})
    frames = {*pick_evenly(layout.frames, _MAX_FRAMES), *pick_evenly(marked, _MAX_FRAMES)}
    if frames == set(layout.frames):
        return visual
    return replace(visual, layout=replace(layout, frames=tuple(sorted(frames)), frames_per_group=1))


# A converted page.


def _render_page(exchange: Exchange, document: Document, pictures: Pictures) -> str:
    """Return a page beside its text, and how that compares with a PDF's own text."""
    page = find_page(exchange)
    keys = pictures.add(page.whole) if page else {}
    if page is None or not keys:
        return f'<div class="prose-text">{render_reading_view(document, "", (0, 0), title="")}</div>'
    check, summary = _check_page(document, page) if exchange.has_succeeded else (None, "")
    lost_boxes = check.lost_boxes if check else ()
    invented_spans = check.invented_spans if check else ()
    view = render_reading_view(document, _NO_PICTURE, page.whole.size, lost_boxes, invented_spans, title=page.name)
    return f'<div class="prose-text" data-page="{keys[0]}">{view}</div>{summary}'


def _check_page(document: Document, page: Media) -> tuple[DocumentCheck | None, str]:
    """Return a page's check against its text layer, if it has one, with a paragraph on the result."""
    try:
        reference = read_text_layer_reference(page)
        if reference is None:
            return None, ""
        check = check_document(document, reference, page)
    except (UserError, OSError):
        return None, ""
    sentences = [f"Score {check.score:.2f} against the PDF’s own {reference.kind}."]
    for numbers, fate in ((check.lost_numbers, "lost"), (check.invented_numbers, "invented")):
        listed = f"{plural(len(numbers), 'number')} {fate}: {'; '.join(numbers)}."
        sentences.append(listed if numbers else f"No number {fate}.")
    if check.lost_boxes or check.invented_spans:
        sentences.append("Lost text is marked on the page, and invented text in the result.")
    return check, f'<p class="hint">{escape(" ".join(sentences))}</p>'


# A search.


def _render_search(exchange: Exchange, scan: Scan, pictures: Pictures) -> str:
    """Return a clip's player, the timeline, a frame of each moment, and what the search may have missed."""
    coverage = f"It checked {plural(len(scan.checks), 'frame')}."
    if scan.is_complete:
        coverage += f" Anything that shows for less than {round(scan.shortest_event_s, 2):g} s may have been missed."
    else:
        coverage += " It ended early, so it may have missed anything."
    hint = f'<p class="hint">{coverage}</p>'
    clips = [visual.media for visual in exchange.visuals[scan.input : scan.input + 1]]
    if not clips or not isinstance(clips[0], Clip):
        return hint
    clip = clips[0]

    all_hits = [find_hits(scan, moment, clip.timeline.fps) for moment in scan.moments]
    middles_s = [(hits.first_s + hits.last_s) / 2 for hits in all_hits]
    moments = ""
    for (start_s, end_s), middle_s in zip(scan.moments[:_MAX_MOMENT_PICTURES], middles_s, strict=False):
        image = pictures.render_image(clip.whole, min(round(middle_s * clip.timeline.fps), clip.timeline.count - 1))
        label = f"{format_clock(start_s)} to {format_clock(end_s)}"
        moments += f'<button type="button" data-seek="{middle_s:.3f}">{image}{label}</button>'
    plain = plan_without_tokens(clip)
    frames = tuple(pick_evenly(clip.indices, _MAX_FRAMES))
    shown = _limit_frames(replace(plain, layout=replace(plain.layout, frames=frames)), middles_s)
    player = pictures.render_viewer(shown, [])
    timeline = render_timeline(scan, clip.timeline.duration)
    return f'<div class="search">{player}{timeline}</div><div class="moments">{moments}</div>{hint}'


# A closer look.


def _render_closer_look(closer: Closer, pictures: Pictures) -> str:
    """Return one region enlarged, beside the answers from before and after. The other looks are folded."""
    shown_number = choose_shown_look(closer)
    image = pictures.render_image(trim_for_display(closer.regions[shown_number - 1]))
    figure = f"<figure>{image}<figcaption>Enlarged from <bdi>{escape(closer.input_name)}</bdi></figcaption></figure>"
    first_look = _render_look("First look", closer.answers[0], is_kept=closer.kept == 0)
    name = "The chosen box" if closer.chosen else "Closer look"
    closer_look = _render_look(name, closer.answers[shown_number], is_kept=closer.kept > 0)

    viewer = pictures.render_viewer(plan_without_tokens(closer.regions[0].whole), [build_regions_layer(closer)])
    items = ""
    for index, look in enumerate(closer.answers[1:]):
        swatch = f'<i style="background:{pick_colour(index)}"></i>'
        items += _render_look(f"{swatch}Box {index + 1}", look, is_kept=closer.kept == index + 1)
    return (
        f'<div class="closer looks">{figure}<ol>{first_look}{closer_look}</ol></div>'
        f'<details><summary>Where it looked</summary><div class="closer">{viewer}'
        f'<div><ol>{items}</ol><p class="hint">{describe_looks(closer)}</p></div></div></details>'
    )


def _render_look(heading: str, look: Answer, is_kept: bool) -> str:
    """Return a list item with a whole answer, which the reader has no other way to see. `heading` is HTML."""
    start = '<li class="kept">' if is_kept else "<li>"
    label = f"{heading} · <b>kept</b>" if is_kept else heading
    return f'{start}<small>{label}</small><p class="own" dir="auto">{escape(look.text or "(no answer)")}</p></li>'


# Settings.


def _render_settings(answer: Answer) -> str:
    """Return an answer's costs, and folded under them all that made it."""
    started = answer.first_look.started
    assert started
    rows = "".join(f"<dt>{label}</dt><dd>{escape(value)}</dd>" for label, value in _list_settings(started) if value)
    summary = " · ".join(["Settings", *_list_costs(answer, started)])
    return f'<details class="settings"><summary>{escape(summary)}</summary><dl>{rows}</dl></details>'


def _list_costs(answer: Answer, started: Started) -> list[str]:
    costs = []
    visual_tokens = answer.closer.visual_tokens if answer.closer else started.visual_tokens
    if visual_tokens:
        costs.append(("about " if started.is_estimated else "") + plural(visual_tokens, "visual token"))
    if answer.tokens:
        costs.append(f"{answer.tokens[-1].seconds:.1f} s")
    if started.cost is not None:
        costs.append(format_money(started.cost))
    return costs


def _list_settings(started: Started) -> Sequence[tuple[str, str]]:
    """Return each setting's label and value. The value is empty if the setting had no effect."""
    options = replace(started.options, seed=started.seed)
    settings = [
        ("Model", started.source or started.model),
        ("Revision", started.revision or ""),
        ("Precision", "the server’s own" if started.is_remote else format_precision(started.precision)),
        ("Budget", format_budget(started.budget)),
    ]
    for option in OPTIONS:
        value = options.get(option)
        if option.name == "budget" or not option.has_effect(value, options.temperature):
            continue
        if option.name == "fields" and is_schema(value):
            value = "those of a JSON Schema"  # Its text may hold addresses, as in "$id".
        settings.append((option.label, "yes" if value is True else str(value)))
    settings.append(("Inputs", "\n".join(note.text for note in started.notes if note.kind in _FOLDED_NOTE_KINDS)))
    settings.append(("Libraries", ", ".join(f"{library} {version}" for library, version in started.versions)))
    return settings
