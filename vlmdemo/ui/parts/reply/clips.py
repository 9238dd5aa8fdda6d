"""What an ordinary answer about a clip adds to its reply: a player for its times, and a warning of gaps.

The browser's half is clips.js.
"""

from html import escape

from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.units import format_clock
from vlmdemo.engine.moments.hits import find_hits
from vlmdemo.families.plan import plan_without_tokens
from vlmdemo.families.request import TASKS
from vlmdemo.media import Clip
from vlmdemo.ui.parts.viewers.viewers import make_media_key, render_viewer
from vlmdemo.views.detail import suggest_more_frames


def find_timed_clip(exchange: Exchange) -> Clip | None:
    """Return the clip that an answer's times refer to, which is the only one in the latest message with files."""
    if exchange.request is None or exchange.has_missing_files:
        return None
    for turn in reversed(exchange.request.turns):
        if turn.media:
            clips = [media for media in turn.media if isinstance(media, Clip)]
            return clips[0] if len(clips) == 1 else None
    return None


def map_edges_to_hits(exchange: Exchange, clip: Clip) -> dict[str, float]:
    """Return the time of the first or last hit for each edge of a search's moments, as its answer writes them."""
    scan = exchange.answer.scan
    if scan is None:
        return {}
    times_by_edge = {}
    for start_s, end_s in scan.moments:
        hits = find_hits(scan, (start_s, end_s), clip.timeline.fps)
        times_by_edge[format_clock(start_s)] = hits.first_s
        times_by_edge[format_clock(end_s)] = hits.last_s
    return times_by_edge


def render_player(clip: Clip, other_viewers: str = "") -> str:
    """Return the element that names the reply's clip, with a player unless `other_viewers` holds one of that clip."""
    key = make_media_key(clip)
    viewer = "" if key in other_viewers else render_viewer(plan_without_tokens(clip), [], brief=True)
    return f'<div data-clip="{key}">{viewer}</div>'


def choose_more_frames(exchange: Exchange) -> int | None:
    """Return how many frames to ask for in order to narrow the gaps in an answer's clips, or None if none would."""
    suggestions = [suggest_more_frames(visual) for visual in exchange.visuals]
    return max((frame_count for frame_count in suggestions if frame_count), default=None)


def render_gaps(exchange: Exchange, can_ask_again: bool) -> str:
    """Return the warning that an answer's frames were far apart, with the buttons that remedy it, or else ""."""
    answer = exchange.answer
    if answer.started is None or not answer.text or exchange.question.is_search:
        return ""
    html = "".join(f"<p>{escape(note.text)}</p>" for note in answer.started.notes if note.kind == "gaps")
    if not (html and can_ask_again):
        return html
    frame_count = choose_more_frames(exchange)
    if frame_count:
        tooltip = "Use more frames for this answer only. Each frame may get less detail."
        html += _render_button("more_frames", f"Ask again with {frame_count:,} frames", tooltip)
    if find_timed_clip(exchange):  # A search needs to know which clip is meant.
        html += _render_button("search", TASKS["when"], "Name a thing or an event, and search the clip for it")
    return html


def _render_button(action: str, label: str, tooltip: str) -> str:
    return f'<button type="button" class="plain" data-last data-do="{action}" title="{tooltip}">{label}</button>'
