"""The buttons under a reply.

The scripts tell them apart by their attributes. `data-view` switches to a view of the answer. `data-do` is an action
for `ConversationTab.handle_action`, except that "new" triggers the transcript's `renew`. `data-keep` copies or
downloads something, in the browser alone. A button with `data-last` shows only under the last answer.
"""

from typing import NamedTuple

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.script import SCRIPT_KINDS
from vlmdemo.ui.parts.reply.answer_view import AnswerView


class ViewButton(NamedTuple):
    label: str
    tooltip: str


VIEW_BUTTONS = {
    "raw": ViewButton("Raw", "The text as the model wrote it"),
    "confidence": ViewButton("Confidence", "Shade each token by its probability"),
    "attention": ViewButton("Attention", "See where the model looked for a word"),
    "prompt": ViewButton("Prompt", "The exact prompt that was sent"),
    "repeat": ViewButton("Repeat", "The settings that made this answer, and the command that repeats it"),
    "transformers": ViewButton("Code", "A script that gives this answer, with transformers alone"),
    "openai": ViewButton("Server code", "A script that asks a server for this answer, with the openai client"),
}


def render_view_buttons(exchange: Exchange, current_view: AnswerView, can_run: bool) -> str:
    """Return a button for each view that an answer has, and one that downloads its marks.

    `can_run` says whether the answer's request could be run again for this visitor.
    """
    unavailable_views = _find_unavailable_views(exchange, can_run)
    buttons = []
    for name, (label, tooltip) in VIEW_BUTTONS.items():
        if name in unavailable_views:
            continue
        is_pressed = "true" if name == current_view.name else "false"
        buttons.append(
            f'<button type="button" class="quiet" data-view="{name}" title="{tooltip}" '
            f'aria-pressed="{is_pressed}">{label}</button>'
        )
    if exchange.grounding_result.marks and exchange.answer.finish:
        buttons.append(_render_button('data-keep="marks"', "Marks", "Download as JSON"))
    return "".join(buttons)


def render_action_buttons(exchange: Exchange, can_run: bool, is_only_column: bool) -> str:
    """Return the Copy, Retry and Look closer buttons, as far as they apply."""
    answer = exchange.answer
    buttons = []
    if answer.tokens:
        buttons.append(_render_button('data-keep="copy"', "Copy", "Copy the answer"))
    if is_only_column and answer.finish:  # a comparison has one Retry for all its columns
        tooltip = "Answer again, with the model and settings as they are now"
        buttons.append(_render_button('data-last data-do="retry"', "Retry", tooltip))
    if can_run and exchange.can_look_closer and not answer.closer:
        tooltip = "Ask again about the part of the picture that the model attends to"
        buttons.append(_render_button('data-last data-do="closer"', "Look closer", tooltip))
    return "".join(buttons)


def render_next_step_button(exchange: Exchange) -> str:
    """Return the button that goes on from an answer that was cut or fell into a loop, or "" for any other."""
    if exchange.question.is_search:
        return ""
    if exchange.can_continue:
        return _render_button('data-do="continue"', "Continue", "Go on from where this answer was cut", style="plain")
    fell_into_loop = exchange.answer.finish == "repeat"
    if fell_into_loop:
        tooltip = "The model fell into a loop, which sampling usually avoids"
        return _render_button('data-do="resample"', _choose_resample_label(exchange), tooltip, style="plain")
    return ""


def _find_unavailable_views(exchange: Exchange, can_run: bool) -> set[str]:
    started = exchange.answer.started
    has_visual_tokens = any(visual.tokens for visual in exchange.visuals)
    unavailable_views: set[str] = set()
    if started and started.is_remote:
        unavailable_views |= {"attention", "confidence", "prompt"}
    if not can_run or not has_visual_tokens:
        unavailable_views.add("attention")
    if exchange.question.is_search:  # a search writes its answer itself, after many prompts
        unavailable_views |= set(VIEW_BUTTONS) - {"repeat"}
    if not can_run:
        unavailable_views.update(SCRIPT_KINDS)  # writing a script resolves the model
    return unavailable_views


def _choose_resample_label(exchange: Exchange) -> str:
    """Return a label that says what will differ when an answer that fell into a loop is asked for again."""
    family = exchange.family
    started = exchange.answer.started
    if family and started and started.seed is not None:  # a greedy answer has no seed
        has_used_makers_sampling = started.options.sampling in (family.sampling, family.thinking_sampling)
        if has_used_makers_sampling:
            return "Retry with another seed"
    if family and family.sampling.temperature:
        return "Retry with the maker’s sampling"
    return "Retry with sampling"


def _render_button(attributes: str, label: str, tooltip: str, style: str = "quiet") -> str:
    return f'<button type="button" class="{style}" {attributes} title="{tooltip}">{label}</button>'
