"""The editor of columns, which the Compare and Batch tabs share. It shows a card for each column.

A card shows its model, and one line that sums up what is not the default. That line unfolds into its options.

Each control in it has a `data-pick` attribute such as "temperature 2", which names an action or an option, and then
the column's index. The browser sends that name with the control's value, and `apply_edit` acts on it. The actions
"add" and "restore" ignore the index. A "sweep" replaces a column by copies at several budgets, in each precision.
"""

import hashlib
import json
import secrets
from collections.abc import Sequence
from dataclasses import asdict, replace
from html import escape
from itertools import groupby
from string import ascii_uppercase
from typing import Any

from vlmdemo.chat.column import COLUMN_OPTIONS, MAX_SWEEP_COLUMNS, SETTINGS, SWITCHES, TEXTS, Column, expand_sweep
from vlmdemo.chat.conversation import Conversation, RemovedColumn
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Sampling
from vlmdemo.core.units import format_bytes
from vlmdemo.engine.checkpoints import Checkpoint, resolve, resolve_if_known, short_name
from vlmdemo.engine.checkpoints.registry import has_fixed_precision
from vlmdemo.engine.defaults import get_makers_options
from vlmdemo.engine.offers import ModelInfo
from vlmdemo.families.request import TASKS
from vlmdemo.ui.model_picker import describe_strengths
from vlmdemo.ui.parts.panel.panel import render_select
from vlmdemo.views.answer_html import render_letter

LETTERS = ascii_uppercase  # They name the columns.

# A card has a checkbox for each option that `SWITCHES` names, a text area for `TEXTS`, and a text box for `SETTINGS`.
# Those settings are a column's numbers, such as its budget, and not the server's `Settings`.
_FOLDED_SETTINGS = [name for name in SETTINGS if name != "budget"]  # They have a fold of their own in the options.

# Where a card's words differ from those in `COLUMN_OPTIONS`.
_LABELS = {"pruning": "Video pruning"}
_PLACEHOLDERS = {"pruning": "0", "system": "As for all columns"}

_BUDGET_CHOICES = {"auto": "Fast", "released": "Full detail", "custom": "Custom"}
_FIRST_CUSTOM_BUDGET = 512  # Choosing Custom fills in this number.


# Applying an edit.


def apply_edit(conversation: Conversation, name: str, value: str | bool, allowed_counts: range) -> None:
    """Change the conversation's columns as a control asks. `allowed_counts` is how many columns the tab may have."""
    columns = conversation.columns
    action, _, index_text = name.partition(" ")
    index = min(int(index_text), len(columns) - 1)
    if action == "add":
        if _can_add(columns, allowed_counts):
            conversation.add_column(_suggest_new_column(columns))
    elif action == "remove":
        if _can_remove(columns, allowed_counts) and value == _hash_models(columns):
            conversation.remove_column(index)
    elif action == "restore":
        if isinstance(conversation.next_to_restore, RemovedColumn):
            conversation.undo()
    elif action == "sweep":
        if _can_sweep(columns, allowed_counts):
            _sweep_column(conversation, index)
    else:
        columns[index] = _edit_column(columns[index], action, value)
    for position, column in enumerate(columns):
        if has_fixed_precision(column.model):
            columns[position] = replace(column, four_bit=False)


def _can_add(columns: Sequence[Column], allowed_counts: range) -> bool:
    return len(columns) + 1 in allowed_counts


def _can_remove(columns: Sequence[Column], allowed_counts: range) -> bool:
    return len(columns) > allowed_counts.start


def _can_sweep(columns: Sequence[Column], allowed_counts: range) -> bool:
    return len(columns) - 1 + MAX_SWEEP_COLUMNS in allowed_counts  # A sweep replaces the column that it starts from.


def _hash_models(columns: Sequence[Column]) -> str:
    """Return a hash of these models in this order.

    Each ✕ carries it, so that a press in an outdated row of cards does not remove another column.
    """
    return hashlib.sha256(json.dumps([column.model for column in columns]).encode()).hexdigest()[:8]


def _suggest_new_column(columns: Sequence[Column]) -> Column:
    """Return a variant of a column that is not there yet: in the other precision, or else at the released budget."""
    variants = [
        replace(column, four_bit=not column.four_bit)
        for column in reversed(columns)
        if not has_fixed_precision(column.model)
    ]
    variants += [replace(column, budget="released") for column in columns]
    for variant in variants:
        if variant not in columns:
            return variant
    return columns[-1]


def _sweep_column(conversation: Conversation, index: int) -> None:
    first, *others = expand_sweep(conversation.columns[index])
    conversation.columns[index] = first
    for column in others:
        if column not in conversation.columns:
            conversation.add_column(column)


def _edit_column(column: Column, action: str, value: str | bool) -> Column:
    """Return the column as one of its card's controls changes it. An unknown action changes nothing."""
    if action == "model":
        return _change_model(column, str(value))
    if action == "budget_choice":
        return _choose_budget(column, str(value))
    if action == "makers":
        return column.with_values(_get_makers_settings(column.model))
    if action == "four_bit" or action in SWITCHES:
        return column.with_values({action: bool(value)})
    if action in SETTINGS or action in TEXTS:
        return column.with_parsed_value(action, str(value))
    return column


def _choose_budget(column: Column, choice: str) -> Column:
    """Return the column with one of `_BUDGET_CHOICES`. Fast is the default, so it leaves the budget unset."""
    if choice == _find_budget_choice(column):
        return column
    if choice == "custom":
        return replace(column, budget=_FIRST_CUSTOM_BUDGET)
    return replace(column, budget="released" if choice == "released" else None)


def _find_budget_choice(column: Column) -> str:
    return "custom" if isinstance(column.budget, int) else column.budget or "auto"


def _get_makers_settings(model: str) -> dict[str, Any]:
    """Return the maker's settings for a column.

    Greedy decoding's values are left on Auto, which gives the same answer and keeps the column's title short.
    """
    greedy = asdict(Sampling())
    makers = get_makers_options(resolve(model))
    return {name: None if value == greedy.get(name) else value for name, value in makers.items()}


def _change_model(column: Column, model: str) -> Column:
    """Return the column with another model. If it has the old maker's settings, it takes those of the new one."""
    changed = column.with_model(model)
    try:
        old_settings = _get_makers_settings(column.model)
        # A maker's greedy decoding leaves the column on Auto, which does not show that the visitor asked for it.
        old_maker_samples = bool(old_settings["temperature"])
        if old_maker_samples and column == column.with_values(old_settings):
            return changed.with_values(dict.fromkeys(old_settings) | _get_makers_settings(model))
    except UserError:
        pass  # One of the models cannot be found, so the settings stay.
    return changed


# Rendering the editor.


def render_editor(
    conversation: Conversation,
    offers: Sequence[ModelInfo],
    allowed_counts: range,
    locked: bool,
    lettered: bool,
    shows_sizes: bool = False,
) -> str:
    """Return the editor's HTML. If it is `locked`, its controls are disabled. If `lettered`, cards show letters.

    `shows_sizes` adds each model's download and memory, which matter only to the machine's owner.
    """
    columns = conversation.columns
    parts = []
    for index, column in enumerate(columns):
        card = _Card(column, index, offers, shows_sizes)
        parts.append(_render_card(card, columns, index, allowed_counts, lettered))
    if _can_add(columns, allowed_counts):
        parts.append('<button type="button" class="plain" data-pick="add 0">Add a column</button>')
    parts.append(_render_restore_button(conversation))
    impossible_tasks = escape(json.dumps(_find_impossible_tasks(columns)))  # tasks.js hides their buttons.
    nonce = secrets.token_hex(3)  # It forces a redraw, which resets an input that the server rejected.
    disabled = " disabled" if locked else ""
    return (
        f'<fieldset class="editor" data-cannot="{impossible_tasks}" data-nonce="{nonce}"{disabled}>'
        f"{''.join(parts)}</fieldset>"
    )


def _render_restore_button(conversation: Conversation) -> str:
    removed = conversation.next_to_restore
    if not isinstance(removed, RemovedColumn):
        return ""
    button = '<button type="button" class="link" data-pick="restore 0">Bring it back</button>'
    return f'<p class="hint removed" role="status">Removed {escape(removed.column.title)}. {button}</p>'


def _find_impossible_tasks(columns: Sequence[Column]) -> dict[str, str]:
    """Return the tasks that no column can do, each with the reason."""
    checkpoints = [resolve_if_known(column.model) for column in columns]
    return {
        task: "None of these models can do that."
        for task in TASKS
        if not any(_may_do_task(checkpoint, task) for checkpoint in checkpoints)
    }


def _may_do_task(checkpoint: Checkpoint | None, task: str) -> bool:
    """Return whether a model may be able to do a task. One that is not known here may do any."""
    return checkpoint is None or not checkpoint.why_not(task)


def _render_card(card: "_Card", columns: Sequence[Column], index: int, allowed_counts: range, lettered: bool) -> str:
    column = columns[index]
    letter = render_letter(index) if lettered else "<span></span>"
    remove_button = card.render_remove_button(_hash_models(columns)) if _can_remove(columns, allowed_counts) else ""
    has_own_budget = column.budget is not None  # A sweep would overwrite it.
    offers_sweep = _can_sweep(columns, allowed_counts) and not has_own_budget
    sweep_button = card.render_sweep_button() if offers_sweep else ""
    return (
        f'<div class="card"><header>{letter}{card.render_model_menu()}{remove_button}</header>'
        f'<details class="options">{card.render_summary()}{card.render_model_facts()}'
        f"{card.render_budget_and_precision()}{card.render_folded_options()}"
        f"{card.render_prompts()}{sweep_button}</details></div>"
    )


def _list_changes(column: Column) -> list[str]:
    """Return a few words for each of a column's options that is not the default."""
    changes = ["4-bit"] if column.four_bit else []
    for name, value in column.settings.items():
        if value == "released":
            changes.append("full detail")
        elif value != "auto":
            changes.append(f"{_get_label(name).lower()} {value}")
    changes += [_get_label(name).lower() for name in column.switches]
    changes += [f"own {_get_label(name).lower()}" for name in column.texts]
    return changes


def _get_label(name: str) -> str:
    return _LABELS.get(name, COLUMN_OPTIONS[name].label)


class _Card:
    """Renders the controls of one column."""

    def __init__(self, column: Column, index: int, offers: Sequence[ModelInfo], shows_sizes: bool) -> None:
        self._column = column
        self._index = index
        self._name = f"column {index + 1}"  # For screen readers.
        self._offers = offers
        self._shows_sizes = shows_sizes
        self._offer = next((offer for offer in offers if offer.model == column.model), None)

    def render_model_menu(self) -> str:
        entries = []
        for family, members in groupby(self._offers, key=lambda offer: offer.family):
            models = ""
            for offer in members:
                # The chosen entry is also the card's heading, so it has only the name.
                suffix = "" if offer is self._offer else self._describe_offer(offer)
                models += self._render_menu_entry(offer.model, suffix)
            entries.append(f'<optgroup label="{escape(family)}">{models}</optgroup>')
        if self._offer is None:
            entries.append(self._render_menu_entry(self._column.model, " (not here)"))
        return f'<select data-pick="model {self._index}" aria-label="Model of {self._name}">{"".join(entries)}</select>'

    def render_summary(self) -> str:
        """Return the line that unfolds the options. It names what was changed, and what stands in the model's way."""
        changes = escape(", ".join(_list_changes(self._column)))
        obstacles = self._render_obstacles(self._offer) if self._offer else ""
        return f'<summary>Options<span class="changes">{changes}</span><small>{obstacles}</small></summary>'

    def render_remove_button(self, models_hash: str) -> str:
        return (
            f'<button type="button" class="quiet" data-pick="remove {self._index}" value="{models_hash}" '
            f'aria-label="Remove {self._name}">✕</button>'
        )

    def render_model_facts(self) -> str:
        if self._offer is None:
            return ""
        return f'<p class="about-model">{escape(self._describe_chosen_offer(self._offer))}</p>'

    def render_budget_and_precision(self) -> str:
        hidden = " hidden" if has_fixed_precision(self._column.model) else ""
        checked = " checked" if self._column.four_bit else ""
        return (
            f'<div class="fields">{self._render_budget()}<label{hidden}>'
            f'<input type="checkbox" data-pick="four_bit {self._index}" aria-label="4-bit in {self._name}"{checked}>'
            f"4-bit</label></div>"
        )

    def render_folded_options(self) -> str:
        is_any_set = self._column.switches or any(name in self._column.settings for name in _FOLDED_SETTINGS)
        suffix = " (set)" if is_any_set else ""
        switches = "".join(self._render_switch(name) for name in SWITCHES)
        settings = "".join(self._render_setting(name) for name in _FOLDED_SETTINGS)
        return (
            f"<details><summary>Trim, closer look and sampling{suffix}</summary>"
            f'<div class="fields">{switches}</div><div class="fields">{settings}</div>'
            f'<button type="button" class="quiet" data-pick="makers {self._index}">Use the maker’s settings</button>'
            "</details>"
        )

    def render_prompts(self) -> str:
        suffix = f" ({self._column.texts_digest})" if self._column.texts else ""
        text_areas = "".join(self._render_text_area(name) for name in TEXTS)
        return f"<details><summary>Own prompt{suffix}</summary>{text_areas}</details>"

    def render_sweep_button(self) -> str:
        return (
            f'<button type="button" class="link" data-pick="sweep {self._index}" aria-label="Sweep {self._name}" '
            'title="Try this model at three budgets, in full precision and in 4-bit">Sweep budgets and 4-bit</button>'
        )

    def _render_budget(self) -> str:
        """Return the budget's menu, and a box for its number that only Custom shows."""
        choice = _find_budget_choice(self._column)
        menu = render_select(f"budget_choice {self._index}", f"Budget of {self._name}", _BUDGET_CHOICES, choice)
        hidden = "" if choice == "custom" else " hidden"
        number = self._column.budget if choice == "custom" else ""
        return (
            f'<label>Budget{menu}</label><label{hidden}><input type="text" inputmode="numeric" value="{number}" '
            f'data-pick="budget {self._index}" aria-label="Visual tokens of {self._name}">visual tokens</label>'
        )

    def _render_menu_entry(self, model: str, suffix: str) -> str:
        selected = " selected" if model == self._column.model else ""
        return f'<option value="{escape(model)}"{selected}>{escape(short_name(model) + suffix)}</option>'

    def _render_setting(self, name: str) -> str:
        label = _get_label(name)
        placeholder = _PLACEHOLDERS.get(name, "auto")
        text = str(self._column.settings.get(name, ""))
        return (
            f'<label>{label}<input type="text" data-pick="{name} {self._index}" value="{escape(text)}" '
            f'placeholder="{placeholder}" aria-label="{label} of {self._name}"></label>'
        )

    def _render_switch(self, name: str) -> str:
        option = COLUMN_OPTIONS[name]
        checked = " checked" if name in self._column.switches else ""
        return (
            f'<label title="{option.hint}"><input type="checkbox" data-pick="{name} {self._index}" '
            f'aria-label="{option.label} in {self._name}"{checked}>{option.label}</label>'
        )

    def _render_text_area(self, name: str) -> str:
        option = COLUMN_OPTIONS[name]
        placeholder = _PLACEHOLDERS.get(name, option.hint)
        text = self._column.texts.get(name, "")
        return (
            f'<label class="text">{option.label}<textarea rows="3" data-pick="{name} {self._index}" '
            f'placeholder="{placeholder}" aria-label="{option.label} of {self._name}">{escape(text)}</textarea></label>'
        )

    def _describe_offer(self, offer: ModelInfo) -> str:
        """Return what follows a model's name in the menu: what it is good for, and then what it takes to get it."""
        if offer.remote:
            cost = "on a server"
        elif not (offer.fits or offer.fits_4bit):
            cost = "too large for here"
        else:
            cost = self._describe_download(offer)
        return f" · {describe_strengths(offer.model)}" + (f" · {cost}" if cost else "")

    def _describe_chosen_offer(self, offer: ModelInfo) -> str:
        """Return what the column's model is good for, and where it runs."""
        facts = [f"A model for {describe_strengths(offer.model)}"]
        if offer.remote:
            facts.append("on a server")
        elif self._shows_sizes:
            memory_bytes = offer.memory_4bit_bytes if self._column.four_bit else offer.memory_bytes
            facts.append(f"{format_bytes(memory_bytes)} of memory")
        return " · ".join(facts)

    def _describe_download(self, offer: ModelInfo) -> str:
        if self._shows_sizes and offer.download_bytes and not offer.downloaded:
            return f"{format_bytes(offer.download_bytes)} to download"
        return ""

    def _render_obstacles(self, offer: ModelInfo) -> str:
        """Return what stands in the way of using the column's model here, if anything does."""
        if offer.remote:
            return ""
        fits = offer.fits_4bit if self._column.four_bit else offer.fits
        if not fits:
            problem = "fits only in 4-bit" if offer.fits_4bit else "too large for here"
            return f'<span class="warn">{problem}</span>'
        obstacles = [self._describe_download(offer)]
        if offer.commercial is False:  # None means that the licence is not known.
            obstacles.append('<span class="warn">non-commercial</span>')
        return ", ".join(obstacle for obstacle in obstacles if obstacle)
