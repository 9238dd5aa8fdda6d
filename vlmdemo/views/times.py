"""Find the times that an answer about a clip names, and make each one a button that seeks the clip's player."""

import math
import re
from collections.abc import Mapping

from vlmdemo.media import Clip

SEEK_ATTRIBUTE = "data-seek"

_NUMBER = r"\d{1,5}(?:\.\d{1,3})?"
_UNIT = r"(?:seconds?|secs?|s)(?![\w/])"
_TIME = re.compile(
    r"(?<![\w.:,/$])(?:"
    # 0:12, 0:12.5 or 1:02:03, but not a time of day.
    r"(?P<clock>\d{1,3}(?::[0-5]\d){1,2}(?:\.\d{1,3})?)s?(?!\w|[:.]\d| ?[ap]\.?m\b)"
    rf"|(?P<minutes>\d{{1,3}}) ?(?:minutes?|mins?|m),? (?:and )?(?P<further_seconds>{_NUMBER}) ?{_UNIT}"
    rf"|(?P<seconds>{_NUMBER}) ?{_UNIT}"
    rf"|(?P<range_start>{_NUMBER})(?= ?(?:to|and|[-–]) ?{_NUMBER} ?{_UNIT})"  # The 12 of "12 to 15 seconds".
    r")",
    re.IGNORECASE,
)
_CONTEXT_LENGTH = 20  # characters
_BEFORE_DURATION = re.compile(r"\b(?:for|every|lasts|lasted|lasting) (?:about )?\Z", re.IGNORECASE)
_AFTER_DURATION = re.compile(r" (?:long|later|earlier|apart)\b", re.IGNORECASE)
_DECADE = re.compile(r"\d+0s")  # As in "the 80s" or "in her 20s".
_BEFORE_MOMENT = re.compile(r"(?:\b(?:at|around|from|to|until) |\ds?[-–])\Z", re.IGNORECASE)

_TAG = re.compile(r"(<[^<>]*>)")
_VERBATIM_TAG = re.compile(r"<(?P<closing>/?)(?:a|button|code|math|pre)[\s>]")


def link_times(html: str, clip: Clip, targets: Mapping[str, float] | None = None) -> str:
    """Return an answer's HTML with a button for each time that lies within the clip, or within its span.

    Times in code, formulas, links and other buttons stay as they are. `targets` has, by their text, the times that
    are to seek somewhere other than they say.
    """
    start_s, end_s = (clip.region and clip.region.span) or (0.0, clip.timeline.duration)

    def render_time(match: re.Match[str]) -> str:
        time_s = (targets or {}).get(match[0], _parse_time(match))
        is_within_clip = math.floor(start_s) <= time_s <= math.ceil(end_s)  # Models round to whole seconds.
        if not (is_within_clip and _names_moment(match)):
            return match[0]
        attributes = f'type="button" class="time" {SEEK_ATTRIBUTE}="{time_s:.3f}" title="Show this moment"'
        return f"<button {attributes}>{match[0]}</button>"

    pieces = []
    verbatim_depth = 0
    for piece in _TAG.split(html):
        verbatim_tag = _VERBATIM_TAG.match(piece)
        if verbatim_tag:
            verbatim_depth += -1 if verbatim_tag["closing"] else 1
        is_prose = verbatim_depth == 0 and not piece.startswith("<")
        pieces.append(_TIME.sub(render_time, piece) if is_prose else piece)
    return "".join(pieces)


def _parse_time(match: re.Match[str]) -> float:
    """Return the seconds that a match of `_TIME` stands for."""
    if match["minutes"]:
        return 60 * int(match["minutes"]) + float(match["further_seconds"])
    written = match["clock"] or match["seconds"] or match["range_start"]
    time_s = 0.0
    for field in written.split(":"):
        time_s = 60 * time_s + float(field)
    return time_s


def _names_moment(match: re.Match[str]) -> bool:
    """Return whether the words around a time let it be a moment, and not a duration or a decade."""
    before = match.string[max(match.start() - _CONTEXT_LENGTH, 0) : match.start()]
    if _BEFORE_DURATION.search(before) or _AFTER_DURATION.match(match.string, match.end()):
        return False
    if _DECADE.fullmatch(match[0]):
        return bool(_BEFORE_MOMENT.search(before))
    return True
