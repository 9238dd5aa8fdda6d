"""The editor of columns, which the Compare and Batch tabs share."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from html import escape
from itertools import groupby
from string import ascii_uppercase as LETTERS
from typing import Any

from vlmdemo.chat.column import MAX_SWEEP_COLUMNS, Column, expand_sweep
from vlmdemo.chat.conversation import Conversation, RemovedColumn
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Sampling, show_budget
from vlmdemo.core.units import show_bytes
from vlmdemo.engine.checkpoints import resolve, resolve_if_known, short_name
from vlmdemo.engine.checkpoints.registry import has_fixed_precision
from vlmdemo.engine.defaults import get_makers_options
from vlmdemo.engine.offers import ModelInfo
from vlmdemo.families.request import TASKS
from vlmdemo.ui.parts.controls.controls import SWITCHES
from vlmdemo.views.scene import pick_colour

_SAMPLING = {
    "temperature": ("Temperature", "auto"),
    "top_p": ("Top-p", "auto"),
    "top_k": ("Top-k", "auto"),
    "presence_penalty": ("Presence penalty", "auto"),
    "seed": ("Seed", "auto"),
    "pruning": ("Video pruning", "0"),
}
_TEXTS = {
    "prompt": ("Prompt", "In place of the question. Or write {prompt} where the question goes."),
    "system": ("System prompt", "As for all columns"),
}


def render_letter(at: int) -> str:
    return f'<span class="letter" style="background:{pick_colour(at)}">{LETTERS[at]}</span>'


def render_editor(
    conversation: Conversation, offers: Sequence[ModelInfo], counts: range, locked: bool, lettered: bool
) -> str:
    """Its controls are named by what they change and their column's number."""
    columns = conversation.columns
    removable, sweeps = len(columns) > counts.start, len(columns) + MAX_SWEEP_COLUMNS - 1 in counts
    removal = _name_lineup(columns) if removable else ""
    cards = "".join(_card(at, each, offers, removal, lettered, sweeps) for at, each in enumerate(columns))
    add = (
        '<button type="button" class="plain" data-pick="add 0">Add a column</button>'
        if len(columns) + 1 in counts
        else ""
    )
    way_back = _offer_removed_column(conversation)
    # The nonce forces a redraw, which resets an input that the server rejected.
    attributes = f'data-nonce="{secrets.token_hex(3)}"{" disabled" if locked else ""}'
    cannot = escape(json.dumps(_beyond_all(columns)))
    return f'<fieldset class="editor" data-cannot="{cannot}" {attributes}>{cards}{add}{way_back}</fieldset>'


def _offer_removed_column(conversation: Conversation) -> str:
    removed = conversation.next_to_restore
    if not isinstance(removed, RemovedColumn):
        return ""
    button = '<button type="button" class="link" data-pick="restore 0">Bring it back</button>'
    return f'<p class="hint removed" role="status">Removed {escape(removed.column.title)}. {button}</p>'


def _name_lineup(columns: Sequence[Column]) -> str:
    """Return a name for these models in this order, so that a ✕ can say which row of cards it was pressed in."""
    return hashlib.sha256(json.dumps([column.model for column in columns]).encode()).hexdigest()[:8]


def _beyond_all(columns: Sequence[Column]) -> dict[str, str]:
    """The tasks that no column can do. A model that is not known here may be able to."""
    known = [resolve_if_known(column.model) for column in columns]
    beyond = (task for task in TASKS if all(each and each.why_not(task) for each in known))
    return dict.fromkeys(beyond, "None of these models can do that.")


def apply_edit(conversation: Conversation, name: str, value: str | bool, counts: range) -> None:
    """Apply what a control says."""
    (what, _, number), columns = name.partition(" "), conversation.columns
    at = min(int(number), len(columns) - 1)
    if what == "add" and len(columns) + 1 in counts:
        variable = (each for each in reversed(columns) if not has_fixed_precision(each.model))
        others = [replace(each, four_bit=not each.four_bit) for each in variable]
        others += [replace(each, budget="released") for each in columns]
        conversation.add_column(next((each for each in others if each not in columns), columns[-1]))
    elif what == "remove" and len(columns) > counts.start and value == _name_lineup(columns):
        conversation.remove_column(at)
    elif what == "restore" and isinstance(conversation.next_to_restore, RemovedColumn):
        conversation.undo()
    elif what == "sweep" and len(columns) + MAX_SWEEP_COLUMNS - 1 in counts:
        columns[at], *others = expand_sweep(columns[at])
        for other in others:
            if other not in columns:
                conversation.add_column(other)
    elif what in _TEXTS:
        columns[at] = columns[at].with_text(what, str(value))
    elif what == "model":
        columns[at] = _with_model(columns[at], str(value))
    elif what == "four_bit":
        columns[at] = replace(columns[at], four_bit=bool(value))
    elif what in SWITCHES:
        columns[at] = columns[at].with_switch(what, bool(value))
    elif what == "makers":
        columns[at] = replace(columns[at], **_makers(columns[at].model))
    elif what in ("budget", *_SAMPLING):
        columns[at] = columns[at].with_setting(what, str(value))
    columns[:] = [replace(each, four_bit=False) if has_fixed_precision(each.model) else each for each in columns]


def _makers(model: str) -> dict[str, Any]:
    """Greedy values are left on Auto, which gives the same and keeps the column's title short."""
    neutral = asdict(Sampling())
    return {
        name: None if value == neutral.get(name) else value
        for name, value in get_makers_options(resolve(model)).items()
    }


def _with_model(column: Column, model: str) -> Column:
    """The settings of one maker give way to those of the next."""
    with suppress(UserError):
        before = _makers(column.model)
        if before["temperature"] and column == replace(column, **before):
            cleared: dict[str, Any] = dict.fromkeys(before)
            return replace(column, model=model, **cleared | _makers(model))
    return replace(column, model=model)


def _card(at: int, column: Column, offers: Sequence[ModelInfo], removal: str, lettered: bool, sweeps: bool) -> str:
    name = f"column {at + 1}"

    def field(setting: str, label: str, usual: str) -> str:
        value = column.settings.get(setting, "")
        value = escape(show_budget(value) if value == "released" else str(value))
        return (
            f'<label>{label}<input type="text" data-pick="{setting} {at}" value="{value}" placeholder="{usual}" '
            f'aria-label="{label} of {name}"></label>'
        )

    switches = "".join(
        f'<label title="{hint}"><input type="checkbox" data-pick="{switch} {at}" aria-label="{label} in {name}"'
        f"{' checked' if switch in column.switches else ''}>{label}</label>"
        for switch, (label, hint) in SWITCHES.items()
    )
    texts = "".join(
        f'<label class="text">{label}<textarea rows="3" data-pick="{text} {at}" placeholder="{usual}" '
        f'aria-label="{label} of {name}">{escape(getattr(column, text))}</textarea></label>'
        for text, (label, usual) in _TEXTS.items()
    )
    sweep = (
        f'<button type="button" class="link" data-pick="sweep {at}" aria-label="Sweep {name}" '
        'title="Try this model at three budgets, in full precision and in 4-bit">Sweep budgets and 4-bit</button>'
    )
    is_set = column.switches or column.settings.keys() & _SAMPLING
    remove = (
        f'<button type="button" class="quiet" data-pick="remove {at}" value="{removal}" '
        f'aria-label="Remove {name}">✕</button>'
    )
    checked = " checked" if column.four_bit else ""
    offer = next((each for each in offers if each.model == column.model), None)
    return (
        f'<div class="card"><header>{render_letter(at) if lettered else "<span></span>"}'
        f'<select data-pick="model {at}" aria-label="Model of {name}">{_options(column.model, offers)}</select>'
        f'{remove if removal else ""}</header><div class="fields">{field("budget", "Budget", "auto")}'
        f"<label{' hidden' if has_fixed_precision(column.model) else ''}>"
        f'<input type="checkbox" data-pick="four_bit {at}" aria-label="4-bit in {name}"{checked}>'
        f"4-bit</label><small>{_needs(offer, column.four_bit) if offer else ''}</small></div>"
        f"<details><summary>Trim, closer look and sampling{' (set)' if is_set else ''}</summary>"
        f'<div class="fields">{switches}</div>'
        f'<div class="fields">{"".join(field(setting, *words) for setting, words in _SAMPLING.items())}</div>'
        f'<button type="button" class="quiet" data-pick="makers {at}">Use the maker’s settings</button>'
        f"</details><details><summary>Own prompt{f' ({column.texts_digest})' if column.texts else ''}</summary>{texts}"
        f"</details>{sweep if sweeps and column.budget is None else ''}</div>"
    )


def _options(chosen: str, offers: Sequence[ModelInfo]) -> str:
    def option(model: str, tail: str = "") -> str:
        selected = " selected" if model == chosen else ""
        return f'<option value="{escape(model)}"{selected}>{escape(short_name(model))}{tail}</option>'

    groups = (
        f'<optgroup label="{escape(family)}">{"".join(option(each.model, _where(each)) for each in members)}</optgroup>'
        for family, members in groupby(offers, lambda each: each.family)
    )
    return "".join(groups) + (option(chosen, " (not here)") if all(each.model != chosen for each in offers) else "")


def _where(offer: ModelInfo) -> str:
    return " (on a server)" if offer.remote else (" (downloaded)" if offer.downloaded else "")


def _needs(offer: ModelInfo, four_bit: bool) -> str:
    if offer.remote:
        return "on a server"
    if not (offer.fits_4bit if four_bit else offer.fits):
        return f'<span class="warn">{"fits only in 4-bit" if offer.fits_4bit else "too large for here"}</span>'
    facts = [f"{show_bytes(offer.download_bytes)} to download"] if offer.download_bytes and not offer.downloaded else []
    facts += ['<span class="warn">non-commercial</span>'] if offer.commercial is False else []
    return ", ".join(facts) or f"{show_bytes(offer.memory_4bit_bytes if four_bit else offer.memory_bytes)} of memory"
