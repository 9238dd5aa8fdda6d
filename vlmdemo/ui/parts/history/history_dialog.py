"""The history as its dialog shows it."""

from typing import Any

from vlmdemo.chat.history.history import History
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural, show_bytes, show_duration

OWN_HISTORY = (
    "This browser has a history of its own. To get that of the server's owner, open the address that vlmdemo printed "
    "when it started."
)
_MOST_LISTED = 200


def describe_history(
    history: History, owner: str, settings: Settings, query: str, lacks_secret: bool
) -> dict[str, Any]:
    """Return what the dialog shows, whose texts are set as text in the browser."""
    found, problem = history.list_summaries(owner, query), describe_save_problem(history, owner)
    if problem:  # what is not stored comes first, and then what the owner is most likely to spare
        found.sort(key=lambda summary: (not summary.is_unsaved, summary.updated))
        problem += " They are listed first, then the rest from the oldest on. Nothing is deleted unless you do it."
    entries = [summary._asdict() | {"size": show_bytes(summary.size) if problem else ""} for summary in found]
    return {
        "entries": entries[:_MOST_LISTED],
        "more": max(len(found) - _MOST_LISTED, 0),
        "query": query,
        "keeping": _describe_keeping(history, owner, settings) + (f" {OWN_HISTORY}" if lacks_secret else ""),
        "problem": problem,
    }


def describe_save_problem(history: History, owner: str) -> str:
    """Say what could not be stored and why, or nothing if all is stored."""
    unsaved = history.list_unsaved(owner)
    if not unsaved:
        return ""
    return (
        f"{unsaved[0].save_problem} The latest changes to {plural(len(unsaved), 'item')} are not stored, "
        "and last only until the server stops."
    )


def _describe_keeping(history: History, owner: str, settings: Settings) -> str:
    if history.store is None:
        idle = show_duration(settings.keep_hours * 3600)
        kept = f"Kept in the server's memory only, until it has been unused for {idle} or the server restarts."
        return f"{history.problem} {kept} To keep one for good, Save it.".strip()
    where = "on the server's disk, for your login alone" if settings.login else "on this machine's disk"
    used, limit = show_bytes(history.store.count_used_bytes(owner)), show_bytes(settings.history_gb * 1e9)
    return f"Kept {where}, until you delete it. It takes {used} of the {limit} that it may."
