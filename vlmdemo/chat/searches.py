"""Describes a search of a clip, which is the task `when`, for records, commands and reports."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import format_clock
from vlmdemo.engine.answer import Scan
from vlmdemo.engine.moments.plan import SearchPlan
from vlmdemo.families.layout import Visual
from vlmdemo.media import Clip


class PlannedDevice(NamedTuple):
    """What a plan needs to know of a device, for callers that have no engine."""

    kind: str
    zero_gpu: bool = False


def lay_out_search(clip: Clip, plan: SearchPlan) -> Visual:
    """Return the clip as its scan shows it to the model: each frame as a picture of its own."""
    layout = replace(plan.layout, frames=plan.indices, timeline=clip.timeline, stills=True, notes=())
    return Visual(clip, layout, released_tokens=layout.visual_tokens)


def make_plan_record(plan: SearchPlan | Scan) -> dict[str, Any]:
    """Return what is known of a search before it starts."""
    return {
        "frames": plan.frame_count,
        "estimated_s": round(plan.estimated_s, 1),
        "shortest_event_s": plan.shortest_event_s,
    }


def make_search_record(scan: Scan | None) -> dict[str, Any]:
    """Return the fields that a search adds to an answer's record. `scan` is None before its first frame."""
    if scan is None:
        return {"moments": [], "search": None}
    return {
        "moments": [list(moment) for moment in scan.moments],
        "search": make_plan_record(scan) | {"checked": len(scan.checks), "complete": scan.is_complete},
    }


def format_spans(spans: Iterable[Sequence[float]]) -> str:
    """Return words such as "0:12.5 to 0:15.0, 1:02.0 to 1:08.0", or an empty string for no spans."""
    return ", ".join(f"{format_clock(start_s)} to {format_clock(end_s)}" for start_s, end_s in spans)


def describe_stopped_search(scan: Scan | None) -> str:
    """Return what a search had found when it was cut short, and how far it had got."""
    if scan is None or not scan.checks:
        return "Stopped before a frame was checked."
    last_time_s, _ = scan.checks[-1]
    found = format_spans(scan.moments) or "Nothing found so far"
    return f"{found}. Stopped, having reached {format_clock(last_time_s)}."


def make_search_refusal(lacking: str) -> UserError:
    """Return the error for something that only an answer which the model wrote can have, such as "closer look"."""
    return UserError(f"A search asks about each frame by itself, so it has no {lacking}.")
