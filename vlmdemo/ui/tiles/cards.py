"""One input in several models, as HTML: a card for each, a table, a chart and the prompts."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Budget, Options
from vlmdemo.core.units import plural, show_size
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
from vlmdemo.views.detail import render_detail_chart, show_scale, show_stretch
from vlmdemo.views.summary import describe_layout

_TEMPLATE_TOKENS, _LETTERS_A_TOKEN = 10, 4  # roughly, for an estimate


class _Column(NamedTuple):
    checkpoint: Checkpoint
    visual: Visual
    prompt_tokens: int
    exact: bool
    prompt: str  # HTML


def lineup(models: Sequence[tuple[Checkpoint, str]], media: Media, budget: Budget, device_kind: str, text: str) -> str:
    """Each model comes with the HTML that heads its card."""
    columns = [
        _column(checkpoint, checkpoint.plan([media], Options(budget), device_kind)[0], text) for checkpoint, _ in models
    ]
    cards = "".join(
        _card(column, head, column.checkpoint.resolve_budget(budget, device_kind))
        for column, (_, head) in zip(columns, models, strict=True)
    )
    chart = render_detail_chart([(column.checkpoint, column.visual) for column in columns])
    prompts = "".join(
        f"<section><h4>{escape(short_name(each.checkpoint.id))}</h4>{each.prompt}</section>" for each in columns
    )
    return (
        f'<p class="hint">{escape(media.name)} is {show_size(media.size)}. Zoom in and switch on <b>As received</b> to '
        f'see what survives in each model.</p><div class="columns">{cards}</div>'
        '<div class="figures">'
        f'<section class="card"><h3>Cost</h3><div class="scrolls">{_table(columns)}</div></section>'
        f'<section class="card"><h3>Detail against tokens</h3>{chart}<p class="hint">A line is all that a budget can '
        "buy for this input, and its marker is the present layout.</p></section></div>"
        f'<section class="card"><h3>Prompts</h3><div class="columns">{prompts}</div></section>'
    )


def _column(checkpoint: Checkpoint, visual: Visual, text: str) -> _Column:
    prompt = '<p class="hint">The exact prompt needs this model’s tokenizer, which comes with its first answer.</p>'
    if checkpoint.has_tokenizer:
        try:
            prompter = load_prompter(checkpoint)
            ids = prompter.build([Turn.from_user(text, (visual.media,))], [visual]).ids
            spelled = f'<pre class="verbatim" tabindex="0">{escape(prompter.format_for_display(ids))}</pre>'
            return _Column(checkpoint, visual, len(ids), True, spelled)
        except UserError as error:
            prompt = render_problem(error)
    words = (
        checkpoint.geometry.estimate_framing_tokens(visual.layout) + _TEMPLATE_TOKENS + len(text) // _LETTERS_A_TOKEN
    )
    return _Column(checkpoint, visual, visual.tokens + words, False, prompt)


def _card(column: _Column, head: str, budget: int | None) -> str:
    checkpoint, visual = column.checkpoint, column.visual
    facts = [value for name, value in describe_layout(visual).items() if name not in ("Original", "Resized")]
    cut = f"<p>{', '.join(facts).capitalize()}.</p>"
    too_long = (
        render_problem("This does not fit the model's context.")
        if column.prompt_tokens >= checkpoint.geometry.context
        else ""
    )
    return (
        f'<article class="card"><header>{head}<span class="cost">{plural(visual.tokens, "token")}</span></header>'
        f"{render_tiles_viewer(LayoutSettings(checkpoint, budget), visual, link='lineup')}"
        f"{render_with_global_view(visual, cut + render_remarks(visual))}"
        f"{render_crop_gallery(checkpoint, visual)}{too_long}</article>"
    )


def _table(columns: Sequence[_Column]) -> str:
    cells = [_cells(column) for column in columns]
    head = "".join(f'<th scope="col">{escape(short_name(column.checkpoint.id))}</th>' for column in columns)
    rows = "".join(
        f'<tr><th scope="row">{name}</th>{"".join(f"<td>{each[name]}</td>" for each in cells)}</tr>'
        for name in cells[0]
    )
    return f"<table><thead><tr><td></td>{head}</tr></thead><tbody>{rows}</tbody></table>"


def _cells(column: _Column) -> dict[str, str]:
    layout, context = column.visual.layout, column.checkpoint.geometry.context
    estimate = "" if column.exact else "<small>estimate</small>"
    cells = {"Resized": show_size(layout.resized), "Scale": show_scale(column.visual), "Stretch": show_stretch(layout)}
    if layout.frames:
        cells["Frames"] = f"{len(layout.frames):,}"
        cells["Tokens a frame"] = f"{layout.group_tokens / layout.frames_per_group:,g}"
    else:
        cells["Crops"] = str(len(layout.crops))
    return cells | {
        "Visual tokens": f"{layout.visual_tokens:,}",
        "Prompt tokens": f"{column.prompt_tokens:,}{estimate}",
        "Share of the context": f"{max(column.prompt_tokens / context, 0.001):.1%} of {context:,}{estimate}",
    }
