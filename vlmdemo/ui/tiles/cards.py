"""The lineup, as HTML: one input as several models tile it, with a card for each, a table, a chart and the prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Budget, Options
from vlmdemo.core.units import format_size, plural
from vlmdemo.engine.checkpoints import Checkpoint, short_name
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import Turn
from vlmdemo.media import Media
from vlmdemo.ui.parts.viewers.viewers import (
    LayoutSettings,
    render_crop_gallery,
    render_remarks,
    render_tiles_viewer,
    render_with_global_view,
)
from vlmdemo.ui.widgets import render_problem
from vlmdemo.views.detail import format_scale, format_stretch, render_detail_chart
from vlmdemo.views.summary import describe_layout

# These rough figures estimate a prompt's length when the tokenizer is not available.
_CHAT_TEMPLATE_TOKENS = 10
_CHARACTERS_PER_TOKEN = 4

_MIN_SHOWN_CONTEXT_SHARE = 0.001  # A smaller share would be shown as 0.0%.
_NO_TOKENIZER_HINT = (
    '<p class="hint">The exact prompt needs this model’s tokenizer, which comes with its first answer.</p>'
)


class LineupModel(NamedTuple):
    """A model to show in the lineup."""

    checkpoint: Checkpoint
    header_html: str  # The start of its card's header.


class _Prompt(NamedTuple):
    """The prompt that a model would get for the input and the question."""

    token_count: int
    is_exact: bool  # If not, the count is an estimate.
    html: str  # The prompt's text, or the reason why it cannot be shown.


@dataclass(frozen=True)
class _Entry:
    """Everything that the lineup shows about one model."""

    checkpoint: Checkpoint
    header_html: str
    budget: int | None
    visual: Visual
    prompt: _Prompt


def render_lineup(models: Sequence[LineupModel], media: Media, budget: Budget, device_kind: str, question: str) -> str:
    """Return the HTML that compares how these models would receive one input and one question."""
    entries = [_build_entry(model, media, budget, device_kind, question) for model in models]
    cards = "".join(_render_card(entry) for entry in entries)
    chart = render_detail_chart([(entry.checkpoint, entry.visual) for entry in entries])
    prompts = "".join(
        f"<section><h4>{escape(short_name(entry.checkpoint.id))}</h4>{entry.prompt.html}</section>" for entry in entries
    )
    return (
        f'<p class="hint">{escape(media.name)} is {format_size(media.size)}. Zoom in and switch on <b>As received</b> '
        f'to see what survives in each model.</p><div class="columns">{cards}</div>'
        '<div class="figures">'
        f'<section class="card"><h3>Cost</h3><div class="scrolls">{_render_cost_table(entries)}</div></section>'
        f'<section class="card"><h3>Detail against tokens</h3>{chart}<p class="hint">A line is all that a budget can '
        "buy for this input, and its marker is the present layout.</p></section></div>"
        f'<section class="card"><h3>Prompts</h3><div class="columns">{prompts}</div></section>'
    )


def _build_entry(model: LineupModel, media: Media, budget: Budget, device_kind: str, question: str) -> _Entry:
    checkpoint = model.checkpoint
    visual = checkpoint.plan([media], Options(budget=budget), device_kind)[0]
    return _Entry(
        checkpoint=checkpoint,
        header_html=model.header_html,
        budget=checkpoint.resolve_budget(budget, device_kind),
        visual=visual,
        prompt=_build_prompt(checkpoint, visual, question),
    )


def _build_prompt(checkpoint: Checkpoint, visual: Visual, question: str) -> _Prompt:
    """Return the exact prompt if the model's tokenizer is here and works, or else an estimate of its length."""
    if not checkpoint.has_tokenizer:
        return _estimate_prompt(checkpoint, visual, question, reason_html=_NO_TOKENIZER_HINT)
    try:
        prompter = load_prompter(checkpoint)
        token_ids = prompter.build([Turn.from_user(question, (visual.media,))], [visual]).ids
        text = prompter.format_for_display(token_ids)
    except UserError as error:
        return _estimate_prompt(checkpoint, visual, question, reason_html=render_problem(error))
    return _Prompt(len(token_ids), is_exact=True, html=f'<pre class="verbatim" tabindex="0">{escape(text)}</pre>')


def _estimate_prompt(checkpoint: Checkpoint, visual: Visual, question: str, reason_html: str) -> _Prompt:
    framing_tokens = checkpoint.geometry.estimate_framing_tokens(visual.layout)
    question_tokens = len(question) // _CHARACTERS_PER_TOKEN
    token_count = visual.tokens + framing_tokens + _CHAT_TEMPLATE_TOKENS + question_tokens
    return _Prompt(token_count, is_exact=False, html=reason_html)


def _render_card(entry: _Entry) -> str:
    checkpoint = entry.checkpoint
    visual = entry.visual
    # The two sizes are left out, since they are shown above the cards and in the table.
    facts = [value for name, value in describe_layout(visual).items() if name not in ("Original", "Resized")]
    summary = f"<p>{', '.join(facts).capitalize()}.</p>"
    cost = plural(visual.tokens, "token")
    viewer = render_tiles_viewer(LayoutSettings(checkpoint, entry.budget), visual, link="lineup")
    details = render_with_global_view(visual, summary + render_remarks(visual))
    gallery = render_crop_gallery(checkpoint, visual)
    overflow_warning = ""
    if entry.prompt.token_count >= checkpoint.geometry.context:
        overflow_warning = render_problem("This does not fit the model's context.")
    return (
        f'<article class="card"><header>{entry.header_html}<span class="cost">{cost}</span></header>'
        f"{viewer}{details}{gallery}{overflow_warning}</article>"
    )


def _render_cost_table(entries: Sequence[_Entry]) -> str:
    headings = "".join(f'<th scope="col">{escape(short_name(entry.checkpoint.id))}</th>' for entry in entries)
    costs_by_model = [_describe_costs(entry) for entry in entries]
    rows = []
    for row_name in costs_by_model[0]:
        cells = "".join(f"<td>{costs[row_name]}</td>" for costs in costs_by_model)
        rows.append(f'<tr><th scope="row">{row_name}</th>{cells}</tr>')
    return f"<table><thead><tr><td></td>{headings}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _describe_costs(entry: _Entry) -> dict[str, str]:
    """Return the HTML of one model's cells in the cost table, by the name of their row."""
    layout = entry.visual.layout
    cells = {
        "Resized": format_size(layout.resized),
        "Scale": format_scale(entry.visual),
        "Stretch": format_stretch(layout),
    }
    if layout.frames:
        cells["Frames"] = f"{len(layout.frames):,}"
        cells["Tokens a frame"] = f"{layout.group_tokens / layout.frames_per_group:,g}"
    else:
        cells["Crops"] = str(len(layout.crops))
    context_length = entry.checkpoint.geometry.context
    context_share = max(entry.prompt.token_count / context_length, _MIN_SHOWN_CONTEXT_SHARE)
    estimate_note = "" if entry.prompt.is_exact else "<small>estimate</small>"
    cells["Visual tokens"] = f"{layout.visual_tokens:,}"
    cells["Prompt tokens"] = f"{entry.prompt.token_count:,}{estimate_note}"
    cells["Share of the context"] = f"{context_share:.1%} of {context_length:,}{estimate_note}"
    return cells
