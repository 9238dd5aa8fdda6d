"""The tile view beside the chat, as HTML. It has a card for each input, which shows how the chosen model tiles it."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation, Thread
from vlmdemo.chat.history.draft import Attachment
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import OPTIONS_BY_NAME, Options, parse_budget
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import Checkpoint, resolve, short_name
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.job import check_message
from vlmdemo.engine.reading_budget import get_frames_to_send
from vlmdemo.families.layout import Visual
from vlmdemo.families.other.layout import DEFAULT_SENT_PIXELS, TOKEN_SIDE
from vlmdemo.families.plan import plan, plan_without_tokens
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import Clip, Media, MissingFile, Picture, Region
from vlmdemo.ui.parts.controls.controls import read_options
from vlmdemo.ui.parts.message_box.drafts import open_attachment
from vlmdemo.ui.parts.viewers.search_plan import list_search_turns, render_search_plan
from vlmdemo.ui.parts.viewers.suggestions import render_clip_suggestion, render_suggestions
from vlmdemo.ui.parts.viewers.viewers import (
    LayoutSettings,
    is_document,
    render_basis_label,
    render_crop_gallery,
    render_details,
    render_tiles_viewer,
    render_viewer,
    render_warning,
    render_with_global_view,
)
from vlmdemo.ui.server.pages import TabState
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import render_problem
from vlmdemo.views.detail import format_cost
from vlmdemo.views.summary import describe_layout

_MAX_VIEWERS = 12  # Further cards have only text.
_MAX_INPUTS_CHECKED_FOR_MARGINS = 3  # Finding a picture's blank margins means decoding it.
_MAX_PRUNING = 0.99  # The tile view does not validate the controls as a request does, so it clamps the rate.


class _Input(NamedTuple):
    """A picture, a page or a clip that gets a card."""

    media: Media
    attachment: Attachment | None  # The draft's attachment that it comes from, or None if it has been sent.


def render_tiles_panel(
    visitor: Visitor, tab_state: TabState, conversation: Conversation, settings: Settings, engine: Engine
) -> str:
    """Return the panel's HTML. The draft's files come first, then those of the conversation, from the latest turn."""
    thread = conversation.threads[0]
    trim = bool(tab_state.controls.get("trim"))
    pruning = min(max(tab_state.controls["pruning"] or 0.0, 0.0), _MAX_PRUNING)
    try:
        check_message(text="", file_count=len(tab_state.draft.attachments), settings=settings)
    except UserError as error:
        return render_problem(error)

    problems = ""
    inputs: list[_Input] = []
    for attachment in tab_state.draft.attachments:
        try:
            inputs += [_Input(media, attachment) for media in open_attachment(attachment, visitor, settings)]
        except UserError as error:
            problems += render_problem(error)
    inputs += [_Input(media, attachment=None) for media in _list_sent_media(thread)]
    draft_media = [media for media, attachment in inputs if attachment]
    if tab_state.controls["task"] == "when":
        turns_to_search = list_search_turns(conversation, draft_media)
        return problems + _render_search(visitor, tab_state, turns_to_search, inputs, settings, engine)

    try:
        checkpoint = resolve(tab_state.model)
        controls = tab_state.controls
        options = Options(
            budget=parse_budget(controls["budget"]),
            pruning=pruning,
            trim=trim,
            fields=controls["fields"] or "",
            frames=OPTIONS_BY_NAME["frames"].parse(controls.get("frames") or ""),
        )
        turns = _list_turns_to_show(conversation, inputs, controls["task"])
        request = Request(checkpoint.id, turns, options, bool(controls["four_bit"]))
        chosen = engine.choose_budget(request, checkpoint)
        frames = get_frames_to_send(request)
        budget = checkpoint.resolve_budget(chosen.budget, engine.device.kind)
        # All inputs are laid out in one call, since a video's layout depends on what is sent with it.
        visuals = plan(checkpoint.geometry, [media for media, _ in inputs], budget, pruning, trim, frames)
    except UserError as error:
        return problems + render_problem(error)
    if not visuals:
        return problems

    layout_settings = LayoutSettings(checkpoint, budget, pruning, frames)
    problems += "".join(f'<p class="hint">{escape(str(note))}</p>' for note in chosen.notes)
    if not turns[-1].is_conversion:  # Its pages are sent one at a time, and later questions go without them.
        sent_media = {media for turn in turns for media in turn.media}
        sent_visuals = [visual for (media, _), visual in zip(inputs, visuals, strict=True) if media in sent_media]
        problems += _render_context_overflow(checkpoint, inputs, sent_visuals)
    heading = _render_heading(tab_state.model, layout_settings, visuals)
    cards = []
    for index, (card_input, visual) in enumerate(zip(inputs, visuals, strict=True)):
        fix = ""
        if index < _MAX_VIEWERS:
            can_suggest_trim = not trim and index < _MAX_INPUTS_CHECKED_FOR_MARGINS
            fix = render_suggestions(layout_settings, visual, can_suggest_trim) or render_clip_suggestion(visual)
        pruning_mask = _find_pruning_mask(thread, checkpoint, visual)
        # A region takes the place of its file in the draft, whereas a file that was sent stays in the conversation.
        other_inputs = [other.media for other in inputs if other is not card_input or not card_input.attachment]
        card_settings = layout_settings._replace(other_inputs=tuple(other_inputs))
        cards.append(_render_card(card_settings, card_input, visual, pruning_mask, fix, index))
    return f"<div>{problems}</div>{heading}{''.join(cards)}"


def _render_search(
    visitor: Visitor,
    tab_state: TabState,
    turns: Sequence[Turn],
    inputs: Sequence[_Input],
    settings: Settings,
    engine: Engine,
) -> str:
    """Return a search's plan, over a card of its clip. That has no tiles, but a span or a box can be chosen on it."""
    try:
        options = read_options(tab_state.controls, settings)
    except UserError as error:
        return render_problem(error)
    column = Column(tab_state.model, bool(tab_state.controls["four_bit"]))
    html = render_search_plan(turns, column, options, visitor.id, engine)
    if not (inputs and isinstance(inputs[0].media, Clip)):
        return html
    visual = plan_without_tokens(inputs[0].media)
    viewer = render_viewer(visual, layers=[], brief=True)
    remarks = _render_revert_buttons(inputs[0], visual)
    header = f"<header>{_render_title(inputs[0], visual)}</header>"
    return f'{html}<article class="card search-card">{header}{viewer}{remarks}</article>'


def _list_turns_to_show(conversation: Conversation, inputs: Sequence[_Input], task: str) -> tuple[Turn, ...]:
    """Return the turns that decide the budget: those that the draft would send, or with none, those last sent."""
    draft_media = [media for media, attachment in inputs if attachment]
    if draft_media or task or not len(conversation):
        turn, question = len(conversation), Turn.from_user("", draft_media, task or None)
    else:
        turn, question = len(conversation) - 1, conversation.questions[-1]
    if question.is_conversion:
        pages = [media for media in question.media or conversation.media if isinstance(media, Picture)]
        return (question.with_media(pages[:1]),)
    turns = conversation.build_request(0, turn, question).turns
    return tuple(turn.with_media(item for item in turn.media if not isinstance(item, MissingFile)) for turn in turns)


def _list_sent_media(thread: Thread) -> list[Media]:
    """Return the conversation's inputs whose files still exist, from the latest turn to the first."""
    sent_media = [media for exchange in reversed(thread) for media in exchange.question.media]
    return [media for media in sent_media if not isinstance(media, MissingFile)]


def _render_context_overflow(checkpoint: Checkpoint, inputs: Sequence[_Input], visuals: Sequence[Visual]) -> str:
    """Return a warning if the visual tokens alone fill the model's context, or else an empty string."""
    total_tokens = sum(visual.tokens for visual in visuals)
    context_length = checkpoint.geometry.context
    if total_tokens < context_length:
        return ""
    advice = "Lower the budget"
    if any(attachment and media.page for media, attachment in inputs):
        advice += ", or choose fewer pages"
    return render_problem(f"{total_tokens:,} visual tokens do not fit this model's {context_length:,}. {advice}.")


def _render_heading(model: str, layout_settings: LayoutSettings, visuals: Sequence[Visual]) -> str:
    """Return the line above the cards, which names the model, its budget and the total of visual tokens."""
    checkpoint = layout_settings.checkpoint
    text = f"<b>{escape(short_name(model))}</b> {_describe_budget(layout_settings, visuals)}"
    total_tokens = sum(visual.tokens for visual in visuals)
    if len(visuals) > 1 and all(visual.tokens for visual in visuals):
        is_estimate = any(visual.layout.basis == "estimated" for visual in visuals)
        text += f": {'about ' if is_estimate else ''}{total_tokens:,} visual tokens in all"
    # The style sheet shows the Pruning slider only beside a heading with the class "prunable".
    model_can_prune = checkpoint.geometry.can_prune and not checkpoint.server
    has_video = any(visual.layout.frames for visual in visuals)
    shows_pruning_slider = has_video and (model_can_prune or layout_settings.pruning > 0)
    css_classes = "lead prunable" if shows_pruning_slider else "lead"
    return f'<p class="{css_classes}">{text}</p>'


def _describe_budget(layout_settings: LayoutSettings, visuals: Sequence[Visual]) -> str:
    """Return the words that follow the model's name in the heading."""
    budget = layout_settings.budget
    if not any(visual.tokens for visual in visuals):
        # Where the tokens are unknown, a budget can only limit the size of the pictures that the model is given.
        if not (budget or layout_settings.checkpoint.server):
            return "gets each picture at its own size"
        megapixels = (budget * TOKEN_SIDE**2 if budget else DEFAULT_SENT_PIXELS) / 1e6
        return f"gets at most {megapixels:.2g} megapixels {'an input' if budget else 'a picture'}"
    if budget is None:
        return "at full detail"
    if all(_has_fixed_layout(layout_settings, visual) for visual in visuals):
        return "at full detail, which a budget cannot change here"
    return f"on a budget of {budget:,}"


def _has_fixed_layout(layout_settings: LayoutSettings, visual: Visual) -> bool:
    """Return whether a model of no family spends as many tokens on an input at any budget."""
    if visual.layout.basis == "exact" or visual.tokens != visual.released_tokens:
        return False
    return layout_settings._replace(budget=1).plan(visual.media).tokens == visual.tokens


def _render_revert_buttons(card_input: _Input, visual: Visual) -> str:
    """Return the buttons that undo the trimming of an input, and the choice of a region in the draft."""
    media, attachment = card_input
    html = ""
    was_trimmed = visual.media != media
    if was_trimmed:
        html += _render_button(name="trim 0", value="", label="Keep the margins")  # Turn trim off in column 0.
    if media.region and attachment:
        is_only_chosen_page = attachment.pages.strip() == str(media.page)
        if media.page is not None and not is_only_chosen_page:
            html += f"<span>While it has a region, the rest of {escape(attachment.name)} is not sent.</span>"
        html += _render_button(name="whole", value=f"{media.page or 0} {attachment.key}", label="Send it whole")
    return f'<p class="cures reverts">{html}</p>' if html else ""


def _render_title(card_input: _Input, visual: Visual) -> str:
    """Return a card's title in words. A region's coordinates are left to its tooltip."""
    media = card_input.media
    title = media.name
    if media.region and media.region.box:
        title = f"Part of {media.whole.name}"
        if media.region.span:
            title += f", {Region(span=media.region.span)}"
    if visual.media != media:
        title += ", trimmed"
    return f'<h3 title="{escape(visual.media.name)}">{escape(title)}</h3>'


def _render_button(name: str, value: str, label: str) -> str:
    """Return a button that makes the panel send a `pick` event with this name and value."""
    return f'<button type="button" class="plain" data-pick="{name}" value="{escape(value)}">{label}</button>'


def _find_pruning_mask(thread: Thread, checkpoint: Checkpoint, visual: Visual) -> bytes | None:
    """Return which of an input's tokens survived pruning, if an answer by this model has shown that."""
    for exchange in thread:
        started = exchange.answer.started
        if started and started.model == checkpoint.id:
            mask = exchange.find_pruning_mask(visual)
            if mask:
                return mask
    return None


def _render_card(
    layout_settings: LayoutSettings,
    card_input: _Input,
    visual: Visual,
    pruning_mask: bytes | None,
    fix: str,
    index: int,
) -> str:
    facts = "".join(f"<dt>{name}</dt><dd>{value}</dd>" for name, value in describe_layout(visual).items())
    will_be_pruned = visual.tokens < visual.layout.visual_tokens
    if will_be_pruned and not pruning_mask:
        facts += "<dt>Pruning</dt><dd>the dropped tokens are greyed out once the model has answered</dd>"
    viewer = ""
    if index < _MAX_VIEWERS:
        fits_print = index < _MAX_INPUTS_CHECKED_FOR_MARGINS
        viewer = render_tiles_viewer(layout_settings, visual, pruning_mask, as_received=True, fits_print=fits_print)
    cost = f'{render_basis_label(visual.layout)}<span class="cost">{format_cost(visual, "visual token")}</span>'
    facts_html = render_with_global_view(layout_settings.checkpoint, visual, f"<dl>{facts}</dl>")
    gallery = render_crop_gallery(layout_settings.checkpoint, visual)
    css_classes = "card document" if is_document(visual.media) else "card"
    return (
        f'<article class="{css_classes}"><header>{_render_title(card_input, visual)}{cost}</header>'
        f"{render_warning(visual, fix)}{viewer}{render_details(visual, facts_html + gallery)}"
        f"{_render_revert_buttons(card_input, visual)}</article>"
    )
