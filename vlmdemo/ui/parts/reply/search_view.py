"""A search in a reply: the clip's player, the timeline, buttons for each moment, and what may have been missed.

The player's HTML is the same in every redraw, so the browser leaves it alone. The browser's half is clips.js.
"""

from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.units import format_clock, plural
from vlmdemo.engine.answer import Progress, Scan
from vlmdemo.engine.moments.hits import find_hits
from vlmdemo.media import Clip
from vlmdemo.ui.parts.reply.clips import render_player
from vlmdemo.views.timeline import find_checked_end, render_timeline


def render_search(exchange: Exchange) -> str:
    """Return the HTML of an answer's search so far, or "" if it has none."""
    scan = exchange.answer.scan
    if scan is None:
        return ""
    coverage = _render_coverage(scan) if exchange.answer.finish else ""
    clip = _find_searched_clip(exchange, scan)
    if clip is None:
        return coverage
    timeline = render_timeline(scan, clip.timeline.duration)
    moments = "".join(_render_moment(scan, moment, clip) for moment in scan.moments)
    return f'{render_player(clip)}{timeline}<ul class="moments" aria-label="Moments found">{moments}</ul>{coverage}'


def describe_search_progress(scan: Scan) -> Progress:
    """Return how far a running search is. The checks beyond the planned ones are of the moments' edges."""
    if len(scan.checks) >= scan.frame_count:
        return Progress("Finding where each moment starts and ends" if scan.moments else "Searching", 1.0)
    detail = f"{len(scan.checks):,} of {plural(scan.frame_count, 'frame')}"
    return Progress("Searching", len(scan.checks) / scan.frame_count, detail)


def _find_searched_clip(exchange: Exchange, scan: Scan) -> Clip | None:
    """Return the clip that was searched, or None if its file is missing."""
    inputs = exchange.request.media if exchange.request else []
    media = inputs[scan.input] if scan.input < len(inputs) else None
    return media if isinstance(media, Clip) else None


def _render_moment(scan: Scan, moment: tuple[float, float], clip: Clip) -> str:
    """Return a button that plays a moment's hits, and one that attaches them, within the box that was searched."""
    start_s, end_s = moment
    hits = find_hits(scan, moment, clip.timeline.fps)
    span = f"{hits.first_s:.3f},{hits.end_s:.3f}"
    box = ",".join(str(side) for side in clip.region.box) if clip.region and clip.region.box else ""
    label = f"{format_clock(start_s)} to {format_clock(end_s)}"
    return (
        f'<li><button type="button" class="plain" data-play="{span}" aria-label="Play {label}">{label}</button> '
        f'<button type="button" class="quiet" data-ask-about="{span}" data-box="{box}" '
        f'aria-label="Ask about this: {label}">Ask about this</button></li>'
    )


def _render_coverage(scan: Scan) -> str:
    """Return a paragraph on how much a search that has ended saw, and so what it may have missed."""
    checked = plural(len(scan.checks), "frame")
    if not scan.is_complete:
        return f'<p class="warn">The search ended early, after {checked}. {_describe_unfinished_part(scan)}</p>'
    text = f"It checked {checked}. Anything that shows for less than {round(scan.shortest_event_s, 2):g} s"
    if scan.moments:
        return f'<p class="hint">{text} may have been missed.</p>'
    return (
        f'<p class="warn">{text} may have been missed, and so may a small or half-hidden thing. '
        "Try other words, or raise Frames in the settings.</p>"
    )


def _describe_unfinished_part(scan: Scan) -> str:
    if len(scan.checks) >= scan.frame_count:
        return "It went through the clip, but the starts and ends of its moments are rough."
    extent = f"It got to {format_clock(find_checked_end(scan))} of {format_clock(scan.span[1])}"
    return f"{extent}." if scan.moments else f"{extent}, and had found nothing."
