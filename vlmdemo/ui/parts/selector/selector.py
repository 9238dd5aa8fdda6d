"""The model selector of the Chat tab: a button that names the chosen model, and a dialog with a table of all.

The browser's half is selector.js. `ModelPicker` decides which models are listed.
"""

from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.core.units import format_bytes
from vlmdemo.engine.checkpoints import resolve, short_name
from vlmdemo.engine.checkpoints.registry import has_fixed_precision
from vlmdemo.engine.offers import ModelInfo
from vlmdemo.families.other import OTHER
from vlmdemo.families.request import TASKS
from vlmdemo.ui.model_picker import ModelPicker, describe_strengths
from vlmdemo.ui.parts.camera.camera import explain_no_live_mode
from vlmdemo.ui.parts.transcript.examples import list_chat_examples
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import create_widget
from vlmdemo.views.summary import format_precision

_OTHER_FAMILY_LIMITS = "no attention"
_MACHINE_HEADINGS = ("Download", "Memory", "In 4-bit", "Fits here")


def create_selector(content: dict[str, Any]) -> gr.HTML:
    """Add the selector to the page. It triggers `refresh` when its dialog opens, and `choose` for a model."""
    return create_widget(Path(__file__).with_name("selector.html"), content)


def build_selector_value(picker: ModelPicker, visitor: Visitor, model: str, four_bit: bool) -> dict[str, Any]:
    """Return the selector's value for a visitor who has chosen this model."""
    is_owner = picker.is_menu_open  # only the owner can do anything about the disk, the memory or the device
    offers = picker.list_models(visitor.typed_models)
    chosen = next((offer for offer in offers if offer.model == model), None)
    missing_abilities = _explain_missing_abilities(model) if chosen else {}
    if reason := explain_no_live_mode(model, picker.pool.device):
        missing_abilities["live"] = reason
    return {
        "name": short_name(model),
        "summary": _render_summary(chosen, four_bit, is_owner) if chosen else "",
        "table": _render_table(offers, model, is_owner),
        "memory": _render_memory(picker) if is_owner else "",
        "warning": picker.pool.device.warning if is_owner else "",  # not escaped, since the browser sets it as text
        "open": is_owner,  # shows the form for typing another model
        "fixed": has_fixed_precision(model),  # the 4-bit checkbox does not apply
        "cannot": missing_abilities,  # hides those tasks, and the camera's Live mode
        "examples": list_chat_examples(model, picker) if chosen else {},
    }


def _explain_missing_abilities(model: str) -> dict[str, str]:
    """Return the reason for each task that a model cannot do."""
    checkpoint = resolve(model)
    reasons = {}
    for task in TASKS:
        reason = checkpoint.why_not(task)
        if reason:
            reasons[task] = reason
    return reasons


def _render_summary(offer: ModelInfo, four_bit: bool, is_owner: bool) -> str:
    """Return the line of facts that goes with the chosen model's name."""
    facts = [f"for {describe_strengths(offer.model)}"]
    if offer.remote:
        facts.append("runs on a server")
    else:
        if is_owner and not offer.downloaded:
            facts.append(_describe_download(offer))
        facts += _list_precision_facts(offer, four_bit)
    if offer.commercial is False:
        facts.append(_render_warning("non-commercial"))
    if offer.family == OTHER.name:
        facts.append(_OTHER_FAMILY_LIMITS)
    return " · ".join(facts)


def _describe_download(offer: ModelInfo) -> str:
    if offer.download_bytes:
        return f"{format_bytes(offer.download_bytes)} to download"
    return "its weights are not here"


def _list_precision_facts(offer: ModelInfo, four_bit: bool) -> list[str]:
    """Return whether a model will run in 4-bit, and a warning if it does not fit, as pieces of HTML."""
    is_4bit = offer.fixed_precision == "4bit" if offer.fixed_precision else four_bit
    facts = ["4-bit"] if is_4bit else []
    fits = offer.fits_4bit if is_4bit else offer.fits
    if not fits:
        advice = "fits only in 4-bit: see Answer settings" if offer.fits_4bit else "too large for here"
        facts.append(_render_warning(advice))
    return facts


def _render_memory(picker: ModelPicker) -> str:
    """Return the device's name, its free memory, and the loaded models."""
    pool = picker.pool
    loaded_models = []
    for model in reversed(pool.models):
        name = escape(short_name(model.checkpoint.id))
        precision = escape(format_precision(model.precision))
        loaded_models.append(f"<b>{name}</b> {precision}, {format_bytes(model.weights_bytes)}")
    model_list = " · ".join(loaded_models)
    device_name = escape(pool.device.name)
    free_bytes = max(pool.measure_capacity_bytes() - pool.count_loaded_bytes(), 0)
    loaded_line = f"Loaded: {model_list}" if loaded_models else "No model is loaded yet"
    return f"<span>{device_name}, {format_bytes(free_bytes)} free</span><span>{loaded_line}</span>"


def _render_table(offers: list[ModelInfo], chosen_model: str, is_owner: bool) -> str:
    """Return the table of models, with a section for each family."""
    headings = ["Model", "Good for", "Licence"]
    if is_owner:
        headings += _MACHINE_HEADINGS
    header = "".join(f'<th scope="col">{heading}</th>' for heading in headings)
    sections = []
    for family, members in groupby(offers, key=lambda offer: offer.family):
        title = escape(family)
        if family == OTHER.name:
            title += f" <small>{_OTHER_FAMILY_LIMITS}</small>"
        title_row = f'<tr class="family"><th colspan="{len(headings)}" scope="rowgroup">{title}</th></tr>'
        rows = "".join(_render_row(offer, offer.model == chosen_model, is_owner) for offer in members)
        sections.append(f"<tbody>{title_row}{rows}</tbody>")
    return f"<table><thead><tr>{header}</tr></thead>{''.join(sections)}</table>"


def _render_row(offer: ModelInfo, is_chosen: bool, is_owner: bool) -> str:
    model = escape(offer.model)
    button = f'<button type="button" title="{model}">{escape(short_name(offer.model))}</button>'
    terms = escape(offer.terms)
    licence = _render_warning(terms) if offer.commercial is False else terms
    facts = {"Good for": describe_strengths(offer.model), "Licence": licence}
    if is_owner:
        facts |= zip(_MACHINE_HEADINGS, _list_machine_facts(offer), strict=True)
    cells = "".join(f'<td data-label="{heading}">{fact}</td>' for heading, fact in facts.items())
    aria_current = "true" if is_chosen else "false"
    return f'<tr data-model="{model}" aria-current="{aria_current}"><th scope="row">{button}</th>{cells}</tr>'


def _list_machine_facts(offer: ModelInfo) -> list[str]:
    """Return a model's HTML for each of `_MACHINE_HEADINGS`."""
    if offer.remote:
        return ["none: on a server", "–", "–", "–"]

    download = format_bytes(offer.download_bytes) if offer.download_bytes else "unknown"
    if offer.downloaded:
        download += ' <span class="good">✓ downloaded</span>'
    if offer.fits:
        fits = "yes"
    elif offer.fits_4bit:
        fits = _render_warning("in 4-bit")
    else:
        fits = _render_warning("no")
    return [download, format_bytes(offer.memory_bytes), format_bytes(offer.memory_4bit_bytes), fits]


def _render_warning(html: str) -> str:
    return f'<span class="warn">{html}</span>'
