"""The lineup, as HTML: one input as several models tile it, with a card for each, a table, a chart and the prompts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Budget, Options
from vlmdemo.core.units import format_size
from vlmdemo.engine.checkpoints import Checkpoint, short_name
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.other.layout import UnknownGeometry
from vlmdemo.families.request import Turn
from vlmdemo.media import Media
from vlmdemo.ui.parts.viewers.suggestions import render_lineup_suggestion
from vlmdemo.ui.parts.viewers.viewers import (
    LayoutSettings,
    render_basis_label,
    render_crop_gallery,
    render_details,
    render_tiles_viewer,
    render_warning,
)
from vlmdemo.ui.widgets import render_problem
from vlmdemo.views.detail import (
    can_chart,
    compute_unseen_share,
    format_cost,
    format_scale,
    format_stretch,
    render_detail_chart,
)
from vlmdemo.views.summary import describe_layout

# These rough figures estimate a prompt's length when the tokenizer is not available.
_CHAT_TEMPLATE_TOKENS = 10
_CHARACTERS_PER_TOKEN = 4

_MIN_SHOWN_CONTEXT_SHARE = 0.001  # A smaller share would be shown as 0.0%.
_VIEWER_LINK = "lineup"
_MAX_COLUMNS = 4
_UNKNOWN = "unknown"
_ESTIMATE_NOTE = "<small>estimate</small>"


class LineupModel(NamedTuple):
    """A model to show in the lineup."""

    resolve: Callable[[], Checkpoint] | None  # It may raise a UserError. Without it, the card says to wait.
    menu_html: str  # The start of its card's header.
    remove_html: str  # The end of that header.
    can_run: bool = False  # Whether the visitor may ask it, which would bring its tokenizer here.


class _Prompt(NamedTuple):
    """The prompt that a model would get for the input and the question."""

    token_count: int  # 0 if it is unknown.
    is_exact: bool  # If not, the count is an estimate.
    html: str  # The prompt's text, or the error that came instead. It is empty if the prompt cannot be known.


@dataclass(frozen=True)
class _Entry:
    """Everything that the lineup shows about one model."""

    checkpoint: Checkpoint
    budget: int | None
    visual: Visual
    prompt: _Prompt
    can_run: bool


def render_lineup(
    models: Sequence[LineupModel], adder_html: str, media: Media, budget: Budget, device_kind: str, question: str
) -> str:
    """Return the HTML that compares how these models would receive one input and one question.

    `adder_html` goes under the cards. A model that fails has its error in its card, and is left out of the rest.
    """
    entries = []
    cards = []
    for model in models:
        if model.resolve is None:
            cards.append(_render_card(model, '<p class="hint" role="status">Measuring its layout…</p>'))
            continue
        try:
            entry = _build_entry(model.resolve(), media, budget, device_kind, question, model.can_run)
        except UserError as error:
            cards.append(_render_card(model, render_problem(error)))
            continue
        entries.append(entry)
        cards.append(_render_card(model, _render_layout(entry), cost=format_cost(entry.visual)))
    hint = (
        f"{escape(media.name)} is {format_size(media.size)}. Zoom in with <b>As received</b> on to see what survives."
    )
    toolbar = f'<div class="toolbar"><p class="hint">{hint}</p><vlm-toolbar link="{_VIEWER_LINK}"></vlm-toolbar></div>'
    comparisons = _render_comparisons(entries) if entries else ""
    return f'<section class="cards">{toolbar}{_render_columns(cards)}</section>{adder_html}{comparisons}'


def _render_columns(items: Sequence[str]) -> str:
    """Return the items in as few rows as hold them, of about equal length. A lone item takes half of the width."""
    row_count = math.ceil(len(items) / _MAX_COLUMNS)
    column_count = max(math.ceil(len(items) / row_count), 2)
    return f'<div class="columns" style="--columns:{column_count}">{"".join(items)}</div>'


def _render_comparisons(entries: Sequence[_Entry]) -> str:
    """Return the cost table, the chart and the prompts."""
    return (
        '<div class="figures">'
        f'<section class="card"><h3>Cost</h3><div class="scrolls">{_render_cost_table(entries)}</div></section>'
        f'<section class="card"><h3>Detail against tokens</h3>{_render_chart(entries)}</section></div>'
        f"{_render_prompts(entries)}"
    )


def _render_prompts(entries: Sequence[_Entry]) -> str:
    """Return the prompts that are known, and a line on those that this visitor can bring about. Both may be lacking."""
    prompts = []
    awaited_names = []
    for entry in entries:
        name = escape(short_name(entry.checkpoint.id))
        if entry.prompt.html:
            prompts.append(f"<section><h4>{name}</h4>{entry.prompt.html}</section>")
        elif entry.can_run and entry.checkpoint.family.writes_prompt and not entry.checkpoint.server:
            awaited_names.append(name)
    html = _render_columns(prompts) if prompts else ""
    if awaited_names:
        html += (
            f'<p class="hint">Shown after a first answer, which brings the tokenizer: {", ".join(awaited_names)}.</p>'
        )
    return f'<section class="card prompts"><h3>Prompts</h3>{html}</section>' if html else ""


def _render_chart(entries: Sequence[_Entry]) -> str:
    """Return the chart, with a hint on how to read it and on which models it lacks."""
    chart = render_detail_chart([(entry.checkpoint, entry.visual) for entry in entries])
    hints = []
    if chart:
        hints.append("A line is all that a budget can buy for this input, and its marker is the present layout.")
    if any(entry.visual.layout.basis == "measured" and entry.visual.tokens for entry in entries):
        hints.append("Only a few budgets are tried on a measured model, so any line that it has is dotted.")
    missing_names = [short_name(entry.checkpoint.id) for entry in entries if not can_chart(entry.visual.layout)]
    if missing_names:
        hints.append(f"Too little is known to show {', '.join(missing_names)}.")
    return f'{chart}<p class="hint">{escape(" ".join(hints))}</p>'


def _build_entry(
    checkpoint: Checkpoint, media: Media, budget: Budget, device_kind: str, question: str, can_run: bool
) -> _Entry:
    visual = checkpoint.plan([media], Options(budget=budget), device_kind)[0]
    return _Entry(
        checkpoint=checkpoint,
        budget=checkpoint.resolve_budget(budget, device_kind),
        visual=visual,
        prompt=_build_prompt(checkpoint, visual, question),
        can_run=can_run,
    )


def _build_prompt(checkpoint: Checkpoint, visual: Visual, question: str) -> _Prompt:
    """Return the exact prompt if we write it and the model's tokenizer works, or else an estimate of its length."""
    if not (checkpoint.family.writes_prompt and checkpoint.has_tokenizer):
        return _estimate_prompt(checkpoint, visual, question)
    try:
        prompter = load_prompter(checkpoint)
        token_ids = prompter.build([Turn.from_user(question, (visual.media,))], [visual]).ids
        text = prompter.format_for_display(token_ids)
    except UserError as error:
        return _estimate_prompt(checkpoint, visual, question, error_html=render_problem(error))
    return _Prompt(len(token_ids), is_exact=True, html=f'<pre class="verbatim" tabindex="0">{escape(text)}</pre>')


def _estimate_prompt(checkpoint: Checkpoint, visual: Visual, question: str, error_html: str = "") -> _Prompt:
    if not visual.tokens:
        return _Prompt(0, is_exact=False, html=error_html)
    framing_tokens = checkpoint.geometry.estimate_framing_tokens(visual.layout)
    question_tokens = len(question) // _CHARACTERS_PER_TOKEN
    token_count = visual.tokens + framing_tokens + _CHAT_TEMPLATE_TOKENS + question_tokens
    return _Prompt(token_count, is_exact=False, html=error_html)


def _render_card(model: LineupModel, body_html: str, cost: str = "") -> str:
    cost_html = f'<span class="cost">{cost}</span>' if cost else ""
    header = f"<header>{model.menu_html}{cost_html}{model.remove_html}</header>"
    return f'<article class="card">{header}{body_html}</article>'


def _render_layout(entry: _Entry) -> str:
    """Return the body of a model's card."""
    checkpoint = entry.checkpoint
    visual = entry.visual
    summary = f"<p>{render_basis_label(visual.layout)}{escape(_summarize_layout(visual))}</p>"
    layout_settings = LayoutSettings(checkpoint, entry.budget)
    viewer = render_tiles_viewer(layout_settings, visual, link=_VIEWER_LINK)
    warning = render_warning(visual, render_lineup_suggestion(layout_settings, visual))
    details = render_details(visual, render_crop_gallery(checkpoint, visual))
    overflow_warning = ""
    if entry.prompt.token_count >= checkpoint.geometry.context:
        overflow_warning = render_problem("This does not fit the model's context.")
    return f"{viewer}{summary}{warning}{overflow_warning}{details}"


def _summarize_layout(visual: Visual) -> str:
    facts = describe_layout(visual)
    if not visual.layout.has_known_crops:
        return f"Sent at {facts['Sent']}."
    # The sizes are shown above the cards and in the table, and the card's label says where the layout comes from.
    shown_facts = [value for name, value in facts.items() if name not in ("Original", "Resized", "Layout")]
    return f"{', '.join(shown_facts).capitalize()}."


def _render_cost_table(entries: Sequence[_Entry]) -> str:
    headings = "".join(f'<th scope="col">{escape(short_name(entry.checkpoint.id))}</th>' for entry in entries)
    costs_by_model = [_describe_costs(entry) for entry in entries]
    rows = []
    for row_name in costs_by_model[0]:
        values = [costs[row_name] for costs in costs_by_model]
        if row_name == "Cropped away" and set(values) <= {"none", _UNKNOWN}:
            continue
        cells = "".join(f"<td>{value}</td>" for value in values)
        rows.append(f'<tr><th scope="row">{row_name}</th>{cells}</tr>')
    return f"<table><thead><tr><td></td>{headings}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _describe_costs(entry: _Entry) -> dict[str, str]:
    """Return the HTML of one model's cells in the cost table, by the name of their row."""
    return _describe_cutting(entry.visual) | _describe_visual_tokens(entry.visual.layout) | _describe_prompt(entry)


def _describe_cutting(visual: Visual) -> dict[str, str]:
    layout = visual.layout
    unseen_share = compute_unseen_share(layout)
    cells = {
        "Resized": format_size(layout.resized),
        "Scale": format_scale(visual),
        "Stretch": format_stretch(layout),
        "Cropped away": f"{unseen_share:.0%}" if unseen_share else "none",
    }
    if not layout.frames:
        cells["Crops"] = str(len(layout.crops))
    return cells if layout.has_known_crops else dict.fromkeys(cells, _UNKNOWN)


def _describe_visual_tokens(layout: Layout) -> dict[str, str]:
    note = _ESTIMATE_NOTE if layout.basis == "estimated" else ""
    cells = {}
    if layout.frames:
        frame_tokens = layout.group_tokens / layout.frames_per_group
        cells["Frames"] = f"{len(layout.frames):,}"
        cells["Tokens a frame"] = f"{frame_tokens:,g}{note}" if frame_tokens else _UNKNOWN
    cells["Visual tokens"] = f"{layout.visual_tokens:,}{note}" if layout.visual_tokens else _UNKNOWN
    return cells


def _describe_prompt(entry: _Entry) -> dict[str, str]:
    cells = {"Prompt tokens": _UNKNOWN, "Share of the context": _UNKNOWN}
    token_count = entry.prompt.token_count
    if not token_count:
        return cells
    note = "" if entry.prompt.is_exact else _ESTIMATE_NOTE
    cells["Prompt tokens"] = f"{token_count:,}{note}"
    geometry = entry.checkpoint.geometry
    if geometry.is_exact or geometry.context != UnknownGeometry.context:  # That default stands for no stated limit.
        context_share = max(token_count / geometry.context, _MIN_SHOWN_CONTEXT_SHARE)
        cells["Share of the context"] = f"{context_share:.1%} of {geometry.context:,}{note}"
    return cells
