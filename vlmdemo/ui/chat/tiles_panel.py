"""The panel beside the chat: each input as the chosen model cuts it."""

from html import escape

from vlmdemo.chat.conversation import Thread
from vlmdemo.chat.history.draft import Attachment
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import parse_budget
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural
from vlmdemo.engine.checkpoints import resolve, short_name
from vlmdemo.engine.job import check_message
from vlmdemo.families.layout import Visual
from vlmdemo.families.other.layout import TOKEN_SIDE
from vlmdemo.families.plan import plan
from vlmdemo.media import Media, MissingFile
from vlmdemo.ui.parts.message_box.drafts import open_attachment
from vlmdemo.ui.parts.viewers.suggestions import render_suggestions
from vlmdemo.ui.parts.viewers.viewers import (
    LayoutSettings,
    render_crop_gallery,
    render_remarks,
    render_tiles_viewer,
    render_with_global_view,
)
from vlmdemo.ui.server.pages import TabView
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import render_problem
from vlmdemo.views.summary import describe_layout

_MOST_DRAWN = 12
_MOST_TRIED_FOR_TRIM = 3  # as each must be decoded


def render_tiles_panel(visitor: Visitor, view: TabView, thread: Thread, settings: Settings, device_kind: str) -> str:
    """The files not yet sent, then those of the conversation, latest turn first."""
    model, budget, trim = view.model, view.controls["budget"], bool(view.controls.get("trim"))
    pruning = min(max(view.controls["pruning"] or 0.0, 0.0), 0.99)
    problems: list[str] = []
    attached: list[Media] = []
    sources: list[Attachment] = []  # of each of `attached`
    try:
        check_message("", len(view.draft.attachments), settings)
    except UserError as error:
        return render_problem(error)
    for attachment in view.draft.attachments:
        try:
            opened = open_attachment(attachment, visitor, settings)
            attached += opened
            sources += [attachment] * len(opened)
        except UserError as error:
            problems.append(render_problem(error))
    try:
        checkpoint = resolve(model)
        resolved = checkpoint.resolve_budget(parse_budget(budget), device_kind)
        sent = [media for exchange in reversed(thread) for media in exchange.question.media]
        latest_first = [media for media in sent if not isinstance(media, MissingFile)]
        # Laid out together, since a video is treated differently in company.
        visuals = plan(checkpoint.geometry, attached + latest_first, resolved, pruning, trim)
    except UserError as error:
        return "".join([*problems, render_problem(error)])
    if not visuals:
        return "".join(problems)
    total, context = sum(visual.tokens for visual in visuals), checkpoint.geometry.context
    if total >= context:
        ways = "Lower the budget" + (", or choose fewer pages" if any(media.page for media in attached) else "")
        problems.append(render_problem(f"{total:,} visual tokens do not fit this model's {context:,}. {ways}."))
    setting = "at the model’s default" if resolved is None else f"on a budget of {resolved:,}"
    if not checkpoint.geometry.has_layout:
        setting = (
            f"gets at most {resolved * TOKEN_SIDE**2 / 1e6:.2g} megapixels an input"
            if resolved
            else "gets each picture at its own size"
        )
    head = f"<b>{escape(short_name(model))}</b> {setting}"
    if len(visuals) > 1 and total:
        head += f": {total:,} visual tokens in all"
    prunes = checkpoint.geometry.can_prune and not checkpoint.server
    prunable = (prunes or pruning > 0) and any(visual.layout.frames for visual in visuals)
    cutting, cards = LayoutSettings(checkpoint, resolved, pruning), []
    for at, (visual, given) in enumerate(zip(visuals, attached + latest_first, strict=True)):
        offered = (
            render_suggestions(cutting, visual, not trim and at < _MOST_TRIED_FOR_TRIM) if at < _MOST_DRAWN else ""
        )
        if visual.media != given:
            offered += _way_back("trim 0", "", "Keep the margins")
        if given.region and at < len(attached):
            offered += _offer_whole(sources[at], given)
        cards.append(_card(thread, cutting, visual, offered, drawn=at < _MOST_DRAWN))
    return f'<div>{"".join(problems)}</div><p class="lead{" prunable" if prunable else ""}">{head}</p>{"".join(cards)}'


def _offer_whole(attachment: Attachment, region: Media) -> str:
    button = _way_back("whole", escape(f"{region.page or 0} {attachment.key}"), "Send it whole")
    if region.page is None or attachment.pages.strip() == str(region.page):
        return button
    return f"<span>While it has a region, the rest of {escape(attachment.name)} is not sent.</span>{button}"


def _way_back(name: str, value: str, label: str) -> str:
    return f'<button type="button" class="plain" data-pick="{name}" value="{value}">{label}</button>'


def _card(thread: Thread, cutting: LayoutSettings, visual: Visual, offered: str, drawn: bool) -> str:
    checkpoint = cutting.checkpoint
    answered = (each for each in thread if each.answer.started and each.answer.started.model == checkpoint.id)
    kept = next(filter(None, (exchange.find_pruning_mask(visual) for exchange in answered)), None)
    facts = "".join(f"<dt>{name}</dt><dd>{value}</dd>" for name, value in describe_layout(visual).items())
    if visual.tokens < visual.layout.visual_tokens and not kept:
        facts += "<dt>Pruning</dt><dd>the dropped tokens are greyed out once the model has answered</dd>"
    viewer = render_tiles_viewer(cutting, visual, kept, as_received=True) if drawn else ""
    return (
        f'<article class="card"><header><h3>{escape(visual.media.name)}</h3><span class="cost">'
        f"{plural(visual.tokens, 'visual token') if visual.tokens else 'cutting unknown'}</span></header>{viewer}"
        f"{render_remarks(visual, offered)}{render_with_global_view(visual, f'<dl>{facts}</dl>')}"
        f"{render_crop_gallery(checkpoint, visual)}</article>"
    )
