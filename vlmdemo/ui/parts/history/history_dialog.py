"""The dialog that lists a visitor's history. The browser's half is history.js, and `Navigation` handles its events."""

from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.chat.history.history import History
from vlmdemo.core.owner_advice import word_for_visitor
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import format_bytes, format_duration, plural
from vlmdemo.ui.visitor import MACHINE_OWNER
from vlmdemo.ui.widgets import create_widget

SEPARATE_HISTORY_HINT = (
    "This browser has a history of its own. To get that of the server's owner, open the address that vlmdemo printed "
    "when it started."
)
_MAX_ENTRIES = 200


def create_history_dialog() -> gr.HTML:
    """Add the dialog to the page.

    It triggers `search`, `choose`, `rename` and `remove` for its list, and `went` for the browser's Back and Forward.
    The data of the list's events has, as far as they apply, the item's `id`, its new `name` and the search's `query`.
    """
    return create_widget(Path(__file__).with_name("history.html"), {})


def build_dialog_value(
    history: History, owner: str, settings: Settings, query: str, lacks_owner_secret: bool
) -> dict[str, Any]:
    """Return the dialog's value for a search. Its texts are not escaped, since the browser sets them as text."""
    summaries = history.list_summaries(owner, query)
    problem = describe_save_problem(history, owner)
    if problem:
        # The items that are not stored come first, and then the oldest, which the owner is most likely to spare.
        summaries.sort(key=lambda summary: (not summary.is_unsaved, summary.updated))
        problem += " They are listed first, then the rest from the oldest on. Nothing is deleted unless you do it."

    running_ids = {item.id for item in history.list_in_memory() if item.is_running}
    entries = []
    for summary in summaries[:_MAX_ENTRIES]:
        size = format_bytes(summary.size) if problem else ""
        entries.append(summary._asdict() | {"size": size, "is_running": summary.id in running_ids})
    storage = _describe_storage(history, owner, settings)
    if lacks_owner_secret:
        storage += f" {SEPARATE_HISTORY_HINT}"
    return {
        "entries": entries,
        "more": len(summaries) - len(entries),
        "query": query,
        "keeping": storage,  # the note on where the history is kept
        "problem": problem,
    }


def describe_save_problem(history: History, owner: str) -> str:
    """Return a message that says what could not be stored and why, or "" if everything is stored."""
    unsaved = history.list_unsaved(owner)
    if not unsaved:
        return ""
    return (
        f"{word_for_visitor(unsaved[0].save_problem)} The latest changes to {plural(len(unsaved), 'item')} are not "
        "stored, and last only until the server stops."
    )


def _describe_storage(history: History, owner: str, settings: Settings) -> str:
    """Return a message that says where the history is kept, and for how long."""
    if history.store is None:  # nothing is kept on disk; `history.open_problem` says why if that is due to a failure
        max_idle = format_duration(settings.keep_hours * 3600)
        lifetime = f"Kept in the server's memory only, until it has been unused for {max_idle} or the server restarts."
        return f"{word_for_visitor(history.open_problem)} {lifetime} To keep one for good, export it.".strip()
    if not settings.is_private and owner != MACHINE_OWNER:
        reader = "your login" if settings.login and not settings.login_is_shared else "this browser"
        return f"Kept on the server, for {reader} alone, until you delete it."
    used = format_bytes(history.store.count_used_bytes(owner))
    limit = format_bytes(settings.history_gb * 1e9)
    return f"Kept on this machine's disk, until you delete it. It takes {used} of the {limit} that it may."
