"""The history as its dialog shows it."""

from typing import Any

from vlmdemo.history.history import History
from vlmdemo.settings import Settings
from vlmdemo.units import show_bytes, show_duration

_MOST_LISTED = 200


def history_list(history: History, owner: str, settings: Settings, query: str = "") -> dict[str, Any]:
    """Its texts are set as text in the browser."""
    found = history.summaries(owner, query)
    return {
        "entries": [each._asdict() for each in found[:_MOST_LISTED]],
        "more": max(len(found) - _MOST_LISTED, 0),
        "query": query,
        "keeping": _keeping(history, owner, settings),
    }


def _keeping(history: History, owner: str, settings: Settings) -> str:
    if history.store is None:
        idle = show_duration(settings.keep_hours * 3600)
        kept = f"Kept in the server's memory only, until it has been unused for {idle} or the server restarts."
        return f"{history.problem} {kept} To keep one for good, Save it.".strip()
    where = "on the server's disk, for your login alone" if settings.login else "on this machine's disk"
    used, limit = show_bytes(history.store.used_bytes(owner)), show_bytes(settings.history_gb * 1e9)
    return f"Kept {where}, until you delete it. It takes {used}; above {limit} the oldest entries are deleted."
