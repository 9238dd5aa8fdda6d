"""The forms for a judge and a reference column, which open from a report's offers. The browser's half is offers.js."""

import secrets
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from vlmdemo.chat.column import make_titles
from vlmdemo.chat.history.item import Item, VerdictChoices
from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.engine.offers import ModelInfo

_MAX_CRITERIA_CHARS = 2000
_CONTESTANT_WARNING = "This model is also one of the columns, and a judge tends to favour its own answers."


def read_form(item: Item, offer: str, values: Mapping[str, Any]) -> VerdictChoices:
    """Return the batch's choices with the values of one form in place. No values remove that form's choice."""
    if offer == "judge":
        criteria = str(values.get("criteria", "")).replace("\r\n", "\n").strip()
        if len(criteria) > _MAX_CRITERIA_CHARS:
            raise UserError(f"The criteria have {len(criteria):,} characters; the limit is {_MAX_CRITERIA_CHARS:,}.")
        changes = {"judge": str(values.get("judge", "")), "criteria": criteria}
    else:
        reference = str(values.get("reference", ""))
        if reference and reference not in _list_column_titles(item):
            raise UserError("That is no longer one of the columns. Choose another.")
        changes = {"reference": reference}
    return item.state.verdict_choices.model_copy(update=changes)


def find_reference(item: Item) -> str | None:
    """Return the spec of the reference column. While no column has that spec, there is no reference.

    It is not handed on to a similar column, since the 4-bit variant of a model would then be held against itself.
    """
    reference = item.state.verdict_choices.reference
    titles = _list_column_titles(item)
    return reference if reference in titles and len(titles) > 1 else None


def render_chosen(item: Item, unsure_count: int) -> str:
    """Return a line with the batch's judge and reference, each with a button that opens its form."""
    choices = item.state.verdict_choices
    parts = []
    if choices.judge:
        parts.append(f"Judge: {escape(short_name(choices.judge))}. {_render_opener('judge', 'Change the judge')}")
    elif unsure_count:
        parts.append(_render_opener("judge", "Let a model judge the unsure answers"))
    if choices.reference:
        opener = _render_opener("reference", "Change the reference")
        if reference := find_reference(item):
            parts.append(f"Reference: {escape(_list_column_titles(item)[reference])}. {opener}")
        else:
            parts.append(
                f'<span class="warn">The columns have changed, so the next run has no reference.</span> {opener}'
            )
    spans = "".join(f"<span>{part}</span>" for part in parts)
    return f'<div class="chosen">{spans}</div>' if parts else ""


def render_judge_form(
    item: Item, choices: VerdictChoices, models: Sequence[ModelInfo], cost: str, problem: str, is_contestant: bool
) -> str:
    """Return the judge's form. Its button works only once `cost` says what a press would spend."""
    served_first = sorted(models, key=lambda model: not model.remote)
    captions = {"": "Choose…"} | {model.model: _describe_model(model) for model in served_first}
    fields = (
        f"<label>Judge{_render_menu('judge', captions, choices.judge)}</label>"
        f'<label>Criteria<textarea name="criteria" rows="2" maxlength="{_MAX_CRITERIA_CHARS}" '
        f'placeholder="Optional: what makes an answer better">{escape(choices.criteria)}</textarea></label>'
    )
    # The paragraph is always there, so that the controls after it keep their places and their focus in a redraw.
    fields += f'<p class="warn"{"" if is_contestant else " hidden"}>{_CONTESTANT_WARNING}</p>'
    if problem:
        fields += f'<p class="warn" role="status">{escape(problem)}</p>'
    else:
        fields += f'<p role="status">{escape(cost or "Choose a model to see the number of calls and their cost.")}</p>'
        fields += f'<input type="hidden" name="cost" value="{escape(cost)}">'
    is_chosen = bool(item.state.verdict_choices.judge)
    return _render_form("judge", fields, "Run the judge", can_run=bool(cost), can_remove=is_chosen)


def render_reference_form(item: Item) -> str:
    """Return the form that makes one of the columns the reference."""
    titles = _list_column_titles(item)
    reference = item.state.verdict_choices.reference
    can_run = len(titles) > 1
    hint = "Each other column gets its agreement with this one. No finished cell is asked again."
    fields = (
        f"<label>Reference column{_render_menu('reference', titles, reference)}</label>"
        f'<p class="hint">{hint if can_run else "Add a second column first."}</p>'
    )
    return _render_form("reference", fields, "Show the agreement", can_run, can_remove=bool(reference))


def _render_form(offer: str, fields: str, run_label: str, can_run: bool, can_remove: bool) -> str:
    buttons = [
        f'<button type="button" class="plain" data-action="run"{"" if can_run else " disabled"}>{run_label}</button>'
    ]
    if can_remove:
        buttons.append(f'<button type="button" class="plain" data-action="remove">Remove the {offer}</button>')
    buttons.append('<button type="button" class="plain" data-action="close">Cancel</button>')
    nonce = secrets.token_hex(3)  # It forces a redraw, even of a form that is open already.
    return (
        f'<form data-form="{offer}" data-nonce="{nonce}">{fields}<div class="buttons">{"".join(buttons)}</div></form>'
    )


def _render_menu(name: str, captions: Mapping[str, str], chosen: str) -> str:
    if chosen not in captions:
        chosen = next(iter(captions))
    options = [
        f'<option value="{escape(value)}"{" selected" if value == chosen else ""}>{escape(caption)}</option>'
        for value, caption in captions.items()
    ]
    return f'<select name="{name}">{"".join(options)}</select>'


def _render_opener(offer: str, label: str) -> str:
    return f'<button type="button" class="link" data-offer="{offer}">{label}</button>'


def _describe_model(model: ModelInfo) -> str:
    if model.remote:
        return f"{short_name(model.model)} (on a server)"
    if not (model.fits or model.fits_4bit):
        return f"{short_name(model.model)} (too large for here)"
    return short_name(model.model) + (" (downloaded)" if model.downloaded else " (to download)")


def _list_column_titles(item: Item) -> dict[str, str]:
    """Return the title of each distinct column, by its spec."""
    columns = list(dict.fromkeys(item.conversation.columns))
    return {column.spec: title for column, title in zip(columns, make_titles(columns), strict=True)}
